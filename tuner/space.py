"""The configs that a study may try: a few named choices, each with a finite list of values."""

from collections.abc import Callable
from typing import Any

from runtime.config import LEVERS, EngineConfig, is_model
from tuner.spec import Study

Choices = dict[str, Any]
_DEPTHS, _MATCHES = (3, 4, 5, 6, 8), (3, 5, 8)
NEVER = 0  # as a batch size at which k changes


class Space:
    """Beside the knobs, three choices make k a schedule: from `busy_from` requests on it is
    `busy_k`, and from `off_from` on it is 0."""

    def __init__(self, study: Study, base: EngineConfig, largest_batch: int, sampled: bool) -> None:
        search, self._base = study.search, base
        self._k = {k if isinstance(k, int) else str(k): k for k in search.k}
        self.values: dict[str, list[Any]] = {
            "draft": ["none", *study.drafts],
            "k": list(self._k),
            "prefill_chunk": list(dict.fromkeys(search.prefill_chunk)),
            "verify_chunk": list(dict.fromkeys(search.verify_chunk)),
            "draft_kv_share": list(dict.fromkeys(search.draft_kv_share)),
            # Greedy, the three methods are one.
            "verification": list(dict.fromkeys(search.verification))[: None if sampled else 1],
        }
        self.values["tensor_parallel"] = study.ranks
        free = len(self._k) > 1
        self.values["tree_depth"] = list(dict.fromkeys(search.tree_depth or (0, *_DEPTHS * free)))
        self.values["copy_from"] = list(dict.fromkeys(search.copy_from or (0, *_MATCHES * free)))
        numbers = [k for k in self._k if isinstance(k, int)]
        sizes = [
            size for size in (2, 3, *(4 << shift for shift in range(11))) if size <= largest_batch
        ]
        scheduled = search.schedules and len(numbers) > 1
        self.values["busy_from"] = self.values["off_from"] = [NEVER, *(sizes if scheduled else [])]
        self.values["busy_k"] = numbers or [0]
        wanted = dict(base) | {"busy_from": NEVER, "off_from": NEVER, "busy_k": 1}
        self.defaults = {
            name: _nearest(values, wanted[name]) for name, values in self.values.items()
        }

    def choose(self, pick: Callable[[str], Any]) -> Choices:
        """Asks `pick` for only the choices that have an effect, given the earlier ones."""
        choices = {name: pick(name) for name in ("draft", "prefill_chunk", "verify_chunk")}
        if len(self.values["tensor_parallel"]) > 1:
            choices["tensor_parallel"] = pick("tensor_parallel")
        if choices["draft"] != "none":
            choices["k"] = pick("k")
        if is_model(choices["draft"]):
            choices |= {
                name: pick(name) for name in ("draft_kv_share", "verification", "copy_from")
            }
            if choices["verification"] == "coupled" and choices["k"] != "auto":
                choices["tree_depth"] = pick("tree_depth")
        if isinstance(choices.get("k"), int) and len(self.values["off_from"]) > 1:
            choices |= {name: pick(name) for name in ("busy_from", "off_from")}
            if choices["busy_from"] != NEVER:
                choices["busy_k"] = pick("busy_k")
        return choices

    def complete(self, partial: Choices) -> Choices:
        return self.choose((self.defaults | partial).__getitem__)

    def config(self, choices: Choices) -> EngineConfig:
        knobs = {
            name: value for name, value in choices.items() if name in EngineConfig.model_fields
        }
        if "k" in knobs:
            knobs["k"] = self._k[knobs["k"]]
        if "off_from" in choices:
            schedule = {1: knobs["k"]}
            if choices["busy_from"] != NEVER:
                schedule[choices["busy_from"]] = choices["busy_k"]
            if (off := choices["off_from"]) != NEVER:
                schedule = {batch: k for batch, k in schedule.items() if batch < off} | {off: 0}
            knobs["k"] = schedule
        config = self._base.replace(**knobs)
        deepest = config.max_k  # a tree cannot be deeper than it has nodes
        return config.replace(tree_depth=deepest) if config.tree_depth > deepest else config


def _nearest(values: list[Any], wanted: Any) -> Any:
    if wanted in values or not all(isinstance(value, int) for value in (*values, wanted)):
        return wanted if wanted in values else values[0]
    return min(values, key=lambda value: abs(value - wanted))


def complexity(config: EngineConfig, weight_bytes: int) -> tuple[int, ...]:
    """Lower is simpler to run: no draft, a lookup, fewer ranks, a smaller draft, fewer levers."""
    kind = (config.draft != "none") + is_model(config.draft)
    levers = sum(
        getattr(config, name) != EngineConfig.model_fields[name].default for name in LEVERS
    )
    levers += len(config.schedule) + (config.k == "auto")
    return kind, config.tensor_parallel, weight_bytes, levers, config.max_k


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2] or model


def label(config: EngineConfig) -> str:
    ranks = f", on {config.tensor_parallel} ranks" * (config.tensor_parallel > 1)
    if config.draft == "none":
        return f"no speculation{ranks}"
    parts = [short_name(config.draft), f"k = {config.k}"]
    parts += [f"tree of depth {config.tree_depth}"] * bool(config.tree_depth)
    parts += [f"copying from a match of {config.copy_from}"] * bool(config.copy_from)
    parts += [f"{config.verification} verification"] * (config.verification != "coupled")
    return ", ".join(parts) + ranks
