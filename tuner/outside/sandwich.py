"""Measures the finalists a launch at a time, between two launches of the baseline."""

import math
from dataclasses import dataclass, replace
from itertools import chain, compress

from tuner.arm import Arm
from tuner.evidence import Piece
from tuner.ledger import Round
from tuner.outside import equality
from tuner.outside.launch import LaunchError
from tuner.outside.launches import Launches
from tuner.outside.testbed import Testbed
from tuner.replay.predictor import Predictor
from tuner.runs import Run
from tuner.scoring import pooled_counters, requests_to_prove
from tuner.shortlist import LEAST_DRAFTING
from tuner.space import label
from tuner.standings import judge
from tuner.statistics import MIN_ROUNDS
from tuner.study import StudyRun
from tuner.workload.traffic import Window

_ENOUGH_SECONDS = 150  # of measuring in one launch, unless the SLO needs more requests


@dataclass
class Measured:
    rounds: list[list[Run]]
    failure: str | None = None


class Sandwich:
    """Workers share the rounds, and each launches every config for its own."""

    def __init__(self, run: StudyRun[Testbed], launches: Launches) -> None:
        self._run, self._ledger, self._launches = run, run.ledger, launches

    def seconds_each(self, configs: int) -> float:
        """What the budget leaves each launch to measure in."""
        share = 0.85 * self._run.seconds_left() / (configs + 1)
        return max(share - self._launches.start_seconds, 1)

    def size_rounds(self, predictor: Predictor, configs: int) -> None:
        self._ledger.size_rounds(predictor, min(self.seconds_each(configs), _ENOUGH_SECONDS))

    def measure(self, predictor: Predictor) -> None:
        run, ledger = self._run, self._ledger
        done = {each.number for each in ledger.rounds}
        if len(done) == ledger.planned and judge(run.study, ledger.arms).verdict == "unconfirmed":
            self._plan(predictor)
        due = sorted(set(range(ledger.planned)) - done)
        shares = [due[first :: len(run.workers)] for first in range(len(run.workers))]
        run.workers.map(self._measure_share, filter(None, shares))

    def _plan(self, predictor: Predictor) -> None:
        """More rounds. The first are also predicted, on the very windows that will be measured."""
        run, ledger = self._run, self._ledger
        seconds = self.seconds_each(len(ledger.able))
        each = max(map(ledger.round_seconds, ledger.able))
        proof = max(map(requests_to_prove, run.study.limits), default=0) / min(ledger.sizes)
        wanted = max(min(_ENOUGH_SECONDS / each, run.study.search.rounds), math.ceil(proof))
        ledger.planned += max(int(min(wanted, len(run.workers) * seconds / each)), MIN_ROUNDS)
        if not ledger.rounds:
            sent: set[tuple[int, ...]] = set()
            rounds = map(self._windows, range(ledger.planned))
            windows = [[self._recorded(window, sent) for window in each] for each in rounds]
            for arm in ledger.arms:
                arm.predicted = predictor.predict_windows(arm.config, zip(*windows, strict=True))
        run.save()

    def _windows(self, number: int) -> list[Window]:
        return self._ledger.windows(self._run.study, self._run.corpus, number)

    def _recorded(self, window: Window, sent: set[tuple[int, ...]]) -> Window:
        """With a recorded answer of the same category standing in for each that is to come."""
        corpus, jobs = self._run.corpus, []
        for job in window.jobs:
            prompt, sources = corpus.unseen[job.source], range(len(corpus.recorded))
            alike = [i for i in sources if corpus.recorded[i].category == prompt.category]
            earlier = sum(each.category == prompt.category for each in corpus.unseen[: job.source])
            source = alike[earlier % len(alike)] if alike else job.source % len(sources)
            private = prompt.shared if job.private_from is None else job.private_from
            if tuple(job.tokens) in sent and not self._launches.base.adapter.salts:
                private = 0
            sent.add(tuple(job.tokens))
            jobs.append(job._replace(source=source, private_from=private))
        return replace(window, jobs=jobs)

    def _measure_share(self, testbed: Testbed, numbers: list[int]) -> None:
        run, ledger = self._run, self._ledger
        arms = [*ledger.able, ledger.arms[0]]
        results: list[Measured] = []
        for place, arm in enumerate(arms):
            results.append(run.evidence.get(testbed, self._piece(testbed, arm, place, numbers)))
            shown = (
                replace(arm, rounds=arm.rounds + result.rounds, again=[], failure=result.failure)
                for arm, result in zip(arms[:-1], results, strict=False)
            )
            run.show([*shown, *arms[len(results) : -1]])
        for arm, result in zip(arms[:-1], results, strict=False):
            arm.rounds += result.rounds
            arm.failure = arm.failure or result.failure
        ledger.arms[0].again += results[-1].rounds
        ledger.rounds += [Round(number, testbed.name) for number in numbers]
        self._compare_answers()
        run.save()

    def _piece(self, testbed: Testbed, arm: Arm, place: int, numbers: list[int]) -> Piece:
        run, config = self._run, arm.config

        def rounds(_: object) -> Measured:
            testbed.warm_up(run.corpus.recorded, run.study.workload.largest_batch(config.max_batch))
            measured = Measured([])
            for number in numbers:
                measured.rounds.append([testbed.measure(config, w) for w in self._windows(number)])
                run.progress.observe_run(config, measured.rounds[-1][-1])
            shares = (figures["drafting_share"] for figures in arm.predicted.loads.values())
            drafts = pooled_counters(list(chain(*measured.rounds))).drafts
            if not drafts and max(shares, default=0) > LEAST_DRAFTING:
                raise LaunchError("it drafted nothing")
            return measured

        def launch(testbed: Testbed) -> Measured:
            try:
                return self._launches.run(testbed, config, arm.flags, rounds)
            except LaunchError as error:
                if arm is self._ledger.arms[0]:
                    raise
                return Measured([], str(error))

        key = run.name, testbed.name, numbers, place, config, arm.flags
        return Piece("confirm", f"Measuring {label(config)}", len(numbers), key, Measured, launch)

    def _compare_answers(self) -> None:
        """Each with the baseline that has its flags, since a flag may itself change answers."""
        ledger, first = self._ledger, self._ledger.arms[0]
        windows = chain(*(self._windows(each.number) for each in ledger.rounds))
        greedy = [not job.params.temperature for window in windows for job in window.jobs]

        def pairs(*sides: list[list[Run]]) -> list[equality.Pair]:
            ours, theirs = ([x for run in chain(*side) for x in run.outputs] for side in sides)
            return [(a, b) for a, b in compress(zip(ours, theirs, strict=True), greedy) if a and b]

        usual = pairs(first.rounds, first.again)
        plain = [arm for arm in ledger.able if arm.config.draft == "none"]
        for arm in (arm for arm in ledger.able if arm.config.draft != "none"):
            baseline = next((each for each in plain if each.flags == arm.flags), first)
            arm.equality = equality.compare(pairs(baseline.rounds, arm.rounds), usual)
