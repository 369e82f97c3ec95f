"""An external engine's profile rests on its counters, and on when its chunks arrive."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

from runtime.proposers.registry import DRAFTS_WITHOUT_MODEL
from tuner.backends.external.calibration import Calibration
from tuner.engines.adapter import Launchable, ServerInfo
from tuner.measure.steadiness import slowness, steady_rounds
from tuner.measure.traffic import Traffic
from tuner.replay.costs import CostModel
from tuner.replay.policy import ExternalPolicy
from tuner.replay.record import Answer, Guesses, Record
from tuner.replay.simulator import Simulator
from tuner.workload.corpus import Prompt


@dataclass
class DraftProfile:
    """One launch at the largest k showed this of a draft model."""

    guesses: list[Guesses] = field(default_factory=list)
    calibration: Calibration | None = None
    kv_tokens: int = 0
    failure: str | None = None


@dataclass
class ExternalProfile:
    prompts: list[Prompt]
    answers: list[Answer]
    adapter: Launchable
    server: ServerInfo
    calibration: Calibration  # These steps were timed without speculation.
    drafts: dict[str, DraftProfile]

    @property
    def failures(self) -> list[str]:
        return [profile.failure for profile in self.drafts.values() if profile.failure]

    def simulator(self, traffic: Traffic | None = None) -> Simulator:
        server, timings = self.server, list(self.calibration.timings)
        kv_tokens, guesses = dict.fromkeys(DRAFTS_WITHOUT_MODEL, server.kv_tokens), {}
        for draft, profile in self.drafts.items():
            if profile.calibration:
                timings += profile.calibration.timings
                kv_tokens[draft], guesses[draft] = profile.kv_tokens, profile.guesses
        policy = ExternalPolicy(
            server.context,
            kv_tokens,
            server.block_tokens,
            self.adapter.drafts_ahead,
            self.adapter.prefill_first,
            self.calibration.request_seconds,
            _corrections(traffic) if traffic else {},
        )
        record = Record(self.prompts, self.answers, guesses).copy()
        return Simulator(record, CostModel.fit(timings, False, opaque=True), {}, False, policy)


def _corrections(traffic: Traffic) -> dict[str, float]:
    """For each draft that was measured, return how much longer it took than replay expected."""
    ratios = defaultdict(list)
    for each in steady_rounds(traffic):
        for index, runs in each.runs.items():
            if not (finalist := traffic.measurements.finalists[index]).flags:
                ratios[finalist.config.draft].append(slowness(traffic, index, each.number, runs))
    return {draft: median(values) for draft, values in ratios.items()}
