"""The analysis gives the verdict, the winner, and the finalists that are still worth measuring."""

import math
from functools import cache, reduce

from tuner.measure import slo
from tuner.measure.rounds import MIN_ROUNDS, rounds_of
from tuner.measure.scoring import Score, score
from tuner.measure.speedup import Comparison
from tuner.measure.statistics import FINAL_ALPHA, Estimate
from tuner.measure.steadiness import steady_rounds
from tuner.measure.traffic import Traffic
from tuner.storage.result import CLOSE, Interval, SloStatus, Verdict

_EQUALS = 0.03  # Of two finalists this close, as a logarithm, the simpler is taken.
_FAR_MORE = 100  # A leader whose SLO so many times the rounds would not prove keeps its rivals.
_UNLIKELY = 0.3  # Dropping a rival costs a few percent at worst, so it needs little evidence.


def by_objective(speedup: Estimate, alpha: float) -> Verdict:
    half_width = speedup.half_width(alpha)
    low, high = speedup.centre - half_width, speedup.centre + half_width
    if math.log(1 - CLOSE) < low and high < math.log(1 + CLOSE):
        return "tie"
    if low > 0:
        return "speculate"
    return "no_speculation" if high < 0 else "unconfirmed"


class Analysis:
    """This is one look at the measurements. It is wrong with a chance of about `alpha` at most."""

    def __init__(self, traffic: Traffic, alpha: float) -> None:
        measurements, self.study = traffic.measurements, traffic.study
        self.finalists, self._eligible = measurements.finalists, measurements.eligible
        self._waiting = measurements.waiting
        self.rounds = steady_rounds(traffic)
        self.comparison = Comparison(traffic, self.rounds)
        self.outcomes = cache(self._outcomes)

        enough = max(min(max(map(self.count, self._eligible), default=0), MIN_ROUNDS), 1)
        self._pending = [index for index in self._eligible if self.count(index) < enough]
        plain, drafted = self._sides = self._side(False), self._side(True)
        # The best of several is the likeliest to be lucky. That adds to only one end's error, so a
        # two-sided interval already allows for two.
        self.alpha = alpha * 2 / max(len(plain), len(drafted), 2)
        self._slo_alpha = alpha * slo.ALPHA / FINAL_ALPHA

        self.baseline, self.best_speculative = self._leader(plain), self._leader(drafted)
        self.leaders = [
            index for index in (self.baseline, self.best_speculative) if index is not None
        ]
        self.speedup = self.comparison.speedup(*self.leaders[::-1]) if plain and drafted else None
        self.verdict, self.best = self._decide()

    def count(self, index: int) -> int:
        return len(rounds_of(self.rounds, index))

    def interval(self, ours: int | None, theirs: int | None) -> Interval:
        if ours is None or theirs is None:
            return Interval()
        if ours == theirs:
            return Interval(value=1, low=1, high=1)
        speedup = self.comparison.speedup(ours, theirs)
        return speedup.interval(self.alpha) if speedup else Interval()

    def measured(self, index: int) -> Score:
        passes = [runs for each in rounds_of(self.rounds, index) for runs in each.passes(index)]
        return score(self.study, list(zip(*passes, strict=True)))

    def slo(self, index: int, scale: float = 1) -> SloStatus:
        return slo.worst(set(self.outcomes(index, scale).values()))

    def open_rivals(self) -> list[int]:
        """Return the finalists, beside the leaders, that could still change the answer."""
        current = [
            index
            for index in self._eligible
            if self.finalists[index].current
            and len(rounds_of(self.rounds, index, self.best)) < MIN_ROUNDS
        ]
        rivals = [
            index
            for side, leader in zip(
                self._sides, (self.baseline, self.best_speculative), strict=True
            )
            for index in side
            if leader is not None and leader != index and self._may_overtake(index, leader)
        ]
        return [*self._pending, *current, *rivals, *self._may_gain(self.alpha)]

    def would_settle(self, scale: float, alpha: float) -> bool:
        """Say whether `scale` times as many rounds with the same figures would give a verdict."""
        if self.slo(self.best, scale) == "unknown":
            return False
        if not self.speedup or any(self.slo(index, scale) == "missed" for index in self.leaders):
            return True
        verdict = by_objective(self.speedup.projected(scale), alpha)
        if verdict in ("tie", "no_speculation"):
            return not self._may_gain(alpha, scale)
        return verdict == "speculate"

    def _outcomes(self, index: int, scale: float = 1) -> dict[str, SloStatus]:
        rounds = rounds_of(self.rounds, index)
        loads = list(zip(*(zip(*each.passes(index), strict=True) for each in rounds), strict=True))
        margin = self.comparison.launch_error(index).shrunk(scale).half_width(2 * self._slo_alpha)
        found = slo.outcomes(self.study, loads, self._slo_alpha, margin, scale)
        if self.finalists[index].overloaded:
            found[slo.PREDICTED_OVERLOAD] = "missed"
        return found

    def _side(self, speculates: bool) -> list[int]:
        """Return the finalists of one kind that can be judged, simplest first."""
        side = [
            index
            for index in self._eligible
            if self.finalists[index].speculates == speculates and index not in self._pending
        ]
        side = [index for index in side if self.finalists[index].may_win] or side
        return sorted(side, key=lambda index: self.finalists[index].complexity)

    def _leader(self, side: list[int]) -> int | None:
        if not side:
            return None
        if viable := [index for index in side if self.slo(index) != "missed"]:
            return reduce(self._better, viable)
        return self._closest(side)

    def _closest(self, indices: list[int]) -> int:
        return min(indices, key=lambda index: self.measured(index).violation)

    def _better(self, simpler: int, other: int) -> int:
        """Return the better of two.

        If they never met, the earlier was beaten before the later joined.
        """
        if not (speedup := self.comparison.speedup(other, simpler)):
            return max(simpler, other)
        return other if speedup.centre > min(_EQUALS, speedup.half_width(FINAL_ALPHA)) else simpler

    def _may_overtake(self, rival: int, leader: int) -> bool:
        speedup = self.comparison.speedup(rival, leader)
        if not speedup or self.slo(rival) == "missed":
            return False
        if speedup.rounds < MIN_ROUNDS or self.slo(leader, _FAR_MORE) != "met":
            return True
        equal = abs(speedup.centre) < _EQUALS
        return not equal and speedup.centre + speedup.half_width(_UNLIKELY) > _EQUALS

    def _may_gain(self, alpha: float, scale: float = 1) -> list[int]:
        """Return the other speculative finalists that may yet clearly beat the baseline."""
        if self.baseline is None or not self.speedup or self.speedup.centre > math.log(1 + CLOSE):
            return []
        rivals = (
            i for i in self._sides[True] if i != self.best_speculative and self.slo(i) != "missed"
        )
        speedups = {index: self.comparison.speedup(index, self.baseline) for index in rivals}
        return [
            index
            for index, speedup in speedups.items()
            if not speedup
            or speedup.centre + speedup.projected(scale).half_width(alpha) > math.log(1 + CLOSE)
        ]

    def _decide(self) -> tuple[Verdict, int]:
        if not self.leaders:
            return "unconfirmed" if self._eligible else "infeasible", 0
        verdict, best = self._choose()
        speculates = self.finalists[best].speculates
        doubts = [
            self.count(best) < MIN_ROUNDS,
            self.slo(best) == "unknown",
            not speculates and self._may_gain(self.alpha),
            verdict != "speculate" and any(each.speculates for each in self._waiting),
            any(
                verdict == "infeasible" or self.finalists[index].speculates != speculates
                for index in self._pending
            ),
        ]
        return "unconfirmed" if any(doubts) else verdict, best

    def _choose(self) -> tuple[Verdict, int]:
        """Choose by the objective, unless one side is proven to miss the SLO."""
        viable = [index for index in self.leaders if self.slo(index) != "missed"]
        if not viable:
            return "infeasible", self._closest(self.leaders)
        verdict = by_objective(self.speedup, self.alpha) if self.speedup else "unconfirmed"
        if len(viable) == 2:
            ahead = self.speedup and self.speedup.centre > math.log(1 + CLOSE)
            return verdict, viable[-1] if verdict == "speculate" or ahead else viable[0]
        (best,) = viable
        side: Verdict = "speculate" if self.finalists[best].speculates else "no_speculation"
        proven = all(self._proven_to_miss(index) for index in self.leaders if index != best)
        return side if proven or verdict == side else "unconfirmed", best

    def _proven_to_miss(self, index: int) -> bool:
        missed = {name for name, outcome in self.outcomes(index).items() if outcome == "missed"}
        return bool(missed - {slo.PREDICTED_OVERLOAD})
