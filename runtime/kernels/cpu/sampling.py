"""These filters and Gumbel picks skip the tokens that cannot matter."""

from typing import Any

import numpy as np

from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.scalars import exp, largest, log, total
from runtime.kernels.noise import ALMOST_ONE, MULTIPLIERS, TOKEN_OFFSET
from runtime.proposers.branching import CONFIDENCE_TEMPERATURE, NO_CONFIDENCE, OPTIONS
from runtime.step import NAN_TOKEN

_F32 = np.float32
_U32 = np.uint32
_NOISE_ERROR = 1e-3  # far above that of `_rough_scores`
_STRETCH = 256


@kernel(inline="always")
def _mix(value: Any) -> Any:
    value = _U32(_U32(_U32(value) ^ _U32(value) >> _U32(16)) * _U32(MULTIPLIERS[0]))
    value = _U32(_U32(value ^ value >> _U32(15)) * _U32(MULTIPLIERS[1]))
    return _U32(value ^ value >> _U32(15))


@kernel(inline="always")
def _uniform(key: Any, token: int) -> Any:
    bits = _mix(key ^ _mix(token + TOKEN_OFFSET))
    return min((_F32(bits) + _F32(0.5)) * _F32(2.0**-32), _F32(ALMOST_ONE))


@kernel()
def _rough_scores(line: np.ndarray, heat: Any, cutoff: Any, key: Any) -> np.ndarray:
    """Return the logits with their noise, from logarithms that are less exact but vectorise."""
    if not heat:
        return line
    scores = np.empty_like(line)
    for token in range(len(line)):
        uniform = _uniform(key, token)
        series = uniform * (_F32(1) + uniform * (_F32(1 / 2) + uniform * _F32(1 / 3)))
        waiting = series if uniform < _F32(0.02) else -log(_F32(1) - uniform)
        score = line[token] - heat * log(waiting)
        scores[token] = _F32(-np.inf) if line[token] < cutoff else score
    return scores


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
        if not np.isfinite(largest(line)) or np.isnan(total(line)):
            continue
        key = _mix(_U32(seeds[row]) ^ _mix(positions[row]))
        rough = _rough_scores(line, heat, cutoff[row], key)
        top, best = largest(rough), _F32(-np.inf)
        floor = top - (heat * _NOISE_ERROR + abs(top) * 1e-6)
        for first in range(0, len(line), _STRETCH):
            if largest(rough[first : first + _STRETCH]) < floor:
                continue
            for token in range(first, min(first + _STRETCH, len(line))):
                if rough[token] >= floor:
                    score = line[token] + heat * -np.log(-np.log1p(-_uniform(key, token)))
                    if score > best:
                        best, picks[row] = score, token
    return picks


@kernel()
def best_options(
    logits: np.ndarray,
    temperature: np.ndarray,
    cutoff: np.ndarray,
    seeds: np.ndarray,
    positions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    confidence = np.full((len(logits), OPTIONS), NO_CONFIDENCE, np.float32)
    tokens = np.empty((len(logits), OPTIONS), np.int32)
    for row in range(len(logits)):
        key = _mix(_U32(seeds[row]) ^ _mix(positions[row]))
        scores, best = _rough_scores(logits[row], temperature[row], cutoff[row], key), tokens[row]
        for first in range(0, len(scores), _STRETCH):
            if first and largest(scores[first : first + _STRETCH]) <= scores[best[-1]]:
                continue
            for token in range(first, min(first + _STRETCH, len(scores))):
                rank = min(token, OPTIONS)
                while rank and scores[token] > scores[best[rank - 1]]:
                    best[min(rank, OPTIONS - 1)], rank = best[rank - 1], rank - 1
                if rank < OPTIONS:
                    best[rank] = token
        top, heat = scores[best[0]], _F32(CONFIDENCE_TEMPERATURE)
        log_mass = np.log(total(_weights(scores, top, heat)))
        for rank in range(OPTIONS):
            value = (scores[best[rank]] - top) / heat - log_mass
            if value > NO_CONFIDENCE:
                confidence[row, rank] = value
    return confidence, tokens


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
