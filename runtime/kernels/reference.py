"""These kernels in plain torch are the definition that the fast ones are checked against."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from runtime.kernels.interface import Array, Batch, Distribution, Matrix
from runtime.kernels.noise import RESIDUAL_FLOOR, gumbel
from runtime.limits import BLOCK_TOKENS
from runtime.proposers.branching import CONFIDENCE_TEMPERATURE, NO_CONFIDENCE, OPTIONS
from runtime.step import NAN_TOKEN

_ATTENDED_ROWS = 256  # at once, which bounds the memory that scores take


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def scaled(rows: Distribution) -> Tensor:
    """Return logits / temperature in fp32, with -inf for the tokens that are filtered out."""
    logits = rows.logits.float()
    return (logits / rows.temperature[:, None]).masked_fill(
        logits < rows.cutoff[:, None], -torch.inf
    )


def move_slots(cache: Array, sources: Array, destinations: Array) -> None:
    """Copy KV between slots of `cache`, which is [blocks, ..., BLOCK_TOKENS, head size]."""
    moved = cache[sources // BLOCK_TOKENS, ..., sources % BLOCK_TOKENS, :]
    cache[destinations // BLOCK_TOKENS, ..., destinations % BLOCK_TOKENS, :] = moved


def _best(scores: Tensor) -> Tensor:
    value, token = scores.max(-1)
    return token.masked_fill(~value.isfinite(), NAN_TOKEN).int()


class ReferenceKernels:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.compute_dtype = dtype
        self.compiled: set[Any] = set()

    def adopt(self, tensor: Tensor) -> Array:
        return tensor

    def release(self, array: Array) -> Tensor:
        return array

    def pack(
        self, parts: Sequence[Tensor], bias: Tensor | None = None, int8: bool = False
    ) -> Matrix:
        assert not int8
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Dense(torch.cat([*parts]).to(self.device, self.dtype), bias)

    def bind(self, function: Callable[..., Array], layers: Sequence[Any]) -> Callable[..., Array]:
        return partial(function, self, layers)

    def embed(self, table: Matrix, tokens: Array) -> Array:
        return functional.embedding(tokens, table.weight)

    def linear(self, x: Array, matrix: Matrix) -> Array:
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_rms_norm(
        self, residual: Array, update: Array | None, weight: Array, eps: float
    ) -> Array:
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps)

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
        heads = qkv.view(len(qkv), -1, size)
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norms is not None:
            queries, keys = _rms_norm(queries, norms[0], eps), _rms_norm(keys, norms[1], eps)
        cos, sin = rotation[:, None, 0], rotation[:, None, 1]

        def rotate(x: Tensor) -> Tensor:
            low, high = x.float().chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

        real = batch.slot_mapping >= 0
        slots, written = batch.slot_mapping[real], torch.stack([rotate(keys), values], 1)[real]
        cache[:, layer][slots // BLOCK_TOKENS, :, :, slots % BLOCK_TOKENS] = written.to(cache.dtype)
        return rotate(queries)

    def attention(self, queries: Array, cache: Array, layer: int, batch: Batch) -> Array:
        out, starts = torch.zeros_like(queries), batch.starts.tolist()
        for entry, context in enumerate(batch.context.tolist()):
            start, stop = starts[entry : entry + 2]
            if start == stop:
                continue
            pages = cache[:, layer][batch.tables[entry, : -(-context // BLOCK_TOKENS)]]
            keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :context].float()
            index = torch.arange(context, device=queries.device)
            for first in range(start, stop, _ATTENDED_ROWS):
                rows = slice(first, min(first + _ATTENDED_ROWS, stop))
                back = index[context - stop + first :][: rows.stop - first, None] - index - 1
                hidden = (batch.tree_mask[rows, None] >> back.clamp(0, 63) & 1).bool()
                visible = (back >= -1) & ~(hidden & (back >= 0) & (back < 63))
                asking = queries[None, rows].transpose(1, 2).float()
                out[rows] = functional.scaled_dot_product_attention(
                    asking, keys, values, visible, enable_gqa=True
                )[0].transpose(0, 1)
        return out.flatten(1)

    def move(self, cache: Array, sources: Tensor, destinations: Tensor) -> None:
        move_slots(cache, sources, destinations)

    def keep_rows(self, x: Array, wanted: Array) -> Array:
        return x[wanted]

    def gated(self, gate_up: Array) -> Array:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up

    def cutoff(self, logits: Tensor, settings: Tensor) -> Tensor:
        temperature, top_k, top_p, min_p = settings[:, :, None].unbind(1)
        ordered = logits.float().sort(-1, descending=True).values
        vocabulary = ordered.shape[1]
        kth = ordered.gather(1, top_k.where(top_k > 0, vocabulary).clamp(max=vocabulary).long() - 1)
        weights = ((ordered - ordered[:, :1]) / temperature.clamp(min=1e-30)).exp()
        kept = (ordered >= kth) & (weights >= min_p.where(temperature > 0, 1))
        weights = weights * kept
        before = weights.cumsum(-1) - weights
        kept &= (before < top_p * weights.sum(-1, keepdim=True)) | (top_p >= 1)
        return ordered.masked_fill(~kept, torch.inf).amin(-1)

    def pick(self, rows: Distribution, seeds: Tensor, positions: Tensor) -> Tensor:
        logits = rows.logits.float()
        scores = logits + rows.temperature[:, None] * gumbel(seeds, positions, logits.shape[1])
        return _best(scores.masked_fill(logits < rows.cutoff[:, None], -torch.inf))

    def best_options(
        self, rows: Distribution, seeds: Tensor, positions: Tensor, sampled: bool
    ) -> tuple[Tensor, Tensor]:
        scores = rows.logits.float()
        if sampled:
            scores = scores + rows.temperature[:, None] * gumbel(seeds, positions, scores.shape[1])
            dropped = (rows.logits < rows.cutoff[:, None]) & (rows.temperature[:, None] > 0)
            scores = scores.masked_fill(dropped, -torch.inf)
        confidence, tokens = (scores / CONFIDENCE_TEMPERATURE).log_softmax(-1).topk(OPTIONS)
        return confidence.nan_to_num(NO_CONFIDENCE).clamp(min=NO_CONFIDENCE), tokens.int()

    def log_mass(self, rows: Distribution) -> Tensor:
        return scaled(rows).logsumexp(-1)

    def pick_residual(
        self,
        target: Distribution,
        draft: Distribution,
        offsets: Tensor,
        seeds: Tensor,
        positions: Tensor,
    ) -> tuple[Tensor, Tensor]:
        target_scores = scaled(target) + offsets[:, :1]
        target_probs = target_scores.exp()
        residual = (target_probs - (scaled(draft) + offsets[:, 1:]).exp()).clamp(min=0)
        scores = (residual + RESIDUAL_FLOOR * target_probs).log()
        return _best(scores + gumbel(seeds, positions, scores.shape[1])), residual.sum(-1)
