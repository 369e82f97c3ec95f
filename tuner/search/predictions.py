"""Replay predicts these figures of a study beyond its objective."""

from collections import defaultdict

import numpy as np

from runtime.config import EngineConfig
from tuner.replay.acceptance import replay_answer
from tuner.search.predictor import Predictor
from tuner.storage.result import Acceptance

_RATE_STEPS = 8
_COMFORTABLE = 0.5  # a utilisation


def _acceptance(predictor: Predictor, config: EngineConfig) -> Acceptance:
    by_category: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, prompt in enumerate(predictor.simulator.record.prompts):
        by_category[prompt.category] += replay_answer(predictor.simulator, config, index)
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
    """Return each draft's acceptance as a plain chain, as deep as `lead` drafts."""
    k = min(lead.max_k, lead.tree_depth or lead.max_k) or 4
    chain = predictor.baseline_config.replace(k=k, verification=lead.verification)
    return [_acceptance(predictor, chain.replace(draft=draft)) for draft in predictor.study.drafts]


def max_rate(predictor: Predictor, config: EngineConfig) -> float:
    """Return the highest rate of random arrivals that holds the SLO without a growing queue."""
    with_load = predictor.with_load
    saturated = with_load(concurrency=min(config.max_batch, 32)).predict(config).loads
    if not saturated:
        return 0
    (figures,) = saturated.values()
    high = 2 * figures["requests"] / figures["seconds"]
    low = max(high / 256, 1e-4)
    if with_load(rate=low).predict(config).violation:
        return 0
    for _ in range(_RATE_STEPS):
        middle = (low * high) ** 0.5
        low, high = (
            (low, middle) if with_load(rate=middle).predict(config).violation else (middle, high)
        )
    return low


def overload_notes(predictor: Predictor) -> list[str]:
    """Warn of each load that one replica cannot serve. A trace is often a whole fleet's."""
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
