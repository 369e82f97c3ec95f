"""One `tuner run`: record, profile, search, confirm, export."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Generic

from runtime.errors import UserError
from tuner import __version__, insights
from tuner.arm import Arm
from tuner.database import remember, server_url
from tuner.evidence import Evidence, OutOfTimeError
from tuner.facts import Facts
from tuner.ledger import Ledger
from tuner.progress import Progress
from tuner.replay.predictor import Predictor
from tuner.replay.simulator import Simulator
from tuner.report.summary import provenance
from tuner.result import Interval, Result
from tuner.search import Search
from tuner.shortlist import Shortlist
from tuner.space import Choices, Space
from tuner.spec import Study
from tuner.standings import judge
from tuner.store import StudyFolder, fingerprint
from tuner.workers import Testbed, Workers
from tuner.workload.corpus import Corpus
from tuner.workload.prompts import Sample
from tuner.workload.traces import read_trace
from tuner.workload.traffic import trace_notes

SEARCH_SHARE = 0.25  # of the budget, at most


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
        self.evidence = Evidence(folder, workers, progress, self.seconds_left)
        self.notes: list[str] = []
        self.facts, self.corpus = self._meet(sample)
        self.notes += self.corpus.notes
        self.notes += trace_notes(study.workload, self.corpus.recorded, self.corpus.context)
        self.name = progress.status.study = self._name()
        self.ledger = folder.read(self._ledger_file, Ledger) or Ledger()
        self.search: Search | None = None
        self.interrupted = False

    def run(self) -> Result:
        """Ctrl-C, like the end of the budget, keeps everything and reports what is known."""
        try:
            with self.progress.deferring_interrupts(), suppress(OutOfTimeError):
                self._record()
                self._profile()
                search = self._search()
                self._confirm(search)
        except KeyboardInterrupt:
            self.interrupted = True
        return self._export()

    @abstractmethod
    def _meet(self, sample: Sample) -> tuple[Facts, Corpus]:
        """The engine's facts, and the prompts as it reads them."""

    @abstractmethod
    def _record(self) -> None:
        """Have the target answer the recorded prompts."""

    @abstractmethod
    def _profile(self) -> None:
        """Learn what each draft guesses of those answers, and what steps cost."""

    @abstractmethod
    def _simulator(self) -> Simulator:
        """From all that has been recorded and timed so far."""

    @abstractmethod
    def _confirm(self, search: Search) -> None:
        """Enter finalists in the ledger, and measure them."""

    def seconds_left(self) -> float:
        """A little of the budget is kept back for writing the result."""
        return 0.97 * self.study.seconds - (time.time() - self._started)

    def save(self) -> None:
        """Store the ledger, and show it."""
        self.folder.write(self._ledger_file, Ledger, self.ledger)
        self.show(self.ledger.arms)

    def show(self, arms: list[Arm]) -> None:
        self.progress.status.finalists = [arm.finalist(self.study, None) for arm in arms]

    @property
    def _sweep_seconds(self) -> float:
        """For polishing the finalists, and again for explaining the winner's knobs."""
        return max(0.1 * self.study.seconds, 10)

    @property
    def _ledger_file(self) -> str:
        return f"studies/{self.name}/measurements.json"

    def _name(self) -> str:
        """It changes with whatever would change a trial or a measurement, and with nothing else."""
        study, corpus = self.study, self.corpus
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

    def _fit(self) -> Predictor:
        predictor = Predictor(self.study, self.facts.base, self.corpus.context, self._simulator())
        self.folder.write(f"studies/{self.name}/replay.json", Predictor, predictor)
        return predictor

    def _search(self) -> Search:
        study, predictor, base = self.study, self._fit(), self.facts.base
        sampled = any(prompt.params.temperature for prompt in self.corpus.recorded)
        space = Space(study, base, study.workload.largest_batch(base.max_batch), sampled)
        for note in insights.overload_notes(predictor):
            self.notes.append(note)
            self.progress.say(note)
        self.progress.start("search", "Searching by replay", study.search.trials)
        search = self.search = Search(self.folder, self.name, space, predictor, self._server)
        remember(self.folder, self.name, self._server, self.progress.status.source)
        self.progress.advance(len(search.tried))
        search.run(study.search.trials, self._for_at_most(SEARCH_SHARE, self.progress.advance))
        return search

    def _for_at_most(
        self, share: float, tick: Callable[[], None] = lambda: None
    ) -> Callable[[], bool]:
        end = time.time() + min(share * self.study.seconds, max(self.seconds_left(), 1))

        def go_on() -> bool:
            tick()
            return time.time() < end

        return go_on

    def _shortlist(self, search: Search) -> list[Choices]:
        shortlist = Shortlist(search.space, search.predictor, self._sweep_seconds)
        finalists = shortlist.finalists(list(search.tried.values()), self.study.search.finalists)
        if not finalists:
            raise UserError("No config of this search fits in `memory`; raise it.")
        for choices in finalists:
            search.add(choices)
        return finalists

    def _export(self) -> Result:
        result = self._conclude()
        self.folder.publish(result, provenance(result))
        self.progress.start("done", "Done", 1)
        return result

    def _conclude(self) -> Result:
        study, facts, ledger = self.study, self.facts, self.ledger
        result = Result(
            study=self.name,
            verdict="unconfirmed",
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
        if ledger.arms:
            standing = judge(study, ledger.arms)
            result.verdict, result.speedup = standing.verdict, standing.speedup
            result.best, result.flags = standing.best.config.as_dict(), standing.best.flags
            result.speedup_over_current = standing.over_current
            result.finalists = [arm.finalist(study, standing.rounds or None) for arm in ledger.arms]
            if self.search:
                insights.explain(result, standing, self.search, self._sweep_seconds)
        result.seconds = ledger.seconds = ledger.seconds + time.time() - self._started
        self.save()
        return result
