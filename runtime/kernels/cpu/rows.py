"""These kernels treat each row by itself: normalisation, RoPE and the gated activation."""

import numpy as np
from numba import prange

from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.scalars import exp, inverse_rms, narrow
from runtime.limits import BLOCK_TOKENS

_WORTH_THREADS = 32768  # values; below this, starting the threads costs more than they save


@kernel()
def _normalise(source: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    scale = inverse_rms(source, eps)
    for index in range(len(source)):
        out[index] = source[index] * scale * weight[index]


@kernel()
def _add_norm_row(
    residual: np.ndarray, update: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray
) -> None:
    for index in range(len(update)):
        residual[index] += update[index]
    _normalise(residual, weight, eps, out)


@kernel(threads=True)
def add_rms_norm(
    residual: np.ndarray, update: np.ndarray | None, weight: np.ndarray, eps: float
) -> np.ndarray:
    out = np.empty(residual.shape, np.float32)
    added = np.empty((len(out), 0), np.float32) if update is None else update
    if residual.size < _WORTH_THREADS:
        for row in range(len(out)):
            _add_norm_row(residual[row], added[row], weight, eps, out[row])
    else:
        for row in prange(len(out)):
            _add_norm_row(residual[row], added[row], weight, eps, out[row])
    return out


@kernel()
def _gate_row(gate_up: np.ndarray, out: np.ndarray) -> None:
    gate, up = gate_up[: len(out)], gate_up[len(out) :]
    for index in range(len(out)):
        out[index] = gate[index] / (np.float32(1) + exp(-gate[index])) * up[index]


@kernel(threads=True)
def gated(gate_up: np.ndarray) -> np.ndarray:
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
    if gate_up.size < _WORTH_THREADS:
        for row in range(len(out)):
            _gate_row(gate_up[row], out[row])
    else:
        for row in prange(len(out)):
            _gate_row(gate_up[row], out[row])
    return out


@kernel()
def _rope_head(
    qkv: np.ndarray,
    rotation: np.ndarray,
    cache: np.ndarray,
    layer: int,
    slot_mapping: np.ndarray,
    queries: np.ndarray,
    kv_head: int,
) -> None:
    """Do one KV head and its queries. `qkv` is [rows, heads of all three kinds, size]."""
    (rows, heads, size), kv_heads = queries.shape, cache.shape[3]
    group, half, key = heads // kv_heads, np.uint64(size // 2), np.empty(size, np.float32)
    flat, page = cache.reshape(-1), BLOCK_TOKENS * size
    for row in range(rows):
        for member in range(group + 1):
            head = kv_head * group + member if member < group else heads + kv_head
            for index in range(half):
                low, high = qkv[row, head, index], qkv[row, head, half + index]
                cos, sin = rotation[row, 0, index], rotation[row, 1, index]
                key[index], key[half + index] = low * cos - high * sin, high * cos + low * sin
            for index in range(size if member < group else 0):
                queries[row, head, index] = key[index]
        block, offset = divmod(slot_mapping[row], BLOCK_TOKENS)
        if block >= 0:
            at = ((block * cache.shape[1] + layer) * 2 * kv_heads + kv_head) * page
            keys, values = np.uint64(at + offset), np.uint64(at + kv_heads * page + offset * size)
            for index in range(np.uint64(size)):
                flat[values + index] = narrow(qkv[row, heads + kv_heads + kv_head, index], cache)
            for index in range(np.uint64(size)):
                flat[keys + index * np.uint64(BLOCK_TOKENS)] = narrow(key[index], cache)


@kernel(threads=True)
def rope_store(
    qkv: np.ndarray,
    rotation: np.ndarray,
    norms: np.ndarray | None,
    eps: float,
    cache: np.ndarray,
    layer: int,
    slot_mapping: np.ndarray,
) -> np.ndarray:
    """Rotate and store. A block's keys are [size, BLOCK_TOKENS], as attention multiplies them."""
    kv_heads, _, size = cache.shape[3:]
    split = qkv.reshape(len(qkv), -1, size)
    heads = split.shape[1] - 2 * kv_heads
    if norms is not None:
        for row in range(len(qkv)):
            for head in range(heads + kv_heads):
                _normalise(split[row, head], norms[int(head >= heads)], eps, split[row, head])
    queries = np.empty((len(qkv), heads, size), np.float32)
    if qkv.size < _WORTH_THREADS:
        for head in range(kv_heads):
            _rope_head(split, rotation, cache, layer, slot_mapping, queries, head)
    else:
        for each in prange(kv_heads):
            _rope_head(split, rotation, cache, layer, slot_mapping, queries, np.int64(each))
    return queries


@kernel(threads=True)
def move(cache: np.ndarray, sources: np.ndarray, destinations: np.ndarray) -> None:
    """Copy KV from slot to slot, in order. No slot may be read after it has been written."""
    blocks, layers, _, kv_heads, _, size = cache.shape
    keys = cache.reshape(blocks, layers, 2, kv_heads, size, BLOCK_TOKENS)
    for layer in prange(layers):
        for index in range(len(sources)):
            block, offset = divmod(sources[index], BLOCK_TOKENS)
            to_block, to_offset = divmod(destinations[index], BLOCK_TOKENS)
            for head in range(kv_heads if sources[index] != destinations[index] else 0):
                for i in range(size):
                    keys[to_block, layer, 0, head, i, to_offset] = keys[
                        block, layer, 0, head, i, offset
                    ]
                for i in range(size):
                    cache[to_block, layer, 1, head, to_offset, i] = cache[
                        block, layer, 1, head, offset, i
                    ]
