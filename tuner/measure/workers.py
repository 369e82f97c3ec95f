"""Where a study's work runs. Each worker has a testbed: an engine on devices of its own."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Worker = TypeVar("Worker")
Item = TypeVar("Item")
T = TypeVar("T")

LOCAL = "local"


class WorkerPool(Generic[Worker]):
    """One testbed, in this process. `tuner.cluster` has the same with many."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.notes: list[str] = []

    def __len__(self) -> int:
        return 1

    def map(self, work: Callable[[Worker, Item], None], items: Iterable[Item]) -> None:
        """A worker takes the next item when it is free. If it is lost, another starts that item
        again, so `work` stores nothing until it has finished with its testbed. Calls overlap only
        while they wait for their testbeds.
        """
        for item in items:
            work(self._worker, item)

    def call(self, work: Callable[[Worker], T]) -> T:
        results: list[T] = []
        self.map(lambda worker, _: results.append(work(worker)), [None])
        return results[0]
