"""An adapter holds what the tuner knows of an engine.

The defaults are vLLM's, as most follow it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ruamel.yaml import YAML

from runtime.config import EngineConfig
from runtime.params import SamplingParams
from runtime.settings import read_text, read_yaml
from tuner.storage.files import yaml_text

Options = dict[str, Any]  # an engine's settings, by the names in its config file
Ask = Callable[..., Any]  # from a path, and a body if it is a POST, to the engine's JSON reply

# Our name for each series, and vLLM's after its prefix.
VLLM_SERIES = {
    "drafts": "spec_decode_num_drafts_total",
    "draft_tokens": "spec_decode_num_draft_tokens_total",
    "accepted_tokens": "spec_decode_num_accepted_tokens_total",
    "accepted_at": "spec_decode_num_accepted_tokens_per_pos_total",
    "generation_tokens": "generation_tokens_total",
    "requests": "request_success_total",
    "preemptions": "num_preemptions_total",
    "cache_queries": "prefix_cache_queries_total",  # This and the next count tokens.
    "cache_hits": "prefix_cache_hits_total",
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
    revisions: Mapping[str, str]
    same_vocabulary: bool = True

    def revision(self, model: str) -> str | None:
        """Return the revision to pin, or None for a local folder."""
        return None if Path(model).is_absolute() else self.revisions.get(model)

    @property
    def batch_ranges(self) -> list[tuple[int, int, int]]:
        """This is the k schedule as inclusive ranges of batch size, each with its k."""
        starts = list(self.config.schedule)
        ends = [start - 1 for start in starts[1:]] + [max(self.config.max_batch, starts[-1])]
        return list(zip(starts, ends, self.config.schedule.values(), strict=True))


class ServerInfo(NamedTuple):
    """A running engine reports this of itself."""

    version: str
    context: int
    kv_tokens: int
    block_tokens: int  # its prefix cache keeps only whole blocks
    chunk: int
    max_batch: int


class Adapter(ABC):
    """The tuner can export to this engine, and watch it."""

    name: str
    file_name: str
    start: str  # the command that starts it from THIS_FILE
    prefixes: tuple[str, ...]
    series = VLLM_SERIES
    keys: ClassVar[dict[str, str]]  # its names for our settings
    always: ClassVar[Options] = {}  # in every file that we write from nothing
    kinds: tuple[str, ...] = ("ngram", "model", "eagle", "eagle3", "mtp")
    mixed_vocabularies = False
    schedules = False
    needs_gguf = False
    max_batch: int | None = None  # requests at a time, if its own default would not do

    @abstractmethod
    def speculation(self, export: Export, before: Options) -> Options:
        """Return the options for the export's speculation.

        If the user's file has the same draft, `before` holds its options.
        """

    def lacks(self, config: EngineConfig, same_vocabulary: bool = True) -> list[str]:
        """Return the parts of `config`'s speculation that the engine cannot do."""
        if not config.speculates:
            return []
        model, kind = config.proposer.needs_kv, config.proposer.kind
        missing = {
            f"the {kind} proposer": kind not in self.kinds,
            "a draft padded to another vocabulary": not (
                same_vocabulary or self.mixed_vocabularies
            ),
            "k: auto": config.k == "auto",
            "this k schedule": len(config.schedule) > 1 and not self.takes_schedule(config),
            "trees": model and config.tree_depth > 0,
            "copying beside a draft model": model and config.copy_from > 0,
        }
        return [what for what, absent in missing.items() if absent]

    def takes_schedule(self, config: EngineConfig) -> bool:
        return self.schedules

    def deployment(self, export: Export, max_batch: int | None) -> Options:
        """Return the start of a file for a user who has none. It leaves defaults to the engine."""
        config = export.config
        ours = {
            "target": config.target,
            "revision": export.revision(config.target),
            "dtype": None if config.dtype == "auto" else config.dtype,
            "tensor_parallel": config.tensor_parallel if config.tensor_parallel > 1 else None,
            "max_context": config.max_context,
            "max_batch": max_batch,
        }
        known = {self.keys[name]: value for name, value in ours.items() if name in self.keys}
        return {key: value for key, value in known.items() if value} | self.always

    def chunking(self, config: EngineConfig) -> Options:
        return {self.keys["prefill_chunk"]: config.prefill_chunk}

    def write(self, options: Options, comment: str = "") -> str:
        return yaml_text(options, comment)


class Launchable(Adapter):
    """A study can also run on this engine."""

    program: str
    speculation_keys: tuple[str, ...]
    target_keys: tuple[str, ...] = ("model",)
    # Whether every step ends by drafting its full k, even one that only prefills.
    drafts_ahead = True
    prefill_first = False  # whether decoding waits while any prompt is being read
    key_variable = ""  # where else it finds its API key

    @abstractmethod
    def drafting(self, options: Options) -> tuple[str, Any]:
        """Return the draft and the k that `options` speculate with."""

    @abstractmethod
    def server_info(self, ask: Ask, options: Options, log: str) -> ServerInfo: ...

    def key(self, name: str) -> str:
        """Return the one spelling of an option's name."""
        return name.replace("_", "-")

    def read(self, path: Path) -> str:
        """Return a user's file as text that `parse` takes."""
        read_yaml(path)
        return read_text(path)

    def parse(self, text: str) -> Options:
        """Return a file's options. YAML keeps its comments and its order."""
        yaml = YAML()
        yaml.preserve_quotes = True  # its engine reads a bare `off` or `no` as false
        return yaml.load(text)

    def arguments(self, file: Path) -> list[str]:
        """Return the program's arguments for serving an exported file with metrics on."""
        return ["serve", "--config", str(file)]

    def encode(self, ask: Ask, text: str, special: bool) -> list[int]:
        return ask("/tokenize", {"prompt": text, "add_special_tokens": special})["tokens"]

    def encode_chat(self, ask: Ask, messages: Any) -> list[int]:
        return ask("/tokenize", {"messages": messages})["tokens"]

    def sampling(self, params: SamplingParams, repeat: int) -> Options:
        """Return a request's fields, with every one that the engine might have a default for.

        A prompt that it has seen `repeat` times must not come from its prefix cache.
        """
        ours = {"logprobs", "logprobs_mode", "sampling_mask", "seed"}
        fields = params.model_dump(mode="json", exclude=ours)
        fields = {name: value for name, value in fields.items() if value not in ([], {})}
        seeded = params.temperature and params.seed is not None
        fields |= {"seed": (params.seed or 0) % 2**31} if seeded else {}
        return fields | {"top_k": params.top_k or -1, "cache_salt": f"pass {repeat}"}
