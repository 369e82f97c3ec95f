"""This module turns each finalist's rounds into its entry in the result."""

import numpy as np

from runtime.config import EngineConfig
from runtime.step import PHASES
from tuner.measure.rounds import Finalist, Round, rounds_of
from tuner.measure.scoring import pooled_counters, score
from tuner.measure.traffic import Traffic
from tuner.measure.verdict import Analysis
from tuner.storage.result import FinalistResult
from tuner.workload.runs import Run

_FULL_DRAFTS = 0.9  # of k, which steps must draft on average for positions to be told apart


def finalist_result(traffic: Traffic, rounds: list[Round], index: int) -> FinalistResult:
    """Return a finalist's figures. Its prediction is for the same rounds, uncorrected."""
    study, finalist = traffic.study, traffic.measurements.finalists[index]
    objective, own = study.objectives[0], rounds_of(rounds, index)
    entry = _unmeasured(finalist, objective)
    if finalist.failure or not own:
        return entry
    passes = [runs for each in own for runs in each.passes(index)]
    replayed = [traffic.replay(index, each.number, each.runs[index]) for each in own]
    measured, predicted = (score(study, list(zip(*x, strict=True))) for x in (passes, replayed))
    entry.predicted, entry.predicted_figures = predicted.values[objective], predicted.loads
    entry.measured, entry.rounds = measured.values[objective], len(own)
    runs = [run for each in passes for run in each]
    unread = {name for run in runs for name in run.unread}
    entry.measured_figures = {
        load: {name: None if name in unread else value for name, value in figures.items()}
        for load, figures in measured.loads.items()
    }
    seconds = np.sum([run.phase_seconds for run in runs], axis=0).tolist()
    entry.measured_seconds = dict(zip(PHASES, seconds, strict=True)) if any(seconds) else {}
    entry.measured_acceptance_by_position = acceptance_by_position(finalist.config, runs)
    return entry


def judged_finalists(traffic: Traffic, analysis: Analysis) -> list[FinalistResult]:
    """Return every finalist with its SLO's outcomes and its speedup over the best baseline."""
    entries = []
    for index in range(len(analysis.finalists)):
        entry = finalist_result(traffic, analysis.rounds, index)
        if entry.measured is not None:
            outcomes = analysis.outcomes(index)
            entry.slo = {limit.name: outcomes[limit.name] for limit in traffic.study.limits}
            entry.unmet = [name for name, outcome in outcomes.items() if outcome == "missed"]
            entry.unproven = [name for name, outcome in outcomes.items() if outcome == "unknown"]
            if index != analysis.baseline:
                entry.speedup = analysis.interval(index, analysis.baseline)
        entries.append(entry)
    return entries


def acceptance_by_position(config: EngineConfig, runs: list[Run]) -> list[float] | None:
    """Return the share accepted at each position, or None if the counters lack it."""
    counters, unread = pooled_counters(runs), {name for run in runs for name in run.unread}
    partial = counters.draft_tokens < _FULL_DRAFTS * config.max_k * counters.drafts
    if "accepted_per_position" in unread or (partial and "drafted_per_position" in unread):
        return None
    rates = np.divide(counters.accepted_per_position, counters.drafted_per_position)
    # A tree's nodes are counted as positions, but no path is longer than its depth.
    return rates[: config.tree_depth or None].tolist()


def _unmeasured(finalist: Finalist, objective: str) -> FinalistResult:
    return FinalistResult(
        config=finalist.config.as_dict(),
        flags=finalist.flags,
        current=finalist.current,
        predicted=finalist.predicted.values[objective],
        predicted_figures=finalist.predicted.loads,
        measured=None,
        unmet=[finalist.failure] if finalist.failure else [],
        equality=finalist.equality,
    )
