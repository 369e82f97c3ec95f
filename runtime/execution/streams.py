"""A stream runs work on a device: at once on the CPU, and queued as CUDA graphs on a GPU."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAX_GRAPHS = 512

# Waits for a step, then gives its tensors on the host and the seconds between its marks.
Fetch = Callable[[], tuple[list[Tensor], list[float]]]


class Stream:
    """This stream runs everything as it is called."""

    padded = False  # whether steps take bucketed shapes and fixed buffers
    overlaps = False  # whether the host is free while a step runs
    captures = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def write(self, buffer: Tensor, values: np.ndarray) -> None:
        """Fill the start of `buffer`."""
        buffer[: len(values)] = torch.from_numpy(values)

    def run(self, key: Hashable | None, phase: Callable[[], None]) -> None:
        """Run a phase. Phases with equal keys must do the same to the same buffers."""
        phase()

    def reset(self) -> None:
        """Drop the captured graphs, because their buffers have changed."""

    def mark(self) -> Any:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def fetch(self, tensors: list[Tensor], marks: list[Any]) -> Fetch:
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        return lambda: (copies, [end - start for start, end in pairwise(marks)])


class CudaStream(Stream):
    padded = overlaps = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(device)
        self._capturing = torch.cuda.Stream(device)
        self.reset()

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)

    def write(self, buffer: Tensor, values: np.ndarray) -> None:
        buffer[: len(values)].copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    def run(self, key: Hashable | None, phase: Callable[[], None]) -> None:
        if key is None:
            phase()
        elif key in self._graphs:
            self._graphs.move_to_end(key)
            self._graphs[key].replay()
        else:
            self._run_and_capture(key, phase)

    def _run_and_capture(self, key: Hashable, phase: Callable[[], None]) -> None:
        """Run a phase, and then capture it as a graph.

        The real run doubles as the warm-up that capture needs, and capture itself runs nothing.
        Phases leave their results in fixed buffers, so all graphs can share one pool of scratch.
        """
        main, graph = torch.cuda.current_stream(self.device), torch.cuda.CUDAGraph()
        self._capturing.wait_stream(main)
        with torch.cuda.stream(self._capturing):
            phase()
            self._capturing.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                phase()
            finally:
                graph.capture_end()
        main.wait_stream(self._capturing)
        self._graphs[key] = graph
        self.captures += 1
        if len(self._graphs) > _MAX_GRAPHS:
            self._graphs.popitem(last=False)

    def reset(self) -> None:
        torch.cuda.synchronize(self.device)
        self._graphs: OrderedDict[Hashable, torch.cuda.CUDAGraph] = OrderedDict()
        self._pool = torch.cuda.graph_pool_handle()

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def fetch(self, tensors: list[Tensor], marks: list[Any]) -> Fetch:
        """Copy on a side stream, so that waiting for this step never waits for the next one."""
        snapshots = [tensor.clone() for tensor in tensors]  # the next step reuses the buffers
        self._side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._side):
            copies = [snapshot.to("cpu", non_blocking=True) for snapshot in snapshots]
            done = self.mark()
        for snapshot in snapshots:
            snapshot.record_stream(self._side)

        def wait() -> tuple[list[Tensor], list[float]]:
            done.synchronize()
            return copies, [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]

        return wait
