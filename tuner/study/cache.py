"""The stage cache keeps what a study learns before it searches.

Each value's key holds all that it depends on.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tuner import __version__
from tuner.backends.protocol import Stage
from tuner.measure.workers import WorkerPool
from tuner.storage.folder import StudyFolder, fingerprint
from tuner.storage.status import Phase
from tuner.study.progress import Progress


class OutOfTimeError(Exception):
    pass


class StageCache[Worker]:
    def __init__(
        self,
        folder: StudyFolder,
        workers: WorkerPool[Worker],
        progress: Progress,
        seconds_left: Callable[[], float],
    ) -> None:
        self._folder, self._workers = folder, workers
        self._progress, self._seconds_left = progress, seconds_left
        self.worked = False  # Whether this run has added a stage.
        self.reused: dict[Phase, float] = {}  # The Unix time of each phase's oldest reused stage.

    def gather(self, stages: Sequence[Stage]) -> list[Any]:
        """Return the stages' values, in order. The workers share those that are not cached."""
        values = {}

        def work(worker: Worker, index: int) -> None:
            values[index] = self._get(worker, stages[index])

        self._workers.map(work, range(len(stages)))
        return [values[index] for index in range(len(stages))]

    def _get(self, worker: Worker, stage: Stage) -> Any:
        name = _file(stage.phase, stage.key)
        if (value := self._folder.read(name, stage.kind)) is not None:
            written = (self._folder.path / name).stat().st_mtime
            self.reused[stage.phase] = min(written, self.reused.get(stage.phase, written))
            return value
        # Every run adds at least one stage, so that repeating the command always gets further.
        if self.worked and self._seconds_left() < 0:
            raise OutOfTimeError
        self._progress.start(stage.phase, stage.task, stage.total)
        if stage.worth_keeping(value := stage.compute(worker)):
            self._folder.write(name, stage.kind, value)
            self.worked = True
        return value

    def extended(
        self, key: Any, kind: Any, count: int, compute: Callable[[Worker, slice], list[Any]]
    ) -> list[Any]:
        """Return the first `count` items of a recorded list, computing only those that it lacks."""
        name = _file("record", key)
        items = self._folder.read(name, list[kind]) or []
        if len(items) < count:
            items += self._workers.call(lambda worker: compute(worker, slice(len(items), count)))
            self._folder.write(name, list[kind], items)
        return items[:count]


def _file(phase: Phase, key: Any) -> str:
    return f"cache/{phase}-{fingerprint(__version__, key)}.json"
