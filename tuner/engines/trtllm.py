"""TensorRT-LLM: a file for `trtllm-serve MODEL --config`. Its n-gram proposer is being removed."""

import shlex
from typing import Any

from runtime.config import EngineConfig
from tuner.engines.adapter import VLLM_SERIES, Adapter, Export
from tuner.store import yaml_text


def _write(export: Export) -> str:
    config = export.config
    settings: dict[str, Any] = {
        **export.pin("revision", config.target),
        "max_batch_size": min(config.max_batch, config.prefill_chunk),
        "max_num_tokens": config.prefill_chunk,
        "enable_chunked_prefill": True,
        "return_perf_metrics": True,
        "enable_iter_perf_stats": True,
    }
    if config.max_k:
        speculation = settings["speculative_config"] = {
            "decoding_type": "Draft_Target",
            "speculative_model": config.draft,
            "max_draft_len": config.max_k,
        }
        if len(config.schedule) > 1:
            speculation["draft_len_schedule"] = {last: k for _, last, k in export.batch_ranges}
    start = f"Start it with: trtllm-serve {shlex.quote(config.target)} --config THIS_FILE.yaml"
    return yaml_text(settings, f"{export.comment}\n{start}")


def _starts_longest(config: EngineConfig) -> bool:
    return config.k_at(1) == config.max_k


_SERIES = {name: series for name, series in VLLM_SERIES.items() if name != "drafts"} | {
    "accepted_at": "spec_decode_accepted_tokens_total",
    "drafted_at": "spec_decode_drafted_tokens_total",
    "tpot": "time_per_output_token_seconds",
    "kv_usage": "kv_cache_utilization",
}

TRTLLM = Adapter(
    "trtllm",
    "trtllm.yaml",
    _write,
    ("trtllm_",),
    _SERIES,
    ngram=False,
    takes_schedule=_starts_longest,
)
