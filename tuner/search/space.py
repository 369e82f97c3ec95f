"""The search space gives each knob a finite list of values."""

from collections.abc import Callable
from typing import Any

from runtime.config import EXTRA_KNOBS, EngineConfig
from runtime.proposers.registry import NO_DRAFT, proposer_for
from tuner.config.study import Study

Knobs = dict[str, Any]
_DEPTHS, _MATCHES = (3, 4, 5, 6, 8, 11), (3, 5, 8)
NEVER = 0  # as a batch size at which k changes


class Space:
    """Three further knobs make k a schedule.

    From `busy_from` requests on, k is `busy_k`. From `off_from` requests on, it is 0.
    """

    def __init__(self, study: Study, base: EngineConfig, largest_batch: int, sampled: bool) -> None:
        search, self._base = study.search, base
        self._k = {k if isinstance(k, int) else str(k): k for k in search.k}
        self.values: dict[str, list[Any]] = {
            "draft": [NO_DRAFT, *study.drafts],
            "k": list(self._k),
            "prefill_chunk": list(dict.fromkeys(search.prefill_chunk)),
            "verify_chunk": list(dict.fromkeys(search.verify_chunk)),
            "draft_kv_share": list(dict.fromkeys(search.draft_kv_share)),
            # Greedy, the three methods are one.
            "verification": list(dict.fromkeys(search.verification))[: None if sampled else 1],
        }
        self.values["tensor_parallel"] = study.ranks
        depths, matches = (_DEPTHS, _MATCHES) if len(self._k) > 1 else ((), ())
        self.values["tree_depth"] = list(dict.fromkeys(search.tree_depth or (0, *depths)))
        self.values["copy_from"] = list(dict.fromkeys(search.copy_from or (0, *matches)))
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

    def choose(self, pick: Callable[[str], Any]) -> Knobs:
        """Ask `pick` for the value of each knob that has an effect, given the earlier ones."""
        knobs = {name: pick(name) for name in ("draft", "prefill_chunk", "verify_chunk")}
        if len(self.values["tensor_parallel"]) > 1:
            knobs["tensor_parallel"] = pick("tensor_parallel")
        proposer = proposer_for(knobs["draft"])
        if proposer.speculates:
            knobs["k"] = pick("k")
        if proposer.needs_kv:
            knobs |= {name: pick(name) for name in ("draft_kv_share", "verification", "copy_from")}
            if knobs["verification"] == "coupled":
                knobs["tree_depth"] = pick("tree_depth")
        if isinstance(knobs.get("k"), int) and len(self.values["off_from"]) > 1:
            knobs |= {name: pick(name) for name in ("busy_from", "off_from")}
            if knobs["busy_from"] != NEVER:
                knobs["busy_k"] = pick("busy_k")
        return knobs

    def complete(self, partial: Knobs) -> Knobs:
        return self.choose((self.defaults | partial).__getitem__)

    def config(self, knobs: Knobs) -> EngineConfig:
        fields = {name: value for name, value in knobs.items() if name in EngineConfig.model_fields}
        if "k" in fields:
            fields["k"] = self._k[fields["k"]]
        if "off_from" in knobs:
            schedule = {1: fields["k"]}
            if knobs["busy_from"] != NEVER:
                schedule[knobs["busy_from"]] = knobs["busy_k"]
            if (off := knobs["off_from"]) != NEVER:
                schedule = {batch: k for batch, k in schedule.items() if batch < off} | {off: 0}
            fields["k"] = schedule
        config = self._base.replace(**fields)
        deepest = config.max_k  # a tree cannot be deeper than it has nodes
        return config.replace(tree_depth=deepest) if config.tree_depth > deepest else config


def _nearest(values: list[Any], wanted: Any) -> Any:
    if wanted in values:
        return wanted
    if not all(isinstance(value, int) for value in (*values, wanted)):
        return values[0]
    return min(values, key=lambda value: abs(value - wanted))


def complexity(config: EngineConfig, weight_bytes: int) -> tuple[int, ...]:
    """Return a sort key that is lower for a config that is simpler to run.

    It compares the kind of draft, then the ranks, the draft's size, the features in use, and k.
    """
    kind = sum([config.speculates, config.proposer.needs_kv])
    extras = sum(
        getattr(config, name) != EngineConfig.model_fields[name].default for name in EXTRA_KNOBS
    )
    extras += 2 if config.k == "auto" else len(config.schedule)
    return kind, config.tensor_parallel, weight_bytes, extras, config.max_k
