"""This module picks the default memory budget, and allocates the arena for both KV pools."""

from mmap import PAGESIZE

import numpy as np
import psutil
import torch
from torch import Tensor

from runtime.config import EngineConfig
from runtime.errors import BudgetError
from runtime.execution.profiling import run_largest_step
from runtime.models.transformer import Transformer
from runtime.units import round_size

CPU_MEMORY = 3 * 2**30
_MIB = 2**20
# Graphs keep a pool of scratch beside the eager steps' own, and the driver needs room for them.
_ACTIVATION_COPIES = 3
_CARD_MARGIN = 0.04


def default_memory(config: EngineConfig, target: Transformer, draft: Transformer | None) -> int:
    """Return the default budget. On a GPU, it is what the largest step leaves free."""
    device = target.kernels.device
    if device.type != "cuda":
        return CPU_MEMORY
    peak = largest_step_bytes(config, target)
    torch.cuda.empty_cache()
    free, whole = torch.cuda.mem_get_info(device)
    spare = free - _ACTIVATION_COPIES * peak - int(_CARD_MARGIN * whole)
    if spare < _MIB:
        raise BudgetError("The weights leave no room on the card for KV. Lower `prefill_chunk`.")
    return (spare + (draft.footprint.weight_bytes if draft else 0)) // _MIB * _MIB


def largest_step_bytes(config: EngineConfig, target: Transformer) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_largest_step(config, target)
    return torch.cuda.max_memory_allocated() - before


def allocate(size: int, device: torch.device) -> Tensor:
    """Return uninitialized memory, so that the CPU maps its pages only as blocks are used."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.empty(size, dtype=torch.uint8, device=device)
    if size > (whole := psutil.virtual_memory().total):
        raise BudgetError(f"`memory` exceeds this machine's {round_size(whole)}; lower it.")
    memory = np.empty(size + PAGESIZE, np.uint8)  # numpy asks for huge pages, and torch does not.
    return torch.from_numpy(memory[-memory.ctypes.data % PAGESIZE :][:size])
