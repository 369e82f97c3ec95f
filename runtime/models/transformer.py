"""The decoder is written once, over the kernels of any device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.budget import Footprint
from runtime.kernels.interface import Array, Batch, Kernels, Matrix
from runtime.limits import BLOCK_TOKENS
from runtime.models.architecture import Architecture, Partition
from runtime.models.weights import TensorReader

_WHOLE = Partition()


class Layer(NamedTuple):
    attention_norm: Array
    mlp_norm: Array
    head_norms: Array | None
    qkv: Matrix
    out: Matrix
    gate_up: Matrix
    down: Matrix


class _Axis(NamedTuple):
    size: int
    held: slice = slice(None)


def _projections(
    shape: Architecture, partition: Partition
) -> dict[str, tuple[_Axis, dict[str, _Axis]]]:
    """Return each fused projection's inputs, and the stored tensors that it stacks."""
    queries, keys = (
        _Axis(heads * shape.head_size, partition.of(heads, shape.head_size))
        for heads in (shape.heads, shape.kv_heads)
    )
    width, mlp = _Axis(shape.width), _Axis(shape.mlp_width, partition.of(shape.mlp_width))
    attention = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return {
        "qkv": (width, attention),
        "out": (queries, {"self_attn.o_proj": width}),
        "gate_up": (width, dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), mlp)),
        "down": (mlp, {"mlp.down_proj": width}),
    }


def run_layers(
    kernels: Kernels,
    layers: Sequence[Layer],
    residual: Array,
    rotation: Array,
    cache: Array,
    batch: Batch,
    norm: Array,
    eps: float,
    wanted: Array,
    sum_ranks: Callable[[Array], Array] | None,
) -> Array:
    """Take embeddings to final hidden states. The CPU compiles this very function.

    If `wanted` lists any rows, only theirs are returned.
    """
    x = kernels.add_rms_norm(residual, None, layers[0].attention_norm, eps)
    for index, layer in enumerate(layers):
        last = index + 1 == len(layers)
        x = kernels.linear(x, layer.qkv)
        queries = kernels.rope_store(x, rotation, layer.head_norms, eps, cache, index, batch)
        x = kernels.attention(queries, cache, index, batch)
        if last and len(wanted):  # All that the other rows leave behind is their KV.
            x, residual = kernels.keep_rows(x, wanted), kernels.keep_rows(residual, wanted)
        x = kernels.linear(x, layer.out)
        x = x if sum_ranks is None else sum_ranks(x)
        x = kernels.add_rms_norm(residual, x, layer.mlp_norm, eps)
        x = kernels.linear(kernels.gated(kernels.linear(x, layer.gate_up)), layer.down)
        x = x if sum_ranks is None else sum_ranks(x)
        x = kernels.add_rms_norm(
            residual, x, norm if last else layers[index + 1].attention_norm, eps
        )
    return x


class Transformer:
    _sum_ranks: Any = None

    def __init__(
        self,
        shape: Architecture,
        kernels: Kernels,
        read: TensorReader,
        int8: bool = False,
        partition: Partition = _WHOLE,
    ) -> None:
        self.shape, self.kernels = shape, kernels
        # Where the ranks' outputs are summed, only the first adds the bias.
        biased = shape.biased - ({"out", "down"} if partition.rank else set())

        def held(name: str, *axes: _Axis) -> Tensor:
            return read(name, *zip(*axes, strict=True))

        def norm(*names: str, size: int = shape.width) -> Array:
            stacked = torch.stack([held(f"{name}.weight", _Axis(size)) for name in names])
            return kernels.adopt(stacked.squeeze(0).to(kernels.compute_dtype))

        def fuse(prefix: str, inputs: _Axis, parts: dict[str, _Axis], bias: bool = False) -> Matrix:
            weights = [held(f"{prefix}{name}.weight", n, inputs) for name, n in parts.items()]
            biases = [held(f"{prefix}{name}.bias", n) for name, n in parts.items() if bias]
            return kernels.pack(weights, torch.cat(biases) if bias else None, int8)

        def layer(prefix: str) -> Layer:
            heads = f"{prefix}self_attn.q_norm", f"{prefix}self_attn.k_norm"
            return Layer(
                norm(f"{prefix}input_layernorm"),
                norm(f"{prefix}post_attention_layernorm"),
                norm(*heads, size=shape.head_size) if shape.head_norms else None,
                **{
                    name: fuse(prefix, inputs, parts, name in biased)
                    for name, (inputs, parts) in _projections(shape, partition).items()
                },
            )

        self._layers = [layer(f"model.layers.{index}.") for index in range(shape.layers)]
        self._norm = norm("model.norm")
        self._run_layers = self._bind_layers()
        width, tokens = _Axis(shape.width), _Axis(shape.vocabulary, partition.of(shape.vocabulary))
        self._embedding = self._head = fuse("model.", width, {"embed_tokens": tokens})
        if not shape.tied:
            self._head = fuse("", width, {"lm_head": tokens})
        self._frequencies = shape.frequencies.to(kernels.device)

        kv_heads = -(-shape.kv_heads // partition.ranks)
        self._block_shape = shape.layers, 2, kv_heads, BLOCK_TOKENS, shape.head_size
        parts = [part for layer in self._layers for part in layer if part is not None]
        parts += [self._norm, self._head] + ([] if shape.tied else [self._embedding])
        self.footprint = Footprint(
            weight_bytes=sum(part.nbytes for part in parts),
            block_bytes=math.prod(self._block_shape) * kernels.dtype.itemsize,
            vocabulary=shape.vocabulary,
            context=shape.context,
        )

    def view_cache(self, memory: Tensor) -> Array:
        """Return a KV pool over `memory`, which holds the bytes of a whole number of blocks."""
        blocks = len(memory) // self.footprint.block_bytes
        return self.kernels.adopt(memory.view(self.kernels.dtype).view(blocks, *self._block_shape))

    def warm_up(self) -> None:
        """Run one row, so that no request has to wait for the pass to be compiled."""
        zero = torch.zeros(1, dtype=torch.int32, device=self.kernels.device)
        starts, memory = (
            torch.cat([zero, zero + 1]),
            zero.new_zeros(self.footprint.block_bytes // 4),
        )
        batch = Batch(zero, zero, zero, starts, zero + 1, zero[None], zero.long(), 1)
        self.forward(batch, self.view_cache(memory.view(torch.uint8)))

    def move(self, cache: Array, sources: Tensor, destinations: Tensor) -> None:
        self.kernels.move(cache, sources, destinations)

    def forward(
        self,
        batch: Batch,
        cache: Array,
        sampled: Callable[[], list[Tensor]] = list,
        only_sampled: bool = False,
    ) -> Tensor:
        """Write the rows' KV, and return their final hidden states [rows, width]. `sampled` gives
        the rows of each call to `logits` that will follow, which other ranks must be told.
        With `only_sampled`, the hidden states of the other rows may mean nothing."""
        kernels, eps = self.kernels, self.shape.eps
        angles = batch.positions[:, None] * self._frequencies
        rotation = torch.stack([angles.cos(), angles.sin()], 1)
        if self.shape.rope_scale != 1:
            rotation *= self.shape.rope_scale
        rotation = kernels.adopt(rotation)
        batch = Batch._make([*map(kernels.adopt, batch[:-1]), batch.longest])

        wanted = angles.new_zeros(0, dtype=torch.int64)
        if only_sampled:
            wanted = torch.cat([wanted.new_zeros(1), *sampled()]).unique()  # never none at all
        inputs = self._embed(batch.tokens), rotation, cache, batch, self._norm, eps
        hidden = kernels.release(self._run_layers(*inputs, kernels.adopt(wanted), self._sum_ranks))
        if not only_sampled:
            return hidden
        return hidden.new_zeros(len(angles), self.shape.width).index_copy_(0, wanted, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.release(self.kernels.linear(self.kernels.adopt(hidden), self._head))

    def _embed(self, tokens: Array) -> Array:
        return self.kernels.embed(self._embedding, tokens)

    def _bind_layers(self) -> Callable[..., Array]:
        return self.kernels.bind(run_layers, self._layers)
