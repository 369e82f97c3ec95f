"""Replay explains why a result is what it is, and what follows from it."""

import numpy as np

from tuner.config.labels import label
from tuner.measure.verdict import Analysis
from tuner.search.optimizer import Search
from tuner.search.predictions import acceptance_of_drafts, max_rate
from tuner.search.shortlist import Shortlist
from tuner.storage.result import FinalistResult, ParetoPoint, Result


def cost_per_million_tokens(entry: FinalistResult, price_per_hour: float) -> float:
    """Return the cost averaged over the study's loads, with idle time included."""
    rates = [figures["throughput"] or 0 for figures in entry.measured_figures.values()]
    return float(np.mean([price_per_hour / 3600 / max(rate, 1e-9) * 1e6 for rate in rates]))


def explain(result: Result, analysis: Analysis, search: Search, seconds: float) -> None:
    """Add replay's predictions to `result`. The knobs' effects are left out after `seconds`."""
    predictor, space = search.predictor, search.space
    study, record = predictor.study, predictor.simulator.record
    finalists, best_speculative = analysis.finalists, analysis.best_speculative
    effects = Shortlist(space, predictor, seconds).effects(finalists[analysis.best].knobs)
    result.knobs = [effect for effect in effects if effect.knob in study.engine.traits.knobs]
    lead = finalists[analysis.best if best_speculative is None else best_speculative].config
    result.acceptance = acceptance_of_drafts(predictor, lead)
    if len(study.objectives) > 1:
        front = (space.config(knobs) for knobs in search.front())
        points = {str(predictor.predict(config).values): config for config in front}
        result.pareto = [
            ParetoPoint(config=config.as_dict(), predicted=predictor.predict(config).values)
            for config in points.values()
        ]
    for side, index in {"speculation": best_speculative, "baseline": analysis.baseline}.items():
        if index is None:
            continue
        entry, config = result.finalists[index], finalists[index].config
        if entry.unmet and not predictor.predict(config).violation:
            result.notes.append(
                f"Replay expected {label(config)} to meet the limits that it missed, so no highest "
                "rate is predicted for it."
            )
        elif study.slo:
            result.predicted_max_rate[side] = max_rate(predictor, config)
        if study.price_per_hour:
            cost = cost_per_million_tokens(entry, study.price_per_hour)
            result.measured_cost_per_million_tokens[side] = cost
    if result.objective == "throughput" and (study.workload.rate or study.workload.trace):
        result.notes.append(
            "Below saturation, arrivals set the throughput of every config; `objective: latency` "
            "tells them apart."
        )
    if (
        any(prompt.params.temperature for prompt in record.prompts)
        and lead.verification != "coupled"
    ):
        result.notes.append(f"Replay models {lead.verification} verification in distribution only.")
