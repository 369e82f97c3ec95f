"""This module decides whether measured runs meet a study's percentile limits."""

import math
from collections.abc import Sequence

import numpy as np

from tuner.config.study import Limit, Study
from tuner.measure.scoring import latencies, queue_growth
from tuner.measure.statistics import effective_counts, upper_bound
from tuner.storage.result import SloStatus
from tuner.workload.runs import Run

ALPHA = 0.05
PREDICTED_OVERLOAD = "growing queue (predicted)"

# One load's runs: for each round, a run from each of the config's launches.
Passes = Sequence[Sequence[Run]]


def requests_to_prove(limit: Limit) -> int:
    """Return how many requests show that a limit is met, if none of them misses it."""
    return math.ceil(math.log(ALPHA) / math.log(max(limit.percentile / 100, ALPHA)))


def outcomes(
    study: Study, loads: Sequence[Passes], alpha: float = ALPHA, margin: float = 0, scale: float = 1
) -> dict[str, SloStatus]:
    """Return the outcome of each limit under all loads, and any other constraint that is missed.

    An outcome must also hold if all latencies are off by `margin`, a logarithm. With `scale`, it is
    the outcome that so many times more of the same data would have.
    """
    found: dict[str, SloStatus] = {}
    for limit in study.limits:
        each = {_outcome(limit, passes, alpha, margin, scale) for passes in loads}
        found[limit.name] = worst(each)
    for load, passes in zip(study.workload.loads, loads, strict=True):
        if any(run.failed for runs in passes for run in runs):
            found["failed requests"] = "missed"
        if load.kind != "concurrency":
            steady = sum(any(queue_growth(run) <= 0 for run in runs) for runs in passes)
            if upper_bound(steady, len(passes), alpha) < 0.5:
                found["growing queue"] = "missed"
    return found


def worst(found: set[SloStatus]) -> SloStatus:
    if "missed" in found:
        return "missed"
    return "unknown" if "unknown" in found else "met"


def _outcome(limit: Limit, passes: Passes, alpha: float, margin: float, scale: float) -> SloStatus:
    seen = [[latencies(run.served)[limit.metric] for run in runs] for runs in passes]

    def counts(seconds: float) -> tuple[float, float]:
        """A request that two launches served is still one request."""
        over = [sum((each > seconds).sum() for each in runs) / len(runs) for runs in seen]
        totals = [sum(map(len, runs)) / len(runs) for runs in seen]
        misses, total = effective_counts(np.array(over), np.array(totals))
        return misses * scale, total * scale

    factor, share = math.exp(min(margin, 50)), limit.percentile / 100
    misses, total = counts(limit.seconds / factor)
    if upper_bound(misses, total, alpha) <= 1 - share:
        return "met"
    misses, total = counts(limit.seconds * factor)
    return "missed" if upper_bound(total - misses, total, alpha) < share else "unknown"
