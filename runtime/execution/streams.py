"""A stream runs work on a device: at once on the CPU, and queued ahead of the host on a GPU."""

import gc
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.execution.graphs import PassGraphs
from runtime.kernels.interface import Array
from runtime.limits import GRAPH_ROWS
from runtime.models.transformer import Transformer

_MOST_POOLS = 16  # whose graphs are kept
_REUSED_BYTES = 2**14

# Waits for a step, then gives its tensors on the host and the seconds between its marks.
Fetch = Callable[[], tuple[list[Tensor], list[float]]]


class Stream:
    """This stream runs everything as it is called."""

    overlaps = False  # whether passes run as padded graphs, which leave the host free meanwhile
    captures = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, values: np.ndarray) -> Tensor:
        """Return `values` on the device. Nobody may write to the result."""
        return torch.from_numpy(values).to(self.device)

    def write(self, buffer: Tensor, values: np.ndarray) -> None:
        """Fill the start of `buffer`."""
        buffer[: len(values)] = torch.from_numpy(values)

    def graphs_for(self, model: Transformer, cache: Array, max_batch: int) -> PassGraphs | None:
        return None

    def make_room(self) -> None:
        """Let go of all graphs, if there are too many."""

    def mark(self) -> Any:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def fetch(self, tensors: list[Tensor], marks: list[Any]) -> Fetch:
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: (copies, [end - start for start, end in pairwise(marks)])


class CudaStream(Stream):
    overlaps = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(device)
        self._start_afresh()

        # One decode step has much the same layout as the last, so most uploads are there already.
        @lru_cache(maxsize=1024)
        def reused(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> Tensor:
            return _send(np.frombuffer(data, dtype).reshape(shape).copy(), device)

        self._reused = reused

    def upload(self, values: np.ndarray) -> Tensor:
        if values.nbytes > _REUSED_BYTES:
            return _send(values, self.device)
        return self._reused(values.tobytes(), values.dtype, values.shape)

    def write(self, buffer: Tensor, values: np.ndarray) -> None:
        buffer[: len(values)].copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    def graphs_for(self, model: Transformer, cache: Array, max_batch: int) -> PassGraphs | None:
        """Return the graphs of `model` over a cache at this address, and capture them if new."""
        entries = min(max_batch, GRAPH_ROWS)
        key = weakref.ref(model), cache.data_ptr(), entries
        if len(cache) and key not in self._graphs:
            torch.cuda.empty_cache()  # A capture cannot free memory that torch holds in reserve.
            with _without_collection():
                self._graphs[key] = PassGraphs(model, cache, entries, self._capture)
        return self._graphs.get(key)

    def make_room(self) -> None:
        if len(self._graphs) >= _MOST_POOLS:
            torch.cuda.synchronize(self.device)
            self._start_afresh()

    def _start_afresh(self) -> None:
        # Dropping a graph frees the cuBLAS workspace of the stream that captured it. So graphs are
        # dropped all together, and later ones are captured on another stream.
        self._graphs: dict[Hashable, PassGraphs] = {}
        self._capturing = torch.cuda.Stream(self.device)
        self._scratch = torch.cuda.graph_pool_handle()

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        main, graph = torch.cuda.current_stream(self.device), torch.cuda.CUDAGraph()
        self._capturing.wait_stream(main)
        with torch.cuda.stream(self._capturing):
            run()  # Kernels cannot be compiled or loaded during a capture.
            graph.capture_begin(self._scratch, capture_error_mode="thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()
        main.wait_stream(self._capturing)
        self.captures += 1

        def replay() -> Tensor:
            graph.replay()
            return result

        replay()  # The first replay is slow, as it sends the graph to the device.
        return replay

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def fetch(self, tensors: list[Tensor], marks: list[Any]) -> Fetch:
        """Copy on a side stream, so that the next step need not wait for the copies."""
        self._side.wait_event(marks[-1])
        with torch.cuda.stream(self._side):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            done = self.mark()
        for tensor in tensors:
            tensor.record_stream(self._side)

        def wait() -> tuple[list[Tensor], list[float]]:
            done.synchronize()
            return copies, [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]

        return wait


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, since freeing an old engine's graph would abort a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)
