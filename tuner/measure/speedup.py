"""This module estimates one finalist's speedup over another, on the study's traffic as a whole."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tuner.config.study import Load
from tuner.measure.rounds import MIN_ROUNDS, Round, rounds_of
from tuner.measure.scoring import ratio_terms
from tuner.measure.statistics import (
    ErrorTerm,
    Estimate,
    Ratio,
    log_merit,
    stratified_error,
    with_control_variate,
)
from tuner.measure.traffic import Traffic
from tuner.workload.corpus import Prompt
from tuner.workload.runs import Run
from tuner.workload.windows import Window

Paired = tuple[Window, Run, Run]  # A window, as two finalists served it.


class Comparison:
    """A comparison pairs finalists on the rounds that they share."""

    def __init__(self, traffic: Traffic, rounds: list[Round]) -> None:
        self._traffic, self._rounds, study = traffic, rounds, traffic.study
        self._loads, self._objective = study.workload.loads, study.objectives[0]
        self._limits = study.limits
        self.speedup = cache(self._speedup)
        self.launch_error = cache(self._launch_error)

    def _speedup(self, ours: int, theirs: int) -> Estimate | None:
        """Return the estimate, or None if the two share no round."""
        if not (rounds := rounds_of(self._rounds, ours, theirs)):
            return None
        measured = Ratio.of(self._table(rounds, ours), self._table(rounds, theirs))
        if len(rounds) < MIN_ROUNDS:
            return Estimate(measured.centre, len(rounds))
        last = max(each.number for each in rounds)
        if all(self._traffic.covers(index, last) for index in (ours, theirs)):
            estimate = self._with_replay(rounds, ours, theirs, measured)
        else:
            estimate = self._without_replay(rounds, ours, theirs, measured)
        available = len(self._traffic.prompts)
        return replace(estimate, available=available, launches=self.launch_error(ours, theirs))

    def _with_replay(
        self, rounds: list[Round], ours: int, theirs: int, measured: Ratio
    ) -> Estimate:
        """Estimate from replay of every recorded prompt, as corrected by the rounds."""
        traffic = self._traffic
        replayed = Ratio.of(
            *(
                np.array([self._terms(traffic.replay(index, each.number)) for each in rounds])
                for index in (ours, theirs)
            )
        )
        sides = zip(traffic.replay_record(ours), traffic.replay_record(theirs), strict=True)
        loads = [[(w, a, b) for (w, a), (_, b) in zip(*side, strict=True)] for side in sides]
        centres, errors = [], []
        for load, pairs in zip(self._loads, loads, strict=True):
            _, *runs = zip(*pairs, strict=True)
            ratio = Ratio.of(*(self._terms(side)[:, None] for side in runs))
            error = self._prompt_error(load, pairs, traffic.recorded)
            if load.kind != "concurrency":
                error = ErrorTerm(error.variance + ratio.error.variance, error.dof)
            centres.append(ratio.centre)
            errors.append(error)
        centre, noise = with_control_variate(measured, replayed, float(np.mean(centres)))
        prompts = _over_loads(errors)
        return Estimate(
            centre, len(rounds), noise, prompts, seen=len(traffic.recorded), replayed=True
        )

    def _without_replay(
        self, rounds: list[Round], ours: int, theirs: int, measured: Ratio
    ) -> Estimate:
        """Estimate from the rounds alone. Their spread covers the prompts until those repeat."""
        windows = [self._traffic.windows(each.number) for each in rounds]
        errors, seen = [], []
        for place, load in enumerate(self._loads):
            pairs = [
                (sent[place], each.runs[ours][place], each.runs[theirs][place])
                for sent, each in zip(windows, rounds, strict=True)
            ]
            sources = [job.source for window, *_ in pairs for job in window.jobs]
            seen.append(len(set(sources)))
            error = self._prompt_error(load, pairs, self._traffic.prompts)
            errors.append(ErrorTerm(error.variance * (1 - seen[-1] / len(sources)), error.dof))
        prompts = _over_loads(errors)
        return Estimate(measured.centre, len(rounds), measured.error, prompts, seen=min(seen))

    def _prompt_error(self, load: Load, pairs: list[Paired], prompts: list[Prompt]) -> ErrorTerm:
        """Return the error from which prompts were drawn, going by each one's share of the time.

        With a fixed number of requests in flight, their time end to end also sets the throughput.
        With scheduled arrivals it sets only the latency.
        """
        if load.kind != "concurrency" and self._objective != "latency":
            return ErrorTerm()
        sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(4))
        for window, ours, theirs in pairs:
            if not (ours.failed or theirs.failed):
                for job, a, b in zip(window.jobs, ours.served, theirs.served, strict=True):
                    seconds = a.finished - a.arrived, b.finished - b.arrived
                    sums[job.source] += *seconds, a.tokens, b.tokens
        if not sums:
            return ErrorTerm()
        table = np.array(list(sums.values()))
        signs = (-1, 1, 1, -1) if self._objective == "throughput" else (-1, 1, 0, 0)
        influences = (table / table.sum(0)) @ signs
        return stratified_error(influences, [prompts[source].category for source in sums])

    def _launch_error(self, ours: int, theirs: int | None = None) -> ErrorTerm:
        """Return the error that all rounds of a launch share, for one finalist or for a ratio.

        It shows in the gap between the baseline's two launches in each block, and in how a ratio
        differs from block to block.
        """
        indices = (ours,) if theirs is None else (ours, theirs)
        blocks = _blocks(rounds_of(self._rounds, *indices))
        if not blocks:
            return ErrorTerm()
        squares = [self._gap(block) ** 2 / 2 for block in _blocks(self._rounds)]
        launches = sum(0.5 if index == 0 else 1 for index in indices)
        total, dof = sum(squares), len(squares)
        if theirs is not None:
            ratios = [Ratio.of(self._table(b, ours), self._table(b, theirs)).centre for b in blocks]
            total += float(np.var(ratios)) * len(blocks) / launches
            dof += len(blocks) - 1
        sizes = np.array(list(map(len, blocks)))
        weight = float(sizes @ sizes / sizes.sum() ** 2)
        return ErrorTerm(total / dof * launches * weight, dof)

    def _gap(self, block: list[Round]) -> float:
        opening, closing = sum(np.array(list(map(self._terms, each.passes(0)))) for each in block)  # type: ignore[misc]
        return float(log_merit(opening) - log_merit(closing))

    def _table(self, rounds: list[Round], index: int) -> np.ndarray:
        return np.array([list(map(self._terms, each.passes(index))) for each in rounds]).mean(1)

    def _terms(self, runs: Sequence[Run]) -> np.ndarray:
        terms = np.array([ratio_terms(run, self._objective, self._limits) for run in runs], float)
        return terms[:, ::-1] if self._objective == "latency" else terms


def _blocks(rounds: list[Round]) -> list[list[Round]]:
    blocks = defaultdict(list)
    for each in rounds:
        if each.block is not None:
            blocks[each.block].append(each)
    return list(blocks.values())


def _over_loads(errors: list[ErrorTerm]) -> ErrorTerm:
    """All loads send the same prompts, so their errors are taken to move together."""
    deviation = np.mean([np.sqrt(error.variance) for error in errors])
    return ErrorTerm(float(deviation**2), min(error.dof for error in errors))
