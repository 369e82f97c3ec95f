"""This module turns predicted or measured runs into a study's objectives and constraints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from runtime.counters import Counters
from tuner.config.study import Limit, Objective, Study
from tuner.workload.runs import Run, Served

UNITS = {
    "throughput": "tokens/s",
    "goodput": "requests/s within the SLO",
    "latency": "s end to end",
}
_REPORTED_PERCENTILES = (50, 95)
_MIN_REQUESTS_FOR_GROWTH = 8


def latencies(served: Sequence[Served]) -> dict[str, np.ndarray]:
    arrived, first, finished, tokens = np.array(served, float).reshape(-1, 4).T
    per_token = (finished - first) / np.maximum(tokens - 1, 1)
    return {"ttft": first - arrived, "tpot": per_token, "e2e": finished - arrived}


def percentile(values: np.ndarray, rank: float) -> float:
    """Return an observed value, and never one that is interpolated below it."""
    return float(np.percentile(values, rank, method="inverted_cdf")) if len(values) else 0.0


def requests_to_estimate(limit: Limit) -> int:
    """Return how many requests it takes to expect one beyond the percentile."""
    return max(math.ceil(round(100 / (100 - limit.percentile), 6)), 10)


def ratio_terms(run: Run, objective: Objective, limits: list[Limit]) -> tuple[float, float]:
    """Return the two sums whose ratio is the objective. Sums pool and resample cheaply."""
    if objective == "throughput":
        return sum(request.tokens for request in run.served), run.seconds
    seen = latencies(run.served)
    if objective == "latency":
        return float(seen["e2e"].sum()), len(run.served)
    good = np.all([seen[limit.metric] <= limit.seconds for limit in limits], axis=0)
    return int(good.sum()), run.seconds


def _backlog(run: Run) -> np.ndarray:
    """Return how many requests were under way just after each arrival."""
    arrived = np.sort([request.arrived for request in run.served])
    finished = np.sort([request.finished for request in run.served])
    return np.searchsorted(arrived, arrived, "right") - np.searchsorted(finished, arrived, "right")


def most_in_flight(run: Run) -> int:
    return int(_backlog(run).max(initial=0))


def queue_growth(run: Run) -> float:
    """Return a value above 0 if the backlog kept growing.

    That is so if its lowest point in the last quarter of the arrivals lies well above its mean in
    the second quarter. A burst that drains does not count.
    """
    count = len(run.served)
    if count < _MIN_REQUESTS_FOR_GROWTH:
        return -1.0
    backlog = _backlog(run)
    early, late = backlog[count // 4 : count // 2].mean(), backlog[3 * count // 4 :].min()
    return float((late - early) / max(0.04 * count, 3, 0.25 * early) - 1)


@dataclass(frozen=True)
class Score:
    """A score describes one config under every load of a study."""

    values: dict[str, float]  # by objective: the geometric mean over the loads
    constraints: dict[str, float]  # the worst over the loads; met at 0 or below
    loads: dict[str, dict[str, float]]  # each load's figures

    @property
    def violation(self) -> float:
        return sum(max(value, 0) for value in self.constraints.values())

    def merit(self, objective: str) -> float:
        """Return the objective so that higher is better, and a ratio of two is a speedup."""
        value = self.values[objective]
        return 1 / value if objective == "latency" and value else value

    def rank(self, objective: str) -> tuple[float, float]:
        """Return a sort key that is highest for the nearest to feasible, and then for the best."""
        return -self.violation, self.merit(objective)


def cannot_run(study: Study) -> Score:
    worst: dict[str, float] = {name: 1e9 if name == "latency" else 0.0 for name in study.objectives}
    return Score(worst, {"memory": 1e3}, {})


def score(study: Study, runs: Sequence[Sequence[Run]]) -> Score:
    """Score a config. `runs` holds the runs to pool for each of the study's loads."""
    limits, loads = study.limits, {}
    constraints: dict[str, float] = {"memory": 0}

    def constrain(name: str, value: float) -> None:
        constraints[name] = max(value, constraints.get(name, -math.inf))

    for load, pooled in zip(study.workload.loads, runs, strict=True):
        figures = loads[str(load)] = summarise(pooled, limits)
        constrain(
            "failed requests", figures["failed"] / (figures["failed"] + figures["requests"]) * 100
        )
        if load.kind != "concurrency":
            constrain("growing queue", float(np.median([queue_growth(run) for run in pooled])))
        for limit in limits:
            constrain(limit.name, figures[limit.name] / limit.seconds - 1)
    values: dict[str, float] = {
        name: math.prod(figures[name] for figures in loads.values()) ** (1 / len(loads))
        for name in study.objectives
    }
    return Score(values, constraints, loads)


def pooled_counters(runs: Sequence[Run]) -> Counters:
    return reduce(Counters.plus, (run.counters for run in runs))


def summarise(runs: Sequence[Run], limits: list[Limit]) -> dict[str, float]:
    served = [request for run in runs for request in run.served]
    seen, counters = latencies(served), pooled_counters(runs)
    figures: dict[str, float] = {"requests": len(served), "failed": sum(run.failed for run in runs)}
    figures["seconds"] = sum(run.seconds for run in runs)
    objectives: list[Objective] = ["throughput", "latency"]
    for name in [*objectives, "goodput"] if limits else objectives:
        top, bottom = np.sum([ratio_terms(run, name, limits) for run in runs], axis=0)
        figures[name] = float(top / bottom) if bottom else 0.0
    for metric, values in seen.items():
        figures |= {f"{metric}_p{rank}": percentile(values, rank) for rank in _REPORTED_PERCENTILES}
    figures |= {limit.name: percentile(seen[limit.metric], limit.percentile) for limit in limits}
    accepted = counters.accepted_tokens
    return figures | {
        "acceptance_rate": accepted / max(counters.draft_tokens, 1),
        "acceptance_length": 1 + accepted / max(counters.drafts, 1),
        "drafting_share": counters.drafts / max(counters.request_steps, 1),
        "batch": counters.request_steps / max(counters.steps, 1),
        "cache_hit_rate": counters.cached_tokens / max(counters.prompt_tokens, 1),
        "preemptions": counters.preemptions,
        "draft_waits": counters.draft_waits,
    }
