"""This module reads a model's shape from its config, and refuses what the runtime cannot run."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from runtime.errors import UserError
from runtime.models.checkpoint import Checkpoint

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# `dynamic` changes nothing within the stated context, which we never pass.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def require_supported(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    partial = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    head = (config.get("architectures") or ["ForCausalLM"])[0]
    stated = {
        "model type": (config.get("model_type"), FAMILIES),
        "architecture": (head, (head,) if head.endswith("ForCausalLM") else ("causal LMs",)),
        "activation": (config.get("hidden_act", "silu"), ("silu", "swish")),
        "RoPE scaling": (rope.get("rope_type", rope.get("type", "default")), ROPE_TYPES),
        "partial rotary factor": (partial, (1,)),
        "quantization": (
            (config.get("quantization_config") or {"quant_method": "none"}).get("quant_method"),
            ("none",),
        ),
    }
    for what, (value, supported) in stated.items():
        if value not in supported:
            raise UserError(
                f"{checkpoint.name} has the {what} `{value}`, which the built-in runtime does not "
                f"support. It supports: {', '.join(map(str, supported))}."
            )


class Partition(NamedTuple):
    """A partition is one rank's part of a model."""

    rank: int = 0
    ranks: int = 1

    def of(self, count: int, size: int = 1) -> slice:
        """Return this rank's slice of `count` things of `size` each.

        Parts are equal, so the last may overlap another. With more ranks than things, neighbours
        hold the same one.
        """
        each = -(-count // self.ranks)
        first = (
            self.rank * count // self.ranks if each == 1 else min(self.rank * each, count - each)
        )
        return slice(first * size, (first + each) * size)


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    eps: float
    tied: bool
    head_norms: bool
    biased: frozenset[str]  # the projections that have a bias
    dtype: torch.dtype
    frequencies: Tensor  # [head_size / 2], for RoPE
    rope_scale: float

    @property
    def parameters(self) -> int:
        """This count leaves out the norms and biases."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        tables = self.vocabulary * (1 if self.tied else 2)
        return self.width * (self.layers * (attention + 3 * self.mlp_width) + tables)

    def splits_over(self, ranks: int) -> bool:
        whole = not (self.heads % ranks or self.mlp_width % ranks)
        return whole and not (self.kv_heads % ranks and ranks % self.kv_heads)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        require_supported(checkpoint)
        config: Any = AutoConfig.from_pretrained(checkpoint.folder)
        family = config.model_type
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, rope_scale = 1 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, rope_scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        context = config.max_position_embeddings
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            context = max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
        # Within its window, sliding attention is full attention.
        if family == "mistral" or "sliding_attention" in (
            getattr(config, "layer_types", None) or ()
        ):
            context = min(context, config.sliding_window or context)
        biased = {"qkv"} if family == "qwen2" else set()
        if family in ("llama", "qwen3") and config.attention_bias:
            biased |= {"qkv", "out"}
        if family == "llama" and config.mlp_bias:
            biased |= {"gate_up", "down"}
        return cls(
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            mlp_width=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=size,
            vocabulary=config.vocab_size,
            context=context,
            eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            head_norms=family == "qwen3",
            biased=frozenset(biased),
            dtype=config.dtype or torch.float32,
            frequencies=frequencies,
            rope_scale=rope_scale,
        )
