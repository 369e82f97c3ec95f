"""Paired comparison of configs that ran the same rounds.

A table is [configs, rounds, loads, 2]. Its last axis holds two sums whose ratio is the objective,
turned so that higher is better.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from tuner.result import Interval

MIN_ROUNDS = 3
# Configs this close, and not told apart by their interval, count as tied.
TIE = 0.03

_RESAMPLES = 2000
_FLOOR = 1e-3  # keeps the logarithm finite where no request met the SLO


def _log_merit(sums: np.ndarray) -> np.ndarray:
    """Of sums over rounds, [..., loads, 2]: the log of the geometric mean over loads."""
    logs = np.log(np.maximum(sums, _FLOOR))
    return (logs[..., 0] - logs[..., 1]).mean(-1)


def drift(launches: np.ndarray) -> float:
    """How far, as a logarithm, one config's launches lie from their middle. Rounds within a launch
    cannot show that, and another config's single launch may be off by as much."""
    return float(np.ptp(_log_merit(launches.sum(1))) / 2)


def speedup(
    ours: np.ndarray, theirs: np.ndarray, confidence: float = 0.95, drift: float = 0
) -> Interval:
    """Rounds are resampled in pairs. With so few, the bootstrap's own percentiles are too narrow,
    so its standard error goes into a t interval."""
    rounds = len(ours)
    centre = float(_log_merit(ours.sum(0)) - _log_merit(theirs.sum(0)))
    if rounds < MIN_ROUNDS:
        return Interval(value=np.exp(centre))
    draws = np.random.default_rng(0).multinomial(rounds, [1 / rounds] * rounds, _RESAMPLES)
    resampled = _log_merit(np.tensordot(draws, ours, 1)) - _log_merit(
        np.tensordot(draws, theirs, 1)
    )
    error = np.hypot(resampled.std() * np.sqrt(rounds / (rounds - 1)), drift)
    reach = min(scipy.stats.t.ppf((1 + confidence) / 2, rounds - 1) * error, 50)
    return Interval(value=np.exp(centre), low=np.exp(centre - reach), high=np.exp(centre + reach))


def separated(interval: Interval) -> bool:
    low, high = interval.low, interval.high
    return low is not None and high is not None and (low > 1 or high < 1)


def pick(table: np.ndarray, simplest_first: Sequence[int]) -> int:
    """The best of the configs named, or a simpler one that ties with it."""
    merits = _log_merit(table.sum(1))
    leader = max(simplest_first, key=lambda config: merits[config])
    return next(
        config
        for config in simplest_first
        if merits[leader] - merits[config] < TIE
        and (config == leader or not separated(speedup(table[leader], table[config])))
    )


def held_out(table: np.ndarray, simplest_first: Sequence[int]) -> np.ndarray:
    """Each round as run by the config that the *other* rounds would pick. No round then both
    chooses the winner and vouches for it, which removes the winner's curse."""
    rounds = table.shape[1]
    if rounds == 1:
        return table[pick(table, simplest_first)]
    picks = [pick(np.delete(table, index, 1), simplest_first) for index in range(rounds)]
    return table[picks, range(rounds)]
