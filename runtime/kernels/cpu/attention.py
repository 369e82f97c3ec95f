"""This is paged attention over a ragged batch."""

import numpy as np
from numba import njit, prange

from runtime.kernels.cpu.scalars import exp, largest, only_prange, total
from runtime.kernels.cpu.tile import PANEL_ROWS, tile_product
from runtime.limits import BLOCK_TOKENS

_tile = tile_product(PANEL_ROWS, BLOCK_TOKENS)


@njit(cache=True, nogil=True)
def _weigh(scores: np.ndarray, visible: int, tree_mask: int) -> float:
    """Turn one query's scores into unnormalised weights, 0 past `visible`, and return their sum."""
    back, mask = 0, tree_mask
    while tree_mask and back < visible - 1:
        if tree_mask & 1:
            scores[visible - 2 - back] = -np.inf
        tree_mask, back = tree_mask >> 1, back + 1
    seen = scores[:visible]
    top = largest(seen)
    for index in range(len(seen)):
        seen[index] = exp(seen[index] - top)
    for index in range(visible, len(scores)):
        scores[index] = 0
    if not mask:
        return total(seen)
    # Summed without the hidden keys, a tree's row gets the very bits that it would in a chain.
    packed, count = np.empty_like(seen), 0
    for index in range(visible):
        back = visible - 2 - index
        if not (0 <= back < 63 and mask >> back & 1):
            packed[count] = seen[index]
            count += 1
    return total(packed[:count])


@njit(cache=True, nogil=True, error_model="numpy")
def _attend_share(
    out: np.ndarray,
    queries: np.ndarray,
    cache: np.ndarray,
    layer: int,
    starts: np.ndarray,
    context: np.ndarray,
    tables: np.ndarray,
    tree_mask: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    """Do one thread's tiles. A tile holds queries that share an entry and a KV head."""
    _, layers, _, kv_heads, _, size = cache.shape
    group, page = queries.shape[1] // kv_heads, BLOCK_TOKENS * size
    block_stride = layers * 2 * kv_heads * page
    line_bytes = BLOCK_TOKENS * cache.itemsize
    scale = np.float32(1 / np.sqrt(size))
    width = (tables.shape[1] | 1) * BLOCK_TOKENS  # odd, to spread the rows over the cache's sets
    scores = np.empty((PANEL_ROWS, width), np.float32)
    asked, mixed = (
        np.empty((PANEL_ROWS, size), np.float32),
        np.empty((PANEL_ROWS, size), np.float32),
    )
    sums = np.empty(PANEL_ROWS, np.float32)
    turn = 0
    for entry in range(len(context)):
        start, table = starts[entry], tables[entry]
        rows = starts[entry + 1] - start
        earlier = context[entry] - rows
        for kv_head in range(kv_heads):
            keys_at = (layer * 2 * kv_heads + kv_head) * page
            values_at = keys_at + kv_heads * page
            for first in range(0, rows * group, PANEL_ROWS):
                turn += 1
                if turn % threads != thread:
                    continue
                count = min(PANEL_ROWS, rows * group - first)
                keys = earlier + (first + count - 1) // group + 1
                blocks = -(-keys // BLOCK_TOKENS)
                for lane in range(count):
                    row, member = divmod(first + lane, group)
                    query, line = queries[start + row, kv_head * group + member], scores[lane]
                    for index in range(size):
                        asked[lane, index], mixed[lane, index] = query[index] * scale, 0
                    for index in range(blocks * BLOCK_TOKENS):
                        line[index] = 0
                for block in range(blocks):
                    here = table[block] * block_stride
                    ahead = table[min(block + 2, blocks - 1)] * block_stride + keys_at
                    _tile(
                        count,
                        (scores, block * BLOCK_TOKENS, width),
                        (asked, 0, 1, size),
                        (cache, here + keys_at, BLOCK_TOKENS),
                        size,
                        (ahead if block + 2 < blocks else here + values_at, line_bytes),
                    )
                for lane in range(count):
                    row = (first + lane) // group
                    sums[lane] = _weigh(
                        scores[lane, :keys], earlier + row + 1, tree_mask[start + row]
                    )
                for block in range(blocks):
                    ahead = table[min(block + 2, blocks - 1)] * block_stride + values_at
                    for column in range(0, size, BLOCK_TOKENS):
                        _tile(
                            count,
                            (mixed, column, size),
                            (scores, block * BLOCK_TOKENS, 1, width),
                            (cache, table[block] * block_stride + values_at + column, size),
                            min(BLOCK_TOKENS, keys - block * BLOCK_TOKENS),
                            (ahead + column * BLOCK_TOKENS, line_bytes),
                        )
                for lane in range(count):
                    row, member = divmod(first + lane, group)
                    line = out[start + row, (kv_head * group + member) * size :]
                    for index in range(size):
                        line[index] = mixed[lane, index] / sums[lane]


@njit(cache=True, nogil=True, parallel=only_prange())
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
    out = np.zeros((rows, heads * size), np.float32)
    for part in prange(threads):
        thread = np.int64(part)
        _attend_share(
            out, queries, cache, layer, starts, context, tables, tree_mask, thread, threads
        )
    return out
