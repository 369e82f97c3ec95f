"""The leader is the driver's shard of the target. The rest of the engine takes it for the whole."""

import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.errors import BudgetError, RankError
from runtime.kernels.interface import Array, Batch
from runtime.models.architecture import Partition
from runtime.parallel.follower import ShardSpec
from runtime.parallel.shard import Shard
from runtime.parallel.step_input import Pool, StepInput

_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; import runtime.parallel.follower as f; f.main()"
_NOTICE_SECONDS = 2


class _Followers:
    """These are the other ranks. When one dies, all are ended and `lost` says why."""

    def __init__(self, ranks: int, lost: Future[RankError]) -> None:
        self.lost, self.folder = lost, TemporaryDirectory()
        self.abort: Callable[[], None] = lambda: None
        self.pipes: list[Connection] = []
        self.processes: list[subprocess.Popen] = []
        self._closing = False
        for rank in range(1, ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is the driver's to handle
                )
            self.pipes.append(Connection(ours.detach()))
            self.processes.append(process)
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def _watch(self, rank: int, process: subprocess.Popen) -> None:
        status = process.wait()
        self.fail(f"Rank {rank} {f'got signal {-status}' if status < 0 else 'ended'}")

    def fail(self, what: str) -> None:
        if not self._closing:
            with suppress(InvalidStateError):
                self.lost.set_result(RankError(f"{what}, so the engine has stopped. Restart it."))
            self.abort()
            self.close()

    def close(self) -> None:
        self._closing = True
        for process in self.processes:
            process.kill()
            process.wait()
        self.folder.cleanup()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Guard an exchange. Whatever breaks one off leaves the ranks out of step for good."""
        if self.lost.done():
            raise self.lost.result()
        try:
            yield
        except (OSError, EOFError, RuntimeError) as error:
            with suppress(TimeoutError):
                self.lost.result(_NOTICE_SECONDS)
            self.fail(f"The ranks lost step ({error})")
            raise (self.lost.result() if self.lost.done() else error) from error


class _Cache(NamedTuple):
    own: Array
    pool: Pool


class Leader(Shard):
    def __init__(self, spec: ShardSpec, ranks: int, lost: Future[RankError]) -> None:
        followers = self.followers = _Followers(ranks, lost)
        self.close = weakref.finalize(self, followers.close)
        self._arenas: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._moves: dict[Pool, list[Tensor]] = {}  # until the next step there
        self._owed = 0  # passes over the head that the others are waiting to make
        spec = spec._replace(rendezvous=f"{followers.folder.name}/store")
        try:
            with followers.in_step():
                self._start(spec, ranks)
        except BaseException:
            self.close()
            raise

    def _start(self, spec: ShardSpec, ranks: int) -> None:
        pipes, threads = self.followers.pipes, torch.get_num_threads()
        for rank, pipe in enumerate(pipes, 1):
            pipe.send((spec, Partition(rank, ranks)))
        parts = spec.parts(Partition(0, ranks))
        torch.set_num_threads(threads)  # the draft has them all
        super().__init__(*parts)
        for rank, pipe in enumerate(pipes, 1):
            if problem := pipe.recv():
                raise BudgetError(f"Rank {rank} could not load its shard: {problem}")
        for pipe in pipes:
            pipe.send(None)
        self.join(spec.rendezvous)
        if spec.device.type == "cuda":  # NCCL would wait for a dead rank for ever
            self.followers.abort = self._group.abort

    def view_cache(self, memory: Tensor) -> Array:
        arena = memory.untyped_storage()
        number = self._arenas.setdefault(arena, next(self._numbers))
        return _Cache(super().view_cache(memory), Pool(number, arena.nbytes(), len(memory)))

    def move(self, cache: Array, sources: Tensor, destinations: Tensor) -> None:
        super().move(cache.own, sources, destinations)
        self._moves.setdefault(cache.pool, []).append(torch.stack([sources, destinations]))

    def forward(
        self,
        batch: Batch,
        cache: Array,
        sampled: Callable[[], list[Tensor]] = list,
        only_sampled: bool = False,
    ) -> Tensor:
        if self._owed:
            self.followers.fail("A step failed halfway")
        arenas, pool = list(self._arenas.values()), cache.pool
        moves = torch.cat(self._moves.pop(pool, [batch.slot_mapping.new_empty(2, 0)]), 1)
        # The same arena under another pool starts afresh, so what was waiting there is void.
        kept = set(arenas) - {pool.arena}
        self._moves = {other: each for other, each in self._moves.items() if other.arena in kept}
        step = StepInput(batch, sampled(), moves, pool, arenas)
        flat, self._owed = step.flatten(), len(step.sampled)
        with self.followers.in_step():
            for pipe in self.followers.pipes:
                pipe.send(flat)
            return super().forward(batch, cache.own)

    def logits(self, hidden: Tensor) -> Tensor:
        self._owed -= 1
        with self.followers.in_step():
            return super().logits(hidden)
