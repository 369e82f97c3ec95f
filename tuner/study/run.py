"""One `tuner run`: record, profile, search, confirm, export."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Generic

from runtime.errors import UserError
from tuner import __version__, insights
from tuner.database import remember, server_url
from tuner.facts import Facts
from tuner.measure.finalists import finalist
from tuner.measure.loop import ConfirmLoop
from tuner.measure.rounds import Candidate, Measurements
from tuner.measure.schedules import Schedule
from tuner.measure.traffic import Traffic, round_sizes
from tuner.progress import Progress
from tuner.replay.predictor import Predictor
from tuner.replay.record import Record
from tuner.replay.simulator import Simulator
from tuner.report.summary import counted
from tuner.result import Interval, Result, Stop
from tuner.search import Search
from tuner.shortlist import Shortlist
from tuner.space import Space
from tuner.spec import Study
from tuner.store import StudyFolder, fingerprint
from tuner.study.cache import OutOfTimeError, StageCache
from tuner.study.candidates import make_candidate
from tuner.study.confirm import Confirmation
from tuner.study.freshness import age_text, check_speed
from tuner.study.publish import publish
from tuner.workers import Testbed, Workers
from tuner.workload.corpus import Corpus
from tuner.workload.prompts import Sample
from tuner.workload.traces import read_trace
from tuner.workload.traffic import trace_notes

_SEARCH_SHARE = 0.25  # of the budget, at most
_FURTHER_TRIALS = 60  # after measurement has changed the ranking
_NAMED_LAUNCHES = 8  # Stored studies are named with this number, whatever `launches` is.


class StudyRun(ABC, Generic[Testbed]):
    """What every engine's study has in common."""

    def __init__(
        self,
        study: Study,
        sample: Sample,
        workers: Workers[Testbed],
        folder: StudyFolder,
        progress: Progress,
        started: float,
    ) -> None:
        """The budget counts from the Unix time `started`."""
        self._server = server_url(study.storage.get_secret_value()) if study.storage else None
        self.study = study.replace(storage=None)  # workers are sent it, and need no password
        self.workers, self.folder, self.progress = workers, folder, progress
        self._started, progress.status.deadline = started, started + study.seconds
        self.cache = StageCache(folder, workers, progress, self.seconds_left)
        self.notes: list[str] = []
        self.facts, self.corpus = self._meet(sample)
        self.notes += self.corpus.notes
        self.notes += trace_notes(study.workload, self.corpus.recorded, self.corpus.context)
        self.name = progress.status.study = self._name()
        self.measurements = folder.read(self._rounds_file, Measurements) or Measurements()
        self.search: Search | None = None
        self._confirmation: Confirmation | None = None
        self.failed = False  # Whether the engine could not run a draft.
        self.published = False

    def run(self) -> Result:
        """Ctrl-C, like the end of the budget, keeps everything and reports what is known."""
        stop: Stop = "budget"
        try:
            with self.progress.deferring_interrupts(), suppress(OutOfTimeError):
                self._check_speed()
                self._record()
                self._profile()
                self._note_reuse()
                stop = self._confirm(self._search())
        except KeyboardInterrupt:
            stop = "interrupt"
        return self._export(stop)

    @abstractmethod
    def _meet(self, sample: Sample) -> tuple[Facts, Corpus]:
        """The engine's facts, and the prompts as it reads them."""

    @property
    @abstractmethod
    def _engine_setting(self) -> Any:
        """Return all that the engine's speed depends on, as far as it can be known."""

    @abstractmethod
    def _probe(self) -> float:
        """Return `probe_seconds` on the engine without speculation."""

    @abstractmethod
    def _record(self) -> None:
        """Have the target answer the recorded prompts."""

    @abstractmethod
    def _profile(self) -> None:
        """Learn what each draft guesses of those answers, and what steps cost."""

    @abstractmethod
    def _simulator(self, traffic: Traffic | None = None) -> Simulator:
        """Return one with a record of its own. The rounds of `traffic` correct its cost model."""

    @abstractmethod
    def _schedule(self, traffic: Traffic) -> Schedule:
        """Return the order in which this engine measures."""

    @abstractmethod
    def _seconds_for_each(self, candidates: int) -> float:
        """Return the time that each of so many candidates can be measured for."""

    @abstractmethod
    def records_each_prompt(self, draft: str) -> bool:
        """See `Recorder`."""

    @abstractmethod
    def record_more(self, count: int, drafts: list[str]) -> Record:
        """See `Recorder`."""

    def seconds_left(self) -> float:
        """A little of the budget is kept back for writing the result."""
        return 0.95 * self.study.seconds - (time.time() - self._started)

    @property
    def _sweep_seconds(self) -> float:
        """For polishing the finalists, and again for explaining the winner's knobs."""
        return max(0.1 * self.study.seconds, 10)

    @property
    def _rounds_file(self) -> str:
        return f"studies/{self.name}/rounds.json"

    def _name(self) -> str:
        """It changes with whatever would change a trial or a measurement, and with nothing else."""
        study, corpus = self.study, self.corpus
        study = study.replace(engine=study.engine.replace(launches=_NAMED_LAUNCHES))
        traces = [read_trace(name) for name in study.workload.trace]
        beside_the_point = {
            **dict.fromkeys(("budget", "price_per_hour", "cluster"), True),
            "search": {"trials", "rounds", "finalists"},
            "workload": {"prompts"},
        }
        return fingerprint(
            study.model_dump(exclude=beside_the_point),  # type: ignore[arg-type]
            self.facts,
            [(prompt.tokens, prompt.params) for prompt in corpus.recorded + corpus.unseen],
            [
                (t.seconds.sum(), int(t.input_tokens.sum()), int(t.output_tokens.sum()))
                for t in traces
            ],
        )

    def _check_speed(self) -> None:
        """Timings and rounds are kept only while the engine is as fast as when they were taken."""
        self.progress.start("load", "Checking the engine's speed", 1)
        self.speed, note = check_speed(self.folder, self._engine_setting, self._probe)
        self._say(note)
        earlier, setting = self.measurements, fingerprint(self._engine_setting, self.speed)
        if earlier.setting == setting:
            return
        self.measurements = Measurements(
            setting=setting, launches=earlier.launches, seconds=earlier.seconds
        )
        if earlier.rounds:
            self._say(
                f"Not used: {counted(len(earlier.rounds), 'round')} from "
                f"{age_text(earlier.measured_at)}, as the engine or its speed has changed since."
            )
        elif (
            not earlier.setting and (self.folder.path / f"studies/{self.name}/result.json").exists()
        ):
            self._say(
                "An earlier release measured this study's rounds without checking the engine's "
                "speed, so they are measured again."
            )

    def _note_reuse(self) -> None:
        measurements, reused = self.measurements, self.cache.reused
        moments = {
            "recorded answers": reused.get("record"),
            "step timings": "profile" in reused and self.speed.taken_at,
            counted(len(measurements.rounds), "measured round"): measurements.measured_at,
        }
        if parts := [f"{what} from {age_text(at)}" for what, at in moments.items() if at]:
            self._say(f"Reused: {', '.join(parts)}.")

    def _say(self, note: str | None) -> None:
        if note:
            self.notes.append(note)
            self.progress.say(note)

    def _fit(self, traffic: Traffic | None = None) -> Predictor:
        simulator = self._simulator(traffic)
        predictor = Predictor(self.study, self.facts.base, self.corpus.context, simulator)
        self.folder.write(f"studies/{self.name}/replay.json", Predictor, predictor)
        return predictor

    def _search(self) -> Search:
        study, predictor, base = self.study, self._fit(), self.facts.base
        sampled = any(prompt.params.temperature for prompt in self.corpus.recorded)
        space = Space(study, base, study.workload.largest_batch(base.max_batch), sampled)
        for note in insights.overload_notes(predictor):
            self._say(note)
        self.progress.start("search", "Searching by replay", study.search.trials)
        search = self.search = Search(self.folder, self.name, space, predictor, self._server)
        remember(self.folder, self.name, self._server, self.progress.status.source)
        self.progress.advance(len(search.tried))
        search.run(study.search.trials, self._for_at_most(_SEARCH_SHARE, self.progress.advance))
        return search

    def _for_at_most(
        self, share: float, tick: Callable[[], None] = lambda: None
    ) -> Callable[[], bool]:
        end = time.time() + min(share * self.study.seconds, max(self.seconds_left(), 1))

        def go_on() -> bool:
            tick()
            return time.time() < end

        return go_on

    def _shortlist(self, search: Search) -> list[Candidate]:
        """Return the configs to measure, in order of need. The first has no speculation."""
        shortlist = Shortlist(search.space, search.predictor, self._sweep_seconds)
        finalists = shortlist.finalists(list(search.tried.values()), self.study.search.finalists)
        if not finalists:
            raise UserError("No config of this search fits in `memory`; raise it.")
        for choices in finalists:
            search.add(choices)
        return [make_candidate(search, choices, self._sweep_seconds) for choices in finalists]

    def _confirm(self, search: Search) -> Stop:
        study, measurements = self.study, self.measurements
        traffic = Traffic(study, self.corpus, measurements, self._simulator(), self)

        def save() -> None:
            self.folder.write(self._rounds_file, Measurements, measurements)
            indices = range(len(measurements.candidates))
            shown = [finalist(traffic, measurements.rounds, index) for index in indices]
            self.progress.status.finalists = shown

        def shortlist() -> list[Candidate]:
            candidates = self._shortlist(search)
            seconds = self._seconds_for_each(len(candidates))
            measurements.sizes = measurements.sizes or round_sizes(search.predictor, seconds)
            return candidates

        def search_on() -> None:
            search.run(len(search.tried) + _FURTHER_TRIALS, self._for_at_most(_SEARCH_SHARE / 4))

        loop = ConfirmLoop(traffic, self._schedule(traffic), self.workers, self.seconds_left, save)
        self._confirmation = Confirmation(
            search,
            traffic,
            loop,
            shortlist,
            lambda: self._fit(traffic),
            search_on,
            self._sweep_seconds,
        )
        runs = study.usual_rounds * (study.search.finalists + 1)
        self.progress.start("confirm", "Measuring the finalists", runs)
        return self._confirmation.run(must_advance=not self.cache.worked)

    def _export(self, stop: Stop) -> Result:
        result = self._conclude(stop)
        self.folder.write(self._rounds_file, Measurements, self.measurements)
        failed = self.failed or any(each.failure for each in self.measurements.candidates)
        self.published = publish(self.folder, result, failed)
        self.progress.start("done", "Done", 1)
        return result

    def _conclude(self, stop: Stop) -> Result:
        study, facts, measurements = self.study, self.facts, self.measurements
        result = Result(
            study=self.name,
            verdict="unconfirmed",
            stopped_by=stop,
            best=facts.base.replace(verify_chunk=min(study.search.verify_chunk)).as_dict(),
            speedup=Interval(),
            objective=study.objectives[0],
            trials=len(self.search.tried) if self.search else 0,
            seconds=0,
            slo=study.slo,
            notes=self.notes + self.workers.notes,
            engine=study.engine.name,
            hardware=facts.hardware,
            versions={"specdec-tuner": __version__, **facts.versions, "optuna": version("optuna")},
            revisions=facts.revisions,
            seeds={"study": study.seed},
        )
        if self._confirmation and measurements.candidates:
            self._confirmation.conclude(result, stop)
        result.seconds = measurements.seconds = measurements.seconds + time.time() - self._started
        return result
