"""These functions describe a draft's acceptance, as one probability or step by step."""

from contextlib import suppress

import scipy

from runtime.config import EngineConfig
from runtime.errors import BudgetError
from runtime.step import ScheduledRequest, StepOutput
from tuner.replay.simulator import Simulator
from tuner.workload.windows import Job, Window


def tokens_per_step(probability: float, k: float) -> float:
    return (1 - probability ** (k + 1)) / (1 - probability)


def acceptance_probability(length: float, k: float) -> float:
    """Return the probability for which `tokens_per_step` gives this `length`."""
    high = 1 - 1e-6
    wanted = min(max(length, 1), tokens_per_step(high, k))
    return scipy.optimize.brentq(
        lambda probability: tokens_per_step(probability, k) - wanted, 0, high
    )


def replay_answer(simulator: Simulator, config: EngineConfig, index: int) -> list[tuple[int, int]]:
    """Replay recorded answer `index` alone.

    For each step after its first token, return how many tokens were drafted and how many were
    accepted.
    """
    prompt = simulator.record.prompts[index]
    steps: list[tuple[int, int]] = []

    def observe(step: list[ScheduledRequest], output: StepOutput) -> None:
        steps.extend(
            (scheduled.k, len(tokens) - 1)
            for scheduled, tokens in zip(step, output.tokens, strict=False)
        )

    window = Window([Job(index, prompt.tokens, prompt.params, 0, None)], 1, [])
    with suppress(BudgetError):
        simulator.run(config, window, observe)
    return steps[1:]
