"""Measures the finalists on one loaded engine: interleaved, a round at a time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from runtime.errors import BudgetError
from tuner.arm import Arm
from tuner.ledger import Round
from tuner.result import Equality
from tuner.runs import Run
from tuner.standings import judge
from tuner.statistics import MIN_ROUNDS
from tuner.study import StudyRun
from tuner.workload.traffic import Window

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed

_KEPT_TIMINGS = 3000


class Rounds:
    """One worker runs the whole of a round, which is stored whole or not at all."""

    def __init__(self, run: "StudyRun[Testbed]") -> None:
        self._run, self._ledger = run, run.ledger

    def measure(self, count: int) -> None:
        """Until every config has `count`, or the answer is settled, or the next would not fit."""
        ledger, workers = self._ledger, self._run.workers
        for place, (number, worker) in enumerate(ledger.rounds):
            if late := [arm for arm in ledger.able if len(arm.rounds) <= place]:
                if not self._fits(late):
                    return
                workers.map(self._measure_round, [number], prefer=worker)
        workers.map(self._measure_round, self._due(count))

    def seconds_to_verdict(self, newcomers: int) -> float:
        """What measuring needs before there can be a verdict, if so many more configs join."""
        able = self._ledger.able
        owed = newcomers * MIN_ROUNDS + sum(max(MIN_ROUNDS - len(arm.rounds), 0) for arm in able)
        return owed * max(map(self._ledger.round_seconds, able), default=0)

    def _due(self, count: int) -> Iterator[int]:
        ledger = self._ledger
        for number in sorted(set(range(count)) - {each.number for each in ledger.rounds}):
            if judge(self._run.study, ledger.arms).settled or not self._fits(ledger.able):
                return
            yield number

    def _fits(self, arms: list[Arm]) -> bool:
        return sum(map(self._ledger.round_seconds, arms)) <= self._run.seconds_left()

    def _measure_round(self, testbed: "Testbed", number: int) -> None:
        """A config that joined late runs alone only on the worker that ran the others."""
        run, ledger, this = self._run, self._ledger, Round(number, testbed.name)
        place = next((i for i, each in enumerate(ledger.rounds) if each.number == number), None)
        kept = {
            index: arm.rounds[place]
            for index, arm in enumerate(ledger.arms)
            if place is not None and len(arm.rounds) > place
        }
        runs = dict(kept) if this in ledger.rounds else {}
        due = [i for i, arm in enumerate(ledger.arms) if not arm.failure and i not in runs]
        windows, turn = ledger.windows(run.study, run.corpus, number), number % max(len(due), 1)
        for index in due[turn:] + due[:turn]:  # each goes first in turn, so that drift favours none
            arm = ledger.arms[index]
            try:
                runs[index] = [testbed.measure(arm.config, window) for window in windows]
            except BudgetError as error:
                arm.failure = str(error)
            else:
                run.progress.observe_run(arm.config, runs[index][-1])
        checks = {
            index: _compare(testbed, ledger.arms[index], windows, runs[0], runs[index])
            for index in runs.keys() - kept.keys()
            if 0 in runs and ledger.arms[index].config.draft != "none"
        }
        timings = testbed.take_timings()

        place = len(ledger.rounds) if place is None else place
        ledger.rounds[place : place + 1] = [this]
        for index, measured in runs.items():
            ledger.arms[index].rounds[place : place + 1] = [measured]
        for index, equality in checks.items():
            ledger.arms[index].equality += equality
        ledger.timings = (ledger.timings + timings)[-_KEPT_TIMINGS:]
        run.save()


def _compare(
    testbed: "Testbed", arm: Arm, windows: list[Window], plain: list[Run], speculated: list[Run]
) -> Equality:
    equality = Equality()
    for window, ours, theirs in zip(windows, plain, speculated, strict=True):
        for job, *pair in zip(window.jobs, ours.outputs, theirs.outputs, strict=True):
            if all(pair) and job.params.repeats_under(arm.config.verification):
                equality.add(testbed.compare(job, *pair))
    return equality
