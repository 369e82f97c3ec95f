"""Each device's kernels are imported only when chosen, so a CPU install never needs Triton."""

import torch

from runtime.kernels.interface import Kernels
from runtime.kernels.reference import ReferenceKernels
from runtime.limits import BLOCK_TOKENS


def choose_kernels(device: torch.device, dtype: torch.dtype, head_size: int, fast: bool) -> Kernels:
    if fast and device.type == "cuda":
        from runtime.kernels.cuda import TritonKernels

        return TritonKernels(device, dtype)
    if fast and head_size % BLOCK_TOKENS == 0:
        from runtime.kernels.cpu import CpuKernels

        return CpuKernels(dtype)
    return ReferenceKernels(device, dtype)
