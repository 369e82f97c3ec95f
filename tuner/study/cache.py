"""The stage cache. What a study learns before it searches is kept in its folder, under a key that
holds all that the value depends on."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

from tuner import __version__
from tuner.progress import Phase, Progress
from tuner.store import StudyFolder, fingerprint
from tuner.workers import Testbed, Workers


class OutOfTimeError(Exception):
    pass


class Stage(NamedTuple):
    phase: Phase
    task: str
    total: int  # of its progress bar
    key: Any
    kind: Any  # the type of its value
    compute: Callable[[Any], Any]  # from a testbed
    lasts: Callable[[Any], bool] = lambda _: True  # A failure, say, is not worth keeping.


class StageCache(Generic[Testbed]):
    def __init__(
        self,
        folder: StudyFolder,
        workers: Workers[Testbed],
        progress: Progress,
        seconds_left: Callable[[], float],
    ) -> None:
        self._folder, self._workers = folder, workers
        self._progress, self._seconds_left = progress, seconds_left
        self.worked = False  # Whether this run has added a stage.
        self.reused: dict[Phase, float] = {}  # The Unix time of each phase's oldest reused stage.

    def gather(self, stages: Sequence[Stage]) -> list[Any]:
        """Return their values, in order. The workers share those that are not cached."""
        values = {}

        def work(testbed: Testbed, index: int) -> None:
            values[index] = self._get(testbed, stages[index])

        self._workers.map(work, range(len(stages)))
        return [values[index] for index in range(len(stages))]

    def _get(self, testbed: Testbed, stage: Stage) -> Any:
        name = _file(stage.phase, stage.key)
        if (value := self._folder.read(name, stage.kind)) is not None:
            written = (self._folder.path / name).stat().st_mtime
            self.reused[stage.phase] = min(written, self.reused.get(stage.phase, written))
            return value
        # Every run adds at least one stage, so that repeating the command always gets further.
        if self.worked and self._seconds_left() < 0:
            raise OutOfTimeError
        self._progress.start(stage.phase, stage.task, stage.total)
        if stage.lasts(value := stage.compute(testbed)):
            self._folder.write(name, stage.kind, value)
            self.worked = True
        return value

    def extended(
        self, key: Any, kind: Any, count: int, compute: Callable[[Testbed, slice], list[Any]]
    ) -> list[Any]:
        """Return the first `count` items of a recorded list, computing only those that it lacks."""
        name = _file("record", key)
        items = self._folder.read(name, list[kind]) or []
        if len(items) < count:
            items += self._workers.call(lambda testbed: compute(testbed, slice(len(items), count)))
            self._folder.write(name, list[kind], items)
        return items[:count]


def _file(phase: Phase, key: Any) -> str:
    return f"cache/{phase}-{fingerprint(__version__, key)}.json"
