"""The finalists, and the rounds of traffic that they are measured on: prompts that the search did
not see, the same for every config."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.config import FormatVersion
from tuner.arm import Arm
from tuner.replay.costs import Timing
from tuner.replay.predictor import Predictor
from tuner.space import Choices, Space, complexity
from tuner.spec import Load, Study
from tuner.workload.corpus import Corpus
from tuner.workload.traffic import Window, make_window

PLANNED_ROUNDS = 6
_SHORTEST_ROUND_SECONDS = 0.5  # anything briefer measures the machine's jitter


class Round(NamedTuple):
    number: int
    worker: str  # that ran every config's part of it


@dataclass
class Ledger:
    format_version: FormatVersion = 1
    sizes: list[int] = field(default_factory=list)  # requests in a round, for each load
    arms: list[Arm] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)  # in the order that each arm holds them
    timings: list[Timing] = field(default_factory=list)
    reranked: bool = False
    planned: int = 0  # rounds, where each config has to run them all in one launch
    launches: int = 0
    seconds: float = 0  # that earlier runs of this study took

    @property
    def able(self) -> list[Arm]:
        return [arm for arm in self.arms if not arm.failure]

    def size_rounds(self, predictor: Predictor, seconds: float) -> None:
        """So that one config's planned rounds take `seconds`."""
        loads = predictor.study.workload.loads
        each = seconds / PLANNED_ROUNDS / len(loads)
        self.sizes = [_round_size(predictor, load, each) for load in loads]

    def enter(self, finalists: list[Choices], space: Space, predictor: Predictor) -> None:
        """Add configs, with their predictions."""
        for choices in finalists:
            config = space.config(choices)
            if all(arm.config != config for arm in self.arms):
                weights = predictor.simulator.capacity(config).draft_weight_bytes
                predicted = predictor.predict_rounds(config, self.sizes)
                self.arms.append(Arm(choices, config, complexity(config, weights), predicted))
        for arm in self.arms:
            arm.overloaded = predictor.predict(arm.config).constraints.get("growing queue", 0) > 0

    def windows(self, study: Study, corpus: Corpus, number: int) -> list[Window]:
        """Round `number`: a window for each load."""
        return [
            make_window(
                load, study.workload, corpus.unseen, corpus.context, size, number, study.seed + 1
            )
            for load, size in zip(study.workload.loads, self.sizes, strict=True)
        ]

    def round_seconds(self, arm: Arm) -> float:
        """A cautious guess: its slowest round so far, or else replay's."""
        if arm.rounds:
            return 1.15 * max(sum(run.seconds for run in runs) for runs in arm.rounds)
        figures = zip(arm.predicted.loads.values(), self.sizes, strict=False)
        return sum(each["seconds"] * size / max(each["requests"], 1) for each, size in figures)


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
