"""The built-in engine is loaded once, and then changes its config without a restart."""

import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from runtime.budget import Footprint
from runtime.config import EngineConfig
from runtime.limits import MAX_K
from runtime.params import SamplingParams
from runtime.proposers.registry import NO_DRAFT, proposer_for
from tuner.backends.builtin.measurer import BuiltinMeasurer
from tuner.backends.probe import Speed, probe_seconds
from tuner.backends.protocol import Recording, Reporter, Services, Stage
from tuner.config.study import Study
from tuner.engines.adapter import Options
from tuner.measure.rounds import Finalist
from tuner.measure.schedules import Interleaved
from tuner.measure.traffic import Traffic
from tuner.replay.costs import CostModel, Timing
from tuner.replay.record import Answer, Guesses, Record
from tuner.replay.simulator import Machine, Simulator
from tuner.search.optimizer import Search
from tuner.workload.corpus import Prompt
from tuner.workload.prompts import Sample

if TYPE_CHECKING:
    from tuner.backends.builtin.worker import BuiltinWorker

# This rises when the engine's speed changes, so that stored timings and rounds are not reused.
_ENGINE_REVISION = 3
_USUAL_TAIL = 16  # An answer that stops early is recorded for this many tokens more.


class ModelProfile(NamedTuple):
    """These are one model's timed steps, on one number of ranks."""

    footprints: dict[str, Footprint]
    padded: bool
    overlaps: bool
    timings: list[Timing]


@dataclass
class BuiltinProfile:
    record: Record
    by_ranks: dict[int, list[ModelProfile]]  # The fewest ranks come first.

    @property
    def failures(self) -> list[str]:
        return []

    def simulator(self, traffic: Traffic | None = None) -> Simulator:
        measured = traffic.measurements.timings if traffic else []

        def machine(ranks: int) -> Machine:
            profiles = self.by_ranks[ranks]
            timings = [timing for profile in profiles for timing in profile.timings]
            timings += [timing for timing in measured if timing.ranks == ranks]
            sizes = {name: size for each in profiles for name, size in each.footprints.items()}
            return Machine(CostModel.fit(timings, profiles[0].padded), sizes, profiles[0].overlaps)

        first, *others = self.by_ranks
        sharded = {ranks: machine(ranks) for ranks in others}
        return Simulator(self.record.copy(), *machine(first), sharded=sharded)


class BuiltinBackend:
    exports_metrics = True
    finalist_reach = 0.9
    launches = 0

    def __init__(self, study: Study, sample: Sample, services: Services) -> None:
        self.study, self.notes = study, list[str]()
        self._workers, _, self._cache, self._progress = services
        self.info, self.corpus = self._workers.call(lambda worker: worker.inspect(study, sample))
        self._tail = _USUAL_TAIL if study.largest_k <= _USUAL_TAIL else MAX_K
        # Beyond rounding, the models' answers depend on nothing but this and their prompts.
        numerics = self.info.base.model_dump(include={"dtype", "kernels", "draft_quantization"})
        self._answers_key = self.info.hardware, self.info.revisions[study.target], numerics
        prompts = [(prompt.tokens, prompt.params) for prompt in self.corpus.recorded]
        self._record_key = self._answers_key, prompts, self._tail

    @staticmethod
    def dry_run(study: Study, sample: Sample, remote: bool) -> list[str]:
        from tuner.backends.builtin.dry_run import check_builtin

        return check_builtin(study, sample, remote)

    @staticmethod
    def remote_worker(study: Study) -> "BuiltinWorker":
        from tuner.backends.builtin.worker import BuiltinWorker

        return BuiltinWorker.for_study(study).load()

    @staticmethod
    def local_worker(study: Study, progress: Reporter) -> tuple["BuiltinWorker", float]:
        from tuner.backends.builtin.worker import BuiltinWorker

        worker, started = BuiltinWorker.for_study(study), time.time()
        worker.fetch()
        download_seconds = time.time() - started
        progress.start("load", "Loading the models", 1)
        worker.load().on_step = progress.observe
        return worker, download_seconds

    @property
    def speed_key(self) -> tuple:
        ranks = self.info.base.tensor_parallel
        return self._answers_key, self.info.versions, ranks, _ENGINE_REVISION

    def claim_name(self, name: str) -> str:
        return name

    def probe(self) -> float:
        return self._workers.call(lambda worker: probe_seconds(worker.probe, self.corpus.context))

    def record(self) -> Recording:
        prompts, timings = self.corpus.recorded, list[Timing]()

        def answer(worker: "BuiltinWorker") -> list[Answer]:
            answers = worker.answer(prompts, self._tail)
            timings.extend(worker.take_timings())
            return answers

        task = f"Recording {len(prompts)} answers"
        tokens = sum(prompt.params.max_tokens or 0 for prompt in prompts)
        stage = Stage("record", task, tokens, self._record_key, list[Answer], answer)
        return Recording(self._cache.gather([stage])[0], timings)

    def profile(self, answers: list[Answer], speed: Speed) -> BuiltinProfile:
        drafts = self.study.draft_models
        timed = list(product(self.study.ranks, (NO_DRAFT, *drafts)))
        values = self._cache.gather(
            [self._guessing_stage(draft, answers) for draft in drafts]
            + [self._timing_stage(ranks, draft, speed) for ranks, draft in timed]
        )
        guesses, by_ranks = dict(zip(drafts, values, strict=False)), defaultdict(list)
        for (ranks, _), profile in zip(timed, values[len(drafts) :], strict=True):
            by_ranks[ranks].append(profile)
        return BuiltinProfile(Record(self.corpus.recorded, answers, guesses), by_ranks)

    def finalists(
        self, shortlisted: list[Finalist], search: Search, seconds: float
    ) -> list[Finalist]:
        return shortlisted

    def seconds_per_finalist(self, finalists: int, seconds_left: float) -> float:
        return seconds_left / finalists

    def schedule(self, traffic: Traffic) -> Interleaved:
        return Interleaved(BuiltinMeasurer(traffic, self._progress), traffic)

    def changes(self, config: EngineConfig, flags: Options) -> list[str]:
        return []

    def records_each_prompt(self, draft: str) -> bool:
        return True

    def record_more(self, count: int, drafts: list[str]) -> Record:
        prompts = self.corpus.unseen
        key = self._answers_key, prompts, self._tail
        answers = self._cache.extended(
            key, Answer, count, lambda worker, part: worker.answer(prompts[part], self._tail)
        )

        def read(draft: str) -> list[Guesses]:
            return self._cache.extended(
                (key, self.info.revisions[draft]),
                Guesses,
                count,
                lambda worker, part: self._guess(worker, draft, prompts[part], answers[part], 0),
            )

        guesses = {draft: read(draft) for draft in drafts if proposer_for(draft).records_guesses}
        return Record(prompts[:count], answers, guesses)

    def _guessing_stage(self, draft: str, answers: list[Answer]) -> Stage:
        return Stage(
            "record",
            f"Reading them with {draft}",
            len(answers),
            (self._record_key, answers, self.info.revisions[draft]),
            list[Guesses],
            lambda worker: self._guess(worker, draft, self.corpus.recorded, answers, 1),
        )

    def _timing_stage(self, ranks: int, draft: str, speed: Speed) -> Stage:
        # Sampling costs as much as the most demanding request of a batch makes it cost.
        asked = [prompt.params for prompt in self.corpus.recorded]
        params = SamplingParams(
            temperature=float(any(each.temperature for each in asked)),
            top_p=0.9 if any(each.filters for each in asked) else 1,
            seed=0,
        )

        def profile(worker: "BuiltinWorker") -> ModelProfile:
            return ModelProfile(*worker.sizes(ranks), worker.profile(draft, params))

        # The steps that are timed go up to the largest that these limits allow.
        limits = self.info.base, max(self.study.search.prefill_chunk)
        key = self.speed_key, speed, limits, params, ranks, (draft, self.info.revisions.get(draft))
        task = f"Profiling {proposer_for(draft).model or self.study.target}"
        if ranks > 1:
            task += f" on {ranks} ranks"
        return Stage("profile", task, 1, key, ModelProfile, profile)

    def _guess(
        self,
        worker: "BuiltinWorker",
        draft: str,
        prompts: list[Prompt],
        answers: list[Answer],
        step: int,
    ) -> list[Guesses]:
        """Return the draft's guesses. Each prompt moves the progress bar by `step`."""
        guesses = []
        for prompt, answer in zip(prompts, answers, strict=True):
            guesses.append(worker.guess(draft, prompt, answer))
            self._progress.advance(step)
        return guesses
