"""The shortlist holds the few searched configs that are worth measuring."""

import math
import time
from itertools import islice

from runtime.config import EXTRA_KNOBS, MAIN_KNOBS
from runtime.proposers.registry import proposer_for
from tuner.measure.scoring import Score
from tuner.search.predictor import Predictor
from tuner.search.space import NEVER, Knobs, Space
from tuner.storage.result import KnobEffect

# A predicted gain smaller than this does not move a knob from its default.
_WORTH_A_CHANGE = 0.005
LEAST_DRAFTING = 0.05  # of a load's request-steps


class Shortlist:
    def __init__(self, space: Space, predictor: Predictor, seconds: float = math.inf) -> None:
        """No further knob is swept after `seconds`, since a long trace takes seconds to replay."""
        self._space, self._predictor, self._end = space, predictor, time.monotonic() + seconds
        self._objectives = predictor.study.objectives

    def score(self, knobs: Knobs) -> Score:
        return self._predictor.predict(self._space.config(knobs))

    def rank(self, knobs: Knobs, objective: str | None = None) -> tuple[float, float]:
        """Return the config's `Score.rank`, by default for the study's first objective."""
        return self.score(knobs).rank(objective or self._objectives[0])

    def drafts_at_load(self, knobs: Knobs) -> bool:
        """Say whether a config with a draft really uses it at the study's loads.

        Where speculation loses, a config that never drafts would rank first, and measure only a
        tie.
        """
        config, loads = self._space.config(knobs), self._predictor.study.workload.loads
        if not config.speculates:
            return True
        figures = self.score(knobs).loads
        return any(
            config.k_at(load.value if load.kind == "concurrency" else 1)
            and figures.get(str(load), {}).get("drafting_share", 0) > LEAST_DRAFTING
            for load in loads
        )

    def finalists(self, tried: list[Knobs], count: int, reach: float = 0.9) -> list[Knobs]:
        """Return the tuned baseline, `count` speculative configs, and each other objective's best.

        The speculative ones differ in draft or k. Another draft comes before a second k for the
        leader if it is predicted to reach this share of the leader's merit.
        """
        ranked = sorted(tried, key=self._order, reverse=True)
        # However short the search was, no draft is ruled out without having been replayed.
        defaults = [self._space.complete({"draft": name}) for name in self._space.values["draft"]]
        baseline, *starts = sorted(_first_of_each_draft([*ranked, *defaults]), key=_speculates)
        baseline = self.polish(baseline)
        if starts:  # The leading draft is polished both with a fixed k and without.
            draft, fixed = starts[0]["draft"], _has_fixed_k(starts[0])
            others = (x for x in ranked if x["draft"] == draft and _has_fixed_k(x) != fixed)
            starts[1:1] = islice(others, 1)
        polished = sorted(map(self.polish, starts), key=self._order, reverse=True)
        drafts = _first_of_each_draft(polished)
        chosen = [baseline]
        if drafts:
            best = drafts[0]
            close = self.rank(best)[0], self.rank(best)[1] * reach
            other_ks = sorted(
                filter(self.drafts_at_load, self._sweep(best, "k")), key=self.rank, reverse=True
            )
            near = [knobs for knobs in drafts if self.rank(knobs) >= close]
            near = [best, *filter(self.drafts_at_load, near)]
            chosen += self._distinct([*near, *other_ks, *drafts])[:count]
        for objective in self._objectives[1:]:
            leader = max(tried, key=lambda knobs: self.rank(knobs, objective))
            chosen.append(self.polish(leader, objective))
        return self._distinct(chosen)

    def polish(self, knobs: Knobs, objective: str | None = None) -> Knobs:
        """Improve one knob at a time, then put back every default that costs next to nothing.

        The draft stays, and so does whether k is a number. Only a number can become a schedule,
        which may take several changes to overtake `k: auto`.
        """
        for _ in range(3):
            before = knobs
            for name in [name for name in self._space.values if name != "draft"]:
                swept = filter(self.drafts_at_load, self._sweep(knobs, name))
                others = (each for each in swept if _has_fixed_k(each) == _has_fixed_k(knobs))
                knobs = max([knobs, *others], key=lambda each: self.rank(each, objective))
            if knobs == before:
                break
        violation, merit = self.rank(knobs, objective)
        enough = violation * (1 + _WORTH_A_CHANGE), merit * (1 - _WORTH_A_CHANGE)
        changes = [{name: self._space.defaults[name]} for name in knobs if name != "draft"]
        if "busy_k" in knobs:  # a schedule may do as well with its second k alone
            changes.insert(0, {"k": knobs["busy_k"], "busy_from": NEVER})
        for change in changes:
            plainer = self._space.complete(knobs | change)
            if self.rank(plainer, objective) >= enough:
                knobs = plainer
        return knobs

    def effects(self, knobs: Knobs) -> list[KnobEffect]:
        """Return each knob's predicted effect, or an empty list if time runs out."""
        further = (name for name in (*EXTRA_KNOBS, "tensor_parallel") if name in knobs)
        extras = [name for name in further if len(self._space.values[name]) > 1]
        effects = [self._effect(knobs, knob) for knob in (*MAIN_KNOBS, *extras)]
        return list(filter(None, effects)) if all(effects) else []

    def _order(self, knobs: Knobs) -> tuple[bool, tuple[float, float]]:
        return self.drafts_at_load(knobs), self.rank(knobs)

    def _effect(self, knobs: Knobs, knob: str) -> KnobEffect | None:
        if knob not in knobs:
            return KnobEffect(knob=knob, status="unused")
        if len(self._space.values[knob]) == 1:
            return KnobEffect(knob=knob, status="pinned")
        if not (ranks := [self.rank(other) for other in self._sweep(knobs, knob)]):
            return None
        merits = [merit for _, merit in ranks]
        spread = 1 - min(merits) / max(merits) if max(merits) else 0
        decides = len({violation < 0 for violation, _ in ranks}) > 1
        effect = KnobEffect(knob=knob, status="tuned", spread=spread, decides_feasibility=decides)
        if knobs[knob] == self._space.defaults[knob]:
            effect.status = "default" if decides or spread > _WORTH_A_CHANGE else "never bound"
        return effect

    def _sweep(self, knobs: Knobs, name: str) -> list[Knobs]:
        values = self._space.values[name] if name in knobs and time.monotonic() < self._end else []
        return [self._space.complete(knobs | {name: value}) for value in values]

    def _distinct(self, configs: list[Knobs]) -> list[Knobs]:
        """Drop the configs that would repeat an earlier one's run, or could not run at all."""
        kept: dict[str, Knobs] = {}
        for knobs in configs:
            if loads := self.score(knobs).loads:
                kept.setdefault(f"{knobs['draft']} {loads}", knobs)
        return list(kept.values())


def _has_fixed_k(knobs: Knobs) -> bool:
    return isinstance(knobs.get("k"), int)


def _speculates(knobs: Knobs) -> bool:
    return proposer_for(knobs["draft"]).speculates


def _first_of_each_draft(configs: list[Knobs]) -> list[Knobs]:
    firsts: dict[str, Knobs] = {}
    for knobs in configs:
        firsts.setdefault(knobs["draft"], knobs)
    return list(firsts.values())
