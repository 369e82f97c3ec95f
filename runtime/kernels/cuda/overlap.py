"""From Hopper on, a kernel may start while the one before it still runs.

CUDA calls this programmatic dependent launch. It hides the gaps between a pass's small kernels.
Every kernel takes `OVERLAP`, and must call `wait_for_inputs` before it reads or writes activations.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):  # type: ignore[no-untyped-def]
    """Let the next kernel start, and wait until all earlier ones have finished."""
    if OVERLAP == 1:
        gdc_launch_dependents()
        gdc_wait()
    if OVERLAP == 2:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses, size):  # type: ignore[no-untyped-def]
    """Start to load `size` bytes from each address into L2. Both must be multiples of 16."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [addresses, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )
