"""This module keeps the machine's changes of speed out of a comparison.

A run's slowness is its measured time over replay's time for the same requests. Prompts hardly move
it, so it shows how fast the machine was.
"""

from collections import defaultdict
from collections.abc import Callable
from statistics import median, median_low

import numpy as np

from tuner.measure.rounds import Round, rounds_of
from tuner.measure.traffic import Traffic
from tuner.workload.runs import Run

_SUSPECT = 1.5  # A run this much slower than its config's usual ones is measured again.
_SUSPECT_AT_FIRST = 2  # The same, where replay is all that there is to go by.
_RECOVERED = 1.25  # If it is then this much quicker, the first try was disturbed.
_OTHER_SPEED = 1.4

Runs = dict[int, list[Run]]  # For each finalist, a run for each load.


def busy_seconds(runs: list[Run]) -> float:
    """Return the time during which some request was under way."""
    total = 0.0
    for run in runs:
        until = -np.inf
        for request in sorted(run.served):
            total += max(request.finished - max(request.arrived, until), 0)
            until = max(until, request.finished)
    return max(total, 1e-9)


def slowness(traffic: Traffic, index: int, number: int, runs: list[Run]) -> float:
    return busy_seconds(runs) / busy_seconds(traffic.replay(index, number, runs))


class Watchdog:
    """The watchdog measures a round again if it looks disturbed.

    A round that is slow twice is slow because of its requests, so the second try always stands.
    """

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._history = traffic, defaultdict[int, list[float]](list)
        for each in traffic.measurements.rounds:
            self._remember(each.number, each.runs)

    def measure(self, number: int, serve: Callable[[], Runs]) -> Runs:
        runs = serve()
        if suspects := [index for index in runs if self._suspect(index, number, runs[index])]:
            first, runs = runs, serve()
            if any(_recovered(first[index], runs[index]) for index in suspects if index in runs):
                self._traffic.measurements.disturbed += 1
        self._remember(number, runs)
        return runs

    def _suspect(self, index: int, number: int, runs: list[Run]) -> bool:
        past = self._history[index]
        limit = _SUSPECT * max(median(past), past[-1]) if past else _SUSPECT_AT_FIRST
        return _failed(runs) > 0 or slowness(self._traffic, index, number, runs) > limit

    def _remember(self, number: int, runs: Runs) -> None:
        for index, each in runs.items():
            self._history[index].append(slowness(self._traffic, index, number, each))


def _failed(runs: list[Run]) -> int:
    return sum(run.failed for run in runs)


def _recovered(first: list[Run], second: list[Run]) -> bool:
    quicker = busy_seconds(first) > _RECOVERED * busy_seconds(second)
    return quicker or _failed(second) < _failed(first)


def steady_rounds(traffic: Traffic) -> list[Round]:
    """Return the rounds that ran at the machine's usual speed. Only those may be pooled.

    A round is left out if all of its finalists were slower than usual, or all faster, which
    favours none. A block is left out if the speed changed between its first and last launch.
    """
    rounds = traffic.measurements.rounds
    unsteady = {block for block, gap in launch_gaps(rounds).items() if abs(gap) > np.log(_SUSPECT)}
    rounds = [each for each in rounds if each.block not in unsteady]
    ratios = defaultdict(list)
    for index in range(len(traffic.measurements.finalists)):
        own = {
            each.number: slowness(traffic, index, each.number, each.runs[index])
            for each in rounds_of(rounds, index)
        }
        usual = median_low(own.values()) if own else 1
        for number, value in own.items():
            ratios[number].append(value / usual)
    return [
        each
        for each in rounds
        if min(ratios[each.number]) < _OTHER_SPEED and max(ratios[each.number]) > 1 / _OTHER_SPEED
    ]


def launch_gaps(rounds: list[Round]) -> dict[int, float]:
    """For each block, return the log of its closing launch's time over its opening launch's."""
    seconds: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for each in rounds:
        if each.block is not None:
            seconds[each.block] += busy_seconds(each.closing), busy_seconds(each.runs[0])
    return {
        block: float(np.log(closing / opening)) for block, (closing, opening) in seconds.items()
    }
