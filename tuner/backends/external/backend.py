"""An external engine, such as vLLM, must be launched again for every config."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

from runtime.config import EngineConfig
from runtime.limits import MAX_BATCH, MAX_CHUNK
from runtime.proposers.registry import NO_DRAFT, proposer_for
from tuner.backends.external.acceptance import synthesize_hits
from tuner.backends.external.calibration import Calibration
from tuner.backends.external.dry_run import check_external
from tuner.backends.external.launch import LaunchError, PermanentLaunchError
from tuner.backends.external.launches import Launches
from tuner.backends.external.measurer import ExternalMeasurer
from tuner.backends.external.profile import DraftProfile, ExternalProfile
from tuner.backends.external.setup import base_file, local_files, require_program, restrict_search
from tuner.backends.external.worker import ExternalWorker
from tuner.backends.probe import Speed, probe_seconds
from tuner.backends.protocol import EngineInfo, Recording, Reporter, Services, Stage
from tuner.config.study import Study
from tuner.engines.adapter import Options, ServerInfo
from tuner.engines.files import BASE_FILE, BaseFile
from tuner.measure.rounds import Finalist
from tuner.measure.schedules import Bracketed
from tuner.measure.traffic import Traffic
from tuner.replay.record import Answer, Guesses, Record
from tuner.search.finalists import make_finalist
from tuner.search.optimizer import Search
from tuner.storage.folder import fingerprint, study_file
from tuner.workload.corpus import Corpus, Prompt
from tuner.workload.prompts import Sample
from tuner.workload.windows import Job, Window

_ENOUGH_SECONDS = 150  # One config's planned rounds take no longer than this.
_MOST_GROUPS = 8  # Acceptance is counted apart for at most this many groups of prompts.
_RECORDING_BATCH = 16


class ExternalBackend:
    exports_metrics = False
    finalist_reach = 0.7  # Its steps are timed more coarsely than ours, and its lookups not at all.

    def __init__(self, study: Study, sample: Sample, services: Services) -> None:
        """Launch the engine. Every run does, since only the engine can say which version it is."""
        self._workers, self._folder, self._cache, self._progress = services
        self._base = base = base_file(study)
        self._launches = Launches(base, self._folder)
        self._progress.start("load", f"Starting {base.engine}", 1)

        def inspect(worker: ExternalWorker) -> tuple[str, ServerInfo, Corpus]:
            def read(server: ServerInfo) -> tuple[str, ServerInfo, Corpus]:
                context = min(server.context, server.kv_tokens)
                return worker.hardware, server, worker.corpus(study, sample, context)

            return self._launches.run(worker, study.base_config, {}, read)

        hardware, server, self.corpus = self._workers.call(inspect)
        self._server, self._files = server, local_files(study)
        base.chunk, self._launches.version = min(server.chunk, MAX_CHUNK), server.version
        self.study, self.notes = restrict_search(study, base, server)
        config = study.base_config.replace(
            max_batch=min(server.max_batch, MAX_BATCH), prefill_chunk=base.chunk, memory=None
        )
        self.info = EngineInfo(config, hardware, base.revisions, {base.engine: server.version})

    @staticmethod
    def dry_run(study: Study, sample: Sample, remote: bool) -> list[str]:
        return check_external(study, remote)

    @staticmethod
    def remote_worker(study: Study) -> ExternalWorker:
        require_program(study)
        return ExternalWorker(study.engine)

    @staticmethod
    def local_worker(study: Study, progress: Reporter) -> tuple[ExternalWorker, float]:
        worker = ExternalBackend.remote_worker(study)
        worker.tick = partial(progress.advance, 0)
        return worker, 0

    @property
    def speed_key(self) -> tuple:
        engine, info = self.study.engine, self.info
        return info.hardware, info.versions, engine.command, engine.devices, self._base, self._files

    @property
    def launches(self) -> int:
        return self._launches.count

    def claim_name(self, name: str) -> str:
        """Give an edited base file a study of its own, since the study file only names it."""
        stored = self._folder.read(study_file(name, BASE_FILE), BaseFile)
        if stored and stored.text != self._base.text:
            name = fingerprint(name, self._base.text)
        self._folder.write(study_file(name, BASE_FILE), BaseFile, self._base)
        return name

    def probe(self) -> float:
        def probe(worker: ExternalWorker) -> float:
            serve, context = partial(worker.measure, self.info.base), self.corpus.context
            return self._without_speculation(worker, partial(probe_seconds, serve, context))

        return self._workers.call(probe)

    def record(self) -> Recording:
        prompts = self.corpus.recorded
        task, key = f"Recording {len(prompts)} answers", (self.speed_key, prompts)
        stage = Stage("record", task, 1, key, list[Answer], partial(self._answer, prompts))
        return Recording(self._cache.gather([stage])[0], [])

    def profile(self, answers: list[Answer], speed: Speed) -> ExternalProfile:
        """Profile in the launch without speculation, and in one launch for each draft model."""
        study, base, prompts = self.study, self.info.base, self.corpus.recorded
        batch, k = study.workload.largest_batch(base.max_batch), study.largest_k or 1
        key = self.speed_key, speed, prompts, batch, k

        def calibrate(worker: ExternalWorker) -> Calibration:
            return self._without_speculation(
                worker, lambda: worker.calibrate(base, prompts, batch, batch * (k + 1))
            )

        stage = Stage("profile", "Timing steps", 1, key, Calibration, calibrate)
        (calibration,) = self._cache.gather([stage])
        stages = [
            self._draft_stage(base.replace(draft=draft, k=k), key, answers, calibration)
            for draft in study.draft_models
        ]
        drafts = dict(zip(study.draft_models, self._cache.gather(stages), strict=True))
        adapter = self._base.adapter
        return ExternalProfile(prompts, answers, adapter, self._server, calibration, drafts)

    def finalists(
        self, shortlisted: list[Finalist], search: Search, seconds: float
    ) -> list[Finalist]:
        """Return the finalists in order of need.

        First come the user's file without speculation, the leader, and the file as it stands. Then
        come the tuned baseline, the other values of flags, and the rest of the shortlist.
        """
        tuned_baseline, *speculative = shortlisted
        untuned = self._from_file(search, seconds, NO_DRAFT, 0)
        current = self._from_file(search, seconds, *self._base.drafting)
        sides = [*untuned, *speculative[:1]]
        flagged = [
            replace(each, flags={name: value}, complexity=(*each.complexity, 1))
            for name, values in self.study.engine.flags.items()
            for value in values[1:]
            for each in sides
        ]
        finalists = [*sides, *current, tuned_baseline, *flagged, *speculative[1:]]
        for each in finalists:
            as_in_file = bool(current) and not each.flags
            each.current = as_in_file and each.config == current[-1].config
            # Among equals, what the user runs already is the simplest.
            familiar = as_in_file and each.knobs == current[-1].knobs
            each.complexity = (*each.complexity[:1], not familiar, *each.complexity[1:])
        return finalists

    def seconds_per_finalist(self, finalists: int, seconds_left: float) -> float:
        share = 0.85 * seconds_left / (finalists + 1) - 2 * self._launches.start_seconds
        return min(share, _ENOUGH_SECONDS)

    def schedule(self, traffic: Traffic) -> Bracketed:
        warm_up, workers = self.corpus.recorded, len(self._workers)
        measurer = ExternalMeasurer(traffic, self._launches, warm_up, workers, self._progress)
        return Bracketed(measurer, traffic)

    def changes(self, config: EngineConfig, flags: Options) -> list[str]:
        return self._base.changes(config, flags)

    def records_each_prompt(self, draft: str) -> bool:
        """Say no for a draft model, whose acceptance the engine counts only by group of prompts."""
        return not proposer_for(draft).records_guesses

    def record_more(self, count: int, drafts: list[str]) -> Record:
        prompts = self.corpus.unseen
        answers = self._cache.extended(
            (self.speed_key, prompts, "unseen"),
            Answer,
            count,
            lambda worker, part: self._answer(prompts[part], worker),
        )
        return Record(prompts[:count], answers, {})

    def _without_speculation[T](self, worker: ExternalWorker, work: Callable[[], T]) -> T:
        return self._launches.run(worker, self.info.base, {}, lambda _: work())

    def _answer(self, prompts: list[Prompt], worker: ExternalWorker) -> list[Answer]:
        batch = min(_RECORDING_BATCH, self.info.base.max_batch)
        return self._without_speculation(worker, lambda: worker.answer(prompts, batch))

    def _draft_stage(
        self, config: EngineConfig, key: tuple, answers: list[Answer], calibration: Calibration
    ) -> Stage:
        prompts, overhead = self.corpus.recorded, calibration.request_seconds
        cut_short, groups = not self._base.adapter.drafts_ahead, _by_category(prompts)

        def count_and_time(worker: ExternalWorker, server: ServerInfo) -> DraftProfile:
            guesses: dict[int, Guesses] = {}
            drafts = 0
            for group in groups:
                jobs = [Job(i, prompts[i].tokens, prompts[i].params, 0, None) for i in group]
                window = Window(jobs, min(_RECORDING_BATCH, server.max_batch), [])
                counters = worker.measure(config, window).counters
                lengths = [answers[index].length for index in group]
                hits = synthesize_hits(counters.by_accepted, config.max_k, lengths, cut_short)
                guesses |= {i: Guesses(each, []) for i, each in zip(group, hits, strict=True)}
                drafts += counters.drafts
                self._progress.advance()
            if not drafts:
                raise PermanentLaunchError("it drafted nothing")
            batch = self.study.workload.largest_batch(config.max_batch)
            timed = worker.calibrate(config, prompts, batch, 1, overhead)
            return DraftProfile([guesses[i] for i in sorted(guesses)], timed, server.kv_tokens)

        def profile(worker: ExternalWorker) -> DraftProfile:
            try:
                return self._launches.run(worker, config, {}, partial(count_and_time, worker))
            except LaunchError as error:
                return DraftProfile(failure=str(error))

        return Stage(
            "profile",
            f"Counting acceptance and timing steps with {config.draft}",
            len(groups) + 1,
            (key, answers, overhead, config.draft),
            DraftProfile,
            profile,
            worth_keeping=lambda found: not found.failure,
        )

    def _from_file(self, search: Search, seconds: float, draft: str, k: object) -> list[Finalist]:
        """Return finalists for the user's file with this draft and k. The file itself comes last.

        If it lacks the k schedule that makes it safe, it is measured only to compare with, and
        follows a finalist that has one.
        """
        knobs = search.space.complete({"draft": draft, "k": k if type(k) is int else str(k)})
        knobs["prefill_chunk"] = self.info.base.prefill_chunk
        config = search.space.config(knobs)
        if not search.predictor.predict(config).loads:
            return []
        safe = make_finalist(search, knobs, seconds)
        if safe.config == config:
            return [safe]
        return [safe, replace(safe, config=config, may_win=False)]


def _by_category(prompts: list[Prompt]) -> list[list[int]]:
    """Group the prompts' indices by category. The rarest categories share the last group."""
    by_category = defaultdict(list)
    for index, prompt in enumerate(prompts):
        by_category[prompt.category].append(index)
    groups = sorted(by_category.values(), key=len, reverse=True)
    common, rare = groups[: _MOST_GROUPS - 1], groups[_MOST_GROUPS - 1 :]
    return [*common, list(chain(*rare))] if rare else common
