"""These are the keys of a study file, with their defaults and their checks."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    SecretStr,
    TypeAdapter,
    field_validator,
    model_validator,
)

from runtime.config import (
    ChunkSize,
    Deployment,
    DraftLength,
    DraftName,
    EngineConfig,
    KvShare,
    MatchLength,
    Ranks,
    TreeDepth,
    locate,
)
from runtime.proposers.registry import proposer_for
from runtime.settings import Lowered, Settings, plain_key, read_yaml, user_path
from runtime.units import Duration
from tuner.config.engine import ClusterSettings, EngineSettings

BUILT_IN_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Small members of a family, tried as drafts when a study names none.
_FAMILY_DRAFTS = {
    r"HuggingFaceTB/SmolLM2-1\.7B(-Instruct)?": (
        r"HuggingFaceTB/SmolLM2-135M\1",
        r"HuggingFaceTB/SmolLM2-360M\1",
    ),
    r"HuggingFaceTB/SmolLM2-360M(-Instruct)?": (r"HuggingFaceTB/SmolLM2-135M\1",),
    r"Qwen/Qwen2\.5-(?:3|7|14|32|72)B(-Instruct)?": (r"Qwen/Qwen2.5-0.5B\1",),
    r"Qwen/Qwen3-(?:4|8|14|32)B": ("Qwen/Qwen3-0.6B",),
    r"meta-llama/Llama-3\.[123]-(?:3|8|70)B(-Instruct)?": (r"meta-llama/Llama-3.2-1B\1",),
}

_USUAL_ROUNDS = 24

Objective = Literal["throughput", "goodput", "latency"]
Positive = Annotated[float, Field(gt=0)]


def _listed(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"[,;]\s", value):
        return re.split(r"[,;]\s+", value)
    return value if isinstance(value, list | tuple) else [value]


Listed = BeforeValidator(_listed)


def _range_of(kind: Any, fill: Callable[[Any, Any], list[Any]]) -> BeforeValidator:
    """Read one value, a list, or `{min, max}`, which stands for the values that `fill` gives."""
    adapter = TypeAdapter(kind)

    def read(value: Any) -> Any:
        ends = (
            {plain_key(key): end for key, end in value.items()} if isinstance(value, dict) else {}
        )
        if not ends.keys() & {"min", "max"}:
            return _listed(value)
        if ends.keys() != {"min", "max"}:
            raise ValueError("a range has exactly the keys `min` and `max`")
        low, high = (adapter.validate_python(ends[key]) for key in ("min", "max"))
        if not all(isinstance(end, int | float) for end in (low, high)) or low > high:
            raise ValueError("`min` and `max` must be numbers, the smaller first")
        return fill(low, high) if low < high else [low]

    return BeforeValidator(read)


def _every(low: int, high: int) -> list[int]:
    return list(range(low, high + 1))


def _doublings(low: int, high: int) -> list[int]:
    sizes = (base << shift for shift in range(16) for base in (2, 3))
    return sorted({low, high, *(size for size in sizes if low < size < high)})


def _shares(low: float, high: float) -> list[Any]:
    between = (float(f"{share:.2g}") for share in np.geomspace(max(low, high / 100), high, 10))
    return ["even", *sorted({low, high, *(share for share in between if low < share < high)})]


class SearchSettings(Settings):
    draft: Annotated[tuple[DraftName, ...], Listed] = ()
    k: Annotated[tuple[DraftLength, ...], _range_of(DraftLength, _every)] = (
        *_every(1, 8),
        11,
        13,
        15,
        "auto",
    )
    prefill_chunk: Annotated[tuple[ChunkSize, ...], _range_of(ChunkSize, _doublings)] = tuple(
        32 << shift for shift in range(8)
    )
    verify_chunk: Annotated[tuple[ChunkSize, ...], _range_of(ChunkSize, _doublings)] = (16, 64, 256)
    draft_kv_share: Annotated[tuple[KvShare, ...], _range_of(KvShare, _shares)] = tuple(
        _shares(0.02, 0.4)
    )
    verification: Annotated[
        tuple[Annotated[Literal["coupled", "ratio", "block"], Lowered], ...], Listed
    ] = ("coupled",)
    # Left empty, these two are searched unless k is pinned.
    tree_depth: Annotated[tuple[TreeDepth, ...], _range_of(TreeDepth, _every)] = ()
    copy_from: Annotated[tuple[MatchLength, ...], _range_of(MatchLength, _doublings)] = ()
    tensor_parallel: Annotated[tuple[Ranks, ...], Listed] = ()
    schedules: bool = True
    trials: int = Field(default=320, ge=1, le=100_000)
    finalists: int = Field(default=2, ge=1, le=16)
    rounds: int | None = Field(default=None, ge=3, le=1000)

    @field_validator("k", "prefill_chunk", "verify_chunk", "draft_kv_share", "verification")
    @classmethod
    def _not_empty(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not values:
            raise ValueError("give at least one value, or leave the key out")
        return values


class Load(NamedTuple):
    kind: Literal["concurrency", "rate", "trace"]
    value: Any

    def __str__(self) -> str:
        if self.kind == "trace":
            return f"trace {Path(self.value).name}"
        return f"{self.value:g} {'at a time' if self.kind == 'concurrency' else 'requests/s'}"


class Workload(Settings):
    prompts: str | None = None
    chat: bool = True
    max_tokens: int = Field(default=64, ge=1)
    temperature: float = Field(default=0, ge=0, le=100)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1, gt=0, le=1)
    concurrency: Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Listed] = ()
    rate: Annotated[tuple[Annotated[float, Field(ge=1e-4, le=1e5)], ...], Listed] = ()
    trace: Annotated[tuple[str, ...], Listed] = ()
    burstiness: float = Field(default=1, ge=0.01, le=1000)
    time_scale: Positive = 1
    length_scale: Positive = 1
    record: int = Field(default=24, ge=1, le=1024)
    requests: int | None = Field(default=None, ge=1, le=10_000)

    @property
    def loads(self) -> list[Load]:
        kinds = ("concurrency", "rate", "trace")
        loads = [Load._make((kind, value)) for kind in kinds for value in getattr(self, kind)]
        return list(dict.fromkeys(loads)) or [Load("concurrency", 1)]

    def largest_batch(self, max_batch: int) -> int:
        return max(
            min(x.value, max_batch) if x.kind == "concurrency" else max_batch for x in self.loads
        )


_SLO_KEY = re.compile(r"(ttft|tpot|e2e)_p([0-9]{1,2}(?:\.[0-9]{1,3})?)")


class Limit(NamedTuple):
    name: str
    metric: str
    percentile: float
    seconds: float


def _slo_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for key in value:
        if not _SLO_KEY.fullmatch(plain_key(key)):
            raise ValueError(
                f"unknown key `{key}`; use ttft, tpot or e2e with a percentile, as in `ttft_p95`"
            )
    return {plain_key(key): limit for key, limit in value.items()}


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Study(Deployment):
    engine: Annotated[EngineSettings, BeforeValidator(_named)] = EngineSettings()
    workload: Workload = Workload()
    search: SearchSettings = SearchSettings()
    objective: Annotated[tuple[Annotated[Objective, Lowered], ...], Listed] = ()
    slo: Annotated[dict[str, Duration], BeforeValidator(_slo_keys)] = Field(default_factory=dict)
    budget: Duration | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    price_per_hour: Positive | None = None
    cluster: ClusterSettings = ClusterSettings()
    storage: SecretStr | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _check_goal(self) -> Self:
        if "goodput" in self.objective and not self.slo:
            raise ValueError("`objective: goodput` needs an `slo`, such as {ttft_p95: 2s}")
        return self

    @classmethod
    def load(cls, path: Path | None, engine: str | None = None) -> Self:
        """Read a study file, or return the built-in study if there is no `path`.

        Paths in the file count from its folder. `engine` replaces the study's own, unless it is the
        same.
        """
        study = cls.parse(read_yaml(path), path) if path else cls(target=BUILT_IN_TARGET)
        folder = path.parent if path else Path()
        if engine and EngineSettings.parse({"name": engine}, "--engine").name != study.engine.name:
            study = study.replace(engine=engine)

        def find(name: str) -> str:
            return str(user_path(name.replace("\\", "/"), folder.resolve()))

        workload = study.workload
        return study.replace(
            target=locate(study.target, folder),
            engine=study.engine.located(find),
            search=study.search.replace(
                draft=[locate(name, folder) for name in study.search.draft]
            ),
            workload=workload.replace(
                prompts=workload.prompts and find(workload.prompts),
                trace=[find(name) for name in workload.trace],
            ),
        )

    @property
    def seconds(self) -> float:
        """This is the budget for one run."""
        return self.budget or self.engine.traits.default_budget

    @property
    def usual_rounds(self) -> int:
        """Return the most rounds that one run measures. More budget allows more."""
        scaled = round(_USUAL_ROUNDS * max(self.seconds / self.engine.traits.default_budget, 1))
        return self.search.rounds or min(scaled, 1000)

    @property
    def drafts(self) -> list[str]:
        """These are the drafts to try. No speculation is always tried as well."""
        if self.search.draft:
            return [
                name for name in dict.fromkeys(self.search.draft) if proposer_for(name).speculates
            ]
        matches = (
            (re.fullmatch(family, self.target), names) for family, names in _FAMILY_DRAFTS.items()
        )
        return [
            "ngram",
            "suffix",
            *(match.expand(name) for match, names in matches if match for name in names),
        ]

    @property
    def draft_models(self) -> list[str]:
        """These drafts run a model, so they are recorded and profiled."""
        return [name for name in self.drafts if proposer_for(name).records_guesses]

    @property
    def objectives(self) -> list[Objective]:
        """The first picks the winner. Where arrivals set the throughput, latency is the default."""
        closed = all(load.kind == "concurrency" for load in self.workload.loads)
        return list(dict.fromkeys(self.objective)) or ["throughput" if closed else "latency"]

    @property
    def limits(self) -> list[Limit]:
        matches = ((_SLO_KEY.fullmatch(name), seconds) for name, seconds in self.slo.items())
        return [Limit(m[0], m[1], float(m[2]), seconds) for m, seconds in matches if m]

    @property
    def base_config(self) -> EngineConfig:
        stated = {key: getattr(self, key) for key in Deployment.model_fields}
        return EngineConfig(**stated | {"tensor_parallel": self.ranks[0]})

    @property
    def largest_k(self) -> int:
        return max(self.base_config.replace(draft="ngram", k=k).max_k for k in self.search.k)

    @property
    def ranks(self) -> list[int]:
        """These are the values of `tensor_parallel` to try, smallest first."""
        searched = (
            self.search.tensor_parallel if "tensor_parallel" in self.engine.traits.knobs else ()
        )
        return sorted(set(searched)) or [self.tensor_parallel]
