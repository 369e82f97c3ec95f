"""A schedule orders the measurements. It is the one part of confirming that differs by engine."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from tuner.measure.rounds import FinalistError, Round
from tuner.measure.statistics import next_look
from tuner.measure.steadiness import Runs, Watchdog
from tuner.measure.traffic import Traffic
from tuner.workload.runs import Run
from tuner.workload.windows import Window

Serve = Callable[[Window], Run]

ROUNDS_BEFORE_CORRECTION = 2
_PLANNED_BLOCKS = 3
_SMALLEST_BLOCK = 2
_OVERRUN = 1.5  # A block is cut short once its first launch is this far behind its plan.


class Measurer(Protocol):
    """A measurer runs finalists on one kind of engine."""

    def run[T](self, worker: Any, index: int, work: Callable[[Serve], T]) -> T:
        """Call `work` while the engine has a finalist's config, or raise FinalistError."""

    def finish(self, worker: Any, rounds: list[Round]) -> None:
        """Compare the answers of rounds that are about to be stored."""


class Launcher(Measurer, Protocol):
    @property
    def start_seconds(self) -> float: ...

    @property
    def launches_left(self) -> int: ...


class Remaining(NamedTuple):
    """One worker has this much left for further rounds."""

    rounds: int
    seconds: float
    round_seconds: dict[int, float]  # for each finalist that is to be measured


class Interleaved:
    """The finalists take turns in every round. This suits an engine that needs no restart."""

    restarts = False

    def __init__(self, measurer: Measurer, traffic: Traffic) -> None:
        self._measurer, self._traffic = measurer, traffic

    def seconds(self, rounds: int, round_seconds: dict[int, float]) -> float:
        return rounds * sum(round_seconds.values())

    def has_launches(self, finalists: int) -> bool:
        return True

    def plan(self, done: int, remaining: Remaining) -> list[int]:
        """Return the sizes of one worker's batches before the next look."""
        look = ROUNDS_BEFORE_CORRECTION if done < ROUNDS_BEFORE_CORRECTION else next_look(done)
        fitting = remaining.seconds / self.seconds(1, remaining.round_seconds)
        return [1] * int(min(look - done, remaining.rounds, fitting))

    def measure(
        self, worker: Any, numbers: list[int], round_seconds: dict[int, float], watchdog: Watchdog
    ) -> list[Round]:
        (number,), measurements = numbers, self._traffic.measurements
        windows = self._traffic.windows(number)

        def serve_all() -> Runs:
            runs, due = {}, [index for index in round_seconds if index in measurements.eligible]
            turn = number % max(len(due), 1)  # Each goes first in turn, so that drift favours none.
            for index in due[turn:] + due[:turn]:
                try:
                    runs[index] = self._measurer.run(
                        worker, index, lambda serve: list(map(serve, windows))
                    )
                except FinalistError as error:
                    measurements.finalists[index].failure = str(error)
            return runs

        runs = watchdog.measure(number, serve_all)
        rounds = [Round(number, worker.name, runs)] if runs else []
        self._measurer.finish(worker, rounds)
        return rounds


class Bracketed:
    """The finalists serve a block of rounds each. This suits an engine that must be restarted.

    The baseline serves the whole block first, then each other finalist does, and then the baseline
    does again.
    """

    restarts = True

    def __init__(self, measurer: Launcher, traffic: Traffic) -> None:
        self._measurer, self._traffic = measurer, traffic
        self._size = max(math.ceil(traffic.study.usual_rounds / _PLANNED_BLOCKS), _SMALLEST_BLOCK)

    def seconds(self, rounds: int, round_seconds: dict[int, float]) -> float:
        launches = math.ceil(rounds / self._size) * (len(round_seconds) + 1)
        each = sum(round_seconds.values()) + round_seconds[0]
        return launches * self._measurer.start_seconds + rounds * each

    def has_launches(self, finalists: int) -> bool:
        return self._measurer.launches_left > finalists

    def plan(self, done: int, remaining: Remaining) -> list[int]:
        """Return the next block's size. The first leaves time for a second, as launches differ."""
        sizes = range(min(self._size, remaining.rounds), 0, -1)
        for blocks, least in ((1 if done else 2, _SMALLEST_BLOCK), (1, 1)):
            for size in sizes:
                if (
                    size >= least
                    and blocks * self.seconds(size, remaining.round_seconds) <= remaining.seconds
                ):
                    return [size]
        return []

    def measure(
        self, worker: Any, numbers: list[int], round_seconds: dict[int, float], watchdog: Watchdog
    ) -> list[Round]:
        measurements = self._traffic.measurements

        def launch(index: int, seconds: float = math.inf) -> list[list[Run]]:
            return self._measurer.run(
                worker, index, partial(self._serve, index, numbers, seconds, watchdog)
            )

        served = {0: launch(0, _OVERRUN * len(numbers) * round_seconds[0])}
        numbers = numbers[: len(served[0])]
        others = [index for index in round_seconds if index]
        for index in others[:: -1 if measurements.rounds else 1]:
            try:
                served[index] = launch(index)
            except FinalistError as error:
                measurements.finalists[index].failure = str(error)
        rounds = [
            Round(
                number, worker.name, {i: runs[at] for i, runs in served.items()}, numbers[0], last
            )
            for at, (number, last) in enumerate(zip(numbers, launch(0), strict=True))
        ]
        self._measurer.finish(worker, rounds)
        return rounds

    def _serve(
        self, index: int, numbers: list[int], seconds: float, watchdog: Watchdog, serve: Serve
    ) -> list[list[Run]]:
        def serve_round(number: int) -> Runs:
            return {index: list(map(serve, self._traffic.windows(number)))}

        served: list[list[Run]] = []
        for number in numbers:
            if seconds > 0 or len(served) < _SMALLEST_BLOCK:
                served.append(watchdog.measure(number, partial(serve_round, number))[index])
                seconds -= sum(run.seconds for run in served[-1])
        return served


Schedule = Interleaved | Bracketed
