"""The decoder, written once over any backend's kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.budget import Footprint
from runtime.config import BLOCK_TOKENS
from runtime.kernels.interface import Array, Batch, Kernels, Matrix
from runtime.models.architecture import Architecture
from runtime.models.weights import Reader


class Layer(NamedTuple):
    attention_norm: Array
    mlp_norm: Array
    head_norms: Array | None
    qkv: Matrix
    out: Matrix
    gate_up: Matrix
    down: Matrix


def _projections(shape: Architecture) -> dict[str, tuple[int, dict[str, int]]]:
    """Each fused projection's inputs, and the stored tensors that it stacks with their outputs."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    attention = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return {
        "qkv": (shape.width, attention),
        "out": (queries, {"self_attn.o_proj": shape.width}),
        "gate_up": (shape.width, dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), shape.mlp_width)),
        "down": (shape.mlp_width, {"mlp.down_proj": shape.width}),
    }


class Transformer:
    def __init__(self, shape: Architecture, kernels: Kernels, read: Reader, int8: bool = False):
        self.shape, self.kernels = shape, kernels

        def norm(*names: str, size: int = shape.width) -> Array:
            stacked = torch.stack([read(f"{name}.weight", (size,)) for name in names]).squeeze(0)
            return kernels.adopt(stacked.to(kernels.compute_dtype))

        def fuse(prefix: str, inputs: int, parts: dict[str, int], biased: bool = False) -> Matrix:
            weights = [read(f"{prefix}{name}.weight", (n, inputs)) for name, n in parts.items()]
            biases = [read(f"{prefix}{name}.bias", (n,)) for name, n in parts.items() if biased]
            return kernels.pack(weights, torch.cat(biases) if biased else None, int8)

        def layer(prefix: str) -> Layer:
            heads = f"{prefix}self_attn.q_norm", f"{prefix}self_attn.k_norm"
            return Layer(
                norm(f"{prefix}input_layernorm"),
                norm(f"{prefix}post_attention_layernorm"),
                norm(*heads, size=shape.head_size) if shape.head_norms else None,
                **{
                    name: fuse(prefix, inputs, parts, name in shape.biased)
                    for name, (inputs, parts) in _projections(shape).items()
                },
            )

        self._layers = [layer(f"model.layers.{index}.") for index in range(shape.layers)]
        self._norm = norm("model.norm")
        self._embedding = self._head = fuse(
            "model.", shape.width, {"embed_tokens": shape.vocabulary}
        )
        if not shape.tied:
            self._head = fuse("", shape.width, {"lm_head": shape.vocabulary})
        self._frequencies = shape.frequencies.to(kernels.device)

        self._block_shape = shape.layers, 2, shape.kv_heads, BLOCK_TOKENS, shape.head_size
        parts = [part for layer in self._layers for part in layer if part is not None]
        parts += [self._norm, self._head] + ([] if shape.tied else [self._embedding])
        self.footprint = Footprint(
            weight_bytes=sum(part.nbytes for part in parts),
            block_bytes=math.prod(self._block_shape) * kernels.dtype.itemsize,
            vocabulary=shape.vocabulary,
            context=shape.context,
        )

    def view_cache(self, memory: Tensor) -> Array:
        """A KV pool over `memory`, which is bytes for a whole number of blocks."""
        blocks = len(memory) // self.footprint.block_bytes
        return self.kernels.adopt(memory.view(self.kernels.dtype).view(blocks, *self._block_shape))

    def forward(self, batch: Batch, cache: Array) -> Tensor:
        """Write the rows' KV, and return their final hidden states [rows, width]."""
        kernels, eps = self.kernels, self.shape.eps
        angles = batch.positions[:, None] * self._frequencies
        rotation = torch.stack([angles.cos(), angles.sin()], 1)
        if self.shape.rope_scale != 1:
            rotation *= self.shape.rope_scale
        rotation = kernels.adopt(rotation)
        batch = Batch._make([*map(kernels.adopt, batch[:-1]), batch.longest])

        residual, update = kernels.embed(self._embedding, batch.tokens), None
        for index, layer in enumerate(self._layers):
            x = kernels.add_rms_norm(residual, update, layer.attention_norm, eps)
            x = kernels.linear(x, layer.qkv)
            x = kernels.rope_store(x, rotation, layer.head_norms, eps, cache, index, batch)
            update = kernels.linear(kernels.attention(x, cache, index, batch), layer.out)
            x = kernels.add_rms_norm(residual, update, layer.mlp_norm, eps)
            update = kernels.linear(kernels.gated(kernels.linear(x, layer.gate_up)), layer.down)
        return kernels.release(kernels.add_rms_norm(residual, update, self._norm, eps))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.release(self.kernels.linear(self.kernels.adopt(hidden), self._head))
