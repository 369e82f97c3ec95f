"""One finalist and its measurements so far."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from runtime.config import EngineConfig
from runtime.step import PHASES
from tuner.result import Equality, Finalist
from tuner.runs import Run
from tuner.scoring import Score, cannot_run, pooled_counters, score
from tuner.space import Choices
from tuner.spec import Study


@dataclass
class Arm:
    choices: Choices
    config: EngineConfig
    complexity: tuple[int, ...]
    predicted: Score  # before it was first measured
    # Replay says that its queue grows under sustained load, which short rounds cannot show.
    overloaded: bool = False
    rounds: list[list[Run]] = field(default_factory=list)  # a run for each load
    failure: str | None = None  # why it could not run
    equality: Equality = field(default_factory=Equality)
    flags: dict[str, Any] = field(default_factory=dict)  # as a Finalist's
    current: bool = False
    again: list[list[Run]] = field(default_factory=list)  # its rounds in a second launch

    def launches(self, rounds: int | None) -> list[list[list[Run]]]:
        return [each[:rounds] for each in (self.rounds, self.again) if each]

    def measured(self, study: Study, rounds: int | None = None) -> Score:
        if self.failure or not self.rounds:
            return cannot_run(study)
        result = score(study, list(zip(*chain(*self.launches(rounds)), strict=True)))
        if self.overloaded:
            result.constraints["growing queue (predicted)"] = 1
        return result

    def finalist(self, study: Study, rounds: int | None) -> Finalist:
        objective, runs = study.objectives[0], list(chain(*chain(*self.launches(rounds))))
        entry = Finalist(
            config=self.config.as_dict(),
            flags=self.flags,
            current=self.current,
            predicted=self.predicted.values[objective],
            predicted_figures=self.predicted.loads,
            measured=None,
            unmet=[self.failure] if self.failure else [],
            equality=self.equality,
        )
        if runs and not self.failure:
            measured, counters = self.measured(study, rounds), pooled_counters(runs)
            entry.measured, entry.measured_figures = measured.values[objective], measured.loads
            entry.rounds, entry.unproven = len(self.rounds[:rounds]), measured.unproven
            entry.unmet = [name for name, value in measured.constraints.items() if value > 0]
            seconds = np.sum([run.phase_seconds for run in runs], axis=0).tolist()
            entry.measured_seconds = dict(zip(PHASES, seconds, strict=True)) if any(seconds) else {}
            rates = np.divide(counters.accepted_per_position, counters.drafted_per_position)
            # A tree's nodes are counted as positions, but no path is longer than its depth.
            entry.measured_acceptance_by_position = rates[: self.config.tree_depth or None].tolist()
        return entry
