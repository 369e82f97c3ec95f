"""Signals are the figures that people look at, derived from a reading."""

from statistics import fmean

from pydantic import BaseModel

from tuner.engines.metrics import HISTOGRAMS, Reading


class Recommendation(BaseModel):
    k: int
    predicted_gain: float  # tokens per second over those at the k now in use


class Signals(BaseModel):
    """All is measured but the `expected_` figures and the recommendation. None means unknown."""

    time: float
    engines: list[str]
    speculating: bool
    acceptance_rate: float | None = None
    acceptance_length: float | None = None
    acceptance_by_position: list[float] = []
    mean_k: float | None = None
    generation_tokens: float = 0
    requests: float = 0
    tokens_per_second: float | None = None
    mean_seconds: dict[str, float] = {}
    batch: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    expected_acceptance_length: float | None = None
    slo: dict[str, str] = {}
    alerts: dict[str, str] = {}
    recommendation: Recommendation | None = None

    @property
    def conclusion(self) -> str:
        if self.alerts:
            return " ".join(self.alerts.values())
        if not self.generation_tokens and not self.speculating:
            return "No tokens were generated, so there is nothing to judge."
        if not self.speculating:
            return "Speculation is off: no tokens were drafted."
        tuned = ", as tuned" if self.expected_acceptance_length else ""
        return f"Speculation yields {self.acceptance_length:.2f} tokens a step{tuned}."


def read_signals(reading: Reading, time: float, seconds: float | None) -> Signals:
    """Return the signals of `reading`, which covers `seconds` if that is known."""
    count, gauges = reading.count, reading.gauges
    drafting = reading.draft_counts()
    signals = Signals(
        time=time,
        engines=sorted(reading.engines),
        speculating=drafting is not None,
        generation_tokens=count("generation_tokens"),
        requests=count("requests"),
        tokens_per_second=count("generation_tokens") / seconds if seconds else None,
        mean_seconds={
            name: count(f"{name}_sum") / count(f"{name}_count")
            for name in HISTOGRAMS
            if count(f"{name}_count")
        },
    )
    if drafting:
        drafts, drafted, accepted, by_position = drafting
        signals.acceptance_rate, signals.mean_k = accepted / drafted, drafted / drafts
        signals.acceptance_length = 1 + accepted / drafts
        signals.acceptance_by_position = [each / drafts for each in by_position]
    for ours, name in (("batch", "running"), ("waiting", "waiting"), ("kv_usage", "kv_usage")):
        values = gauges.get(name, [])
        if values:  # the batch is that of a replica while it has work
            setattr(signals, ours, fmean([v for v in values if v or ours != "batch"] or [0]))
    return signals
