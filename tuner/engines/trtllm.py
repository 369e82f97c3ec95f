"""TensorRT-LLM takes a file for `trtllm-serve MODEL --config`.

It is dropping its n-gram proposer.
"""

from typing import ClassVar

from runtime.config import EngineConfig
from tuner.engines.adapter import VLLM_SERIES, Adapter, Export, Options

_TYPES = {"model": "Draft_Target", "eagle3": "Eagle3", "mtp": "MTP"}


class TensorRt(Adapter):
    name = "trtllm"
    file_name = "trtllm.yaml"
    start = "trtllm-serve TARGET --config THIS_FILE.yaml"
    prefixes = ("trtllm_",)
    series = {
        name: series
        for name, series in VLLM_SERIES.items()
        if name not in ("drafts", "preemptions", "cache_queries", "cache_hits")
    } | {
        "accepted_at": "spec_decode_accepted_tokens_total",
        "drafted_at": "spec_decode_drafted_tokens_total",
        "tpot": "time_per_output_token_seconds",
        "kv_usage": "kv_cache_utilization",
    }
    keys: ClassVar = {
        "revision": "revision",
        "tensor_parallel": "tensor_parallel_size",
        "max_context": "max_seq_len",
        "max_batch": "max_batch_size",
        "prefill_chunk": "max_num_tokens",
    }
    always: ClassVar = {
        "enable_chunked_prefill": True,
        "return_perf_metrics": True,
        "enable_iter_perf_stats": True,
    }
    kinds = tuple(_TYPES)

    def takes_schedule(self, config: EngineConfig) -> bool:
        return config.k_at(1) == config.max_k

    def chunking(self, config: EngineConfig) -> Options:
        max_batch = min(config.max_batch, config.prefill_chunk)
        return super().chunking(config) | {self.keys["max_batch"]: max_batch}

    def speculation(self, export: Export, before: Options) -> Options:
        config = export.config
        kind, model = config.proposer.kind, config.proposer.model
        settings: Options = {"decoding_type": _TYPES[kind], "max_draft_len": config.max_k}
        settings |= {"speculative_model": model} if model else {}
        if len(config.schedule) > 1:
            settings["draft_len_schedule"] = {last: k for _, last, k in export.batch_ranges}
        return {"speculative_config": settings}
