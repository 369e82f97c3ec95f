"""A model's tensors come from one of these sources."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.errors import UserError
from runtime.models.checkpoint import Checkpoint

# Given a tensor's name, the shape that the config implies, and the part of it that is wanted.
TensorReader = Callable[[str, tuple[int, ...], tuple[slice, ...]], Tensor]
WeightSource = Callable[[Checkpoint, torch.device], TensorReader]


def stored_weights(checkpoint: Checkpoint, device: torch.device) -> TensorReader:
    file_of: dict[str, Path] = {}
    for path in checkpoint.weight_files:
        try:
            with safe_open(path, "pt") as file:
                file_of |= dict.fromkeys(file.keys(), path)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); fetch it again.") from error

    def read(name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if name not in file_of:
            raise UserError(f"{checkpoint.name} lacks the tensor {name}.")
        # Opened for each tensor, so that pages already packed do not stay mapped.
        with safe_open(file_of[name], "pt") as file:
            stored = file.get_slice(name)
            if (found := tuple(stored.get_shape())) != shape:
                raise UserError(
                    f"{checkpoint.name}: {name} is {found}, but config.json says {shape}."
                )
            return stored[part].contiguous().to(device)

    return read


def random_weights(checkpoint: Checkpoint, device: torch.device) -> TensorReader:
    """Return a reader of random tensors, to time a model's shape without its weights."""
    generator = torch.Generator(device).manual_seed(0)

    def read(name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        tensor = torch.empty(shape, device=device, dtype=torch.bfloat16)[part].contiguous()
        return tensor.fill_(1) if "norm" in name else tensor.normal_(0, 0.02, generator=generator)

    return read
