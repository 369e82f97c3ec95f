"""llama-server has no config file, so its export is a shell script.

It reads only GGUF files. For models in another format, the script takes their paths from its
environment.
"""

import re
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from runtime.config import EngineConfig
from runtime.params import SamplingParams
from runtime.proposers.registry import NO_DRAFT, draft_name
from runtime.settings import read_text, user_path
from tuner.engines.adapter import VLLM_SERIES, Ask, Export, Launchable, Options, ServerInfo
from tuner.engines.command_line import Variable, flag_words, parse_command, quoted
from tuner.storage.files import commented

_TYPES = {
    "model": "draft-simple",  # without it, the draft is loaded and never used
    "ngram": "ngram-simple",
    "eagle3": "draft-eagle3",
    "mtp": "draft-mtp",
}
_ALIASES = {
    "-m": "model",
    "-hf": "hf-repo",
    "-hfr": "hf-repo",
    "-c": "ctx-size",
    "-np": "parallel",
    "-b": "batch-size",
    "-ub": "ubatch-size",
    "-kvu": "kv-unified",
    "-md": "model-draft",
    "spec-draft-model": "model-draft",
    "-hfd": "spec-draft-hf",
    "-hfrd": "spec-draft-hf",
    "hf-repo-draft": "spec-draft-hf",
}
_MATCH, _COPIED = "spec-ngram-simple-size-n", "spec-ngram-simple-size-m"
_COUNTERS = "drafts", "draft_tokens", "accepted_tokens", "accepted_at"


def _source(model: str, file_key: str, hub_key: str, variable: str) -> Options:
    if model.lower().endswith(".gguf"):
        return {file_key: model}
    if "gguf" in model.lower() and not Path(model).is_absolute():
        return {hub_key: model}
    name = re.sub(r"[^\w./-]", "_", model, flags=re.ASCII)
    return {file_key: Variable(f'"${{{variable}:?set it to a GGUF file of {name}}}"')}


class LlamaCpp(Launchable):
    name, program = "llama.cpp", "llama-server"
    file_name = "llama-server.sh"
    start = "sh THIS_FILE"
    prefixes = ("llamacpp:",)
    series = {name: VLLM_SERIES[name] for name in _COUNTERS} | {
        "generation_tokens": "tokens_predicted_total",
        "running": "requests_processing",
        "waiting": "requests_deferred",
    }
    key_variable = "LLAMA_API_KEY"
    keys: ClassVar = {
        "target": "model",
        "max_context": "ctx-size",
        "max_batch": "parallel",
        "prefill_chunk": "batch-size",
    }
    always: ClassVar = {"kv-unified": True, "metrics": True}
    speculation_keys = (
        "spec-type",
        "model-draft",
        "spec-draft-hf",
        "spec-draft-n-max",
        _MATCH,
        _COPIED,
    )
    kinds, target_keys = tuple(_TYPES), ("model", "hf-repo")
    mixed_vocabularies, drafts_ahead = True, False
    max_batch, needs_gguf = 8, True

    def deployment(self, export: Export, max_batch: int | None) -> Options:
        options = super().deployment(export, max_batch)
        del options["model"]
        if "ctx-size" in options:  # all of its slots share it
            options["ctx-size"] *= max_batch or 1
        return _source(export.config.target, "model", "hf-repo", "TARGET_GGUF") | options

    def chunking(self, config: EngineConfig) -> Options:
        return super().chunking(config) | {"ubatch-size": config.prefill_chunk}

    def speculation(self, export: Export, before: Options) -> Options:
        kind, model = export.config.proposer.kind, export.config.proposer.model
        options, k = {"spec-type": _TYPES[kind]}, export.config.max_k
        if kind == "ngram":  # it drafts nothing if the match is longer than the copy
            return options | {_MATCH: min(int(before.get(_MATCH, 2)), k), _COPIED: k}
        source = _source(model, "model-draft", "spec-draft-hf", "DRAFT_GGUF") if model else {}
        return options | {"spec-draft-n-max": k} | source

    def drafting(self, options: Options) -> tuple[str, Any]:
        if (given := options.get("spec-type", "none")) == "none":
            return NO_DRAFT, 0
        kinds = {name: kind for kind, name in _TYPES.items()}
        if given not in kinds:
            raise ValueError(f"the tuner cannot vary the speculation type `{given}`")
        kind, model = kinds[given], options.get("model-draft") or options.get("spec-draft-hf")
        if kind == "ngram":
            return kind, options.get(_COPIED, 48)
        return draft_name(kind, model), options.get("spec-draft-n-max", 3)

    def key(self, name: str) -> str:
        return _ALIASES.get(name, super().key(name))

    def read(self, path: Path) -> str:
        options = self.parse(read_text(path))
        for word in chain(*flag_words(options)):
            if re.search("[$`]", word):
                raise ValueError("it uses a shell variable; write its value out")
        homes = {
            name: str(user_path(value))
            for name, value in options.items()
            if isinstance(value, str) and value.startswith("~/")
        }
        return self.write(options | homes)

    def parse(self, text: str) -> Options:
        return parse_command(text, self.program)

    def write(self, options: Options, comment: str = "") -> str:
        lines = [f"exec {self.program}", *map(quoted, flag_words(options)), '"$@"\n']
        return f"#!/bin/sh\n{commented(comment)}" + " \\\n  ".join(lines)

    def arguments(self, file: Path) -> list[str]:
        return list(chain(*flag_words(self.parse(file.read_text("utf-8")) | {"metrics": True})))

    def server_info(self, ask: Ask, options: Options, log: str) -> ServerInfo:
        props = ask("/props")
        context, slots = props["default_generation_settings"]["n_ctx"], props["total_slots"]
        shared = options.get("kv-unified") or "parallel" not in options
        pool = max(context, int(options.get("ctx-size", 0))) if shared else context * slots
        chunk = int(options.get("batch-size", 2048))
        return ServerInfo(props["build_info"], context, pool, 1, chunk, slots)

    def encode(self, ask: Ask, text: str, special: bool) -> list[int]:
        return ask("/tokenize", {"content": text, "add_special": special})["tokens"]

    def encode_chat(self, ask: Ask, messages: Any) -> list[int]:
        return self.encode(ask, ask("/apply-template", {"messages": messages})["prompt"], True)

    def sampling(self, params: SamplingParams, repeat: int) -> Options:
        own = {"top_k": params.top_k, "repeat_penalty": params.repetition_penalty}
        return super().sampling(params, repeat) | own | {"cache_prompt": not repeat}
