"""These tiny real checkpoints have random weights, for tests and for benchmarks with no network."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

END = 256
VOCABULARY = 272

_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": END,
}


def save_tokenizer(folder: Path, reverse: bool = False) -> None:
    """Save a tokenizer with one token for each byte, and two for chats."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|start|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)


def toy_config(family: str = "llama", **changes: Any) -> Any:
    return AutoConfig.for_model(family, **(_SHAPE | changes))


def toy_model(family: str = "llama", seed: int = 0, **changes: Any) -> Any:
    """Return a model whose first layer does most of the work, and so makes a fair draft."""
    model = AutoModelForCausalLM.from_config(toy_config(family, **changes)).eval()
    generator = torch.Generator().manual_seed(seed)
    faint = 0.25 / math.sqrt(model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name or "bias" in name:
            weight.data = noise * 0.1 + ("norm" in name)
        elif "embed" in name or "lm_head" in name:
            weight.data = noise * (3 / math.sqrt(weight.shape[1]))
        else:
            later = ".0." not in name and ("o_proj" in name or "down_proj" in name)
            weight.data = noise * ((faint if later else 1) / math.sqrt(weight.shape[1]))
    return model


def first_layer(model: Any) -> Any:
    draft = copy.deepcopy(model)
    del draft.model.layers[1:]
    draft.config.num_hidden_layers = 1
    if getattr(draft.config, "layer_types", None):
        draft.config.layer_types = draft.config.layer_types[:1]
    return draft


def save(model: Any, folder: Path, **options: Any) -> str:
    logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return str(folder)
