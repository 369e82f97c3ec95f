"""The CPU's kernels are written in numba over packed weights, and keep their sums in fp32.

A row's result never depends on the rest of its batch, so answers are the same under every config.
A pass through all layers is one compiled call, because a call from Python costs more than a small
draft's whole kernel. It also leaves the GIL to the server meanwhile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import torch
from numba.typed import List
from torch import Tensor

from runtime.kernels.cpu import attention, kv, linear, panels, rows, sampling
from runtime.kernels.cpu.arrays import borrow
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.processor import PANEL_COLUMNS
from runtime.kernels.cpu.team import ROW_PADDING, buffers_for, together
from runtime.kernels.interface import Array, Batch, Distribution, Matrix
from runtime.kernels.reference import ReferenceKernels


class CpuKernels(ReferenceKernels):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        if dtype == torch.bfloat16:
            self.dtype = dtype
        self._memory = panels.Allocator()
        self._buffers = buffers_for(0)  # Passes share these, as fresh memory is slow to map.
        wanted = torch.get_num_threads()
        self.threads = min(wanted, numba.get_num_threads())
        torch.set_num_threads(wanted)  # numba's first call resets their shared OpenMP setting

    def bind(self, function: Callable[..., Array], layers: Sequence[Any]) -> Callable[..., Array]:
        listed = _list_of(layers[0])
        for layer in layers[1:]:
            _append(listed, layer)
        matrices = [part for layer in layers for part in layer if isinstance(part, panels.Panels)]
        room, compiled = max(map(linear.room, matrices)), together(function)

        def run(x: Array, *arguments: Any) -> Array:
            if len(self._buffers) < 2 * len(x) * room:
                self._buffers = buffers_for(len(x) * room)
            return compiled(self.threads, self._buffers, ROW_PADDING, (listed,), (x, *arguments))

        run.__dict__["layers"] = layers  # `listed` only borrows their memory.
        return run

    def adopt(self, tensor: Tensor) -> Array:
        tensor = tensor.contiguous()
        return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def release(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

    def pack(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, int8: bool = False
    ) -> Matrix:
        rounded = [part.bfloat16() if self.dtype == torch.bfloat16 else part for part in parts]
        return panels.pack(rounded, bias, int8, self.dtype == torch.bfloat16, self._memory)

    def embed(self, table: Matrix, tokens: Array) -> Array:
        numba.set_num_threads(self.threads)  # it holds for one thread, and every pass starts here
        return panels.gather_columns(table, tokens)

    def linear(self, x: Array, matrix: Matrix) -> Array:
        memory = buffers_for(len(x) * linear.room(matrix))
        return together(linear.linear)(self.threads, memory, 0, (), (x, matrix))

    def add_rms_norm(
        self, residual: Array, update: Array | None, weight: Array, eps: float
    ) -> Array:
        return self._run(rows.add_rms_norm, residual, update, weight, eps)

    def rope_store(
        self,
        qkv: Array,
        rotation: Array,
        norms: Array | None,
        eps: float,
        cache: Array,
        layer: int,
        batch: Batch,
    ) -> Array:
        queries = self._run(kv.rope_store, qkv, rotation, norms, eps, cache, layer, batch)
        return queries.reshape(len(qkv), -1, cache.shape[-1])

    def attention(self, queries: Array, cache: Array, layer: int, batch: Batch) -> Array:
        return self._run(
            attention.attention, queries.reshape(len(queries), -1), cache, layer, batch
        )

    def move(self, cache: Array, sources: Tensor, destinations: Tensor) -> None:
        kv.move(cache, self.adopt(sources.long()), self.adopt(destinations.long()))

    def gated(self, gate_up: Array) -> Array:
        return self._run(rows.gated, gate_up)

    def _run(self, function: Callable[..., Array], x: Array, *arguments: Any) -> Array:
        """Run one kernel, whose output is no larger than `x`."""
        memory = buffers_for(x.size + len(x) * PANEL_COLUMNS)
        return together(function)(self.threads, memory, 0, (), (x, *arguments))

    def cutoff(self, logits: Tensor, settings: Tensor) -> Tensor:
        pairs = zip(self.adopt(logits), settings.tolist(), strict=True)
        return torch.tensor([float(sampling.cutoff(line, *filters)) for line, filters in pairs])

    def pick(self, rows: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
        return torch.from_numpy(sampling.pick(*map(self.adopt, (*rows, seeds, positions))))

    def best_options(
        self, rows: Distribution, seeds: Tensor, positions: Tensor, sampled: bool
    ) -> tuple[Tensor, Tensor]:
        confidence, tokens = sampling.best_options(*map(self.adopt, (*rows, seeds, positions)))
        return torch.from_numpy(confidence), torch.from_numpy(tokens)


# A typed list's own methods would be compiled anew at every start.
@kernel()
def _list_of(item: Any) -> Any:
    return List([borrow(item)])


@kernel()
def _append(items: Any, item: Any) -> None:
    items.append(borrow(item))
