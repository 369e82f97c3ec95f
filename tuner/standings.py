"""What the finalists' measurements show: the verdict, the winner, and whether to measure on."""

import math
from typing import NamedTuple

import numpy as np

from tuner import statistics
from tuner.arm import Arm
from tuner.result import Interval, Verdict
from tuner.scoring import ratio_terms
from tuner.spec import Study

# Looking after every round gives chance many tries, so stopping asks for more than reporting does.
_STOPPING_CONFIDENCE = 0.99
_ROUNDS_TO_STOP = 6
_NEGLIGIBLE = 0.01  # a smaller difference is a tie, however sure


class Standing(NamedTuple):
    verdict: Verdict
    best: Arm
    speedup: Interval
    rounds: int
    settled: bool  # more rounds are unlikely to change it
    contender: Arm | None = None  # the best with speculation
    baseline: Arm | None = None  # the best without
    over_current: Interval | None = None
    drift: float = 1  # the ratio between the baseline's launches, where it has two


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
    return _Field(study, sorted(able, key=lambda arm: arm.complexity), rounds).standing()


class _Field:
    """Arms with the same rounds, simplest first. Within it, an arm is named by its place."""

    def __init__(self, study: Study, arms: list[Arm], rounds: int) -> None:
        self._arms, self._rounds = arms, rounds
        launches = [_tables(study, arm, rounds) for arm in arms]
        self._table = np.array([each.mean(0) for each in launches])
        self._drift = max(map(statistics.drift, launches))
        self._scores = [arm.measured(study, rounds) for arm in arms]
        self._plain, self._drafted = self._side(speculative=False), self._side(speculative=True)
        self._baseline, self._contender = (
            statistics.pick(self._table, side) if side else None
            for side in (self._plain, self._drafted)
        )
        self._leaders = [i for i in (self._baseline, self._contender) if i is not None]
        self._feasible = [i for i in self._leaders if not self._scores[i].violation]

    def standing(self) -> Standing:
        arms, speedup = self._arms, self._speedup(0.95)
        verdict, best = self._verdict(speedup)
        if self._rounds < statistics.MIN_ROUNDS or (self._feasible and self._scores[best].unproven):
            verdict = "unconfirmed"
        contender, baseline = (
            None if i is None else arms[i] for i in (self._contender, self._baseline)
        )
        return Standing(
            verdict,
            arms[best],
            speedup,
            self._rounds,
            self._settled(best),
            contender,
            baseline,
            self._over_current(best),
            math.exp(2 * self._drift),
        )

    def _over_current(self, best: int) -> Interval | None:
        for i, arm in enumerate(self._arms):
            if arm.current:
                drift = self._drift * (i != best)
                return statistics.speedup(self._table[best], self._table[i], drift=drift)
        return None

    def _side(self, speculative: bool) -> list[int]:
        """The feasible configs of one kind, or else the one that came closest."""
        kind = [
            i for i, arm in enumerate(self._arms) if (arm.config.draft != "none") == speculative
        ]
        least = min((self._scores[i].violation for i in kind), default=0)
        return [i for i in kind if self._scores[i].violation == least]

    def _speedup(self, confidence: float) -> Interval:
        if not (self._plain and self._drafted):
            return Interval(value=1, low=1, high=1) if self._plain else Interval()
        ours, theirs = (statistics.held_out(self._table, x) for x in (self._drafted, self._plain))
        return statistics.speedup(ours, theirs, confidence, self._drift)

    def _verdict(self, speedup: Interval) -> tuple[Verdict, int]:
        if len(self._feasible) < 2:
            best = min(self._leaders, key=lambda i: self._scores[i].violation)
            if not self._feasible:
                return "infeasible", best
            return "speculate" if best in self._drafted else "no_speculation", best
        (baseline, contender), ratio = self._feasible, speedup.value or 1
        if statistics.separated(speedup) and abs(math.log(ratio)) > _NEGLIGIBLE:
            return ("speculate", contender) if ratio > 1 else ("no_speculation", baseline)
        return "tie", contender if ratio > 1 and self._rounds < statistics.MIN_ROUNDS else baseline

    def _settled(self, best: int) -> bool:
        if self._rounds < _ROUNDS_TO_STOP or any(self._scores[i].unproven for i in self._leaders):
            return False
        strict = self._speedup(_STOPPING_CONFIDENCE)
        if len(self._feasible) == 2 and not (statistics.separated(strict) or _within_tie(strict)):
            return False
        rivals = [i for i in self._drafted if i != best and best in self._drafted]
        apart = (statistics.speedup(self._table[best], self._table[i]) for i in rivals)
        return all(
            statistics.separated(x) or abs(math.log(x.value or 1)) < statistics.TIE for x in apart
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
