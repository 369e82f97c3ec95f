"""A running study shows its progress as bars on the terminal, and in a file for the dashboard."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import psutil
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from runtime.config import EngineConfig
from runtime.step import ScheduledRequest, StepOutput
from tuner.config.labels import label
from tuner.storage.folder import StudyFolder
from tuner.storage.status import STATUS_FILE, LiveFigures, Phase, Status
from tuner.workload.runs import Run

_WRITE_SECONDS = 1.0


class Progress:
    """It draws only when it is called, so that no thread of its own disturbs a measurement."""

    def __init__(self, folder: StudyFolder, target: str, objective: str, console: Console) -> None:
        process = psutil.Process()
        self.status = Status(
            target=target,
            objective=objective,
            deadline=0,
            process=(process.pid, process.create_time()),
        )
        self._folder, self._console, self._written = folder, console, 0.0
        self.notes: list[str] = []  # These end up in the result.
        self._asked_to_stop = False
        self._recent = np.zeros(5)
        text = TextColumn("{task.description}", markup=False)
        columns = text, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._bars = Bars(
            *columns, console=console, auto_refresh=False, disable=not console.is_terminal
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def start(self, phase: Phase, task: str, total: float) -> None:
        if phase != "done":
            self._stop_if_asked()
        self._complete()
        status = self.status
        status.phase, status.task, status.done, status.total = phase, task, 0, max(total, 1)
        status.live = None
        if phase != "done":
            self._bars.start()  # Not sooner, since a download before it draws bars of its own.
            self._bars.add_task(task, total=status.total)
            if self._bars.disable:
                self._say(f"{task}...")
        self.show(now=True)

    def note(self, *notes: str) -> None:
        """Show each note now, and keep it for the result."""
        self.notes += notes
        for note in notes:
            self._say(note)

    def _say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    def advance(self, amount: float = 1) -> None:
        self.status.done = min(self.status.done + amount, self.status.total)
        self.show()
        self._stop_if_asked()

    def observe(
        self, config: EngineConfig, step: list[ScheduledRequest], output: StepOutput
    ) -> None:
        """Take in one real step."""
        self._stop_if_asked()
        picked = [
            (w.k, len(t))
            for w, t in zip(step, output.tokens, strict=False)
            if w.rows == w.uncomputed
        ]
        tokens = sum(count for _, count in picked)
        drafted = sum(k for k, _ in picked)
        self._recent += (1, sum(output.seconds), tokens, drafted, tokens - len(picked))
        if self.status.phase == "record":
            self.status.done = min(self.status.done + tokens, self.status.total)
        if self._due():
            steps, seconds, emitted, proposed, accepted = self._recent
            self.status.live = LiveFigures(
                config=label(config),
                throughput=emitted / seconds,
                acceptance_rate=accepted / max(proposed, 1),
                step_seconds=seconds / steps,
            )
            self._recent[:] = 0
            self.show()

    def observe_run(self, config: EngineConfig, run: Run) -> None:
        """Take in a whole measured window, which is all that some engines show."""
        counters = run.counters
        self.status.live = LiveFigures(
            config=label(config),
            throughput=counters.generation_tokens / run.seconds,
            acceptance_rate=counters.accepted_tokens / max(counters.draft_tokens, 1),
            step_seconds=run.seconds / max(counters.steps, 1),
        )
        self.advance()

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Hold Ctrl-C back until the next step or trial. A second one acts at once."""

        def ask(*_: object) -> None:
            self._asked_to_stop = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        before = signal.signal(signal.SIGINT, ask)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _stop_if_asked(self) -> None:
        if self._asked_to_stop:
            raise KeyboardInterrupt

    def _due(self) -> bool:
        return time.monotonic() - self._written > _WRITE_SECONDS

    def show(self, now: bool = False) -> None:
        if now or self._due():
            self._written = time.monotonic()
            if self._bars.tasks and self.status.phase != "done":
                self._bars.update(self._bars.task_ids[-1], completed=self.status.done)
            self._bars.refresh()
            self._folder.write(STATUS_FILE, Status, self.status)

    def _complete(self) -> None:
        if self._bars.tasks:
            self._bars.update(self._bars.task_ids[-1], completed=self.status.total)
