"""A study on an outside engine, which must be started again for every config."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from runtime.config import KNOBS, MAX_BATCH, MAX_CHUNK, EngineConfig, is_model
from tuner.arm import Arm
from tuner.engines.adapter import Report
from tuner.engines.files import BASE_FILE, BaseFile
from tuner.evidence import Piece
from tuner.facts import Facts
from tuner.outside.acceptance import likely_hits
from tuner.outside.calibration import Calibration
from tuner.outside.launch import LaunchError
from tuner.outside.launches import Launches
from tuner.outside.sandwich import Sandwich
from tuner.outside.setup import base_file, narrowed
from tuner.outside.testbed import Testbed
from tuner.replay.costs import CostModel
from tuner.replay.policy import Policy
from tuner.replay.record import Answer, Guesses, Record
from tuner.replay.simulator import Simulator
from tuner.result import Result
from tuner.search import Search
from tuner.space import Choices
from tuner.study import StudyRun
from tuner.workload.corpus import Corpus
from tuner.workload.prompts import Sample
from tuner.workload.traffic import Job, Window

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
        study, base = self.study, base_file(self.study)
        self._launches = Launches(base, self.folder)
        hardware = self.workers.call(lambda testbed: testbed.hardware)
        self._setting = hardware, study.engine.command, study.engine.timeout, replace(base)

        def meet(testbed: Testbed) -> tuple[Report, Corpus]:
            def read(report: Report) -> tuple[Report, Corpus]:
                context = min(report.context, report.kv_tokens)
                return report, testbed.corpus(study, sample, context)

            return self._launches.run(testbed, study.base_config, {}, read)

        asked = {"chat", "max_tokens", "temperature", "top_k", "top_p", "record"}
        key = self._setting, sample, study.workload.model_dump(include=asked), study.seed
        piece = Piece("load", f"Starting {base.engine}", 1, key, tuple[Report, Corpus], meet)
        ((report, corpus),) = self.evidence.gather([piece])
        base.chunk, self._launches.version = min(report.chunk, MAX_CHUNK), report.version
        self._report, (self.study, self.notes) = report, narrowed(study, base, report)
        config = study.base_config.replace(
            max_batch=min(report.seats, MAX_BATCH),
            prefill_chunk=base.chunk,
            memory=None,
        )
        return Facts(config, hardware, base.revisions, {base.engine: report.version}), corpus

    def _record(self) -> None:
        """In one launch without speculation, whose steps are also timed."""
        self.folder.write(f"studies/{self.name}/{BASE_FILE}", BaseFile, self._launches.base)
        study, base, prompts = self.study, self.facts.base, self.corpus.recorded
        self._batch = study.workload.largest_batch(base.max_batch)
        self._k = study.largest_k or 1

        def record(testbed: Testbed) -> tuple[list[Answer], Calibration]:
            def work(_: Report) -> tuple[list[Answer], Calibration]:
                answers = testbed.answer(prompts, min(_RECORDING_BATCH, base.max_batch))
                self.progress.advance()
                rows = self._batch * (self._k + 1)
                return answers, testbed.calibrate(base, prompts, self._batch, rows)

            return self._launches.run(testbed, base, {}, work)

        self._key = self._setting, prompts, self._batch, self._k
        task = f"Recording {len(prompts)} answers, and timing steps"
        piece = Piece("record", task, 2, self._key, tuple[list[Answer], Calibration], record)
        ((self._answers, self._calibration),) = self.evidence.gather([piece])

    def _profile(self) -> None:
        """In one launch for each draft model."""
        models = list(filter(is_model, self.study.drafts))
        surveys = self.evidence.gather(list(map(self._survey, models)))
        self._surveys: dict[str, Survey] = dict(zip(models, surveys, strict=True))
        self.notes += [f"{survey.failure}." for survey in surveys if survey.failure]

    def _groups(self) -> list[list[int]]:
        """The recorded prompts by category, the rarest categories together."""
        by_category = defaultdict(list)
        for index, prompt in enumerate(self.corpus.recorded):
            by_category[prompt.category].append(index)
        groups = sorted(by_category.values(), key=len, reverse=True)
        rest = [index for group in groups[_MOST_GROUPS - 1 :] for index in group]
        return groups[: _MOST_GROUPS - 1] + [rest] * bool(rest)

    def _survey(self, draft: str) -> Piece:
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
                raise LaunchError("it drafted nothing")
            overhead = self._calibration.request_seconds
            calibration = testbed.calibrate(config, prompts, self._batch, 1, overhead)
            return Survey([guesses[i] for i in sorted(guesses)], calibration, report.kv_tokens)

        def survey(testbed: Testbed) -> Survey:
            try:
                return self._launches.run(testbed, config, {}, lambda seen: work(testbed, seen))
            except LaunchError as error:
                return Survey(failure=str(error))

        task = f"Counting acceptance and timing steps with {draft}"
        return Piece("profile", task, len(groups) + 1, (self._key, draft), Survey, survey)

    def _simulator(self) -> Simulator:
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
        )
        guesses = {draft: survey.guesses for draft, survey in able.items()}
        record = Record(self.corpus.recorded, self._answers, guesses)
        return Simulator(record, CostModel.fit(timings, False, opaque=True), {}, False, policy)

    def _confirm(self, search: Search) -> None:
        sandwich = Sandwich(self, self._launches)
        if not self.ledger.arms:
            self._enter(search, sandwich)
        sandwich.measure(search.predictor)

    def _enter(self, search: Search, sandwich: Sandwich) -> None:
        """The most that `engine.launches` allows, in order of need: the file without speculation,
        the leader, the file as it stands, the tuned baseline, other flags, and other finalists."""
        ledger, space, base = self.ledger, search.space, self.facts.base
        tuned_plain, *drafted = self._shortlist(search)
        draft, k = self._launches.base.drafting
        untuned = space.complete({"draft": "none"}) | {"prefill_chunk": base.prefill_chunk}
        current: Choices = space.complete({"draft": draft, "k": k if type(k) is int else str(k)})
        current |= {"prefill_chunk": base.prefill_chunk}
        runs = bool(search.predictor.predict(space.config(current)).loads)
        # Beside these, there are the recording, the surveys and the second baseline.
        room = max(self.study.engine.launches - len(self._surveys) - 2, 2)
        sandwich.size_rounds(search.predictor, min(room, len(drafted) + 1))

        ledger.enter(
            [untuned, *drafted[:1], *[current] * runs, tuned_plain], space, search.predictor
        )
        sides = ledger.arms[: 1 + bool(drafted)]
        for name, values in self.study.engine.flags.items():
            ledger.arms += [_with_flag(arm, name, value) for value in values[1:] for arm in sides]
        ledger.enter(drafted[1:], space, search.predictor)
        if dropped := len(ledger.arms[room:]):
            self.notes.append(f"{dropped} more configs would be measured with more `launches`.")
        del ledger.arms[room:]
        for arm in ledger.arms:
            arm.current = arm.config == space.config(current) and not arm.flags
            arm.complexity = (*arm.complexity[:1], not arm.current, *arm.complexity[1:])

    def _conclude(self) -> Result:
        self.ledger.launches += self._launches.count
        result = super()._conclude()
        result.launches = self.ledger.launches
        result.changes = self._launches.base.changes(EngineConfig.parse(result.best), result.flags)
        result.knobs = [effect for effect in result.knobs if effect.knob in KNOBS[:3]]
        return result


def _with_flag(arm: Arm, name: str, value: object) -> Arm:
    return replace(arm, flags={name: value}, complexity=(*arm.complexity, 1), rounds=[], again=[])
