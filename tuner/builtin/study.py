"""A study on the built-in runtime, which changes config without a restart."""

from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from runtime.budget import Footprint
from runtime.config import MAX_K, is_model
from runtime.params import SamplingParams
from tuner.builtin.rounds import Rounds
from tuner.evidence import Piece
from tuner.facts import Facts
from tuner.ledger import PLANNED_ROUNDS
from tuner.replay.costs import CostModel, Timing
from tuner.replay.record import Answer, Guesses, Record
from tuner.replay.simulator import Machine, Simulator
from tuner.search import Search
from tuner.shortlist import Shortlist
from tuner.space import Choices
from tuner.study import SEARCH_SHARE, StudyRun
from tuner.workload.corpus import Corpus
from tuner.workload.prompts import Sample

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed

_USUAL_TAIL = 16
_ROUNDS_BEFORE_CORRECTION = 2
_FURTHER_TRIALS = 60
_RANKING_CHANGED = 1.03


class Profile(NamedTuple):
    footprints: dict[str, Footprint]
    padded: bool
    overlaps: bool
    timings: list[Timing]


class BuiltinRun(StudyRun["Testbed"]):
    def _meet(self, sample: Sample) -> tuple[Facts, Corpus]:
        return self.workers.call(lambda testbed: testbed.meet(self.study, sample))

    @property
    def _setting(self) -> tuple:
        """What every record and profile depends on."""
        facts = self.facts
        numbers = facts.base.model_dump(include={"dtype", "kernels", "draft_quantization"})
        return facts.hardware, facts.revisions[self.study.target], numbers

    def _record(self) -> None:
        prompts = self.corpus.recorded
        tail = _USUAL_TAIL if self.study.largest_k <= _USUAL_TAIL else MAX_K

        def answer(testbed: "Testbed") -> list[Answer]:
            answers = testbed.answer(prompts, tail)
            self.ledger.timings += testbed.take_timings()
            return answers

        self._key = self._setting, [(prompt.tokens, prompt.params) for prompt in prompts], tail
        task = f"Recording {len(prompts)} answers"
        tokens = sum(prompt.params.max_tokens or 0 for prompt in prompts)
        piece = Piece("record", task, tokens, self._key, list[Answer], answer)
        (self._answers,) = self.evidence.gather([piece])

    def _profile(self) -> None:
        models = list(filter(is_model, self.study.drafts))
        ranked = list(product(self.study.ranks, ("none", *models)))
        pieces = [*map(self._reading, models), *(self._profiling(*each) for each in ranked)]
        values = self.evidence.gather(pieces)
        self._guesses = dict(zip(models, values, strict=False))
        self._profiles: list[tuple[int, Profile]] = [
            (ranks, each) for (ranks, _), each in zip(ranked, values[len(models) :], strict=True)
        ]

    def _reading(self, draft: str) -> Piece:
        answers = self._answers

        def guess(testbed: "Testbed") -> list[Guesses]:
            guesses = []
            for prompt, answer in zip(self.corpus.recorded, answers, strict=True):
                guesses.append(testbed.guess(draft, prompt, answer))
                self.progress.advance()
            return guesses

        key = self._key, answers, self.facts.revisions[draft]
        return Piece(
            "record", f"Reading them with {draft}", len(answers), key, list[Guesses], guess
        )

    def _profiling(self, ranks: int, draft: str) -> Piece:
        # Sampling costs what the dearest request of a batch makes it cost.
        asked = [prompt.params for prompt in self.corpus.recorded]
        params = SamplingParams(
            temperature=float(any(each.temperature for each in asked)),
            top_p=0.9 if any(each.filters for each in asked) else 1,
            seed=0,
        )

        def profile(testbed: "Testbed") -> Profile:
            return Profile(*testbed.traits(ranks), testbed.profile(draft, params))

        key = self._setting, params, ranks, draft, self.facts.revisions.get(draft)
        task = f"Profiling {self.study.target if draft == 'none' else draft}"
        return Piece("profile", task + f" on {ranks} ranks" * (ranks > 1), 1, key, Profile, profile)

    def _simulator(self) -> Simulator:
        def machine(ranks: int) -> Machine:
            profiles = [profile for count, profile in self._profiles if count == ranks]
            timings = [timing for profile in profiles for timing in profile.timings]
            timings += [timing for timing in self.ledger.timings if timing.ranks == ranks]
            sizes = {name: size for each in profiles for name, size in each.footprints.items()}
            return Machine(CostModel.fit(timings, profiles[0].padded), sizes, profiles[0].overlaps)

        first, *others = self.study.ranks
        record = Record(self.corpus.recorded, self._answers, self._guesses)
        return Simulator(record, *machine(first), sharded={n: machine(n) for n in others})

    def _confirm(self, search: Search) -> None:
        ledger, rounds = self.ledger, Rounds(self)
        finalists = [] if ledger.arms else self._shortlist(search)
        if not ledger.sizes:
            ledger.size_rounds(search.predictor, self.seconds_left() / len(finalists))
        ledger.enter(finalists, search.space, search.predictor)
        self.save()
        self.progress.start("confirm", "Measuring the finalists", PLANNED_ROUNDS * len(ledger.arms))
        most = self.study.search.rounds
        rounds.measure(min(max(_ROUNDS_BEFORE_CORRECTION, len(self.workers)), most))
        if not ledger.reranked and len(ledger.rounds) >= _ROUNDS_BEFORE_CORRECTION:
            search.predictor = self._fit()
            self._rerank(search, rounds)
        rounds.measure(most)
        search.predictor = self._fit()

    def _rerank(self, search: Search, rounds: Rounds) -> None:
        """If correction changed the ranking, search on and add the new leaders, unless measuring
        them would leave the budget short of a verdict."""
        if newcomers := self._newcomers(search):
            if rounds.seconds_to_verdict(len(newcomers)) > self.seconds_left():
                self.notes.append(
                    "Measurement changed the predicted ranking, with no time left to act on it. "
                    "The same command measures the new leader."
                )
                return
            search.run(len(search.tried) + _FURTHER_TRIALS, self._for_at_most(SEARCH_SHARE / 4))
            self.ledger.enter(self._newcomers(search), search.space, search.predictor)
        self.ledger.reranked = True
        self.save()

    def _newcomers(self, search: Search) -> list[Choices]:
        """With and without speculation, a config that the corrected model puts clearly first."""
        shortlist, newcomers = Shortlist(search.space, search.predictor, self._sweep_seconds), []
        for plain in (True, False):
            arms = [arm for arm in self.ledger.arms if (arm.config.draft == "none") == plain]
            failed = [arm.choices for arm in arms if arm.failure]
            known = [shortlist.rank(arm.choices) for arm in arms if not arm.failure]
            tried = [c for c in search.tried.values() if (c["draft"] == "none") == plain]
            fresh = [c for c in tried if c not in failed and shortlist.in_earnest(c)]
            if best := max(fresh, key=shortlist.rank, default=None):
                violation, merit = shortlist.rank(best)
                margin = violation * _RANKING_CHANGED, merit / _RANKING_CHANGED
                if shortlist.score(best).loads and all(margin > rank for rank in known):
                    newcomers.append(shortlist.polish(best, fixed=("draft",)))
        return newcomers
