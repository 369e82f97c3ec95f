"""This module gives each round its requests, and says what replay expects of them."""

import math
from dataclasses import replace
from functools import cache
from typing import Protocol

from runtime.params import ENDLESS
from tuner.config.study import Load, Study
from tuner.measure.rounds import Measurements
from tuner.measure.statistics import FIRST_LOOK
from tuner.replay.record import Record
from tuner.replay.simulator import Simulator
from tuner.workload.corpus import Corpus, Prompt, shared_start
from tuner.workload.runs import Run
from tuner.workload.windows import Window, make_window

_MOST_RECORDED = 512  # Rounds that send more prompts than this show their variety themselves.
_OPEN_LOOP_WINDOWS = 32
_RECORDING_BATCH = 32


class Recorder(Protocol):
    def records_each_prompt(self, draft: str) -> bool:
        """Say whether a record shows what this draft achieves on every single prompt."""

    def record_more(self, count: int, drafts: list[str]) -> Record:
        """Return a record of the first `count` prompts that the search did not see."""


class Traffic:
    """Rounds take the prompts that the search did not see, then those that it did, and so on."""

    def __init__(
        self,
        study: Study,
        corpus: Corpus,
        measurements: Measurements,
        simulator: Simulator,
        recorder: Recorder,
    ) -> None:
        """`simulator` must not have been fitted to the rounds. Its record is extended in place."""
        self.study, self.measurements = study, measurements
        self._corpus, self._simulator, self._recorder = corpus, simulator, recorder
        self._unseen = [] if corpus.unseen == corpus.recorded else corpus.unseen
        self.prompts = self._unseen + corpus.recorded
        self._warm = shared_start(self.prompts)
        self._drafts: list[str] = []
        self.windows = cache(self._windows)
        self._replay = cache(self._run_round)
        self._record_windows = cache(self._cover_record)
        self._record_runs = cache(self._run_record)

    @property
    def recorded(self) -> list[Prompt]:
        return self._simulator.record.prompts

    def replay(self, index: int, number: int, measured: list[Run] | None = None) -> list[Run]:
        """Return replay's run of each load of a round. A prompt that is not recorded is played by
        one of its category, with an answer as long as the `measured` one."""
        if self.covers(index, number):
            return self._replay(index, number, None)
        lengths = tuple(tuple(each.tokens for each in run.served) for run in measured or ())
        return self._replay(index, number, lengths)

    def covers(self, index: int, number: int) -> bool:
        """Say whether replay knows how this finalist fares on every prompt up to this round."""
        draft, further = self.measurements.finalists[index].config.draft, self._further
        guessed = draft in self._drafts or not further
        return self._can_cover(index) and guessed and self.needed(number) <= further

    def replay_record(self, index: int) -> list[list[tuple[Window, Run]]]:
        """For each load, return windows as long as a round's that use every recorded prompt."""
        return self._record_runs(index, len(self.recorded))

    def needed(self, number: int) -> int:
        """Return how many unseen prompts the rounds up to this one send."""
        return min((number + 1) * max(self.measurements.sizes), len(self._unseen))

    def recordable(self, indices: list[int]) -> int:
        """Return how many unseen prompts could be recorded to judge these finalists by."""
        finalists = self.measurements.finalists
        useful = any(finalists[index].speculates and self._can_cover(index) for index in indices)
        if not useful or self.needed(2 * FIRST_LOOK) > _MOST_RECORDED:
            return 0
        return min(len(self._unseen), _MOST_RECORDED)

    def update_record(self) -> None:
        """Have the record hold every prompt recorded so far, as read by each finalist's draft."""
        self.record(self.measurements.recorded)

    def record(self, count: int) -> None:
        """Extend the record to `count` unseen prompts, for the draft of every finalist."""
        finalists = self.measurements.finalists
        drafts = sorted({finalist.config.draft for finalist in finalists})
        drafts = list(filter(self._recorder.records_each_prompt, drafts))
        record, start = self._simulator.record, len(self._corpus.recorded)
        if count and (count, drafts) != (self._further, self._drafts):
            more = self._recorder.record_more(count, drafts)
            record.prompts[start:], record.answers[start:] = more.prompts, more.answers
            for draft, guesses in more.guesses.items():
                record.guesses[draft][start:] = guesses
            self.measurements.recorded, self._drafts = count, drafts

    def seconds_to_record(self) -> float:
        """Return replay's time for one prompt's share of a batch without speculation."""
        load, plain = Load("concurrency", _RECORDING_BATCH), self.measurements.finalists[0].config
        window = self._window(load, self._corpus.recorded, _RECORDING_BATCH, 0, 0)
        return self._simulator.run(plain, window).seconds / _RECORDING_BATCH

    @property
    def _further(self) -> int:
        return len(self.recorded) - len(self._corpus.recorded)

    def _can_cover(self, index: int) -> bool:
        """Say whether replay can stand for this finalist on every prompt.

        It cannot on a trace, whose prompts are padded. Nor can it under goodput, which a small
        error in its times would throw far off.
        """
        study, draft = self.study, self.measurements.finalists[index].config.draft
        modelled = not study.workload.trace and study.objectives[0] != "goodput"
        return modelled and self._recorder.records_each_prompt(draft)

    def _window(
        self, load: Load, prompts: list[Prompt], size: int, index: int, seed: int
    ) -> Window:
        workload, context = self.study.workload, self._corpus.context
        seed += self.study.seed
        return make_window(load, workload, prompts, context, size, index, seed, self._warm)

    def _windows(self, number: int) -> list[Window]:
        loads = zip(self.study.workload.loads, self.measurements.sizes, strict=True)
        return [self._window(load, self.prompts, size, number, 1) for load, size in loads]

    def _run_round(
        self, index: int, number: int, lengths: tuple[tuple[int, ...], ...] | None
    ) -> list[Run]:
        """Replay a round. Without `lengths`, every prompt of the round is in the record."""
        config, runs = self.measurements.finalists[index].config, []
        for place, window in enumerate(self.windows(number)):
            jobs = [
                job._replace(source=self._source(job.source, lengths is None))
                for job in window.jobs
            ]
            if lengths and len(lengths[place]) == len(jobs):
                changes = ({"max_tokens": length, **ENDLESS} for length in lengths[place])
                jobs = [
                    job._replace(params=job.params.model_copy(update=change))
                    for job, change in zip(jobs, changes, strict=True)
                ]
            runs.append(self._simulator.run(config, replace(window, jobs=jobs)))
        return runs

    def _source(self, position: int, recorded: bool) -> int:
        """Return the place in the record of a prompt, or of another that stands in for it."""
        searched = self._corpus.recorded
        if position >= len(self._unseen):
            return position - len(self._unseen)
        if recorded:
            return len(searched) + position
        category = self.prompts[position].category
        alike = [i for i, prompt in enumerate(searched) if prompt.category == category]
        earlier = sum(prompt.category == category for prompt in self.prompts[:position])
        return alike[earlier % len(alike)] if alike else position % len(searched)

    def _cover_record(self, prompts: int) -> list[list[Window]]:
        windows = []
        for load, size in zip(self.study.workload.loads, self.measurements.sizes, strict=True):
            count = math.ceil(prompts / size)
            if load.kind != "concurrency":  # Arrivals are drawn at random too.
                count *= math.ceil(_OPEN_LOOP_WINDOWS / count)
            windows.append([self._window(load, self.recorded, size, i, 2) for i in range(count)])
        return windows

    def _run_record(self, index: int, prompts: int) -> list[list[tuple[Window, Run]]]:
        config = self.measurements.finalists[index].config
        return [
            [(window, self._simulator.run(config, window)) for window in windows]
            for windows in self._record_windows(prompts)
        ]
