"""This is the engine's config, as `tuned.yaml` holds it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from runtime.errors import UserError
from runtime.limits import LARGEST_AUTO_TREE, LONGEST_AUTO_K, MAX_BATCH, MAX_CHUNK, MAX_K
from runtime.proposers.interface import Proposer
from runtime.proposers.registry import DRAFT_KEYWORDS, NO_DRAFT, draft_name, proposer_for
from runtime.settings import Lowered, Settings, read_yaml, user_path
from runtime.units import Size

FORMAT_VERSION = 1
MAIN_KNOBS = ("draft", "k", "prefill_chunk", "verify_chunk", "draft_kv_share")
# A config file lists these only where they differ from their defaults.
EXTRA_KNOBS = ("verification", "tree_depth", "copy_from")
KNOBS = (*MAIN_KNOBS, *EXTRA_KNOBS, "tensor_parallel")

_DTYPE_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_K_FORMS = (
    f"use a whole number from 0 to {MAX_K}, `auto`, or a schedule from the smallest batch size "
    "to its k, such as {1: 5, 8: 2, 32: 0}"
)


def _whole(value: Any) -> int:
    if not isinstance(value, int | float | str) or not re.fullmatch(
        r"\s*[0-9]{1,9}(\.0*)?\s*", str(value)
    ):
        raise ValueError(_K_FORMS)
    return int(float(value))


def _parse_k(value: Any) -> int | dict[int, int] | str:
    """Read a k. A schedule comes back in order, with no step that repeats the one before."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    given = value if isinstance(value, dict) else {1: value}
    steps = sorted((_whole(batch), _whole(k)) for batch, k in given.items())
    batches = [batch for batch, _ in steps]
    if batches[:1] != [1] or len(set(batches)) < len(steps) or max(k for _, k in steps) > MAX_K:
        raise ValueError(_K_FORMS)
    schedule = {
        batch: k for index, (batch, k) in enumerate(steps) if not index or k != steps[index - 1][1]
    }
    return schedule if len(schedule) > 1 else schedule[1]


def _parse_share(value: Any) -> float | str:
    text = (
        str(value).strip().lower().replace(",", ".") if not isinstance(value, list | dict) else ""
    )
    if text == "even":
        return text
    if match := re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-[0-9]+)?)\s*(%?)", text):
        share = float(match[1]) / (100 if match[2] else 1)
        if 0 <= share < 1:
            return share
    raise ValueError("use `even`, or a share from 0 to below 1, such as 0.1 or 10%")


def _parse_draft(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    keyword = value.strip().lower().replace("-", "")
    return keyword if keyword in DRAFT_KEYWORDS else value.strip()


def _check_version(value: Any) -> Any:
    if isinstance(value, int) and value > FORMAT_VERSION:
        raise ValueError("a newer specdec-tuner wrote this file; upgrade to read it")
    return value


ModelName = Annotated[str, Field(min_length=1, max_length=4096)]
DraftName = Annotated[ModelName, BeforeValidator(_parse_draft)]
DraftLength = Annotated[int | dict[int, int] | Literal["auto"], BeforeValidator(_parse_k)]
KvShare = Annotated[float | Literal["even"], BeforeValidator(_parse_share)]
TreeDepth = Annotated[int, Field(ge=0, le=MAX_K)]
MatchLength = Annotated[int, Field(ge=0, le=1024)]
Ranks = Annotated[int, Field(ge=1, le=64)]
ChunkSize = Annotated[int, Field(ge=1, le=MAX_CHUNK)]
Method = Annotated[Literal["coupled", "ratio", "block", "synthetic"], Lowered]
FormatVersion = Annotated[Literal[1], BeforeValidator(_check_version)]


def locate(name: str, folder: Path) -> str:
    """Return a model's absolute path, counted from `folder`. A hub name stays as it is."""
    proposer = proposer_for(name)
    path = user_path(proposer.model, folder)
    if proposer.model and (path.is_dir() or path.suffix.lower() == ".gguf"):
        # A file keeps its own name: in the hub's cache it links to one without the suffix.
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return draft_name(proposer.kind, str(path))
    return name


class Deployment(Settings):
    """A study and a config both state these settings, and tuning leaves them alone."""

    format_version: FormatVersion = 1
    target: ModelName
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        BeforeValidator(lambda v: _DTYPE_SPELLINGS.get(v, v) if isinstance(v, str) else v),
        Lowered,
    ] = "auto"
    memory: Size | None = None
    tensor_parallel: Ranks = 1
    device: Annotated[Literal["auto", "cpu", "cuda"], Lowered] = "auto"
    kernels: Annotated[Literal["auto", "reference"], Lowered] = "auto"
    draft_quantization: Annotated[Literal["auto", "none", "int8"], Lowered] = "auto"
    max_batch: int = Field(default=128, ge=1, le=MAX_BATCH)
    max_context: int | None = Field(default=None, ge=2)


class EngineConfig(Deployment):
    draft: DraftName = NO_DRAFT
    k: DraftLength = 4
    prefill_chunk: ChunkSize = 512
    verify_chunk: ChunkSize = 256
    draft_kv_share: KvShare = "even"
    verification: Method = "coupled"
    tree_depth: TreeDepth = 0
    copy_from: MatchLength = 0
    lookup_across_requests: bool = False
    synthetic_acceptance: tuple[Annotated[float, Field(ge=0, le=1)], ...] = ()

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        # Choosing tokens by their own probability would bias the other methods.
        if self.tree_depth and self.verification != "coupled":
            raise ValueError("`tree_depth` needs `verification: coupled`")
        return self

    @model_validator(mode="after")
    def _check_synthetic(self) -> Self:
        rates = list(self.synthetic_acceptance)
        if self.verification != "synthetic":
            if rates:
                raise ValueError("`synthetic_acceptance` needs `verification: synthetic`")
        elif len(rates) < self.max_k or rates != sorted(rates, reverse=True):
            raise ValueError(
                "`synthetic_acceptance` needs a rate for each of the k positions, never rising"
            )
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        config = cls.parse(read_yaml(path), path)
        return config.replace(
            target=locate(config.target, path.parent), draft=locate(config.draft, path.parent)
        )

    def require_faithful(self, source: object) -> Self:
        if self.verification == "synthetic":
            raise UserError(
                f"{source}: `verification: synthetic` accepts wrong tokens and is only for timing. "
                "Use coupled, ratio or block."
            )
        return self

    @property
    def proposer(self) -> Proposer:
        return proposer_for(self.draft, self.copy_from, self.tree_depth)

    @property
    def speculates(self) -> bool:
        return self.proposer.speculates

    def without_draft(self) -> Self:
        return self.replace(draft=NO_DRAFT)

    @property
    def schedule(self) -> dict[int, int]:
        """This maps each batch size at which k changes to the k that holds from there on."""
        if not self.speculates:
            return {1: 0}
        if isinstance(self.k, dict):
            return self.k
        if self.k == "auto":
            return {1: LARGEST_AUTO_TREE if self.tree_depth else LONGEST_AUTO_K}
        return {1: self.k}

    @property
    def max_k(self) -> int:
        return max(self.schedule.values())

    def k_at(self, batch: int) -> int:
        return [k for start, k in self.schedule.items() if start <= max(batch, 1)][-1]

    def as_dict(self) -> dict[str, Any]:
        """Return the main keys, and whichever others differ from their defaults."""
        always = {"format_version", "target", "dtype", "memory", "tensor_parallel", *MAIN_KNOBS}
        changed = set(self.model_dump(mode="json", exclude_defaults=True))
        data = self.model_dump(mode="json", include=always | changed, exclude_none=True)
        return data | {"k": self.k}
