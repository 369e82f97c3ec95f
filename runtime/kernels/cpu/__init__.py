"""The CPU's kernels are written in numba over packed weights, with all arithmetic in fp32.

A row's result never depends on the rest of its batch, so answers are the same under every config.
Activations stay numpy arrays from the embedding to the final norm, because a torch call costs more
than a small draft's whole kernel.
"""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from runtime.kernels.cpu import attention, linear, rows, sampling
from runtime.kernels.interface import Array, Batch, Distribution, Matrix
from runtime.kernels.reference import ReferenceKernels, move_slots
from runtime.limits import BLOCK_TOKENS

_NOTHING = np.empty((0, 0), np.float32)


class CpuKernels(ReferenceKernels):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        if dtype == torch.bfloat16:
            self.dtype = dtype
        wanted = torch.get_num_threads()
        self._threads = min(wanted, numba.get_num_threads())
        torch.set_num_threads(wanted)  # numba's first call resets their shared OpenMP setting

    def adopt(self, tensor: Tensor) -> Array:
        tensor = tensor.contiguous()
        return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def release(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

    def pack(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, int8: bool = False
    ) -> Matrix:
        rounded = [part.bfloat16() if self.dtype == torch.bfloat16 else part for part in parts]
        return linear.pack(rounded, bias, int8)

    def embed(self, table: Matrix, tokens: Array) -> Array:
        numba.set_num_threads(self._threads)  # it holds for one thread, and every pass starts here
        return linear.gather_columns(table.panels, table.affine, tokens)

    def linear(self, x: Array, matrix: Matrix) -> Array:
        panels, affine, outputs = matrix
        out = linear.multiply(x, panels, affine, self._threads)
        return out if out.shape[1] == outputs else out[:, :outputs].copy()

    def add_rms_norm(
        self, residual: Array, update: Array | None, weight: Array, eps: float
    ) -> Array:
        return rows.add_rms_norm(residual, _NOTHING if update is None else update, weight, eps)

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
        norms = _NOTHING if norms is None else norms
        return rows.rope_store(qkv, rotation, norms, eps, cache, layer, batch.slot_mapping)

    def attention(self, queries: Array, cache: Array, layer: int, batch: Batch) -> Array:
        _, _, _, starts, context, tables, tree_mask, _ = batch
        return attention.attend(
            queries, cache, layer, starts, context, tables, tree_mask, self._threads
        )

    def move(self, cache: Array, sources: Tensor, destinations: Tensor) -> None:
        keys = cache.reshape(*cache.shape[:4], -1, BLOCK_TOKENS)[:, :, 0].swapaxes(-1, -2)
        for part in (keys, cache[:, :, 1]):
            move_slots(part, self.adopt(sources), self.adopt(destinations))

    def gated(self, gate_up: Array) -> Array:
        return rows.gated(gate_up)

    def cutoff(self, logits: Tensor, settings: Tensor) -> Tensor:
        pairs = zip(self.adopt(logits), settings.tolist(), strict=True)
        return torch.tensor([float(sampling.cutoff(line, *filters)) for line, filters in pairs])

    def pick(self, rows: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
        return torch.from_numpy(sampling.pick(*map(self.adopt, (*rows, seeds, positions))))
