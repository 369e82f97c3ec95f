"""The CUDA kernels use cuBLAS for matrix products, and Triton for everything between them."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from runtime.kernels.cuda import attention, rows, sampling
from runtime.kernels.interface import Array, Batch, Distribution
from runtime.kernels.reference import ReferenceKernels
from runtime.limits import BLOCK_TOKENS

_MAX_SPLITS = 16
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large card
_VOCABULARY_BLOCK = 4096


class TritonKernels(ReferenceKernels):
    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options)

    def add_rms_norm(
        self, residual: Array, update: Array | None, weight: Array, eps: float
    ) -> Array:
        out, width = torch.empty_like(residual), residual.shape[1]
        block, add = next_power_of_2(width), update is not None
        arguments = out, residual, update if add else residual, weight, eps, width, block, add
        self.launch(rows.add_rms_norm, (len(out),), *arguments, num_warps=8)
        return out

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
        kv_heads, _, size = cache.shape[3:]
        heads = qkv.shape[1] // size - 2 * kv_heads
        queries = qkv.new_empty(len(qkv), heads, size)
        self.launch(
            rows.rope_store,
            (len(qkv), heads + kv_heads),
            *(queries, qkv, rotation, qkv if norms is None else norms, eps),
            *(cache[:, layer], batch.slot_mapping, cache.stride(0), heads, kv_heads, size),
            *(next_power_of_2(size // 2), BLOCK_TOKENS, norms is not None),
            num_warps=1,
        )
        return queries

    def attention(self, queries: Array, cache: Array, layer: int, batch: Batch) -> Array:
        count, heads, size = queries.shape
        kv_heads, entries = cache.shape[3], len(batch.context)
        group, size_block = heads // kv_heads, max(next_power_of_2(size), 16)
        # Decodes would leave a tall tile empty; prefills would reread keys with a short one.
        lanes = max(64 if count * group > 16 * entries else 16, next_power_of_2(group))
        tiles = count // (lanes // group) + entries
        splits = max(1, min(_MAX_SPLITS, _ENOUGH_PROGRAMS // (tiles * kv_heads)))
        out = queries.new_empty(count, heads * size)
        log_sums = out.new_empty(count, heads, splits, dtype=torch.float32)
        parts = out if splits == 1 else log_sums.new_empty(count, heads, splits, size)
        self.launch(
            attention.attend,
            (tiles, kv_heads, splits),
            *(parts, log_sums, queries, cache[:, layer]),
            *(batch.starts, batch.context, batch.tables, batch.tree_mask),
            *(entries, *batch.tables.stride(), splits, math.log2(math.e) / math.sqrt(size)),
            *(cache.stride(0), kv_heads, group, size, size_block, BLOCK_TOKENS, lanes),
            64 if cache.itemsize * size_block <= 256 else 32,
        )
        if splits > 1:
            arguments = out, parts, log_sums, splits, size, size_block, _MAX_SPLITS
            self.launch(attention.merge, (count * heads,), *arguments)
        return out

    def gated(self, gate_up: Array) -> Array:
        width, block = gate_up.shape[1] // 2, 1024
        out = gate_up.new_empty(len(gate_up), width)
        self.launch(rows.gated, (len(out), cdiv(width, block)), out, gate_up, width, block)
        return out

    def cutoff(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = settings.new_empty(len(logits))
        bits = {torch.bfloat16: 16, torch.float16: 19}.get(logits.dtype, 32)
        arguments = out, logits.contiguous(), settings.contiguous(), *_vocabulary(logits), bits
        self.launch(sampling.cutoff, (len(out),), *arguments, num_warps=16)
        return out

    def pick(self, rows: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
        scores, tokens = _per_block(rows, torch.float32), _per_block(rows, torch.int32)
        self._over_vocabulary(sampling.pick_in_block, rows, scores, tokens, *rows, seeds, positions)
        return self._choose(scores, tokens)

    def log_mass(self, rows: Distribution) -> Tensor:
        masses = _per_block(rows, torch.float32)
        self._over_vocabulary(sampling.log_mass_in_block, rows, masses, *rows)
        return masses.logsumexp(-1)

    def pick_residual(
        self,
        target: Distribution,
        draft: Distribution,
        offsets: Tensor,
        seeds: Tensor,
        positions: Tensor,
    ) -> tuple[Tensor, Tensor]:
        scores, tokens = _per_block(target, torch.float32), _per_block(target, torch.int32)
        masses = torch.empty_like(scores)
        inputs = *target, draft.logits, draft.cutoff, offsets, seeds, positions
        self._over_vocabulary(
            sampling.pick_residual_in_block, target, scores, tokens, masses, *inputs
        )
        return self._choose(scores, tokens), masses.sum(-1)

    def _over_vocabulary(self, kernel: Any, rows: Distribution, *tensors: Tensor) -> None:
        dense = (tensor.contiguous() for tensor in tensors)
        self.launch(kernel, tuple(tensors[0].shape), *dense, *_vocabulary(rows.logits), num_warps=8)

    def _choose(self, scores: Tensor, tokens: Tensor) -> Tensor:
        picks, parts = tokens.new_empty(len(tokens)), tokens.shape[1]
        arguments = picks, scores, tokens, parts, next_power_of_2(parts)
        self.launch(sampling.choose, (len(picks),), *arguments, num_warps=1)
        return picks


def _vocabulary(logits: Tensor) -> tuple[int, int]:
    """Return the vocabulary's size, and the size of the blocks that it is read in."""
    return logits.shape[1], min(_VOCABULARY_BLOCK, next_power_of_2(logits.shape[1]))


def _per_block(rows: Distribution, dtype: torch.dtype) -> Tensor:
    return rows.logits.new_empty(len(rows.logits), cdiv(*_vocabulary(rows.logits)), dtype=dtype)
