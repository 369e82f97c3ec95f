"""Why the answer is what it is, and what follows from it."""

from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from runtime.config import EngineConfig
from runtime.errors import BudgetError
from runtime.step import Outcome, Work
from tuner.measure.verdict import Standing
from tuner.replay.predictor import Predictor
from tuner.result import Acceptance, Finalist, ParetoPoint, Result
from tuner.shortlist import Shortlist
from tuner.space import label
from tuner.workload.traffic import Job, Window

if TYPE_CHECKING:
    from tuner.search import Search

_RATE_STEPS = 8
_COMFORTABLE = 0.5  # a utilisation


def walk(predictor: Predictor, config: EngineConfig, index: int) -> list[tuple[int, int]]:
    """Recorded answer `index`, replayed alone. For each step after its first token: how many
    tokens were drafted, and how many accepted."""
    prompt = predictor.simulator.record.prompts[index]
    steps: list[tuple[int, int]] = []

    def observe(step: list[Work], outcome: Outcome) -> None:
        steps.extend(
            (work.k, len(tokens) - 1) for work, tokens in zip(step, outcome.tokens, strict=False)
        )

    window = Window([Job(index, prompt.tokens, prompt.params, 0, None)], 1, [])
    with suppress(BudgetError):
        predictor.simulator.run(config, window, observe)
    return steps[1:]


def _acceptance(predictor: Predictor, config: EngineConfig) -> Acceptance:
    by_category: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, prompt in enumerate(predictor.simulator.record.prompts):
        by_category[prompt.category] += walk(predictor, config, index)
    drafted, accepted = np.reshape([s for steps in by_category.values() for s in steps], (-1, 2)).T
    positions = range(int(drafted.max(initial=0)))
    return Acceptance(
        draft=config.draft,
        k=config.max_k,
        by_position=[(accepted > i).sum() / (drafted > i).sum() for i in positions],
        length_by_category={
            category: 1 + np.mean([count for _, count in steps])
            for category, steps in sorted(by_category.items())
            if steps
        },
    )


def acceptance_of_drafts(predictor: Predictor, lead: EngineConfig) -> list[Acceptance]:
    """Every draft of the study as a plain chain, as deep as the config in the lead drafts."""
    k = min(lead.max_k, lead.tree_depth or lead.max_k) or 4
    chain = predictor.plainest.replace(k=k, verification=lead.verification)
    return [_acceptance(predictor, chain.replace(draft=draft)) for draft in predictor.study.drafts]


def max_rate(predictor: Predictor, config: EngineConfig) -> float:
    """The highest rate of random arrivals that holds the SLO without a growing queue."""
    under = predictor.under
    saturated = under(concurrency=min(config.max_batch, 32)).predict(config).loads
    if not saturated:
        return 0
    (figures,) = saturated.values()
    high = 2 * figures["requests"] / figures["seconds"]
    low = max(high / 256, 1e-4)
    if under(rate=low).predict(config).violation:
        return 0
    for _ in range(_RATE_STEPS):
        middle = (low * high) ** 0.5
        low, high = (
            (low, middle) if under(rate=middle).predict(config).violation else (middle, high)
        )
    return low


def overload_notes(predictor: Predictor) -> list[str]:
    """A trace is often a whole fleet's, and a study runs one replica."""
    workload, notes = predictor.study.workload, []
    for load in workload.loads:
        if load.kind != "concurrency" and (utilisation := predictor.utilisation(load)) > 1:
            factor = utilisation / _COMFORTABLE
            advice = f"`time_scale: {workload.time_scale * factor:.3g}`"
            advice = advice if load.kind == "trace" else f"`rate: {load.value / factor:.2g}`"
            notes.append(
                f"By replay, {load} is {utilisation:.3g} times what this engine can serve without "
                f"speculation. {advice} would be {_COMFORTABLE:.0%} of that, and keeps the records."
            )
    return notes


def cost_per_million_tokens(finalist: Finalist, price_per_hour: float) -> float:
    """Averaged over the study's loads, idle time included."""
    rates = [figures["throughput"] or 0 for figures in finalist.measured_figures.values()]
    return float(np.mean([price_per_hour / 3600 / max(rate, 1e-9) * 1e6 for rate in rates]))


def explain(result: Result, standing: Standing, search: "Search", seconds: float) -> None:
    """Add to `result` what replay can say about it; of the knobs, only if `seconds` suffice."""
    predictor, space = search.predictor, search.space
    study, record = predictor.study, predictor.simulator.record
    candidates, contender = standing.candidates, standing.contender
    result.knobs = Shortlist(space, predictor, seconds).effects(candidates[standing.best].choices)
    lead = candidates[standing.best if contender is None else contender].config
    result.acceptance = acceptance_of_drafts(predictor, lead)
    if len(study.objectives) > 1:
        front = (space.config(choices) for choices in search.front())
        points = {str(predictor.predict(config).values): config for config in front}
        result.pareto = [
            ParetoPoint(config=config.as_dict(), predicted=predictor.predict(config).values)
            for config in points.values()
        ]
    for side, index in {"speculation": contender, "baseline": standing.baseline}.items():
        if index is None:
            continue
        finalist, config = result.finalists[index], candidates[index].config
        if finalist.unmet and not predictor.predict(config).violation:
            result.notes.append(
                f"Replay expected {label(config)} to meet the limits that it missed, so no highest "
                "rate is predicted for it."
            )
        elif study.slo:
            result.predicted_max_rate[side] = max_rate(predictor, config)
        if study.price_per_hour:
            cost = cost_per_million_tokens(finalist, study.price_per_hour)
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
