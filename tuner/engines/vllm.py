"""vLLM, and Aphrodite, which takes the same keys: a file for `serve --config`."""

from dataclasses import replace
from typing import Any

from tuner.engines.adapter import Adapter, Export
from tuner.store import yaml_text


def _speculation(export: Export) -> dict[str, Any]:
    config = export.config
    settings: dict[str, Any] = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    if config.draft != "ngram":
        settings = {
            "method": "draft_model",
            "model": config.draft,
            **export.pin("revision", config.draft),
        }
        settings |= {} if export.same_vocabulary else {"use_heterogeneous_vocab": True}
    settings["num_speculative_tokens"] = config.max_k  # it caps every k of the schedule
    if len(config.schedule) > 1:
        settings["num_speculative_tokens_per_batch_size"] = list(map(list, export.batch_ranges))
    return settings


def _write(export: Export) -> str:
    config = export.config
    settings: dict[str, Any] = {
        "model": config.target,
        **export.pin("revision", config.target),
        "dtype": config.dtype,
        "tensor-parallel-size": config.tensor_parallel,
        "max-num-batched-tokens": config.prefill_chunk,
        # vLLM will not start unless a step has room for every sequence and its extra draft slot.
        "max-num-seqs": max(
            min(config.max_batch, (config.prefill_chunk - 1) // (1 + bool(config.max_k))), 1
        ),
    }
    if config.max_context:
        settings["max-model-len"] = config.max_context
    if config.max_k:
        settings["speculative-config"] = _speculation(export)
    return yaml_text(settings, f"{export.comment}\nStart it with: serve --config THIS_FILE.yaml")


VLLM = Adapter(
    "vllm", "vllm.yaml", _write, ("vllm:",), mixed_vocabularies=True, takes_schedule=lambda _: True
)
APHRODITE = replace(VLLM, name="aphrodite", file_name="aphrodite.yaml", prefixes=("aphrodite:",))
