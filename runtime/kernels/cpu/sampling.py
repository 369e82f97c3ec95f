"""These filters and Gumbel picks skip the tokens that cannot matter."""

from typing import Any

import numpy as np

from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.scalars import exp, largest, total
from runtime.kernels.noise import ALMOST_ONE, MULTIPLIERS, TOKEN_OFFSET
from runtime.step import NAN_TOKEN

_F32 = np.float32
_LONG_SHOT = 7.0  # noise stays below this unless the uniform is below e**-7


@kernel(inline="always")
def _mix(value: Any) -> Any:
    value = (value ^ (value >> 16)) * MULTIPLIERS[0] & 0xFFFFFFFF
    value = (value ^ (value >> 15)) * MULTIPLIERS[1] & 0xFFFFFFFF
    return value ^ (value >> 15)


@kernel()
def pick(
    logits: np.ndarray,
    temperature: np.ndarray,
    cutoff: np.ndarray,
    seeds: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    picks = np.full(len(logits), NAN_TOKEN, np.int32)
    for row in range(len(logits)):
        line, heat = logits[row], temperature[row]
        top = largest(line)
        if not np.isfinite(top) or np.isnan(total(line)):
            continue
        key = _mix(seeds[row] ^ _mix(np.int64(positions[row])))
        floor, best = cutoff[row] if heat else top, _F32(-np.inf)
        for token in range(len(line)):
            score = line[token]
            if score < floor:
                continue
            if heat:
                bits = _mix(key ^ _mix(token + TOKEN_OFFSET))
                if score + heat * _LONG_SHOT < best and bits > 2**32 * np.exp(-_LONG_SHOT):
                    continue
                uniform = min((_F32(bits) + _F32(0.5)) * _F32(2.0**-32), _F32(ALMOST_ONE))
                score += heat * -np.log(-np.log1p(-uniform))
            if score > best:
                best, picks[row] = score, token
    return picks


@kernel()
def _weights(line: np.ndarray, top: Any, temperature: Any) -> np.ndarray:
    weights = np.empty(len(line), np.float32)
    for token in range(len(line)):
        weights[token] = exp((line[token] - top) / temperature)
    return weights


def cutoff(line: np.ndarray, temperature: float, top_k: float, top_p: float, min_p: float) -> float:
    """Return one row's cutoff. Only the tokens that could be in the nucleus are sorted."""
    top = largest(line)
    if not temperature or not np.isfinite(top):
        return top
    if 0 < top_k < len(line):
        line = line[line >= np.partition(line, -int(top_k))[-int(top_k)]]
    weights = _weights(line, top, _F32(temperature))
    if min_p:
        line, weights = line[weights >= min_p], weights[weights >= min_p]
    if top_p >= 1:
        return line.min()
    mass = weights.sum()
    # Tokens lighter than this weigh less than 1 - top_p all together.
    ordered = np.sort(line[~(weights < (1 - top_p) * mass / len(line))])[::-1].copy()
    reached = _weights(ordered, top, _F32(temperature)).cumsum(dtype=np.float64)
    return ordered[min(np.searchsorted(reached, top_p * mass), len(ordered) - 1)]
