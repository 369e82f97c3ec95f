"""These rules decide how many draft tokens are accepted. Each keeps the target's distribution.

Tensors are [entries, k + 1]. Column j belongs to draft token j. An entry's column `k[entry]` is its
bonus token, and the columns after that mean nothing.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _columns(grid: Tensor) -> Tensor:
    return torch.arange(grid.shape[1], device=grid.device)


def leading_run(keeps: Tensor, k: Tensor) -> Tensor:
    """Return how many draft tokens precede the first that is not kept."""
    return (keeps & (_columns(keeps) < k[:, None])).cumprod(1).sum(1)


def ratio_test(log_ratios: Tensor, uniforms: Tensor, k: Tensor) -> Tensor:
    """Keep each token with probability min(1, target / draft) (Leviathan et al., 2211.17192)."""
    return leading_run(uniforms.log() < log_ratios, k)


def block_log_weights(log_ratios: Tensor) -> Tensor:
    """Return log w, where w[0] = 1 and w[j + 1] = min(1, w[j] * target / draft)."""
    running = functional.pad(log_ratios[:, :-1], (1, 0)).cumsum(1)
    return running - running.cummax(1).values


def block_test(log_weights: Tensor, residual_mass: Tensor, uniforms: Tensor, k: Tensor) -> Tensor:
    """Keep the longest prefix that passes, whatever shorter ones did (Sun et al., 2403.10444)."""
    passes = uniforms * (residual_mass + (1 - log_weights.exp())) <= residual_mass
    columns = _columns(passes)
    return (columns * (passes & (columns <= k[:, None]))).amax(1)
