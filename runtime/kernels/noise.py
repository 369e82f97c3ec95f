"""Sampling noise is a pure function of seed, position and token.

The CPU and Triton kernels repeat this hash bit for bit, so a seed means the same on every device.
Nothing here touches torch's random state.
"""

import torch
from torch import Tensor

# Multipliers of a 32-bit mixer with low bias, from Chris Wellons' hash prospector.
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
TOKEN_OFFSET = 0x1E3779B9
ALMOST_ONE = 1 - 2.0**-24
# Added to a residual, as a share of the target's own distribution, so that it is never empty.
RESIDUAL_FLOOR = 1e-12

_MASK = 0xFFFFFFFF


def mix(value: Tensor) -> Tensor:
    """Scramble 32-bit values held in int64."""
    value = (value ^ (value >> 16)) * MULTIPLIERS[0] & _MASK
    value = (value ^ (value >> 15)) * MULTIPLIERS[1] & _MASK
    return value ^ (value >> 15)


def uniform(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    """Return [rows, width] values in (0, 1), from int64 `seeds` below 2**32."""
    keys = mix(seeds ^ mix(positions.long()))
    tokens = mix(torch.arange(width, device=seeds.device) + TOKEN_OFFSET)
    return ((mix(keys[:, None] ^ tokens).float() + 0.5) * 2.0**-32).clamp(max=ALMOST_ONE)


def gumbel(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    # The winning tail comes from uniforms near 0, where fp32 is finest.
    return -torch.log(-torch.log1p(-uniform(seeds, positions, width)))


def fork(seeds: Tensor, lengths: Tensor, stream: int) -> Tensor:
    """Return seeds for noise that is independent of the target's, and of every other step's.

    Block verification looks at draft tokens past the one it stops at, so a later step that drew the
    same noise for those positions would be biased. That is why the seeds depend on the length at
    the step's start.
    """
    return mix(seeds ^ mix(lengths.long() * 4 + stream + TOKEN_OFFSET))
