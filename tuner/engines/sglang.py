"""SGLang takes a file for `--config`. Its k schedules need a second file, and are not used."""

from pathlib import Path
from typing import Any, ClassVar

from runtime.proposers.registry import NO_DRAFT, draft_name
from tuner.engines.adapter import VLLM_SERIES, Ask, Export, Launchable, Options, ServerInfo

_ALGORITHMS = {
    "model": "STANDALONE",
    "ngram": "NGRAM",
    "eagle": "EAGLE",
    "eagle3": "EAGLE3",
    "mtp": "NEXTN",
}
_ALGORITHM, _MODEL, _REVISION, _STEPS, _BRANCHES, _ROWS = _KEYS = (
    "speculative-algorithm",
    "speculative-draft-model-path",
    "speculative-draft-model-revision",
    "speculative-num-steps",
    "speculative-eagle-topk",
    "speculative-num-draft-tokens",
)


class Sglang(Launchable):
    name = program = "sglang"
    file_name = "sglang.yaml"
    start = "sglang serve --config THIS_FILE.yaml"
    prefixes = ("sglang:", "sglang_")
    series = {name: VLLM_SERIES[name] for name in ("generation_tokens", "ttft", "e2e")} | {
        "drafts": "spec_verify_calls_total",
        "rows_per_draft": "spec_num_draft_tokens",
        "requests": "num_requests_total",
        "preemptions": "num_retracted_requests_total",
        "tpot": "inter_token_latency_seconds",  # unlike vLLM's, it is per token
        "running": "num_running_reqs",
        "waiting": "num_queue_reqs",
        "kv_usage": "token_usage",
    }
    keys: ClassVar = {
        "target": "model-path",
        "revision": "revision",
        "dtype": "dtype",
        "tensor_parallel": "tp-size",
        "max_context": "context-length",
        "max_batch": "max-running-requests",
        "prefill_chunk": "chunked-prefill-size",
    }
    always: ClassVar = {"enable-metrics": True}
    speculation_keys, target_keys = _KEYS, ("model-path", "model")
    drafts_ahead, prefill_first = False, True

    def speculation(self, export: Export, before: Options) -> Options:
        config, k = export.config, export.config.max_k
        kind, model = config.proposer.kind, config.proposer.model
        options = {
            _ALGORITHM: _ALGORITHMS[kind],
            _MODEL: model,
            _REVISION: before.get(_REVISION) or export.revision(model),
            **({} if kind == "ngram" else {_STEPS: k, _BRANCHES: 1}),
            _ROWS: k + 1,  # it counts the bonus token
            self.keys["max_batch"]: config.max_batch,  # else speculation lowers it to 48
        }
        return {key: value for key, value in options.items() if value}

    def drafting(self, options: Options) -> tuple[str, Any]:
        if not (algorithm := str(options.get(_ALGORITHM) or "").upper()):
            return NO_DRAFT, 0
        kinds = {name: kind for kind, name in _ALGORITHMS.items()}
        if algorithm not in kinds:
            raise ValueError(f"the tuner cannot vary the algorithm `{algorithm}`")
        kind, model = kinds[algorithm], options.get(_MODEL)
        if kind == "ngram":
            return kind, int(options.get(_ROWS, 12)) - 1
        draft = draft_name(kind, model) if model else "mtp"
        return draft, options.get(_STEPS, 3)

    def arguments(self, file: Path) -> list[str]:
        return [*super().arguments(file), "--enable-metrics"]

    def server_info(self, ask: Ask, options: Options, log: str) -> ServerInfo:
        info = ask("/server_info")
        chunk = max(info["chunked_prefill_size"], 0) or info["max_prefill_tokens"]
        return ServerInfo(
            info["version"],
            info["max_req_input_len"],
            info["max_total_num_tokens"],
            info["page_size"],
            chunk,
            info["max_running_requests"] or 256,
        )
