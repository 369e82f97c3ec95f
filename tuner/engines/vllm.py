"""vLLM and Aphrodite take the same keys, in a file for `serve --config`."""

import json
import re
from typing import Any, ClassVar

from runtime.config import EngineConfig
from runtime.proposers.registry import HEAD_KINDS, NO_DRAFT, draft_name
from tuner.engines.adapter import Ask, Export, Launchable, Options, ServerInfo

_SPECULATION = "speculative-config"
_SCHEDULE = "num_speculative_tokens_per_batch_size"
_SHORTCUTS = {
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": "num_speculative_tokens",
}


def _speculation_in(options: Options) -> dict[str, Any]:
    given = options.get(_SPECULATION) or {}
    settings = dict(json.loads(given) if isinstance(given, str) else given)
    return settings | {inner: options[key] for key, inner in _SHORTCUTS.items() if key in options}


class Vllm(Launchable):
    name = program = "vllm"
    file_name = "vllm.yaml"
    start = "vllm serve --config THIS_FILE.yaml"
    prefixes: tuple[str, ...] = ("vllm:",)
    key_variable = "VLLM_API_KEY"
    keys: ClassVar = {
        "target": "model",
        "revision": "revision",
        "dtype": "dtype",
        "tensor_parallel": "tensor-parallel-size",
        "max_context": "max-model-len",
        "max_batch": "max-num-seqs",
        "prefill_chunk": "max-num-batched-tokens",
    }
    speculation_keys = (_SPECULATION, *_SHORTCUTS)
    mixed_vocabularies = schedules = True

    def chunking(self, config: EngineConfig) -> Options:
        # It will not start unless a step has room for every sequence and its extra draft slot.
        room = max((config.prefill_chunk - 1) // (2 if config.max_k else 1), 1)
        fewer = {self.keys["max_batch"]: room} if room < config.max_batch else {}
        return super().chunking(config) | fewer

    def speculation(self, export: Export, before: Options) -> Options:
        config, settings = export.config, _speculation_in(before)
        kind, model = config.proposer.kind, config.proposer.model
        if not settings:
            settings = {
                "method": "draft_model" if kind == "model" else kind,
                "model": model,
                "revision": export.revision(model),
                "use_heterogeneous_vocab": kind == "model" and not export.same_vocabulary,
            }
            settings |= {"prompt_lookup_min": 2, "prompt_lookup_max": 5} if kind == "ngram" else {}
            settings = {key: value for key, value in settings.items() if value}
        settings["num_speculative_tokens"] = config.max_k  # it caps every k of the schedule
        settings.pop(_SCHEDULE, None)
        if len(config.schedule) > 1:
            settings[_SCHEDULE] = list(map(list, export.batch_ranges))
        return {_SPECULATION: settings}

    def drafting(self, options: Options) -> tuple[str, Any]:
        if not (settings := _speculation_in(options)):
            return NO_DRAFT, 0
        model, k = settings.get("model", ""), settings.get("num_speculative_tokens", 1)
        method = settings.get("method") or ("ngram" if model == "ngram" else "draft_model")
        method = "mtp" if method.endswith("mtp") else method
        schedule = {low: min(each, k) for low, _, each in settings.get(_SCHEDULE, ())}
        if method in HEAD_KINDS and model:
            return draft_name(method, model), schedule or k
        if method not in ("draft_model", "ngram", "mtp"):
            raise ValueError(f"the tuner cannot vary the method `{method}`")
        return model if method == "draft_model" else method, schedule or k

    def server_info(self, ask: Ask, options: Options, log: str) -> ServerInfo:
        version, context = ask("/version")["version"], ask("/v1/models")["data"][0]["max_model_len"]
        line = re.search(r"^\w+:cache_config_info\{.*", ask("/metrics"), re.MULTILINE)
        cache = dict(re.findall(r'(\w+)="(\d+)"', line[0] if line else ""))
        block = int(cache.get("block_size", 16))
        tokens = int(cache.get("kv_cache_size_tokens") or int(cache["num_gpu_blocks"]) * block)
        logged = re.search(r"max_num_batched_tokens=(\d+)", log)
        chunk = int(logged[1]) if logged else 2048
        # It reports no limit on sequences, whose default goes with the device and the chunk.
        usual = 128 if "Platform cpu" in log or "device_config=cpu" in log else 256
        max_batch = options.get("max-num-seqs") or min(1024 if chunk >= 8192 else usual, chunk)
        return ServerInfo(version, context, tokens, block, chunk, int(max_batch))


class Aphrodite(Vllm):
    name = program = "aphrodite"
    file_name = "aphrodite.yaml"
    start = "aphrodite serve --config THIS_FILE.yaml"
    prefixes = ("aphrodite:",)
    key_variable = "APHRODITE_API_KEY"
