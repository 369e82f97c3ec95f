"""This module sizes each kernel's tiles for the card and for the rows of a pass."""

from typing import NamedTuple, Self

import torch
from triton import next_power_of_2


class Card(NamedTuple):
    multiprocessors: int = 132
    hopper: bool = False

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls()
        card = torch.cuda.get_device_properties(device)
        return cls(card.multi_processor_count, card.major == 9)


class LinearTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swap: bool
    ahead: int


class AttentionTile(NamedTuple):
    lanes: int
    keys: int
    warps: int
    stages: int
    programs: int


def for_linear(
    card: Card, rows: int, outputs: int, inputs: int, itemsize: int
) -> LinearTile | None:
    if rows > 16 or itemsize != 2 or inputs % 8:
        return None
    return LinearTile(16, 32, 256, 4, 4, False, 8 << 20)


def for_attention(card: Card, rows: float, group: int, key_bytes: int) -> AttentionTile:
    lanes = max(
        min(next_power_of_2(int(rows * group)), 128 if rows > 256 else 64),
        next_power_of_2(group),
        16,
    )
    if key_bytes > 256:
        return AttentionTile(min(lanes, max(64, next_power_of_2(group))), 32, 4, 2, 264)
    return AttentionTile(lanes, 64, 8 if lanes == 128 else 4, 3, 264)
