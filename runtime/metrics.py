"""These are one engine's Prometheus metrics.

After the prefix, names and meanings are vLLM's where it has them. All are read from host counters,
so a scrape never touches the device.
"""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime.request import Request
from runtime.scheduler import Scheduler
from runtime.step import PHASES, ScheduledRequest, StepOutput

PREFIX = "specdec_"
# From 0.1 ms to 13 minutes, each bound at most 1.5 times the last.
BUCKETS = [round(n * 10.0**power, 6) for power in range(-4, 3) for n in (1, 1.5, 2, 3, 4, 5, 6, 8)]

_LATENCIES = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "request_time_per_output_token_seconds": "A request's mean time per token after its first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to first being scheduled.",
}


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler, model: str) -> None:
        self.registry = CollectorRegistry()
        self._scheduler, self._model = scheduler, model
        self._first_token, self._per_token, self._end_to_end, self._queue = (
            self._histogram(name, text).labels(model) for name, text in _LATENCIES.items()
        )
        phases = self._histogram("step_phase_seconds", "Time in each phase of a step.", "phase")
        self._phases = [phases.labels(model, phase) for phase in PHASES]
        self._finished = Counter(
            f"{PREFIX}request_success",
            "Requests that ended, by reason.",
            ["model_name", "finished_reason"],
            registry=self.registry,
        )
        self.registry.register(self)
        scheduler.on_step.append(self._observe_step)
        scheduler.on_finish.append(self._observe_request)

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        names = ["model_name", *labels]
        return Histogram(PREFIX + name, text, names, buckets=BUCKETS, registry=self.registry)

    def _observe_step(self, step: list[ScheduledRequest], output: StepOutput) -> None:
        for histogram, seconds in zip(self._phases, output.seconds, strict=True):
            histogram.observe(seconds)

    def _observe_request(self, request: Request) -> None:
        self._finished.labels(self._model, request.finish_reason).inc()
        arrived, first, last = request.arrived_at, request.first_token_at, request.finished_at
        if request.scheduled_at is not None:
            self._queue.observe(request.scheduled_at - arrived)
        if first is not None and last is not None:
            self._first_token.observe(first - arrived)
            if request.finish_reason in ("stop", "length"):
                self._end_to_end.observe(last - arrived)
                self._per_token.observe((last - first) / max(request.output_length - 1, 1))

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        totals, target, draft = scheduler.counters, scheduler.target_pool, scheduler.draft_pool
        # Accepted is read first and counted last, so that a scrape never shows a rate above 1.
        accepted, drafts, drafted = totals.accepted_tokens, totals.drafts, totals.draft_tokens
        counters = {
            "spec_decode_num_drafts": (drafts, "Request-steps that drafted."),
            "spec_decode_num_draft_tokens": (drafted, "Draft tokens proposed."),
            "spec_decode_num_accepted_tokens": (accepted, "Without the bonus, before stops trim."),
            "spec_decode_num_emitted_tokens": (totals.emitted_tokens, "Delivered by those steps."),
            "spec_decode_num_draft_waits": (totals.draft_waits, "Steps that lacked draft blocks."),
            "prompt_tokens": (totals.prompt_tokens, "Prompt tokens admitted."),
            "prefix_cache_hits": (totals.cached_tokens, "Prompt tokens found in the cache."),
            "generation_tokens": (totals.generation_tokens, "Tokens generated."),
            "num_preemptions": (totals.preemptions, "Requests sent back to wait."),
        }
        gauges = {
            "spec_decode_draft_acceptance_rate": (accepted / max(drafted, 1), "Since the start."),
            "spec_decode_efficiency": (
                (accepted + drafts) / max(drafted + drafts, 1),
                "Tokens gained over the most that the drafts allowed, since the start.",
            ),
            "kv_cache_usage_perc": (target.used / target.size, "The target's pool, from 0 to 1."),
            "draft_kv_cache_usage_perc": (draft.used / max(draft.size, 1), "The draft's pool."),
            "num_requests_running": (len(scheduler.running), "Requests in the batch."),
            "num_requests_waiting": (len(scheduler.waiting), "Requests in the queue."),
        }
        for kind, series in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, (value, text) in series.items():
                family = kind(PREFIX + name, text, labels=["model_name"])
                family.add_metric([self._model], value)
                yield family
        for what, counts in (
            ("accepted", totals.accepted_per_position),
            ("draft", totals.drafted_per_position),
        ):
            family = CounterMetricFamily(
                f"{PREFIX}spec_decode_num_{what}_tokens_per_pos",
                f"{what.capitalize()} tokens at each position, from 0.",
                labels=["model_name", "position"],
            )
            for position, count in enumerate(counts):
                family.add_metric([self._model, str(position)], count)
            yield family
