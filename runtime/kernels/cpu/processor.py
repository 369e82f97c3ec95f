"""These constants say which instructions the kernels use on the processor that numba compiles for.

numba's own `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` change that processor.
"""

from numba.core.registry import cpu_target

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

X86 = "+sse2" in _FEATURES
AVX512 = "+avx512f" in _FEATURES
INT8_DOT = {"+avx512f", "+avx512vnni"} <= _FEATURES
# Intel's processors are reported to run the bf16 dot product more slowly than fp32 multiply-adds.
# Only AMD's have SSE4a.
BF16_DOT = {"+avx512f", "+avx512bf16", "+avx512vbmi", "+sse4a"} <= _FEATURES

# A tile has as many sums as the vector registers hold, with room left for the weights.
PANEL_COLUMNS = 32 if AVX512 else 16
PANEL_ROWS = 12 if AVX512 else 6
