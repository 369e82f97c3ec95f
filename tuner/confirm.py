"""Measures the finalists: interleaved, in pairs, on prompts that the search did not see."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runtime.config import FormatVersion
from runtime.errors import BudgetError
from tuner.progress import Progress
from tuner.replay.costs import Timing
from tuner.replay.predictor import Predictor
from tuner.result import Equality
from tuner.space import Choices, Space, complexity
from tuner.spec import Load
from tuner.standings import Arm, judge
from tuner.statistics import MIN_ROUNDS
from tuner.store import StudyFolder
from tuner.workload.corpus import Corpus
from tuner.workload.traffic import Window, make_window

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed

_PLANNED_ROUNDS = 6
_SHORTEST_ROUND_SECONDS = 0.5  # anything briefer measures the machine's jitter
_KEPT_TIMINGS = 3000


@dataclass
class Ledger:
    """What confirmation has done. It is saved after every measurement."""

    format_version: FormatVersion = 1
    sizes: list[int] = field(default_factory=list)  # requests in a round, for each load
    arms: list[Arm] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    reranked: bool = False
    seconds: float = 0  # that earlier runs of this study took


class Confirmation:
    def __init__(
        self, folder: StudyFolder, name: str, testbed: "Testbed", corpus: Corpus, progress: Progress
    ) -> None:
        self._folder, self._file = folder, f"studies/{name}/measurements.json"
        self._testbed, self._corpus, self._progress = testbed, corpus, progress
        self.ledger = folder.read(self._file, Ledger) or Ledger()

    def enter(
        self, finalists: list[Choices], space: Space, predictor: Predictor, seconds: float
    ) -> None:
        """Add configs, with their predictions. The first also fit the rounds to `seconds`."""
        ledger = self.ledger
        self.study = predictor.study
        if not ledger.sizes:
            each = seconds / _PLANNED_ROUNDS / len(finalists) / len(self.study.workload.loads)
            ledger.sizes = [
                _round_size(predictor, load, each) for load in self.study.workload.loads
            ]
        for choices in finalists:
            config = space.config(choices)
            if all(arm.config != config for arm in ledger.arms):
                weights = predictor.simulator.capacity(config).draft_weight_bytes
                predicted = predictor.predict_rounds(config, ledger.sizes)
                ledger.arms.append(Arm(choices, config, complexity(config, weights), predicted))
        for arm in ledger.arms:
            arm.overloaded = predictor.predict(arm.config).constraints.get("growing queue", 0) > 0
        self.save()

    def run(self, rounds: int, seconds_left: Callable[[], float]) -> None:
        """Until every config has `rounds`, or the answer is settled, or the next would not fit."""
        while able := [arm for arm in self.ledger.arms if not arm.failure]:
            index = min(len(arm.rounds) for arm in able)
            due = [arm for arm in able if len(arm.rounds) == index]
            if index >= rounds or sum(map(self._round_seconds, due)) > seconds_left():
                return
            if len(due) == len(able) and judge(self.study, self.ledger.arms).settled:
                return
            turn = index % len(due)  # each goes first in turn, so that drift favours none
            for arm in due[turn:] + due[:turn]:
                self._measure(arm, index)

    def seconds_to_verdict(self, newcomers: int) -> float:
        """What measuring needs before there can be a verdict, if so many more configs join."""
        able = [arm for arm in self.ledger.arms if not arm.failure]
        owed = newcomers * MIN_ROUNDS + sum(max(MIN_ROUNDS - len(arm.rounds), 0) for arm in able)
        return owed * max(map(self._round_seconds, able), default=0)

    def save(self) -> None:
        self._folder.write(self._file, Ledger, self.ledger)

    def _windows(self, index: int) -> list[Window]:
        study, corpus = self.study, self._corpus
        return [
            make_window(
                load, study.workload, corpus.unseen, corpus.context, size, index, study.seed + 1
            )
            for load, size in zip(study.workload.loads, self.ledger.sizes, strict=True)
        ]

    def _round_seconds(self, arm: Arm) -> float:
        """A cautious guess: its slowest round so far, or else replay's."""
        if arm.rounds:
            return 1.15 * max(sum(run.seconds for run in runs) for runs in arm.rounds)
        figures = zip(arm.predicted.loads.values(), self.ledger.sizes, strict=False)
        return sum(each["seconds"] * size / max(each["requests"], 1) for each, size in figures)

    def _measure(self, arm: Arm, index: int) -> None:
        try:
            runs = [self._testbed.measure(arm.config, window) for window in self._windows(index)]
        except BudgetError as error:
            arm.failure = str(error)
        else:
            arm.rounds.append(runs)
        self.ledger.timings = (self.ledger.timings + self._testbed.take_timings())[-_KEPT_TIMINGS:]
        self._compare_answers()
        self.save()
        arms = self.ledger.arms
        self._progress.status.finalists = [each.finalist(self.study, None) for each in arms]
        self._progress.advance()

    def _compare_answers(self) -> None:
        """Every speculative answer against the baseline's, from the runs already made."""
        baseline, *others = self.ledger.arms
        for arm in (arm for arm in others if arm.config.draft != "none"):
            for index in range(arm.checked_rounds, min(len(arm.rounds), len(baseline.rounds))):
                equality = Equality.model_validate(arm.equality.model_dump())
                runs = zip(
                    self._windows(index), baseline.rounds[index], arm.rounds[index], strict=True
                )
                for window, plain, speculated in runs:
                    for job, *pair in zip(
                        window.jobs, plain.outputs, speculated.outputs, strict=True
                    ):
                        if all(pair) and job.params.repeats_under(arm.config.verification):
                            equality.add(self._testbed.compare(job, *pair))
                arm.equality, arm.checked_rounds = equality, index + 1


def _round_size(predictor: Predictor, load: Load, seconds: float) -> int:
    """As many requests as `seconds` allow, from one full batch up to four."""
    if fixed := predictor.study.workload.requests:
        return fixed
    run = predictor.simulator.run(predictor.plainest, predictor.windows(load)[0])
    each = run.seconds / max(len(run.served), 1)
    batch = math.ceil(predictor.in_flight(load))
    least, most = (batch, 4 * batch) if load.kind == "concurrency" else (4, max(16, 8 * batch))
    most = max(most if load != ("concurrency", 1) else 1, math.ceil(_SHORTEST_ROUND_SECONDS / each))
    return max(least, min(int(seconds / each), most, 1000))
