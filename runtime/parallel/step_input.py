"""The other ranks are told only this about a step. They hold no request, and sample nothing."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from runtime.kernels.interface import Batch

Flat = dict[str, np.ndarray | int]


class Pool(NamedTuple):
    """A KV pool is the start of an arena. Each rank keeps its own heads in one like it."""

    arena: int  # its number
    arena_bytes: int
    size: int


@dataclass
class StepInput:
    batch: Batch  # with the draft's tokens, and the masks that make them a tree
    sampled: list[Tensor]  # the rows to take logits of, in the chunks that the driver verifies
    moves: Tensor  # [2, count]: from and to, the slots of leaves that the last step accepted
    pool: Pool
    arenas: list[int]  # that are still in use

    def flatten(self) -> Flat:
        tensors = {f"batch.{name}": value for name, value in self.batch._asdict().items()}
        tensors |= {f"sampled.{index}": rows for index, rows in enumerate(self.sampled)}
        tensors |= {"moves": self.moves, "arenas": torch.tensor(self.arenas)}
        flat = {n: v.cpu().numpy() if isinstance(v, Tensor) else v for n, v in tensors.items()}
        return flat | {"chunks": len(self.sampled), **self.pool._asdict()}

    @classmethod
    def rebuild(cls, flat: Flat, device: torch.device) -> Self:
        def get(name: str) -> Any:
            value = flat[name]
            return torch.from_numpy(value).to(device) if isinstance(value, np.ndarray) else value

        return cls(
            Batch._make(get(f"batch.{name}") for name in Batch._fields),
            [get(f"sampled.{index}") for index in range(flat["chunks"])],
            get("moves"),
            Pool._make(map(get, Pool._fields)),
            get("arenas").tolist(),
        )
