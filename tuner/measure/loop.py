"""The confirm loop measures and analyses, until the verdict is settled or something runs out."""

import math
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from tuner.measure.rounds import MIN_ROUNDS, rounds_of
from tuner.measure.schedules import Remaining, Schedule
from tuner.measure.statistics import FIRST_LOOK, INTERIM_ALPHA, final_alpha
from tuner.measure.steadiness import Watchdog
from tuner.measure.traffic import Traffic
from tuner.measure.verdict import Analysis
from tuner.measure.workers import WorkerPool
from tuner.storage.result import Stop

_PRECISION = math.log(1.1)  # Where rounds need no launch, a gain is measured to within this.
_CAUTION = 1.15  # A round is planned to take this much longer than it usually does.
_RECORDING_SHARE = 0.25  # of the time left, at most, for prompts that no round needs
_RECORD_GROWTH = 2.5
_SMALLEST_RECORDING = 12  # A batch of fewer prompts takes nearly as long.
_MOST_ROUNDS = 100_000  # An estimate of what would settle the verdict gives up here.


class ConfirmLoop:
    def __init__(
        self,
        traffic: Traffic,
        schedule: Schedule,
        workers: WorkerPool,
        seconds_left: Callable[[], float],
        save: Callable[[], None],
    ) -> None:
        self._traffic, self._schedule, self._workers = traffic, schedule, workers
        self._measurements, self._seconds_left = traffic.measurements, seconds_left
        self._save = save
        study, rounds = traffic.study, len(self._measurements.rounds)
        self._most_rounds = study.search.rounds or rounds + study.usual_rounds

    def run(
        self,
        after_batch: Callable[[], None] = lambda: None,
        more: bool = False,
        must_advance: bool = False,
    ) -> Stop:
        """Measure, and return why that ended. `after_batch` may add finalists.

        With `more`, even a settled verdict gets further rounds. With `must_advance`, a study that
        is not settled gets some even if the budget has no room for them.
        """
        self._traffic.update_record()  # A newcomer's draft may not have read the record yet.
        self._save()
        watchdog = Watchdog(self._traffic)
        while self._measurements.eligible:
            analysis = self._interim()
            if self._settled(analysis) and not more:
                return "settled"
            active = self._active(analysis)
            if self._record_more(analysis, active):
                continue
            if isinstance(batches := self._plan(analysis, active, must_advance), str):
                return "settled" if self._settled(analysis) else batches
            self._measure(batches, active, watchdog)
            more = must_advance = False
            after_batch()
            self._traffic.update_record()
        return "settled"

    def final(self) -> Analysis:
        """Return this run's last analysis.

        If the study is not settled, later ones become stricter.
        """
        measurements = self._measurements
        analysis = Analysis(self._traffic, final_alpha(self._look))
        count = len(measurements.rounds)
        counts = analysis.count(analysis.best) >= MIN_ROUNDS and not self._settled(self._interim())
        if counts and count not in measurements.final_looks:
            measurements.final_looks.append(count)
        return analysis

    def affords(self, newcomers: int) -> bool:
        """Say whether a verdict stays in reach if so many more finalists join."""
        if not self._measurements.eligible:
            return newcomers <= 2 or self._schedule.has_launches(newcomers)
        seconds = self._round_seconds(self._active(self._interim()))
        seconds |= {-1 - newcomer: seconds[min(seconds)] for newcomer in range(newcomers)}
        in_time = self._schedule.seconds(MIN_ROUNDS, seconds) <= self._seconds_left()
        return in_time and self._schedule.has_launches(len(seconds))

    def has_launches(self, newcomers: int) -> bool:
        return self._schedule.has_launches(len(self._active(self._interim())) + newcomers)

    def to_settle(self, analysis: Analysis) -> tuple[int, float] | None:
        """Estimate the further rounds and seconds that a verdict needs, if the figures stay as they
        are. Return None if no number of rounds on these prompts would do."""
        active, alpha = self._active(analysis), final_alpha(self._look + 1)
        done = min(map(analysis.count, active))
        total = done + 1 if done >= MIN_ROUNDS else FIRST_LOOK
        while done >= MIN_ROUNDS and not analysis.would_settle(total / done, alpha):
            if (total := math.ceil(total * 1.2)) > _MOST_ROUNDS:
                return None
        seconds = self._schedule.seconds(total - done, self._round_seconds(active))
        return total - done, seconds / len(self._workers)

    @property
    def _look(self) -> int:
        return len({*self._measurements.final_looks, len(self._measurements.rounds)})

    def _interim(self) -> Analysis:
        return Analysis(self._traffic, min(INTERIM_ALPHA, final_alpha(self._look)))

    def _settled(self, analysis: Analysis) -> bool:
        if analysis.verdict == "unconfirmed" or analysis.count(analysis.best) < FIRST_LOOK:
            return False
        speedup, alpha = analysis.speedup, final_alpha(self._look)
        if speedup and analysis.verdict == "speculate" and not self._schedule.restarts:
            within_reach = speedup.projected(_MOST_ROUNDS).half_width(alpha) < _PRECISION
            if within_reach and speedup.half_width(alpha) > _PRECISION:
                return False
        return not analysis.open_rivals()

    def _active(self, analysis: Analysis) -> list[int]:
        eligible = self._measurements.eligible
        return sorted({*eligible[:1], *analysis.leaders, *analysis.open_rivals()})

    def _round_seconds(self, active: list[int]) -> dict[int, float]:
        """Return a cautious guess of each finalist's time for a round."""
        seconds = {}
        for index in active:
            past = [each.runs[index] for each in rounds_of(self._measurements.rounds, index)]
            totals = (
                sum(r.seconds for r in runs) for runs in past or [self._traffic.replay(index, 0)]
            )
            seconds[index] = _CAUTION * median(totals)
        return seconds

    def _record_more(self, analysis: Analysis, active: list[int]) -> bool:
        """Record further prompts while their variety is a large part of the interval."""
        traffic, speedup, recorded = self._traffic, analysis.speedup, self._measurements.recorded
        if speedup and speedup.noise:
            wanted = (
                speedup.prompt_half_width(analysis.alpha) > speedup.half_width(analysis.alpha) / 2
            )
        else:
            wanted = not (recorded or self._schedule.restarts)
        room = traffic.recordable(active) - recorded
        if not wanted or room <= 0:
            return False
        wish = min(int((_RECORD_GROWTH - 1) * len(traffic.recorded)), room)
        count = min(
            wish, int(_RECORDING_SHARE * self._seconds_left() / traffic.seconds_to_record())
        )
        if count < max(min(wish, _SMALLEST_RECORDING), 1):
            return False
        traffic.record(recorded + count)
        self._save()
        return True

    def _plan(self, analysis: Analysis, active: list[int], must: bool) -> list[list[int]] | Stop:
        """Return the numbers of the next rounds, in batches, or else what has run out."""
        done, workers = min(map(analysis.count, active)), len(self._workers)
        left = self._most_rounds - done
        if left <= 0:
            return "rounds"
        if not self._schedule.has_launches(len(active)):
            return "launches"
        seconds = self._round_seconds(active)
        room = Remaining(math.ceil(left / workers), max(self._seconds_left(), 0), seconds)
        sizes = self._schedule.plan(done, room) or ([1] if must else [])
        if not sizes:
            return "budget"
        first = max((each.number for each in self._measurements.rounds), default=-1) + 1
        numbers, size = range(first, first + left), sizes[0]
        count = math.ceil(len(sizes) / workers) * workers
        return [list(numbers[at : at + size]) for at in range(0, min(count * size, left), size)]

    def _measure(self, batches: list[list[int]], active: list[int], watchdog: Watchdog) -> None:
        """Measure the batches. Each is stored whole, so no round spans two workers or two runs."""
        traffic, measurements = self._traffic, self._measurements

        def record_prompts() -> None:
            needed, most = traffic.needed(batches[-1][-1]), traffic.recordable(active)
            if measurements.recorded < needed <= most:
                traffic.record(min(max(needed, measurements.recorded + _SMALLEST_RECORDING), most))

        def due() -> Iterator[list[int]]:
            for place, numbers in enumerate(batches):
                seconds = self._schedule.seconds(len(numbers), self._round_seconds(active))
                if place < len(self._workers) or seconds <= self._seconds_left():
                    yield numbers

        def measure(worker: Any, numbers: list[int]) -> None:
            started, seconds = time.time(), self._round_seconds(active)
            measurements.rounds += self._schedule.measure(worker, numbers, seconds, watchdog)
            measurements.measured_at = measurements.measured_at or started
            self._save()

        # A block's last launch is still up afterwards, and can record without another.
        if not self._schedule.restarts:
            record_prompts()
        self._workers.map(measure, due())
        record_prompts()
