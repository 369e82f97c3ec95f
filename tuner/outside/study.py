"""A study on an outside engine, which must be started again for every config."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median

from runtime.config import KNOBS, MAX_BATCH, MAX_CHUNK, EngineConfig, is_model
from tuner.engines.adapter import Report
from tuner.engines.files import BASE_FILE, BaseFile
from tuner.facts import Facts
from tuner.measure.rounds import Candidate
from tuner.measure.schedules import Bracketed, T
from tuner.measure.steadiness import like_rounds, slowness
from tuner.measure.traffic import Traffic
from tuner.outside.acceptance import likely_hits
from tuner.outside.backend import LaunchedBackend
from tuner.outside.calibration import Calibration
from tuner.outside.launch import LastingError, LaunchError
from tuner.outside.launches import Launches
from tuner.outside.setup import base_file, local_files, narrowed
from tuner.outside.testbed import Testbed
from tuner.replay.costs import CostModel
from tuner.replay.policy import Policy
from tuner.replay.record import Answer, Guesses, Record
from tuner.replay.simulator import Simulator
from tuner.result import Result, Stop
from tuner.search import Search
from tuner.space import Choices
from tuner.store import fingerprint
from tuner.study.cache import Stage
from tuner.study.candidates import make_candidate
from tuner.study.freshness import probe_seconds
from tuner.study.run import StudyRun
from tuner.workload.corpus import Corpus, Prompt
from tuner.workload.prompts import Sample
from tuner.workload.traffic import Job, Window

_ENOUGH_SECONDS = 150  # for one config's planned rounds
_MOST_GROUPS = 8  # of prompts whose acceptance is counted apart
_RECORDING_BATCH = 16


@dataclass
class Survey:
    """What one launch at the largest k showed of a draft."""

    guesses: list[Guesses] = field(default_factory=list)
    calibration: Calibration | None = None
    kv_tokens: int = 0
    failure: str | None = None


class OutsideRun(StudyRun[Testbed]):
    def _meet(self, sample: Sample) -> tuple[Facts, Corpus]:
        """The engine is launched in every run, since only it can say which version it is."""
        study, base = self.study, base_file(self.study)
        self._launches = Launches(base, self.folder)
        self.progress.start("load", f"Starting {base.engine}", 1)

        def meet(testbed: Testbed) -> tuple[str, Report, Corpus]:
            def read(report: Report) -> tuple[str, Report, Corpus]:
                context = min(report.context, report.kv_tokens)
                return testbed.hardware, report, testbed.corpus(study, sample, context)

            return self._launches.run(testbed, study.base_config, {}, read)

        hardware, report, corpus = self.workers.call(meet)
        self._files = local_files(study)
        base.chunk, self._launches.version = min(report.chunk, MAX_CHUNK), report.version
        self._report, (self.study, self.notes) = report, narrowed(study, base, report)
        config = study.base_config.replace(
            max_batch=min(report.seats, MAX_BATCH),
            prefill_chunk=base.chunk,
            memory=None,
        )
        return Facts(config, hardware, base.revisions, {base.engine: report.version}), corpus

    def _name(self) -> str:
        """The study file only names the base file, so an edited one starts a study of its own."""
        name, base = super()._name(), self._launches.base
        stored = self.folder.read(f"studies/{name}/{BASE_FILE}", BaseFile)
        return fingerprint(name, base.text) if stored and stored.text != base.text else name

    @property
    def _engine_setting(self) -> tuple:
        engine, facts, base = self.study.engine, self.facts, self._launches.base
        return facts.hardware, facts.versions, engine.command, engine.devices, base, self._files

    def _without_speculation(self, testbed: Testbed, work: Callable[[], T]) -> T:
        return self._launches.run(testbed, self.facts.base, {}, lambda _: work())

    def _probe(self) -> float:
        def probe(testbed: Testbed) -> float:
            serve, context = partial(testbed.measure, self.facts.base), self.corpus.context
            return self._without_speculation(testbed, partial(probe_seconds, serve, context))

        return self.workers.call(probe)

    def _answer(self, testbed: Testbed, prompts: list[Prompt]) -> list[Answer]:
        batch = min(_RECORDING_BATCH, self.facts.base.max_batch)
        return self._without_speculation(testbed, lambda: testbed.answer(prompts, batch))

    def _record(self) -> None:
        self.folder.write(f"studies/{self.name}/{BASE_FILE}", BaseFile, self._launches.base)
        prompts = self.corpus.recorded
        task, key = f"Recording {len(prompts)} answers", (self._engine_setting, prompts)
        stage = Stage("record", task, 1, key, list[Answer], lambda bed: self._answer(bed, prompts))
        (self._answers,) = self.cache.gather([stage])

    def _profile(self) -> None:
        """In the launch without speculation, and in one for each draft model."""
        study, base, prompts = self.study, self.facts.base, self.corpus.recorded
        self._batch, self._k = study.workload.largest_batch(base.max_batch), study.largest_k or 1
        self._key = self._engine_setting, self.speed, prompts, self._batch, self._k

        def calibrate(testbed: Testbed) -> Calibration:
            rows = self._batch * (self._k + 1)
            return self._without_speculation(
                testbed, lambda: testbed.calibrate(base, prompts, self._batch, rows)
            )

        stage = Stage("profile", "Timing steps", 1, self._key, Calibration, calibrate)
        (self._calibration,) = self.cache.gather([stage])
        models = list(filter(is_model, study.drafts))
        surveys = self.cache.gather(list(map(self._survey, models)))
        self._surveys: dict[str, Survey] = dict(zip(models, surveys, strict=True))
        self.failed = any(survey.failure for survey in surveys)
        self.notes += [
            f"{each.failure}. The next run tries it again." for each in surveys if each.failure
        ]

    def _groups(self) -> list[list[int]]:
        """The recorded prompts by category, the rarest categories together."""
        by_category = defaultdict(list)
        for index, prompt in enumerate(self.corpus.recorded):
            by_category[prompt.category].append(index)
        groups = sorted(by_category.values(), key=len, reverse=True)
        rest = [index for group in groups[_MOST_GROUPS - 1 :] for index in group]
        return groups[: _MOST_GROUPS - 1] + [rest] * bool(rest)

    def _survey(self, draft: str) -> Stage:
        config, prompts = self.facts.base.replace(draft=draft, k=self._k), self.corpus.recorded
        cut_short, groups = not self._launches.base.adapter.drafts_ahead, self._groups()

        def work(testbed: Testbed, report: Report) -> Survey:
            guesses: dict[int, Guesses] = {}
            drafts = 0
            for group in groups:
                jobs = [Job(i, prompts[i].tokens, prompts[i].params, 0, None) for i in group]
                window = Window(jobs, min(_RECORDING_BATCH, report.seats), [])
                counters = testbed.measure(config, window).counters
                lengths = [self._answers[index].length for index in group]
                hits = likely_hits(counters.by_accepted, self._k, lengths, cut_short)
                guesses |= {i: Guesses(each, []) for i, each in zip(group, hits, strict=True)}
                drafts += counters.drafts
                self.progress.advance()
            if not drafts:
                raise LastingError("it drafted nothing")
            overhead = self._calibration.request_seconds
            calibration = testbed.calibrate(config, prompts, self._batch, 1, overhead)
            return Survey([guesses[i] for i in sorted(guesses)], calibration, report.kv_tokens)

        def survey(testbed: Testbed) -> Survey:
            try:
                return self._launches.run(testbed, config, {}, lambda seen: work(testbed, seen))
            except LaunchError as error:
                return Survey(failure=str(error))

        task = f"Counting acceptance and timing steps with {draft}"
        key = self._key, self._answers, self._calibration.request_seconds, draft
        return Stage("profile", task, len(groups) + 1, key, Survey, survey, lambda x: not x.failure)

    def _simulator(self, traffic: Traffic | None = None) -> Simulator:
        report, adapter = self._report, self._launches.base.adapter
        able = {draft: survey for draft, survey in self._surveys.items() if survey.calibration}
        calibrations = [self._calibration, *(survey.calibration for survey in able.values())]
        timings = [timing for each in filter(None, calibrations) for timing in each.timings]
        policy = Policy(
            report.context,
            dict.fromkeys(("none", "ngram"), report.kv_tokens)
            | {draft: survey.kv_tokens for draft, survey in able.items()},
            report.block_tokens,
            adapter.drafts_ahead,
            adapter.prefill_first,
            self._calibration.request_seconds,
            _corrections(traffic) if traffic else {},
        )
        guesses = {draft: survey.guesses for draft, survey in able.items()}
        record = Record(self.corpus.recorded, self._answers, guesses).copy()
        return Simulator(record, CostModel.fit(timings, False, opaque=True), {}, False, policy)

    def _schedule(self, traffic: Traffic) -> Bracketed:
        warm_up, workers = self.corpus.recorded, len(self.workers)
        backend = LaunchedBackend(traffic, self._launches, warm_up, workers, self.progress)
        return Bracketed(backend, traffic)

    def _seconds_for_each(self, candidates: int) -> float:
        share = 0.85 * self.seconds_left() / (candidates + 1) - 2 * self._launches.start_seconds
        return min(share, _ENOUGH_SECONDS)

    def records_each_prompt(self, draft: str) -> bool:
        """The engine counts a draft model's acceptance only for whole groups of prompts."""
        return not is_model(draft)

    def record_more(self, count: int, drafts: list[str]) -> Record:
        prompts = self.corpus.unseen
        answers = self.cache.extended(
            (self._engine_setting, prompts, "unseen"),
            Answer,
            count,
            lambda testbed, part: self._answer(testbed, prompts[part]),
        )
        return Record(prompts[:count], answers, {})

    def _shortlist(self, search: Search) -> list[Candidate]:
        """In order of need: the file without speculation, the leader, the file as it stands, the
        tuned baseline, other flags, and other finalists."""
        tuned_plain, *drafted = super()._shortlist(search)
        untuned = self._from_file(search, "none", 0)
        current = self._from_file(search, *self._launches.base.drafting)
        sides = [*untuned, *drafted[:1]]
        flagged = [
            replace(each, flags={name: value}, complexity=(*each.complexity, 1))
            for name, values in self.study.engine.flags.items()
            for value in values[1:]
            for each in sides
        ]
        candidates = [*sides, *current, tuned_plain, *flagged, *drafted[1:]]
        for each in candidates:
            as_in_file = bool(current) and not each.flags
            each.current = as_in_file and each.config == current[-1].config
            # Among equals, what the user runs already is the simplest.
            familiar = as_in_file and each.choices == current[-1].choices
            each.complexity = (*each.complexity[:1], not familiar, *each.complexity[1:])
        return candidates

    def _from_file(self, search: Search, draft: str, k: object) -> list[Candidate]:
        """Return the user's file with this draft and k, last. If it lacks the k schedule that makes
        it safe, it is measured only to compare with, and follows a candidate that has one."""
        choices: Choices = search.space.complete(
            {"draft": draft, "k": k if type(k) is int else str(k)}
        )
        choices["prefill_chunk"] = self.facts.base.prefill_chunk
        config = search.space.config(choices)
        if not search.predictor.predict(config).loads:
            return []
        safe = make_candidate(search, choices, self._sweep_seconds)
        return (
            [safe] if safe.config == config else [safe, replace(safe, config=config, may_win=False)]
        )

    def _conclude(self, stop: Stop) -> Result:
        self.measurements.launches += self._launches.count
        result = super()._conclude(stop)
        result.launches = self.measurements.launches
        result.changes = self._launches.base.changes(EngineConfig.parse(result.best), result.flags)
        result.knobs = [effect for effect in result.knobs if effect.knob in KNOBS[:3]]
        return result


def _corrections(traffic: Traffic) -> dict[str, float]:
    """For each draft that was measured, return how much longer it took than replay expected."""
    ratios = defaultdict(list)
    for each in like_rounds(traffic):
        for index, runs in each.runs.items():
            if not (candidate := traffic.measurements.candidates[index]).flags:
                ratios[candidate.config.draft].append(slowness(traffic, index, each.number, runs))
    return {draft: median(values) for draft, values in ratios.items()}
