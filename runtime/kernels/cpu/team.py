"""A team of threads runs one function together, and each does its share of every kernel in it.

The work is a sequence of stages, which every thread goes through in order. A thread waits until all
have finished the earlier stages, does its share, and calls `finish`. One with no share does not
wait, and so it runs ahead to the next matrix and prefetches that. This keeps memory busy, as
starting threads afresh for each kernel would not.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import prange, types
from numba.extending import overload_method, register_jitable
from numba.typed import List

from runtime.kernels.cpu.arrays import CACHE_LINE, aligned, borrow, prefetch
from runtime.kernels.cpu.atomics import idle, read, take_number, write
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.processor import PANEL_COLUMNS

WORTH_THREADS = 32768  # values; the first thread does a smaller stage alone
_APART = 16  # counters are this far apart, so that they share no pair of cache lines
# These are the places of the team's counters. Each thread's count of finished stages follows.
_ARRIVED, _SIZE, _FAILED, _RESULT, _FINISHED = 0, 1, 2, 4, _APART
_PATIENCE = 30_000  # some milliseconds of waiting for threads to start
# In rows whose length is a power of two, a tile's outputs would all fall in one set of the cache.
ROW_PADDING = 16


class Team(NamedTuple):
    """In compiled code this also stands for CpuKernels, whose methods it is given."""

    thread: int
    threads: int
    counters: np.ndarray
    buffers: np.ndarray  # [2, values]: a stage reads from one and writes to the other
    padding: int
    outputs: np.ndarray  # [1]: how many outputs this thread has asked for


@kernel()
def wait(team: Team, soon: np.ndarray) -> None:
    """Wait until the earlier stages are finished, and prefetch `soon` meanwhile."""
    stages, line = team.counters[_FINISHED + team.thread * _APART], CACHE_LINE // soon.itemsize
    fetched = spins = 0
    for other in range(team.threads):
        while read(team.counters, _FINISHED + other * _APART) < stages:
            if fetched < len(soon):
                for _ in range(16):
                    prefetch(soon, fetched)
                    fetched += line
            else:
                spins += 1
                idle(spins)


@kernel()
def finish(team: Team) -> None:
    own = _FINISHED + team.thread * _APART
    write(team.counters, own, team.counters[own] + 1)


@kernel()
def even_share(team: Team, count: int) -> tuple[int, int]:
    """Return the first of this thread's items, and the end of them."""
    return -(-count * team.thread // team.threads), -(-count * (team.thread + 1) // team.threads)


@kernel()
def begin(team: Team, count: int, values: int) -> tuple[int, int]:
    """Begin a stage of `count` items with `values` in all, and return this thread's share."""
    first, last = even_share(team, count)
    if values < WORTH_THREADS:
        first, last = 0, 0 if team.thread else count
    if first < last:
        wait(team, team.outputs[:0])
    return first, last


@kernel()
def next_buffer(team: Team) -> np.ndarray:
    """Return memory for a stage's output. It lasts until the second such call after this one."""
    team.outputs[0] += 1
    return team.buffers[team.outputs[0] % 2]


@kernel()
def output(team: Team, rows: int, width: int) -> np.ndarray:
    """Return a matrix in the next buffer. Past its width, each row has room for a whole panel."""
    stride = -(-width // PANEL_COLUMNS) * PANEL_COLUMNS + team.padding
    return next_buffer(team)[: rows * stride].reshape(rows, stride)[:, :width]


@kernel()
def _join(counters: np.ndarray, wanted: int) -> tuple[int, int]:
    """Return this thread's number, and the size of the team, which a late thread is not part of.

    OpenMP and TBB may run a loop's iterations one after another, so none can be counted on.
    """
    thread, spins = take_number(counters, _ARRIVED), 0
    while not read(counters, _SIZE):
        arrived = 0 if thread else read(counters, _ARRIVED)
        if not thread and (arrived == wanted or spins > _PATIENCE):
            write(counters, _SIZE, arrived)
        spins += 1
        idle(spins)
    return thread, counters[_SIZE]


@cache
def team_kernel(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Let compiled code call `function(team, ...)`, also as a method of the team."""
    register_jitable(error_model="numpy")(function)

    @overload_method(types.NamedTuple, function.__name__, strict=False)
    def choose(team: Any, *arguments: Any) -> Any:
        if team.instance_class is Team:
            return lambda team, *arguments: function(team, *arguments)
        return None

    return function


@register_jitable
def _call(function: Callable[..., np.ndarray], team: Team, arguments: Any) -> None:
    result = function(team, *arguments[0])
    if not team.thread:
        first = (result.ctypes.data - team.buffers.ctypes.data) // 4
        team.counters[_RESULT], team.counters[_RESULT + 1] = first, result.strides[0] // 4
        team.counters[_RESULT + 2], team.counters[_RESULT + 3] = result.shape


@register_jitable
def _take_part(function: Callable[..., np.ndarray], team: Team, arguments: Any) -> None:
    try:
        _call(function, team, arguments)
    except Exception:
        team.counters[_FAILED] = 1
        write(team.counters, _FINISHED + team.thread * _APART, 2**62)  # so that none waits for it


def buffers_for(values: int) -> np.ndarray:
    """Return a team's memory, for stages with no more than `values` of output."""
    size = 2 * -(-values // CACHE_LINE) * CACHE_LINE
    return aligned.py_func(size, np.float32)  # numpy asks for huge pages, and numba does not.


@cache
def together(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Compile `function(team, *arguments)`, which returns a matrix from `output`.

    The result is called as `(threads, memory, padding, bound, arguments)`. `memory` comes from
    `buffers_for`. `padding` is what `output` adds to each row; without any, the matrix may be a
    view of `memory`. A typed list goes in `bound`, which precedes `arguments`, since numba is slow
    to type any tuple that holds one.
    """
    team_kernel(function)

    def run(
        threads: int, memory: np.ndarray, padding: int, bound: tuple, arguments: tuple
    ) -> np.ndarray:
        counters = aligned(_FINISHED + 2 * threads * _APART, np.int64)
        counters[:] = 0
        boxed = List([borrow(bound + arguments)])  # numba cannot hand a nested tuple to its threads
        for _ in prange(threads):
            thread, size = _join(counters, threads)
            if thread < size:
                own = borrow(counters[_FINISHED + (threads + thread) * _APART :])
                team = Team(
                    thread, size, borrow(counters), borrow(memory).reshape(2, -1), padding, own
                )
                _take_part(function, team, boxed)
        if counters[_FAILED]:
            raise MemoryError("A kernel could not allocate its working memory.")
        first, stride, rows, width = counters[_RESULT : _RESULT + 4]
        result = memory[first : first + rows * stride].reshape(rows, stride)
        return result if width == stride else result[:, :width].copy()

    run.__qualname__ = function.__qualname__  # numba names its cache's files by this
    return kernel(threads=True)(run)
