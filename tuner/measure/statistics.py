"""This module has intervals for a speedup, bounds for a proportion, and the plan of looks.

A speedup is handled as its logarithm. A table is an array [rounds, loads, 2], whose last axis holds
two sums. Their ratio is the objective, turned so that higher is better.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy

from tuner.storage.result import Interval

# A study looks at its data many times, and each look is a chance to be wrong. As in Haybittle and
# Peto's design, looks along the way get very little of the 5%, which leaves most for the last.
INTERIM_ALPHA = 0.002
FINAL_ALPHA = 0.035
FIRST_LOOK = 6  # rounds
_LOOK_GROWTH = 1.2

_FLOOR = 1e-3  # This keeps the logarithm finite where no request met the SLO.
# Before any round, a prompt's measured gain is expected to follow its replayed gain one to one,
# give or take this much.
_SLOPE_DEVIATION = 0.5


def next_look(rounds: int) -> int:
    """Return the number of rounds at which the next look is planned."""
    look = FIRST_LOOK
    while look <= rounds:
        look = math.ceil(look * _LOOK_GROWTH)
    return look


def final_alpha(look: int) -> float:
    """Return the error rate of a study's `look`th last look. Each resumed run adds one."""
    return FINAL_ALPHA / look**2


class ErrorTerm(NamedTuple):
    """This is one source of error, with the degrees of freedom behind its estimate."""

    variance: float = 0
    dof: float = math.inf

    def half_width(self, alpha: float) -> float:
        """Return the half width of a t interval for this error alone."""
        return float(scipy.special.stdtrit(self.dof, 1 - alpha / 2)) * math.sqrt(self.variance)

    def shrunk(self, factor: float) -> "ErrorTerm":
        """Return what `factor` times as much data would leave of it."""
        return ErrorTerm(self.variance / factor, self.dof * factor)


_NO_ERROR = ErrorTerm()


@dataclass(frozen=True)
class Estimate:
    """This is the logarithm of a speedup, with the reasons why it is uncertain."""

    centre: float
    rounds: int
    noise: ErrorTerm | None = None  # None until there are enough rounds to show it.
    prompts: ErrorTerm = _NO_ERROR
    launches: ErrorTerm = _NO_ERROR
    seen: int = 1  # The distinct prompts that it rests on,
    available: int = 1  # and those that the study has.
    replayed: bool = False  # Whether replay carried it beyond the measured prompts.

    def prompt_half_width(self, alpha: float) -> float:
        """Return the half width that comes from which prompts were drawn.

        A sample can miss a rare kind of prompt altogether, and its spread then shows nothing of it.
        So while prompts remain unseen, one more is allowed for, whose time under speculation
        differs from the others' by as much as their whole time.
        """
        unseen = ErrorTerm((1 - self.seen / self.available) / self.seen**2)
        return math.hypot(self.prompts.half_width(alpha), unseen.half_width(alpha))

    def half_width(self, alpha: float) -> float:
        """Return the interval's half width.

        Each error keeps its own degrees of freedom, which errs on the wide side (Banerjee).
        """
        if self.noise is None:
            return math.inf
        errors = (
            self.noise.half_width(alpha),
            self.launches.half_width(alpha),
            self.prompt_half_width(alpha),
        )
        return math.hypot(*errors)

    def interval(self, alpha: float) -> Interval:
        value = math.exp(self.centre)
        if self.noise is None:
            return Interval(value=value)
        factor = math.exp(min(self.half_width(alpha), 50))
        return Interval(value=value, low=value / factor, high=value * factor)

    def projected(self, factor: float) -> Self:
        """Return the estimate as it would stand after `factor` times as many rounds."""
        seen = min(round(self.seen * factor), self.available)
        return replace(
            self,
            noise=self.noise and self.noise.shrunk(factor),
            launches=self.launches.shrunk(factor),
            prompts=self.prompts.shrunk(seen / self.seen),
            seen=seen,
        )


def log_merit(sums: np.ndarray) -> np.ndarray:
    """From sums over rounds, [..., loads, 2], return the log of the geometric mean over loads."""
    logs = np.log(np.maximum(sums, _FLOOR))
    return (logs[..., 0] - logs[..., 1]).mean(-1)


class Ratio(NamedTuple):
    """This is the log of one table's objective over another's, with what each round adds to it."""

    centre: float
    deviations: np.ndarray  # The jackknife's pseudo-values, less their mean.

    @classmethod
    def of(cls, ours: np.ndarray, theirs: np.ndarray) -> Self:
        first, second = ours.sum(0), theirs.sum(0)
        without = log_merit(first - ours) - log_merit(second - theirs)
        centre = float(log_merit(first) - log_merit(second))
        return cls(centre, (len(ours) - 1) * (without.mean() - without))

    @property
    def error(self) -> ErrorTerm:
        count = len(self.deviations)
        return ErrorTerm(float(self.deviations @ self.deviations) / count / (count - 1), count - 1)


def with_control_variate(
    measured: Ratio, replayed: Ratio, population: float
) -> tuple[float, ErrorTerm]:
    """Move a measured ratio from its own prompts to all of the recorded ones, and return its error.

    `replayed` is replay's ratio on the measured rounds, and `population` its ratio on the whole
    record. The move takes replay's word for how those prompts differ. A regression of the measured
    on the replayed gains tests that word, and whatever doubt it leaves is added to the error. Its
    slope is not used for the move, since rounds with no rare prompt would flatten it.
    """
    y, x, shift = measured.deviations, replayed.deviations, population - replayed.centre
    residual = Ratio(0, y - x).error
    scatter = max(min((y - x) @ (y - x), y @ y) / residual.dof, 1e-12)
    prior = scatter / _SLOPE_DEVIATION**2
    slope, doubt = (x @ y + prior) / (x @ x + prior), scatter / (x @ x + prior)
    variance = residual.variance + shift**2 * float((slope - 1) ** 2 + doubt)
    return measured.centre + shift, ErrorTerm(variance, residual.dof)


def stratified_error(influences: Sequence[float], strata: Sequence[str]) -> ErrorTerm:
    """Return the error of a sum over prompts that were drawn in proportion from their categories.
    Categories with too few prompts to show a spread count as one."""
    sizes = Counter(strata)
    groups = np.unique([name if sizes[name] > 2 else "" for name in strata], return_inverse=True)[1]
    counts = np.bincount(groups)
    if len(strata) <= len(counts):
        return ErrorTerm()
    centred = np.asarray(influences) - (np.bincount(groups, influences) / counts)[groups]
    dof = len(strata) - len(counts)
    return ErrorTerm(float(centred @ centred) * len(strata) / dof, dof)


def effective_counts(events: np.ndarray, totals: np.ndarray) -> tuple[float, float]:
    """From each round's counts, return the totals of an equally telling independent sample.

    Slow requests come in bursts, and a burst says less than as many separate requests would. So
    both totals are divided by the design effect, as Korn and Graubard do.
    """
    count, total, rounds = float(events.sum()), float(totals.sum()), len(totals)
    if not 0 < count < total or rounds < 2:
        return count, total
    share = count / total
    between = ((events - share * totals) ** 2).sum() * rounds / (rounds - 1)
    effect = max(float(between) / (total * share * (1 - share)), 1)
    return count / effect, total / effect


def upper_bound(events: float, total: float, alpha: float) -> float:
    """Return Clopper and Pearson's exact one-sided bound on a proportion."""
    if events >= total:
        return 1
    return float(scipy.special.betaincinv(events + 1, total - events, 1 - alpha))
