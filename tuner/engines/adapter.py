"""What the tuner needs to know about an engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runtime.config import EngineConfig, is_model

# Our name for each series, and vLLM's after its prefix. Most engines follow vLLM.
VLLM_SERIES = {
    "drafts": "spec_decode_num_drafts_total",
    "draft_tokens": "spec_decode_num_draft_tokens_total",
    "accepted_tokens": "spec_decode_num_accepted_tokens_total",
    "accepted_at": "spec_decode_num_accepted_tokens_per_pos_total",
    "generation_tokens": "generation_tokens_total",
    "requests": "request_success_total",
    "ttft": "time_to_first_token_seconds",
    # Not the inter-token latency, which counts steps and so rises as speculation speeds text up.
    "tpot": "request_time_per_output_token_seconds",
    "e2e": "e2e_request_latency_seconds",
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
    "kv_usage": "kv_cache_usage_perc",
}


@dataclass(frozen=True)
class Export:
    config: EngineConfig
    comment: str
    revisions: dict[str, str]
    same_vocabulary: bool = True

    def pin(self, key: str, model: str) -> dict[str, str]:
        """A folder has no revision to pin."""
        known = model in self.revisions and not Path(model).is_absolute()
        return {key: self.revisions[model]} if known else {}

    @property
    def batch_ranges(self) -> list[tuple[int, int, int]]:
        """The k schedule as inclusive ranges of batch size, with their k."""
        starts = list(self.config.schedule)
        ends = [start - 1 for start in starts[1:]] + [max(self.config.max_batch, starts[-1])]
        return list(zip(starts, ends, self.config.schedule.values(), strict=True))


@dataclass(frozen=True)
class Adapter:
    name: str
    file_name: str
    write: Callable[[Export], str]
    prefixes: tuple[str, ...]
    series: dict[str, str] = field(default_factory=lambda: VLLM_SERIES)
    ngram: bool = True
    mixed_vocabularies: bool = False
    takes_schedule: Callable[[EngineConfig], bool] = lambda config: False

    def lacks(self, config: EngineConfig, same_vocabulary: bool = True) -> list[str]:
        """What in `config`'s way of speculating it cannot do."""
        if config.draft == "none":
            return []
        model = is_model(config.draft)
        missing = {
            f"the {config.draft} proposer": not (model or (self.ngram and config.draft == "ngram")),
            "a draft padded to another vocabulary": not (
                same_vocabulary or self.mixed_vocabularies
            ),
            "k: auto": config.k == "auto",
            "this k schedule": len(config.schedule) > 1 and not self.takes_schedule(config),
            "trees": model and config.tree_depth > 0,
            "copying beside a draft model": model and config.copy_from > 0,
        }
        return [what for what, absent in missing.items() if absent]
