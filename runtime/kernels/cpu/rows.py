"""These kernels treat each row by itself: normalisation, RoPE and the gated activation."""

import numpy as np
from numba import njit

from runtime.kernels.cpu.scalars import exp, inverse_rms, narrow
from runtime.limits import BLOCK_TOKENS


@njit(cache=True, nogil=True)
def _normalise(source: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    scale = inverse_rms(source, eps)
    for index in range(len(source)):
        out[index] = source[index] * scale * weight[index]


@njit(cache=True, nogil=True)
def add_rms_norm(
    residual: np.ndarray, update: np.ndarray, weight: np.ndarray, eps: float
) -> np.ndarray:
    """Add `update` and normalise. Where there is nothing to add, `update` has no rows."""
    out = np.empty(residual.shape, np.float32)
    for row in range(len(residual)):
        line = residual[row]
        if len(update):
            change = update[row]
            for index in range(len(line)):
                line[index] += change[index]
        _normalise(line, weight, eps, out[row])
    return out


@njit(cache=True, nogil=True, error_model="numpy")
def gated(gate_up: np.ndarray) -> np.ndarray:
    width = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), width), np.float32)
    for row in range(len(out)):
        gate, up, line = gate_up[row, :width], gate_up[row, width:], out[row]
        for index in range(width):
            line[index] = gate[index] / (np.float32(1) + exp(-gate[index])) * up[index]
    return out


@njit(cache=True, nogil=True)
def rope_store(
    qkv: np.ndarray,
    rotation: np.ndarray,
    norms: np.ndarray,
    eps: float,
    cache: np.ndarray,
    layer: int,
    slot_mapping: np.ndarray,
) -> np.ndarray:
    """Rotate and store. Keys are [size, BLOCK_TOKENS], so a block is a panel for attention."""
    kv_heads, _, size = cache.shape[3:]
    heads, half = qkv.shape[1] // size - 2 * kv_heads, size // 2
    queries = np.empty((len(qkv), heads, size), np.float32)
    key = np.empty(size, np.float32)
    for row in range(len(qkv)):
        block, offset = divmod(slot_mapping[row], BLOCK_TOKENS)
        cos, sin = rotation[row, 0], rotation[row, 1]
        for head in range(heads + kv_heads):
            source = qkv[row, head * size : (head + 1) * size]
            if len(norms):
                _normalise(source, norms[int(head >= heads)], eps, source)
            out = queries[row, head] if head < heads else key
            low, high, out_high = source[:half], source[half:], out[half:]
            for index in range(half):
                out[index] = low[index] * cos[index] - high[index] * sin[index]
                out_high[index] = high[index] * cos[index] + low[index] * sin[index]
            if head >= heads and block >= 0:
                keys = cache[block, layer, 0, head - heads].ravel()[offset:]
                values = cache[block, layer, 1, head - heads, offset]
                value = qkv[row, (head + kv_heads) * size :]
                for index in range(size):
                    keys[index * BLOCK_TOKENS] = narrow(key[index], cache)
                for index in range(size):
                    values[index] = narrow(value[index], cache)
    return queries
