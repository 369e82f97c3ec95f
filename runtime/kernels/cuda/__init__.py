"""The CUDA kernels use cuBLAS for matrix products, and Triton for everything between them."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from runtime.kernels.cuda import attention, cutoff, rows, sampling
from runtime.kernels.interface import Array, Batch, Distribution
from runtime.kernels.reference import ReferenceKernels
from runtime.limits import BLOCK_TOKENS
from runtime.proposers.branching import OPTIONS

_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large card
_VOCABULARY_BLOCK = 2048


class _Tile(NamedTuple):
    """Attention takes this many query vectors, or lanes, and this many keys at a time."""

    lanes: int
    keys: int
    stages: int  # of the pipeline that loads the keys
    warps: int

    @classmethod
    def of(cls, rows: int, group: int, key_bytes: int) -> Self:
        # Decodes would leave a tall tile empty, and prefills would reread keys with a short one.
        narrow = key_bytes <= 256
        most = 128 if narrow and rows > 256 else 64
        lanes = max(min(next_power_of_2(rows * group), most), next_power_of_2(group), 16)
        return cls(lanes, *((64, 3) if narrow else (32, 2)), 8 if lanes >= 128 else 4)


class TritonKernels(ReferenceKernels):
    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self.compiled.add(kernel[grid](*arguments, **options))

    def add_rms_norm(
        self, residual: Array, update: Array | None, weight: Array, eps: float
    ) -> Array:
        out, width = torch.empty_like(residual), residual.shape[1]
        arguments = out, residual, update, weight, eps, width, next_power_of_2(width)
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
        heads, at_once = qkv.shape[1] // size - 2 * kv_heads, 16
        queries = qkv.new_empty(len(qkv), heads, size)
        self.launch(
            rows.rope_store,
            (len(qkv), cdiv(heads + 2 * kv_heads, at_once)),
            *(queries, qkv, rotation, norms, eps, cache[:, layer], batch.slot_mapping),
            *(cache.stride(0), heads, kv_heads, at_once, size),
            *(next_power_of_2(size // 2), BLOCK_TOKENS),
        )
        return queries

    def attention(self, queries: Array, cache: Array, layer: int, batch: Batch) -> Array:
        count, heads, size = queries.shape
        kv_heads, entries = cache.shape[3], len(batch.context)
        group, size_block = heads // kv_heads, max(next_power_of_2(size), 16)
        tile = _Tile.of(batch.longest, group, size_block * cache.itemsize)
        spare = max(_ENOUGH_PROGRAMS // kv_heads, 1)
        parts = count // (tile.lanes // group) + min(entries, count) + spare
        out = queries.new_empty(count, heads * size)
        log_sums = out.new_empty(parts * kv_heads * tile.lanes, dtype=torch.float32)
        results = out, log_sums.new_empty(len(log_sums), size), log_sums
        row_parts = batch.starts.new_empty(count, 2)
        self.launch(
            attention.attend,
            (parts * kv_heads,),
            *(*results, row_parts, queries, cache[:, layer]),
            *(batch.starts, batch.context, batch.tables, batch.tree_mask),
            *(entries, *batch.tables.stride(), spare, math.log2(math.e) / math.sqrt(size)),
            *(cache.stride(0), kv_heads, group, size, size_block, BLOCK_TOKENS),
            *(max(next_power_of_2(entries), 128), tile.lanes, tile.keys, tile.stages),
            num_warps=tile.warps,
        )
        group_block = next_power_of_2(group)
        self.launch(
            attention.merge,
            (count, kv_heads),
            *(*results, row_parts, batch.starts, entries, kv_heads, group, group_block),
            *(size, size_block, tile.lanes, max(8192 // (group_block * size_block), 1)),
        )
        return out

    def gated(self, gate_up: Array) -> Array:
        width, block = gate_up.shape[1] // 2, 1024
        out = gate_up.new_empty(len(gate_up), width)
        self.launch(rows.gated, (len(out), cdiv(width, block)), out, gate_up, width, block)
        return out

    def cutoff(self, logits: Tensor, settings: Tensor) -> Tensor:
        # The logits' type sets only this many leading bits of an fp32.
        bits = {torch.bfloat16: 16, torch.float16: 19}.get(logits.dtype, 32)
        passes, blocks = cdiv(bits, cutoff.PASS_BITS), cdiv(*_vocabulary(logits))
        out = settings.new_empty(len(logits))
        sums = out.new_empty(len(out), 2 * passes, blocks, cutoff.CANDIDATES)
        tensors = out, sums, logits.contiguous(), logits.amax(-1), settings.contiguous()
        sizes = *_vocabulary(logits), next_power_of_2(blocks), passes
        for done in range(2 * passes + 1):
            grid = len(out), blocks if done < 2 * passes else 1
            self.launch(cutoff.cutoff_pass, grid, *tensors, done, *sizes)
        return out

    def best_options(
        self, rows: Distribution, seeds: Tensor, positions: Tensor, sampled: bool
    ) -> tuple[Tensor, Tensor]:
        masses = _per_block(rows, torch.float32)
        scores = masses.new_empty(*masses.shape, OPTIONS)
        found = masses, scores, torch.empty_like(scores, dtype=torch.int32)
        self._over_vocabulary(sampling.options_in_block, rows, *found, *rows, seeds, positions)
        confidence, parts = masses.new_empty(len(masses), OPTIONS), masses.shape[1]
        options = torch.empty_like(confidence, dtype=torch.int32)
        arguments = confidence, options, *found, parts, next_power_of_2(parts)
        self.launch(sampling.choose_options, (len(masses),), *arguments, num_warps=1)
        return confidence, options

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
        self.launch(kernel, tuple(tensors[0].shape), *dense, *_vocabulary(rows.logits))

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
