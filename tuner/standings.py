"""The finalists' measurements so far, and what they show."""

import math
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from runtime.config import EngineConfig
from runtime.step import PHASES
from tuner import statistics
from tuner.result import Equality, Finalist, Interval, Verdict
from tuner.runs import Run
from tuner.scoring import Score, cannot_run, pooled_counters, ratio_terms, score
from tuner.space import Choices
from tuner.spec import Study

# Looking after every round gives chance many tries, so stopping asks for more than reporting does.
_STOPPING_CONFIDENCE = 0.99
_ROUNDS_TO_STOP = 6
_NEGLIGIBLE = 0.01  # a smaller difference is a tie, however sure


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
            entry.measured_acceptance_by_position = np.divide(
                counters.accepted_per_position, counters.drafted_per_position
            ).tolist()
        return entry


class Standing(NamedTuple):
    verdict: Verdict
    best: Arm
    speedup: Interval
    rounds: int
    settled: bool  # more rounds are unlikely to change it
    contender: Arm | None = None  # the best with speculation
    baseline: Arm | None = None  # the best without
    over_current: Interval | None = None


def judge(study: Study, arms: list[Arm]) -> Standing:
    """On the rounds that all have run. `arms[0]` is a baseline."""
    able = [arm for arm in arms if not arm.failure]
    if not able:
        return Standing("infeasible", arms[0], Interval(), 0, settled=True)
    # One that joined late counts once it has caught up, or has rounds enough for a verdict.
    enough = min(max(len(arm.rounds) for arm in able) - 1, statistics.MIN_ROUNDS)
    able = [arm for arm in able if len(arm.rounds) >= enough and not arm.equality.faults]
    rounds = min((len(arm.rounds) for arm in able), default=0)
    if not rounds:
        return Standing("unconfirmed", arms[0], Interval(), 0, settled=False)
    able.sort(key=lambda arm: arm.complexity)
    launches = [_tables(study, arm, rounds) for arm in able]
    table = np.array([each.mean(0) for each in launches])
    drift = max(statistics.drift(each) for each in launches)
    scores = [arm.measured(study, rounds) for arm in able]

    def side(speculative: bool) -> list[int]:
        """The feasible configs of one kind, or else the one that came closest."""
        kind = [i for i, arm in enumerate(able) if (arm.config.draft != "none") == speculative]
        least = min((scores[i].violation for i in kind), default=0)
        return [i for i in kind if scores[i].violation == least]

    plain, drafted = side(False), side(True)
    leaders = [statistics.pick(table, group) for group in (plain, drafted) if group]
    ratio = strict = Interval(value=1, low=1, high=1) if plain else Interval()
    if plain and drafted:
        pair = statistics.held_out(table, drafted), statistics.held_out(table, plain)
        ratio = statistics.speedup(*pair, drift=drift)
        strict = statistics.speedup(*pair, _STOPPING_CONFIDENCE, drift)

    feasible = [i for i in leaders if not scores[i].violation]
    verdict: Verdict
    if len(feasible) == 2:
        faster = (ratio.value or 0) > 1
        decided = statistics.separated(ratio) and abs(math.log(ratio.value or 1)) > _NEGLIGIBLE
        verdict = "tie" if not decided else "speculate" if faster else "no_speculation"
        best = feasible[faster and (decided or rounds < statistics.MIN_ROUNDS)]
    else:
        best = min(leaders, key=lambda i: scores[i].violation)
        verdict = (
            "infeasible" if not feasible else "speculate" if best in drafted else "no_speculation"
        )
    if rounds < statistics.MIN_ROUNDS or (feasible and scores[best].unproven):
        verdict = "unconfirmed"

    rivals = [i for i in (drafted if best in drafted else []) if i != best]
    apart = [statistics.speedup(table[best], table[i]) for i in rivals]
    settled = (
        rounds >= _ROUNDS_TO_STOP
        and not any(scores[i].unproven for i in leaders)
        and (len(feasible) < 2 or statistics.separated(strict) or _within_tie(strict))
        and all(
            statistics.separated(x) or abs(math.log(x.value or 1)) < statistics.TIE for x in apart
        )
    )
    contender, baseline = (able[statistics.pick(table, g)] if g else None for g in (drafted, plain))
    gains = (
        statistics.speedup(table[best], table[i], drift=drift * (i != best))
        for i, arm in enumerate(able)
        if arm.current
    )
    return Standing(
        verdict, able[best], ratio, rounds, bool(settled), contender, baseline, next(gains, None)
    )


def _within_tie(interval: Interval) -> bool:
    ends = [interval.low or 1e-9, interval.high or 1e9]
    return bool(np.abs(np.log(ends)).max() < statistics.TIE)


def _tables(study: Study, arm: Arm, rounds: int) -> np.ndarray:
    """A row of the table for each of its launches."""
    objective, limits = study.objectives[0], study.limits
    table = np.array(
        [
            [[ratio_terms(run, objective, limits) for run in runs] for runs in launch]
            for launch in arm.launches(rounds)
        ],
        float,
    )
    return table[..., ::-1] if objective == "latency" else table
