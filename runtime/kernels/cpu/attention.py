"""This is paged attention over a ragged batch.

A tile of queries that share a KV head reads that head's pages where they lie. For several tiles,
the pages are first copied side by side, so that they stay in the cache. Where the bf16 dot product
is used, the queries and the attention weights are rounded to bf16, as FlashAttention's are.
"""

from typing import Any, NamedTuple

import numpy as np

from runtime.kernels.cpu.arrays import aligned, borrow, holds, row_of
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.kv import as_words, key_page, paired, prefetch_page
from runtime.kernels.cpu.processor import PANEL_COLUMNS, PANEL_ROWS
from runtime.kernels.cpu.scalars import exp, largest, to_bf16
from runtime.kernels.cpu.team import Team, finish, output, team_kernel, wait
from runtime.kernels.cpu.tile import tile_product
from runtime.kernels.interface import Batch
from runtime.limits import BLOCK_TOKENS

_PAGES = PANEL_COLUMNS // BLOCK_TOKENS  # of keys in one tile
_tile = tile_product(PANEL_ROWS, BLOCK_TOKENS, _PAGES)
_SUM_UNIT = np.float32(2**30)
_PAGES_AHEAD = 4  # of a copy
_FIRST_PAGES = 16  # which are prefetched at once, where nothing has fetched them


class _Scratch(NamedTuple):
    """A thread's working memory. Each matrix has a row for each query of a tile."""

    pages: np.ndarray  # where each of a head's pages of keys starts, in words
    copies: np.ndarray  # of those pages, each followed by its values
    asked: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    mixed: np.ndarray
    sums: np.ndarray


@kernel()
def _score(
    scores: np.ndarray, asked: np.ndarray, words: np.ndarray, pages: np.ndarray, ahead: int
) -> None:
    """Multiply the queries by the keys in `pages`, and prefetch from `ahead` past each page."""
    (count, lines), width = asked.shape, scores.shape[1]
    for first in range(0, len(pages), _PAGES):
        page = pages[first]
        _tile(
            count,
            (scores, first * BLOCK_TOKENS, width, count < 0),
            (asked, 0, 1, lines),
            (words, page, BLOCK_TOKENS, pages[min(first + 1, len(pages) - 1)] - page),
            lines,
            (page + ahead, BLOCK_TOKENS * words.itemsize),
            (),
        )


@kernel()
def _mix(
    mixed: np.ndarray,
    weights: np.ndarray,
    words: np.ndarray,
    pages: np.ndarray,
    tokens: int,
    values: int,
) -> None:
    """Multiply the weights by the values, which lie `values` past the keys in `pages`.

    The pages after those, which have the next head's keys, are prefetched.
    """
    (count, size), step = mixed.shape, 2 if holds(words, np.uint32) else 1
    page_lines = BLOCK_TOKENS // step
    for column in range(0, size, PANEL_COLUMNS):
        _tile(
            count,
            (mixed, column, mixed.strides[0] // mixed.itemsize, count < 0),
            (weights, 0, 1, weights.shape[1]),
            (words, values + column, size, BLOCK_TOKENS * (column + BLOCK_TOKENS < size)),
            -(-tokens // step),
            (page_lines * size + column, size * words.itemsize),
            (pages, page_lines),
        )


@kernel(inline="always")
def _weigh(
    scores: np.ndarray, visible: int, tree_mask: int, scale: Any, pairs: bool, out: np.ndarray
) -> Any:
    """Turn one query's scores into unnormalised weights, 0 past `visible`, and return their sum.

    With `pairs`, they are rounded to bf16 and also written to `out`.
    """
    back = 0
    while tree_mask and back < visible - 1:
        if tree_mask & 1:
            scores[visible - 2 - back] = -np.inf
        tree_mask, back = tree_mask >> 1, back + 1
    for index in range(visible, len(scores)):
        scores[index] = -np.inf
    top, total, bits = largest(scores), 0, scores.view(np.int32)
    for index in range(len(scores)):
        weight = exp((scores[index] - top) * scale)
        if pairs:
            weight = np.int32(np.float32(weight).view(np.int32) + 0x8000 & -65536).view(np.float32)
        scores[index] = weight
        # Integers have the same sum in any order, so a tree's row gets the bits of a chain's.
        total += int(np.int32((weight if weight < 1 else np.float32(1)) * _SUM_UNIT))
    for index in range(len(scores) // 2 if pairs else 0):
        out[index] = bits[2 * index] | bits[2 * index + 1] >> 16 & 0xFFFF
    return np.float32(total) / _SUM_UNIT if np.isfinite(top) else np.float32(np.nan)


@kernel()
def _copy_pages(cache: np.ndarray, pages: np.ndarray, page_words: int, out: np.ndarray) -> None:
    """Copy each page of keys, followed by its values, and point `pages` at the copies."""
    words = as_words(cache.reshape(-1))
    for index in range(len(pages)):
        for half in range(2):
            offset = half * cache.shape[3] * page_words
            later = pages[min(index + _PAGES_AHEAD, len(pages) - 1)] + offset
            prefetch_page(cache, later // page_words)
            source, copy = words[pages[index] + offset :], out[(2 * index + half) * page_words :]
            for word in range(page_words):
                copy[word] = source[word]
        pages[index] = 2 * index * page_words


@kernel(inline="always")
def _attend_tile(
    out: np.ndarray,
    queries: np.ndarray,
    words: np.ndarray,
    values: int,
    tree_mask: np.ndarray,
    scratch: _Scratch,
    place: tuple[int, int, int, int, int],
) -> None:
    """Do one tile of an entry's queries, which are numbered by row and then within their group.

    `place` has the tile's first query and their count, the KV head, the queries in its group, and
    the tokens before the entry's rows. The three arrays of rows start at the entry's first.
    """
    first, count, kv_head, group, earlier = place
    pages, _, asked, scores, weights, mixed, sums = scratch
    seen, size = earlier + (first + count - 1) // group + 1, mixed.shape[1]
    pages, scale = pages[: -(-seen // BLOCK_TOKENS)], np.float32(1 / np.sqrt(size))
    for lane in range(count):
        row, member = divmod(first + lane, group)
        query, line = row_of(queries, row)[(kv_head * group + member) * size :], row_of(asked, lane)
        halves = line.view(np.int16)
        for index in range(size):
            if holds(words, np.uint32):
                halves[index] = to_bf16(query[index])
            else:
                line[index] = query[index]
    _score(scores, asked[:count], words, pages, values)
    for lane in range(count):
        row, line = (first + lane) // group, row_of(scores, lane)[: len(pages) * BLOCK_TOKENS]
        sums[lane] = _weigh(
            line,
            earlier + row + 1,
            tree_mask[row],
            scale,
            holds(words, np.uint32),
            row_of(weights, lane),
        )
    _mix(mixed[:count], weights, words, pages, seen, values)
    for lane in range(count):
        row, member = divmod(first + lane, group)
        line, total = row_of(out, row)[(kv_head * group + member) * size :], row_of(mixed, lane)
        for index in range(size):
            line[index] = total[index] / sums[lane]


@kernel()
def _attend_share(
    team: Team,
    out: np.ndarray,
    queries: np.ndarray,
    cache: np.ndarray,
    layer: int,
    batch: Batch,
    memory: _Scratch,
) -> None:
    _, _, _, starts, context, tables, tree_mask, _ = batch
    (kv_heads, _, size), stored, scratch = (
        cache.shape[3:],
        as_words(cache.reshape(-1)),
        borrow(memory),
    )
    group, page_words = queries.shape[1] // size // kv_heads, BLOCK_TOKENS * scratch.asked.shape[1]
    for entry in range(len(context)):
        start, rows = starts[entry], starts[entry + 1] - starts[entry]
        pages, tiles = (
            scratch.pages[: -(-context[entry] // BLOCK_TOKENS)],
            -(-rows * group // PANEL_ROWS),
        )
        words, values = (
            (scratch.copies, page_words) if tiles > 1 else (stored, kv_heads * page_words)
        )
        previous = -2
        for kv_head in range(kv_heads):
            for tile in range(tiles):
                # Unless the heads can be shared out evenly, the threads also take turns.
                turn = entry + tile if kv_heads % team.threads else 0
                if (kv_head * team.threads // kv_heads + turn) % team.threads != team.thread:
                    continue
                if previous != kv_head:
                    for block in range(len(pages)):
                        page = key_page(cache, tables[entry, block], layer, kv_head)
                        pages[block] = page * page_words
                        if previous != kv_head - 1 and block < _FIRST_PAGES:
                            prefetch_page(cache, page)
                    if previous < 0:
                        wait(team, pages[:0])
                    if tiles > 1:
                        _copy_pages(cache, pages, page_words, scratch.copies)
                    previous = kv_head
                first = tile * rows * group // tiles
                count = (tile + 1) * rows * group // tiles - first
                place = first, count, kv_head, group, context[entry] - rows
                _attend_tile(
                    out[start:], queries[start:], words, values, tree_mask[start:], scratch, place
                )
    for row in range(starts[-1], 0 if team.thread else len(out)):
        wait(team, scratch.pages[:0])
        row_of(out, row)[:] = 0


@team_kernel
def attention(
    team: Team, queries: np.ndarray, cache: np.ndarray, layer: int, batch: Batch
) -> np.ndarray:
    """Attend with `queries` [rows, heads * size]."""
    (kv_heads, _, size), step = cache.shape[3:], 2 if paired(cache) else 1
    width = (
        -(-batch.context.max() // PANEL_COLUMNS) | 1
    ) * PANEL_COLUMNS  # odd, for the cache's sets
    longest = (batch.starts[1:] - batch.starts[:-1]).max()
    copied = longest * queries.shape[1] > PANEL_ROWS * kv_heads * size
    scores = aligned(PANEL_ROWS * width, np.float32).reshape(PANEL_ROWS, width)
    scratch = _Scratch(
        np.empty(width // BLOCK_TOKENS, np.int64),
        as_words(aligned(2 * width * size * copied, cache.dtype)),
        np.empty((PANEL_ROWS, size // step), np.float32),
        scores,
        np.empty((PANEL_ROWS, width // 2), np.int32) if paired(cache) else scores.view(np.int32),
        np.empty((PANEL_ROWS, size + BLOCK_TOKENS), np.float32)[:, :size],
        np.empty(PANEL_ROWS, np.float32),
    )
    out = output(team, *queries.shape)
    _attend_share(team, out, queries, cache, layer, batch, scratch)
    finish(team)
    return out
