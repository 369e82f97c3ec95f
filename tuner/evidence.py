"""What a study learns before it searches. Each piece is cached in the study folder under a key of
what it depends on, which the SLO and the search space are not."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

from tuner import __version__
from tuner.progress import Phase, Progress
from tuner.store import StudyFolder, fingerprint
from tuner.workers import Testbed, Workers


class OutOfTimeError(Exception):
    pass


class Piece(NamedTuple):
    phase: Phase
    task: str
    total: int  # of its progress bar
    key: Any
    kind: Any  # the type of its value
    compute: Callable[[Any], Any]  # from a testbed


class Evidence(Generic[Testbed]):
    def __init__(
        self,
        folder: StudyFolder,
        workers: Workers[Testbed],
        progress: Progress,
        seconds_left: Callable[[], float],
    ) -> None:
        self._folder, self._workers = folder, workers
        self._progress, self._seconds_left = progress, seconds_left
        self._worked = False

    def gather(self, pieces: Sequence[Piece]) -> list[Any]:
        """Their values, in order. The workers share those that are not cached."""
        values = {}

        def work(testbed: Testbed, index: int) -> None:
            values[index] = self.get(testbed, pieces[index])

        self._workers.map(work, range(len(pieces)))
        return [values[index] for index in range(len(pieces))]

    def get(self, testbed: Testbed, piece: Piece) -> Any:
        def work() -> Any:
            # Every run does at least one piece, so that repeating the command always gets on.
            if self._worked and self._seconds_left() < 0:
                raise OutOfTimeError
            self._worked = True
            self._progress.start(piece.phase, piece.task, piece.total)
            return piece.compute(testbed)

        name = f"cache/{piece.phase}-{fingerprint(__version__, piece.key)}.json"
        return self._folder.cached(name, piece.kind, work)
