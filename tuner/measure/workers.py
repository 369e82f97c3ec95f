"""A study's work runs on workers. Each of them has an engine on devices of its own."""

from collections.abc import Callable, Iterable

LOCAL = "local"


class WorkerPool[Worker]:
    """This pool has one worker, in this process. `tuner.backends.ray` has a pool of many."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.notes: list[str] = []

    def __len__(self) -> int:
        return 1

    def map[Item](self, work: Callable[[Worker, Item], None], items: Iterable[Item]) -> None:
        """Call `work` on each item, with whichever worker is free.

        If a worker is lost, another starts its item again, so `work` must store nothing until it
        has finished with its worker. Calls overlap only while they wait for their workers.
        """
        for item in items:
            work(self._worker, item)

    def call[T](self, work: Callable[[Worker], T]) -> T:
        results: list[T] = []
        self.map(lambda worker, _: results.append(work(worker)), [None])
        return results[0]
