"""From the searched configs to the few that are worth measuring."""

import math
import time

from runtime.config import KNOBS, LEVERS
from tuner.replay.predictor import Predictor
from tuner.result import KnobEffect
from tuner.scoring import Score
from tuner.space import NEVER, Choices, Space

# A predicted gain smaller than this does not move a knob from its default.
_WORTH_A_CHANGE = 0.005
# Another draft is measured ahead of a second k for the leader if it is predicted this close. An
# outside engine is timed more coarsely, and its lookups not at all.
_WITHIN_REACH, _WITHIN_REACH_OUTSIDE = 0.9, 0.7
LEAST_DRAFTING = 0.05  # of a load's request-steps


class Shortlist:
    def __init__(self, space: Space, predictor: Predictor, seconds: float = math.inf) -> None:
        """A long trace takes seconds to replay, so after `seconds` no further knob is swept."""
        self._space, self._predictor, self._end = space, predictor, time.monotonic() + seconds
        self._objectives = predictor.study.objectives

    def score(self, choices: Choices) -> Score:
        return self._predictor.predict(self._space.config(choices))

    def rank(self, choices: Choices, objective: str | None = None) -> tuple[float, float]:
        """Higher is better: first the nearest to feasible, then the objective."""
        score = self.score(choices)
        return -score.violation, score.merit(objective or self._objectives[0])

    def in_earnest(self, choices: Choices) -> bool:
        """False for a config that loads a draft and then does not use it at the study's loads.
        Where speculation loses, such a config is its best showing, and measures only a tie."""
        config, loads = self._space.config(choices), self._predictor.study.workload.loads
        if config.draft == "none":
            return True
        figures = self.score(choices).loads
        return any(
            config.k_at(load.value if load.kind == "concurrency" else 1)
            and figures.get(str(load), {}).get("drafting_share", 0) > LEAST_DRAFTING
            for load in loads
        )

    def finalists(self, tried: list[Choices], count: int) -> list[Choices]:
        """The tuned baseline, then `count` speculative configs that differ in draft or k, then the
        best for each further objective."""
        ranked = sorted(
            tried, key=lambda each: (self.in_earnest(each), self.rank(each)), reverse=True
        )
        leaders: dict[str, Choices] = {}
        # However short the search was, no draft is ruled out without having been replayed.
        defaults = [self._space.complete({"draft": name}) for name in self._space.values["draft"]]
        for choices in (*ranked, *defaults):
            leaders.setdefault(choices["draft"], choices)
        baseline = self.polish(leaders.pop("none"), fixed=("draft",))
        drafts = [self.polish(choices, fixed=("draft",)) for choices in leaders.values()]
        drafts.sort(key=lambda each: (self.in_earnest(each), self.rank(each)), reverse=True)
        chosen = [baseline]
        if drafts:
            best = drafts[0]
            share = _WITHIN_REACH_OUTSIDE if self._predictor.study.engine.outside else _WITHIN_REACH
            reach = self.rank(best)[0], self.rank(best)[1] * share
            other_ks = sorted(
                filter(self.in_earnest, self._sweep(best, "k")), key=self.rank, reverse=True
            )
            near = [choices for choices in drafts if self.rank(choices) >= reach]
            near = [best, *filter(self.in_earnest, near)]
            chosen += self._distinct([*near, *other_ks, *drafts])[:count]
        for objective in self._objectives[1:]:
            leader = max(tried, key=lambda choices: self.rank(choices, objective))
            chosen.append(self.polish(leader, ("draft",), objective))
        return self._distinct(chosen)

    def polish(
        self, choices: Choices, fixed: tuple[str, ...], objective: str | None = None
    ) -> Choices:
        """Climb one choice at a time, then put back every default that costs next to nothing."""
        for _ in range(3):
            before = choices
            for name in [name for name in self._space.values if name not in fixed]:
                others = filter(self.in_earnest, self._sweep(choices, name))
                choices = max([choices, *others], key=lambda each: self.rank(each, objective))
            if choices == before:
                break
        violation, merit = self.rank(choices, objective)
        enough = violation * (1 + _WORTH_A_CHANGE), merit * (1 - _WORTH_A_CHANGE)
        changes = [{name: self._space.defaults[name]} for name in choices if name not in fixed]
        if "busy_k" in choices:  # a schedule may do as well with its second k alone
            changes.insert(0, {"k": choices["busy_k"], "busy_from": NEVER})
        for change in changes:
            plainer = self._space.complete(choices | change)
            if self.rank(plainer, objective) >= enough:
                choices = plainer
        return choices

    def effects(self, choices: Choices) -> list[KnobEffect]:
        """Of every knob, or of none if time ran out."""
        further = (name for name in (*LEVERS, "tensor_parallel") if name in choices)
        levers = [name for name in further if len(self._space.values[name]) > 1]
        effects = [self._effect(choices, knob) for knob in (*KNOBS, *levers)]
        return list(filter(None, effects)) if all(effects) else []

    def _effect(self, choices: Choices, knob: str) -> KnobEffect | None:
        if knob not in choices:
            return KnobEffect(knob=knob, status="unused")
        if len(self._space.values[knob]) == 1:
            return KnobEffect(knob=knob, status="pinned")
        if not (ranks := [self.rank(other) for other in self._sweep(choices, knob)]):
            return None
        merits = [merit for _, merit in ranks]
        spread = 1 - min(merits) / max(merits) if max(merits) else 0
        decides = len({violation < 0 for violation, _ in ranks}) > 1
        effect = KnobEffect(knob=knob, status="tuned", spread=spread, decides_feasibility=decides)
        if choices[knob] == self._space.defaults[knob]:
            effect.status = "default" if decides or spread > _WORTH_A_CHANGE else "never bound"
        return effect

    def _sweep(self, choices: Choices, name: str) -> list[Choices]:
        values = (
            self._space.values[name] if name in choices and time.monotonic() < self._end else []
        )
        return [self._space.complete(choices | {name: value}) for value in values]

    def _distinct(self, candidates: list[Choices]) -> list[Choices]:
        """Less those that would repeat an earlier one's run, or could not run at all."""
        kept: dict[str, Choices] = {}
        for choices in candidates:
            if loads := self.score(choices).loads:
                kept.setdefault(f"{choices['draft']} {loads}", choices)
        return list(kept.values())
