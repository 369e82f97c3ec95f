"""Where a running study is: bars on the terminal, and `progress.json` for the dashboard."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import psutil
from pydantic import BaseModel
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from runtime.config import EngineConfig, FormatVersion
from runtime.step import Outcome, Work
from tuner.result import Finalist
from tuner.runs import Run
from tuner.space import label
from tuner.store import StudyFolder

FILE = "progress.json"
_WRITE_SECONDS = 1.0

Phase = Literal["load", "record", "profile", "search", "confirm", "done"]


class Live(BaseModel):
    """The last second of the measurement under way."""

    config: str
    throughput: float
    acceptance_rate: float
    step_seconds: float


class Status(BaseModel):
    format_version: FormatVersion = 1
    study: str = ""
    source: str | None = None  # the study file
    target: str
    objective: str
    phase: Phase = "load"
    task: str = ""
    done: float = 0
    total: float = 1
    deadline: float  # Unix time
    process: tuple[int, float]  # its id and its start time, since ids are reused
    live: Live | None = None
    finalists: list[Finalist] = []

    @property
    def running(self) -> bool:
        try:
            process = psutil.Process(self.process[0])
            alive = abs(process.create_time() - self.process[1]) < 2
            return self.phase != "done" and alive and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class Progress:
    """Draws only when told something, so that no thread of its own disturbs a measurement."""

    def __init__(self, folder: StudyFolder, target: str, objective: str, console: Console) -> None:
        process = psutil.Process()
        self.status = Status(
            target=target,
            objective=objective,
            deadline=0,
            process=(process.pid, process.create_time()),
        )
        self._folder, self._console, self._written = folder, console, 0.0
        self._asked_to_stop = False
        self._recent = np.zeros(5)
        text = TextColumn("{task.description}", markup=False)
        columns = text, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self.bars = Bars(
            *columns, console=console, auto_refresh=False, disable=not console.is_terminal
        )

    def start(self, phase: Phase, task: str, total: float) -> None:
        if phase != "done":
            self._stop_if_asked()
        self._complete()
        status = self.status
        status.phase, status.task, status.done, status.total = phase, task, 0, max(total, 1)
        status.live = None
        if phase != "done":
            self.bars.add_task(task, total=status.total)
            if self.bars.disable:
                self.say(f"{task}...")
        self.show(now=True)

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    def advance(self, amount: float = 1) -> None:
        self.status.done = min(self.status.done + amount, self.status.total)
        self.show()
        self._stop_if_asked()

    def observe(self, config: EngineConfig, step: list[Work], outcome: Outcome) -> None:
        """Take in one real step."""
        self._stop_if_asked()
        picked = [
            (w.k, len(t)) for w, t in zip(step, outcome.tokens, strict=False) if w.rows == w.behind
        ]
        tokens = sum(count for _, count in picked)
        drafted = sum(k for k, _ in picked)
        self._recent += (1, sum(outcome.seconds), tokens, drafted, tokens - len(picked))
        if self.status.phase == "record":
            self.status.done = min(self.status.done + tokens, self.status.total)
        if self._due():
            steps, seconds, emitted, proposed, accepted = self._recent
            self.status.live = Live(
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
        self.status.live = Live(
            config=label(config),
            throughput=counters.generation_tokens / run.seconds,
            acceptance_rate=counters.accepted_tokens / max(counters.draft_tokens, 1),
            step_seconds=run.seconds / max(counters.steps, 1),
        )
        self.advance()

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C waits for the next step or trial, where nothing is half done. A second won't."""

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
            if self.bars.tasks and self.status.phase != "done":
                self.bars.update(self.bars.task_ids[-1], completed=self.status.done)
            self.bars.refresh()
            self._folder.write(FILE, Status, self.status)

    def _complete(self) -> None:
        if self.bars.tasks:
            self.bars.update(self.bars.task_ids[-1], completed=self.status.total)
