"""This is paged attention over a ragged batch.

A head's keys and values are gathered from their blocks into panels, which stay in the cache
while each tile of queries passes over them. Where the bf16 dot product is used, the queries and the
attention weights are rounded to bf16, as FlashAttention's are.
"""

from typing import Any

import numpy as np
from numba import prange

from runtime.kernels.cpu.gather import BLOCKS_AHEAD, gather_keys, gather_values, panel_type
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.processor import PANEL_COLUMNS, PANEL_ROWS
from runtime.kernels.cpu.scalars import aligned, exp, holds, largest, to_bf16
from runtime.kernels.cpu.tile import tile_product
from runtime.limits import BLOCK_TOKENS

_tile = tile_product(PANEL_ROWS, PANEL_COLUMNS)
_SUM_UNIT = np.float32(2**30)


@kernel()
def _score(
    scores: np.ndarray, asked: np.ndarray, keys: np.ndarray, pages: np.ndarray, panels: int
) -> None:
    """Multiply the queries by the panels of keys that start at `pages`."""
    (count, size), width = asked.shape, scores.shape[1]
    for panel in range(panels):
        _tile(
            count,
            (scores, panel * PANEL_COLUMNS, width, count < 0),
            (asked, 0, 1, size),
            (keys, pages[panel], PANEL_COLUMNS),
            size // 2 if holds(keys, np.uint32) else size,
            (pages[panel + 2], PANEL_COLUMNS * keys.itemsize),
        )


@kernel()
def _mix(
    mixed: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    pages: np.ndarray,
    lines: int,
    layout: tuple[int, int, int],
) -> None:
    """Multiply the weights by `lines` of values.

    `layout` has the lines in a page, and the distances from line to line and from panel to panel.
    """
    (count, wide), (page_lines, line_stride, panel_stride) = mixed.shape, layout
    for page in range(-(-lines // page_lines)):
        for panel in range(wide // PANEL_COLUMNS):
            ahead = pages[page + 2] + panel * PANEL_COLUMNS * page_lines
            _tile(
                count,
                (mixed, panel * PANEL_COLUMNS, wide, page > 0),
                (weights, page * page_lines, 1, weights.shape[1]),
                (values, pages[page] + panel * panel_stride, line_stride),
                min(page_lines, lines - page * page_lines),
                (ahead, PANEL_COLUMNS * values.itemsize if page_lines < lines else 0),
            )


@kernel()
def _weigh(scores: np.ndarray, visible: int, tree_mask: int, scale: Any, pairs: bool) -> Any:
    """Turn one query's scores into unnormalised weights, 0 past `visible`, and return their sum."""
    back = 0
    while tree_mask and back < visible - 1:
        if tree_mask & 1:
            scores[visible - 2 - back] = -np.inf
        tree_mask, back = tree_mask >> 1, back + 1
    top, total = largest(scores[:visible]), 0
    for index in range(visible, len(scores)):
        scores[index] = -np.inf
    for index in range(len(scores)):
        weight = exp((scores[index] - top) * scale)
        if pairs:
            weight = np.int32(np.float32(weight).view(np.int32) + 0x8000 & -65536).view(np.float32)
        scores[index] = weight
    # Integers have the same sum in any order, so a tree's row gets the bits of a chain's.
    for index in range(len(scores)):
        weight = scores[index]
        total += int(np.int32((weight if weight < 1 else np.float32(1)) * _SUM_UNIT))
    return np.float32(total) / _SUM_UNIT if np.isfinite(top) else np.float32(np.nan)


@kernel()
def _attend_share(
    out: np.ndarray,
    queries: np.ndarray,
    cache: np.ndarray,
    layer: int,
    starts: np.ndarray,
    context: np.ndarray,
    tables: np.ndarray,
    tree_mask: np.ndarray,
    like: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    """Do one thread's tiles, with panels of `like`'s type. A tile's queries share a KV head."""
    _, layers, _, kv_heads, _, size = cache.shape
    group, page, flat = queries.shape[1] // kv_heads, BLOCK_TOKENS * size, cache.reshape(-1)
    pairs = holds(like, np.uint32)
    step, scale = 2 if pairs else 1, np.float32(1 / np.sqrt(size))
    wide = -(-size // PANEL_COLUMNS) * PANEL_COLUMNS
    width = (-(-context.max() // PANEL_COLUMNS) | 1) * PANEL_COLUMNS  # odd, for the cache's sets
    keys = aligned(width * size // step, like.dtype)
    values = aligned(width * wide // step, like.dtype)
    if wide > size:  # The unused columns are multiplied too, and denormal values would be slow.
        values[:] = 0
    scores = aligned(PANEL_ROWS * width, np.float32).reshape(PANEL_ROWS, width)
    asked = np.empty((PANEL_ROWS, size), np.float32)
    mixed = np.empty((PANEL_ROWS, wide), np.float32)
    weights = np.empty((PANEL_ROWS, width), np.int32) if pairs else scores.view(np.int32)
    halves, bits = asked.view(np.int16), scores.view(np.int32)
    sums, turn = np.empty(PANEL_ROWS, np.float32), 0
    stored = flat.view(like.dtype)
    panel_starts = np.arange(width // PANEL_COLUMNS + 2) * (PANEL_COLUMNS * size // step)
    whole_heads = kv_heads % threads == 0  # Otherwise the threads take turns at tiles.
    for entry in range(len(context)):
        start, rows = starts[entry], starts[entry + 1] - starts[entry]
        earlier, blocks = context[entry] - rows, -(-context[entry] // BLOCK_TOKENS)
        key_pages = np.empty(blocks + BLOCKS_AHEAD, np.int64)
        value_pages = np.empty_like(key_pages)
        tile_rows = -(-rows * group // max(-(-rows * group // PANEL_ROWS), 1))
        # Where a block's keys already are a panel, a single tile gains nothing by a copy.
        in_place = PANEL_COLUMNS == BLOCK_TOKENS and rows * group <= PANEL_ROWS
        lines = -(-context[entry] // step)
        for kv_head in range(kv_heads if rows else 0):
            gathered = False
            for first in range(0, rows * group, tile_rows):
                turn += 1
                if (kv_head * threads // kv_heads if whole_heads else turn % threads) != thread:
                    continue
                if not gathered:
                    for index in range(blocks + BLOCKS_AHEAD):  # The last are what is read next.
                        following, block = divmod(index, blocks)
                        head = (tables[entry, block] * layers + layer) * 2 * kv_heads + kv_head
                        key_pages[index] = (head + following * kv_heads) * page
                        value_pages[index] = (head + (1 if following else kv_heads)) * page
                    if not in_place:
                        gather_keys(keys, flat, key_pages, size)
                        gather_values(values, flat, value_pages, size, context[entry])
                    gathered = True
                count = min(tile_rows, rows * group - first)
                seen = earlier + (first + count - 1) // group + 1
                panels = -(-seen // PANEL_COLUMNS)
                for lane in range(count):
                    row, member = divmod(first + lane, group)
                    query = queries[start + row, kv_head * group + member]
                    for index in range(size):
                        if pairs:
                            halves[lane, index] = to_bf16(query[index])
                        else:
                            asked[lane, index] = query[index]
                if in_place:
                    _score(scores, asked[:count], stored, key_pages, panels)
                else:
                    _score(scores, asked[:count], keys, panel_starts, panels)
                for lane in range(count):
                    row, line = (first + lane) // group, scores[lane][: panels * PANEL_COLUMNS]
                    sums[lane] = _weigh(
                        line, earlier + row + 1, tree_mask[start + row], scale, pairs
                    )
                    for index in range(len(line) // 2 if pairs else 0):
                        later = bits[lane, 2 * index + 1] >> 16 & 0xFFFF
                        weights[lane, index] = bits[lane, 2 * index] | later
                if in_place:
                    layout = BLOCK_TOKENS, size, PANEL_COLUMNS
                    _mix(mixed[:count], weights, stored, value_pages, seen, layout)
                else:
                    layout = lines, PANEL_COLUMNS, lines * PANEL_COLUMNS
                    _mix(mixed[:count], weights, values, panel_starts, -(-seen // step), layout)
                for lane in range(count):
                    row, member = divmod(first + lane, group)
                    line = out[start + row][(kv_head * group + member) * size :]
                    for index in range(size):
                        line[index] = mixed[lane, index] / sums[lane]


@kernel(threads=True)
def attend(
    queries: np.ndarray,
    cache: np.ndarray,
    layer: int,
    starts: np.ndarray,
    context: np.ndarray,
    tables: np.ndarray,
    tree_mask: np.ndarray,
    threads: int,
) -> np.ndarray:
    rows, heads, size = queries.shape
    out = np.empty((rows, heads * size), np.float32)
    out[starts[-1] :] = 0
    like = panel_type(cache)
    for part in prange(threads):
        thread = np.int64(part)
        _attend_share(
            out, queries, cache, layer, starts, context, tables, tree_mask, like, thread, threads
        )
    return out
