"""llama-server: a shell script, since it has no config file. It reads GGUF files, so the script
takes their paths from its environment."""

import shlex

from tuner.engines.adapter import VLLM_SERIES, Adapter, Export
from tuner.store import commented

_SLOTS = 8


def _write(export: Export) -> str:
    config, k = export.config, export.config.max_k
    chunk, slots = config.prefill_chunk, min(config.max_batch, _SLOTS)
    lines = ['exec llama-server --model "${TARGET_GGUF:?set it to the GGUF file of the target}"']
    lines.append(
        f"--batch-size {chunk} --ubatch-size {chunk} --parallel {slots} --kv-unified --metrics"
    )
    if k and config.draft == "ngram":
        sizes = f"--spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m {k}"
        lines.append(f"--spec-type ngram-simple {sizes}")
    elif k:
        # Without the type, it loads the draft and never uses it.
        lines.append(f"--spec-type draft-simple --spec-draft-n-max {k}")
        lines.append('--model-draft "${DRAFT_GGUF:?set it to the GGUF file of the draft}"')
    models = {"TARGET_GGUF": config.target} | (
        {"DRAFT_GGUF": config.draft} if "DRAFT" in lines[-1] else {}
    )
    needs = "\n".join(
        f"{name}: a GGUF file of {shlex.quote(model)}" for name, model in models.items()
    )
    header = commented(f"{export.comment}\n{needs}")
    return f"#!/bin/sh\n{header}" + " \\\n  ".join([*lines, '"$@"\n'])


_SPECULATION = "drafts", "draft_tokens", "accepted_tokens", "accepted_at"
_SERIES = {name: VLLM_SERIES[name] for name in _SPECULATION} | {
    "generation_tokens": "tokens_predicted_total",
    "running": "requests_processing",
    "waiting": "requests_deferred",
}

LLAMA_CPP = Adapter(
    "llama.cpp", "llama-server.sh", _write, ("llamacpp:",), _SERIES, mixed_vocabularies=True
)
