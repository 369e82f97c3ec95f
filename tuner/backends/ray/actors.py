"""Each Ray actor holds one worker.

The study's code runs on the driver, in a thread for each worker, and only its calls to that worker
travel. So workers read and write no file of the study.
"""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayActorError

from runtime.errors import UserError
from tuner import __version__
from tuner.measure.workers import WorkerPool

_POLL_SECONDS = 0.5
_END: Any = object()


class _WorkerLostError(Exception):
    pass


class Actor:
    def claim(self, cores: int) -> str:
        """Pin this actor to cores of its own, and return a name for it.

        Ray counts cores but assigns none. So a core is ours while we hold an abstract socket named
        after it, which every worker on this machine sees and the kernel frees when we end.
        """
        self._claims: dict[int, socket.socket] = {}
        for core in sorted(os.sched_getaffinity(0)):
            if len(self._claims) < cores:
                claim = socket.socket(socket.AF_UNIX)
                with suppress(OSError):
                    claim.bind(f"\0specdec-tuner core {core}")
                    self._claims[core] = claim
        if len(self._claims) < cores:
            raise UserError(f"{socket.gethostname()} has fewer than {cores} cores left to give.")
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, self._claims)
        os.environ["OMP_NUM_THREADS"] = str(cores)
        cards = os.environ.get("CUDA_VISIBLE_DEVICES")
        own = f"GPUs {cards}" if cards else f"cores {','.join(map(str, self._claims))}"
        return f"{socket.gethostname()}, {own}"

    def open(self, version: str, make: Callable[[], Any]) -> str:
        if version != __version__:
            raise UserError(f"A worker has specdec-tuner {__version__}; install {version} on it.")
        self._worker = make()
        return self._worker.hardware

    def run(self, method: str, *arguments: Any) -> Any:
        """Call a method.

        An error for the user is returned, so that Ray wraps no traceback around it.
        """
        try:
            owner = self if method in ("claim", "open") else self._worker
            return getattr(owner, method)(*arguments)
        except UserError as error:
            return error


class _Remote:
    """This stands for a worker. While it waits for an answer, the other threads have their turn."""

    name = hardware = ""

    def __init__(self, actor: Any, turn: threading.Lock, tick: Callable[[], None]) -> None:
        self.actor, self._turn, self._tick = actor, turn, tick

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        pending = self.actor.run.remote(method, *arguments)
        while True:
            self._turn.release()
            try:
                with suppress(GetTimeoutError):
                    answer = ray.get(pending, timeout=_POLL_SECONDS)
                    break
            except (RayActorError, ObjectLostError) as error:
                raise _WorkerLostError from error
            finally:
                self._turn.acquire()
            self._tick()
        if isinstance(answer, UserError):
            raise answer
        return answer


class RayWorkerPool(WorkerPool[Any]):
    def __init__(self, actors: list[Any], tick: Callable[[], None]) -> None:
        self._turn, self.notes = threading.Lock(), []
        self._remotes = [_Remote(actor, self._turn, tick) for actor in actors]

    def __len__(self) -> int:
        return len(self._remotes)

    def open(self, cores: int, make: Callable[[], Any]) -> None:
        """Start the workers, and keep the largest group with like hardware.

        That way no figure pools two kinds.
        """
        groups = defaultdict(list)

        def start(remote: _Remote) -> None:
            try:
                remote.name = remote.claim(cores)
                remote.hardware = remote.open(__version__, make)
                groups[remote.hardware].append(remote)
            except _WorkerLostError:
                self.notes.append("A worker was lost as it started.")

        self._together(start, self._remotes)
        kept = max(sorted(groups), key=lambda hardware: len(groups[hardware]), default=None)
        for hardware, group in groups.items():
            if hardware != kept:
                self.notes.append(f"{len(group)} workers were left out, as unlike: {hardware}.")
                for remote in group:
                    ray.kill(remote.actor)
        self._remotes = sorted(groups[kept], key=lambda remote: remote.name)

    def map[Item](self, work: Callable[[Any, Item], None], items: Iterable[Item]) -> None:
        fresh, again = iter(items), list[Item]()

        def serve(remote: _Remote) -> None:
            while (item := again.pop() if again else next(fresh, _END)) is not _END:
                try:
                    work(remote, item)
                except _WorkerLostError:
                    self._remotes.remove(remote)
                    self.notes.append(f"The worker on {remote.name} was lost; others went on.")
                    again.append(item)
                    return

        while self._remotes:
            self._together(serve, self._remotes[:])
            if not again:
                return
        raise UserError("Every worker was lost. The same command goes on from what was measured.")

    def _together(self, work: Callable[[_Remote], None], remotes: list[_Remote]) -> None:
        errors: list[BaseException] = []

        def run(remote: _Remote) -> None:
            with self._turn:
                try:
                    work(remote)
                except BaseException as error:
                    errors.append(error)

        threads = [threading.Thread(target=run, args=[each], daemon=True) for each in remotes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
