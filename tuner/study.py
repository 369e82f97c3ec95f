"""One `tuner run`: record, profile, search, confirm, export."""

import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import TYPE_CHECKING

from runtime.errors import UserError
from tuner import __version__, insights
from tuner.confirm import Confirmation
from tuner.evidence import Evidence, OutOfTimeError
from tuner.progress import Progress
from tuner.replay.costs import CostModel, Timing
from tuner.replay.predictor import Predictor
from tuner.replay.record import Record
from tuner.replay.simulator import Simulator
from tuner.report.summary import provenance
from tuner.result import Interval, Result
from tuner.search import Search
from tuner.shortlist import Shortlist
from tuner.space import Choices, Space
from tuner.spec import Study
from tuner.standings import judge
from tuner.store import StudyFolder, fingerprint
from tuner.workload.corpus import build_corpus
from tuner.workload.prompts import Sample
from tuner.workload.traces import read_trace
from tuner.workload.traffic import trace_notes

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed

_SEARCH_SHARE = 0.25  # of the budget, at most
_ROUNDS_BEFORE_CORRECTION = 2
_FURTHER_TRIALS = 60
_RANKING_CHANGED = 1.03
_PACKAGES = ("torch", "transformers", "optuna")


class StudyRun:
    def __init__(
        self,
        study: Study,
        sample: Sample,
        testbed: "Testbed",
        folder: StudyFolder,
        progress: Progress,
        started: float,
    ) -> None:
        """`testbed` is loaded, and the budget counts from the Unix time `started`."""
        self.study, self.testbed, self.folder, self.progress = study, testbed, folder, progress
        self._started = started
        context = testbed.context(min(study.search.verify_chunk))
        self.corpus = build_corpus(sample, study.workload, testbed.tokenizer, context, study.seed)
        self.notes = self.corpus.notes + trace_notes(study.workload, self.corpus.recorded, context)
        self.name = self._name()
        self.confirmation = Confirmation(folder, self.name, testbed, self.corpus, progress)
        self.search: Search | None = None
        self.interrupted = False
        progress.status.study, progress.status.deadline = self.name, started + study.budget
        testbed.on_step = progress.observe

    def run(self) -> Result:
        """Ctrl-C, like the end of the budget, keeps everything and reports what is known."""
        try:
            with self.progress.deferring_interrupts(), suppress(OutOfTimeError):
                evidence = Evidence(
                    self.study, self.folder, self.testbed, self.progress, self._left
                )
                record = evidence.record(self.corpus.recorded)
                profile = evidence.profile(self.corpus.recorded)
                self._search(record, profile)
                self._confirm(record, profile)
        except KeyboardInterrupt:
            self.interrupted = True
        result = self._conclude()
        self.folder.publish(result, provenance(result))
        self.progress.start("done", "Done", 1)
        return result

    def _left(self) -> float:
        """A little of the budget is kept back for writing the result."""
        return 0.97 * self.study.budget - (time.time() - self._started)

    def _name(self) -> str:
        """It changes with whatever would change a trial or a measurement, and with nothing else."""
        study, testbed, corpus = self.study, self.testbed, self.corpus
        traces = [read_trace(name) for name in study.workload.trace]
        effort = {
            "budget": True,
            "price_per_hour": True,
            "search": {"trials", "rounds", "finalists"},
        }
        return fingerprint(
            study.model_dump(exclude=effort | {"workload": {"prompts"}}),  # type: ignore[arg-type]
            testbed.hardware,
            testbed.revisions,
            [(prompt.tokens, prompt.params) for prompt in corpus.recorded + corpus.unseen],
            [
                (t.seconds.sum(), int(t.input_tokens.sum()), int(t.output_tokens.sum()))
                for t in traces
            ],
        )

    def _fit(self, record: Record, profile: list[Timing]) -> Predictor:
        """From the profile, and from every step that measurement has timed since."""
        testbed, ledger = self.testbed, self.confirmation.ledger
        ledger.timings += testbed.take_timings()
        costs = CostModel.fit(profile + ledger.timings, testbed.padded)
        simulator = Simulator(record, costs, testbed.footprints, testbed.overlaps)
        predictor = Predictor(self.study, testbed.base, self.corpus.context, simulator)
        self.folder.write(f"studies/{self.name}/replay.json", Predictor, predictor)
        return predictor

    def _search(self, record: Record, profile: list[Timing]) -> None:
        study, predictor = self.study, self._fit(record, profile)
        batches = [
            x.value if x.kind == "concurrency" else study.max_batch for x in study.workload.loads
        ]
        sampled = any(prompt.params.temperature for prompt in record.prompts)
        space = Space(study, self.testbed.base, min(max(batches), study.max_batch), sampled)
        self.progress.start("search", "Searching by replay", study.search.trials)
        self.search = Search(self.folder, self.name, space, predictor)
        self.progress.advance(len(self.search.tried))
        self.search.run(
            study.search.trials, self._for_at_most(_SEARCH_SHARE, self.progress.advance)
        )

    def _for_at_most(
        self, share: float, tick: Callable[[], None] = lambda: None
    ) -> Callable[[], bool]:
        end = time.time() + min(share * self.study.budget, max(self._left(), 1))

        def go_on() -> bool:
            tick()
            return time.time() < end

        return go_on

    def _confirm(self, record: Record, profile: list[Timing]) -> None:
        search, confirmation, settings = self.search, self.confirmation, self.study.search
        assert search is not None
        ledger = confirmation.ledger
        finalists = [] if ledger.arms else self._shortlist(search)
        confirmation.enter(finalists, search.space, search.predictor, self._left())
        self.progress.start("confirm", "Measuring the finalists", 6 * len(ledger.arms))
        confirmation.run(_ROUNDS_BEFORE_CORRECTION, self._left)
        rounds = judge(self.study, ledger.arms).rounds
        if not ledger.reranked and rounds >= _ROUNDS_BEFORE_CORRECTION:
            search.predictor = self._fit(record, profile)
            self._rerank(search)
        confirmation.run(settings.rounds, self._left)
        search.predictor = self._fit(record, profile)

    def _rerank(self, search: Search) -> None:
        """If correction changed the ranking, search on and add the new leaders, unless measuring
        them would leave the budget short of a verdict."""
        confirmation = self.confirmation
        if newcomers := self._newcomers(search):
            if confirmation.seconds_to_verdict(len(newcomers)) > self._left():
                self.notes.append(
                    "Measurement changed the predicted ranking, with no time left to act on it. "
                    "The same command measures the new leader."
                )
                return
            search.run(len(search.tried) + _FURTHER_TRIALS, self._for_at_most(_SEARCH_SHARE / 4))
            confirmation.enter(
                self._newcomers(search), search.space, search.predictor, self._left()
            )
        confirmation.ledger.reranked = True

    def _shortlist(self, search: Search) -> list[Choices]:
        shortlist = Shortlist(search.space, search.predictor)
        finalists = shortlist.finalists(list(search.tried.values()), self.study.search.finalists)
        if not finalists:
            raise UserError("No config of this search fits in `memory`; raise it.")
        for choices in finalists:
            search.add(choices)
        return finalists

    def _newcomers(self, search: Search) -> list[Choices]:
        """With and without speculation, a config that the corrected model puts clearly first."""
        shortlist, newcomers = Shortlist(search.space, search.predictor), []
        for plain in (True, False):
            arms = [a for a in self.confirmation.ledger.arms if (a.config.draft == "none") == plain]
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

    def _conclude(self) -> Result:
        study, testbed, ledger = self.study, self.testbed, self.confirmation.ledger
        result = Result(
            study=self.name,
            verdict="unconfirmed",
            best=testbed.base.replace(verify_chunk=min(study.search.verify_chunk)).as_dict(),
            speedup=Interval(),
            objective=study.objectives[0],
            trials=len(self.search.tried) if self.search else 0,
            seconds=0,
            slo=study.slo,
            notes=self.notes,
            hardware=testbed.hardware,
            versions={"specdec-tuner": __version__} | {name: version(name) for name in _PACKAGES},
            revisions=testbed.revisions,
            seeds={"study": study.seed},
        )
        if ledger.arms:
            standing = judge(study, ledger.arms)
            result.verdict, result.speedup = standing.verdict, standing.speedup
            result.best = standing.best.config.as_dict()
            result.finalists = [arm.finalist(study, standing.rounds or None) for arm in ledger.arms]
            if self.search:
                insights.explain(result, standing, self.search)
        result.seconds = ledger.seconds = ledger.seconds + time.time() - self._started
        self.confirmation.save()
        return result
