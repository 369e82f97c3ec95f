"""A study on the built-in runtime, which changes config without a restart."""

from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from runtime.budget import Footprint
from runtime.config import MAX_K, is_model
from runtime.params import SamplingParams
from tuner.builtin.backend import BuiltinBackend
from tuner.facts import Facts
from tuner.measure.schedules import Interleaved
from tuner.measure.traffic import Traffic
from tuner.replay.costs import CostModel, Timing
from tuner.replay.record import Answer, Guesses, Record
from tuner.replay.simulator import Machine, Simulator
from tuner.study.cache import Stage
from tuner.study.freshness import probe_seconds
from tuner.study.run import StudyRun
from tuner.workload.corpus import Corpus, Prompt
from tuner.workload.prompts import Sample

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed

_USUAL_TAIL = 16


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
        """Return what the models' answers depend on, beyond rounding."""
        facts = self.facts
        numbers = facts.base.model_dump(include={"dtype", "kernels", "draft_quantization"})
        return facts.hardware, facts.revisions[self.study.target], numbers

    @property
    def _engine_setting(self) -> tuple:
        return self._setting, self.facts.versions, self.facts.base.tensor_parallel

    @property
    def _tail(self) -> int:
        return _USUAL_TAIL if self.study.largest_k <= _USUAL_TAIL else MAX_K

    def _probe(self) -> float:
        return self.workers.call(lambda testbed: probe_seconds(testbed.probe, self.corpus.context))

    def _record(self) -> None:
        prompts, tail = self.corpus.recorded, self._tail

        def answer(testbed: "Testbed") -> list[Answer]:
            answers = testbed.answer(prompts, tail)
            self.measurements.timings += testbed.take_timings()
            return answers

        self._key = self._setting, [(prompt.tokens, prompt.params) for prompt in prompts], tail
        task = f"Recording {len(prompts)} answers"
        tokens = sum(prompt.params.max_tokens or 0 for prompt in prompts)
        stage = Stage("record", task, tokens, self._key, list[Answer], answer)
        (self._answers,) = self.cache.gather([stage])

    def _profile(self) -> None:
        models = list(filter(is_model, self.study.drafts))
        ranked = list(product(self.study.ranks, ("none", *models)))
        stages = [*map(self._reading, models), *(self._profiling(*each) for each in ranked)]
        values = self.cache.gather(stages)
        self._guesses = dict(zip(models, values, strict=False))
        self._profiles: list[tuple[int, Profile]] = [
            (ranks, each) for (ranks, _), each in zip(ranked, values[len(models) :], strict=True)
        ]

    def _reading(self, draft: str) -> Stage:
        prompts, answers = self.corpus.recorded, self._answers
        return Stage(
            "record",
            f"Reading them with {draft}",
            len(answers),
            (self._key, answers, self.facts.revisions[draft]),
            list[Guesses],
            lambda testbed: self._guess(testbed, draft, prompts, answers, 1),
        )

    def _profiling(self, ranks: int, draft: str) -> Stage:
        # Sampling costs what the dearest request of a batch makes it cost.
        asked = [prompt.params for prompt in self.corpus.recorded]
        params = SamplingParams(
            temperature=float(any(each.temperature for each in asked)),
            top_p=0.9 if any(each.filters for each in asked) else 1,
            seed=0,
        )

        def profile(testbed: "Testbed") -> Profile:
            return Profile(*testbed.traits(ranks), testbed.profile(draft, params))

        # The steps that are timed go up to the largest that these limits allow.
        limits = self.facts.base, max(self.study.search.prefill_chunk)
        model = draft, self.facts.revisions.get(draft)
        key = self._engine_setting, self.speed, limits, params, ranks, model
        task = f"Profiling {self.study.target if draft == 'none' else draft}"
        return Stage("profile", task + f" on {ranks} ranks" * (ranks > 1), 1, key, Profile, profile)

    def _simulator(self, traffic: Traffic | None = None) -> Simulator:
        measured = traffic.measurements.timings if traffic else []

        def machine(ranks: int) -> Machine:
            profiles = [profile for count, profile in self._profiles if count == ranks]
            timings = [timing for profile in profiles for timing in profile.timings]
            timings += [timing for timing in measured if timing.ranks == ranks]
            sizes = {name: size for each in profiles for name, size in each.footprints.items()}
            return Machine(CostModel.fit(timings, profiles[0].padded), sizes, profiles[0].overlaps)

        first, *others = self.study.ranks
        record = Record(self.corpus.recorded, self._answers, self._guesses).copy()
        return Simulator(record, *machine(first), sharded={n: machine(n) for n in others})

    def _schedule(self, traffic: Traffic) -> Interleaved:
        return Interleaved(BuiltinBackend(traffic, self.progress), traffic)

    def _seconds_for_each(self, candidates: int) -> float:
        return self.seconds_left() / candidates

    def records_each_prompt(self, draft: str) -> bool:
        return True

    def record_more(self, count: int, drafts: list[str]) -> Record:
        prompts = self.corpus.unseen
        key = self._setting, prompts, self._tail
        answers = self.cache.extended(
            key, Answer, count, lambda testbed, part: testbed.answer(prompts[part], self._tail)
        )

        def read(draft: str) -> list[Guesses]:
            return self.cache.extended(
                (key, self.facts.revisions[draft]),
                Guesses,
                count,
                lambda testbed, part: self._guess(testbed, draft, prompts[part], answers[part], 0),
            )

        guesses = {draft: read(draft) for draft in filter(is_model, drafts)}
        return Record(prompts[:count], answers, guesses)

    def _guess(
        self,
        testbed: "Testbed",
        draft: str,
        prompts: list[Prompt],
        answers: list[Answer],
        step: int,
    ) -> list[Guesses]:
        """Each prompt moves the progress bar by `step`."""
        guesses = []
        for prompt, answer in zip(prompts, answers, strict=True):
            guesses.append(testbed.guess(draft, prompt, answer))
            self.progress.advance(step)
        return guesses
