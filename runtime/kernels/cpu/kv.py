"""This module writes keys and values to the cache, laid out as attention multiplies them.

A page holds one head's keys or values for a block. Keys are [size, BLOCK_TOKENS] and values are
[BLOCK_TOKENS, size]. Where the bf16 dot product is used, each two lines of a page are interleaved.
That product adds the high half of a pair first, so among values that half has the earlier token.
"""

from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import overload

from runtime.kernels.cpu.arrays import CACHE_LINE, holds, prefetch, prefetch_all, row_of
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.processor import BF16_DOT
from runtime.kernels.cpu.rows import normalise
from runtime.kernels.cpu.scalars import narrow
from runtime.kernels.cpu.team import Team, even_share, finish, output, team_kernel, wait
from runtime.kernels.interface import Batch
from runtime.limits import BLOCK_TOKENS

_U64 = np.uint64


def as_words(values: np.ndarray) -> Any:
    """Return a flat array of the cache's type as the tile reads it, in numba code only."""


@overload(as_words, strict=False)
def _choose_words(values: Any) -> Any:
    if BF16_DOT and values.dtype == types.int16:
        return lambda values: values.view(np.uint32)
    return lambda values: values


@kernel(inline="always")
def paired(cache: np.ndarray) -> bool:
    return BF16_DOT and holds(cache, np.int16)


@kernel()
def key_page(cache: np.ndarray, block: int, layer: int, head: int) -> int:
    """Return the number of a page of keys. Its values' page is `kv_heads` further on."""
    return (block * cache.shape[1] + layer) * 2 * cache.shape[3] + head


@kernel()
def prefetch_page(cache: np.ndarray, page: int) -> None:
    size = BLOCK_TOKENS * cache.shape[5]
    for index in range(page * size, (page + 1) * size, CACHE_LINE // cache.itemsize):
        prefetch(cache, index)


@kernel(inline="always")
def _places(cache: np.ndarray, slot: int, layer: int, head: int) -> tuple[Any, Any]:
    """Return where a slot's key starts, in words, and where its value starts, in elements."""
    (block, token), size = divmod(slot, BLOCK_TOKENS), cache.shape[5]
    keys = key_page(cache, block, layer, head) * BLOCK_TOKENS * size
    values = keys + cache.shape[3] * BLOCK_TOKENS * size
    if paired(cache):
        return _U64(keys // 2 + token), _U64(values + token // 2 * 2 * size + 1 - token % 2)
    return _U64(keys + token), _U64(values + token * size)


@kernel()
def _store(
    cache: np.ndarray, slot: int, layer: int, head: int, key: np.ndarray, value: np.ndarray
) -> None:
    """Store a `key` that already has the cache's type, and a `value` in fp32."""
    flat, (keys, values) = cache.reshape(-1), _places(cache, slot, layer, head)
    words, key_words = as_words(flat), as_words(key)
    for index in range(_U64(len(key_words))):
        words[keys + index * _U64(BLOCK_TOKENS)] = key_words[index]
    if not paired(cache):
        for index in range(_U64(len(value))):
            flat[values + index] = narrow(value[index], cache)
        return
    # A pair's first token clears its second, which is multiplied by 0 and so must not be NaN.
    pairs, shift, kept = flat.view(np.uint32), 0 if slot % 2 else 16, -65536 if slot % 2 else 0
    for index in range(_U64(len(value))):
        at = values // _U64(2) + index
        pairs[at] = pairs[at] & kept | (np.int32(narrow(value[index], cache)) & 0xFFFF) << shift


@kernel()
def _rotate(head: np.ndarray, rotation: np.ndarray, out: np.ndarray) -> None:
    half = _U64(len(head) // 2)
    for index in range(half):
        low, high = head[index], head[half + index]
        cos, sin = rotation[0, index], rotation[1, index]
        out[index] = narrow(low * cos - high * sin, out)
        out[half + index] = narrow(high * cos + low * sin, out)


@kernel()
def _prefetch_slots(cache: np.ndarray, slots: np.ndarray, layer: int, head: int) -> None:
    last = -1
    for slot in slots:
        if slot >= 0 and slot // BLOCK_TOKENS != last:
            last = slot // BLOCK_TOKENS
            prefetch_page(cache, key_page(cache, last, layer, head))
            prefetch_page(cache, key_page(cache, last, layer, head) + cache.shape[3])


@team_kernel
def rope_store(
    team: Team,
    qkv: np.ndarray,
    rotation: np.ndarray,
    norms: np.ndarray | None,
    eps: float,
    cache: np.ndarray,
    layer: int,
    batch: Batch,
) -> np.ndarray:
    """Rotate and store, and return the queries as [rows, heads * size]."""
    (kv_heads, _, size), slots = cache.shape[3:], batch.slot_mapping
    heads = qkv.shape[1] // size - 2 * kv_heads
    group, key = heads // kv_heads, np.empty(size, cache.dtype)
    queries, (first, last) = output(team, len(qkv), heads * size), even_share(team, kv_heads)
    for low in range(0, len(qkv), BLOCK_TOKENS):
        for kv_head in range(first, last):
            if kv_head == first:
                _prefetch_slots(cache, slots[low : low + BLOCK_TOKENS], layer, first)
                wait(team, key[:0])
            if kv_head + 1 < last:
                _prefetch_slots(cache, slots[low : low + BLOCK_TOKENS], layer, kv_head + 1)
            for row in range(low, min(low + BLOCK_TOKENS, len(qkv))):
                line = row_of(qkv, row)
                for member in range(group + 1):
                    head = kv_head * group + member if member < group else heads + kv_head
                    own = slice(head * size, (head + 1) * size)
                    prefetch_all(line[own.stop :][:size])
                    if norms is not None:
                        normalise(line[own], row_of(norms, member // group), eps, line[own])
                    if member < group:
                        _rotate(line[own], rotation[row], row_of(queries, row)[own])
                    else:
                        _rotate(line[own], rotation[row], key)
                value = line[(heads + kv_heads + kv_head) * size :]
                prefetch_all(value[size : 2 * size])
                if slots[row] >= 0:
                    _store(cache, slots[row], layer, kv_head, key, value[:size])
    finish(team)
    return queries


@kernel(threads=True)
def move(cache: np.ndarray, sources: np.ndarray, destinations: np.ndarray) -> None:
    """Copy KV from slot to slot, in order. No slot may be read after it has been written."""
    for layer in prange(cache.shape[1]):
        _move_layer(cache, np.int64(layer), sources, destinations)


@kernel()
def _move_layer(
    cache: np.ndarray, layer: int, sources: np.ndarray, destinations: np.ndarray
) -> None:
    flat, size, step = cache.reshape(-1), cache.shape[5], 2 if paired(cache) else 1
    words = as_words(flat)
    for head in range(cache.shape[3]):
        for source, destination in zip(sources, destinations):  # noqa: B905 (numba has no `strict`)
            if source != destination:
                keys, values = _places(cache, source, layer, head)
                to_keys, to_values = _places(cache, destination, layer, head)
                for index in range(0, size // step * BLOCK_TOKENS, BLOCK_TOKENS):
                    words[to_keys + _U64(index)] = words[keys + _U64(index)]
                for index in range(0, size * step, step):
                    flat[to_values + _U64(index)] = flat[values + _U64(index)]
