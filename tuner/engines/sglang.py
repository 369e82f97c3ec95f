"""SGLang: a file for `--config`. Its schedule by batch size exists only for EAGLE drafts."""

from typing import Any

from tuner.engines.adapter import VLLM_SERIES, Adapter, Export
from tuner.store import yaml_text


def _write(export: Export) -> str:
    config, k = export.config, export.config.max_k
    settings: dict[str, Any] = {
        "model-path": config.target,
        **export.pin("revision", config.target),
        "dtype": config.dtype,
        "chunked-prefill-size": config.prefill_chunk,
        "max-running-requests": config.max_batch,  # else speculation lowers it to 48
        "enable-metrics": True,
    }
    if config.max_context:
        settings["context-length"] = config.max_context
    if k and config.draft == "ngram":
        settings |= {"speculative-algorithm": "NGRAM", "speculative-num-draft-tokens": k + 1}
    elif k:
        settings |= {
            "speculative-algorithm": "STANDALONE",
            "speculative-draft-model-path": config.draft,
            **export.pin("speculative-draft-model-revision", config.draft),
            "speculative-num-steps": k,
            "speculative-eagle-topk": 1,
            "speculative-num-draft-tokens": k + 1,  # it counts the bonus token
        }
    start = "Start it with: python -m sglang.launch_server --config THIS_FILE.yaml"
    return yaml_text(settings, f"{export.comment}\n{start}")


_SERIES = {name: VLLM_SERIES[name] for name in ("generation_tokens", "ttft", "e2e")} | {
    "drafts": "spec_verify_calls_total",
    "rows_per_draft": "spec_num_draft_tokens",
    "requests": "num_requests_total",
    "tpot": "inter_token_latency_seconds",  # unlike vLLM's, it is per token
    "running": "num_running_reqs",
    "waiting": "num_queue_reqs",
    "kv_usage": "token_usage",
}

SGLANG = Adapter("sglang", "sglang.yaml", _write, ("sglang:", "sglang_"), _SERIES)
