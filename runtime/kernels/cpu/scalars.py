"""These scalar helpers are written so that LLVM vectorises the loops around them."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from runtime.kernels.cpu.instructions import call
from runtime.kernels.cpu.jit import kernel

_F32 = np.float32
ROUND = _F32(1.5 * 2**23)  # adding this leaves the nearest integer in the low bits


def widen(value: Any) -> Any:
    """Return a stored value as fp32, in numba code only. bf16 is stored as int16."""


def narrow(value: Any, like: np.ndarray) -> Any:
    """Round an fp32 value to nearest even, as `like` stores it, in numba code only."""


@overload(widen, strict=False)
def _widen(value: Any) -> Any:
    if value == types.int16:
        return lambda value: np.int32(value << 16).view(np.float32)
    return lambda value: np.float32(value)


@overload(narrow, strict=False)
def _narrow(value: Any, like: Any) -> Any:
    if like.dtype == types.int16:
        return lambda value, like: to_bf16(value)
    return lambda value, like: value


@intrinsic
def _fma(_: Any, first: Any, second: Any, third: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call(builder, "llvm.fma.f32", values[0].type, *values)

    return types.float32(*[types.float32] * 3), generate


@kernel(inline="always")
def to_bf16(value: Any) -> Any:
    bits = np.float32(value).view(np.int32)
    return np.int16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0)


@kernel(inline="always")
def exp(x: Any) -> Any:
    """Return e**x in fp32, to about one part in 10**7. NaN stays NaN, and below e**-87 it is 0."""
    clamped = _F32(88) if x > _F32(88) else x
    shifted = _fma(clamped, 1.4426950408889634, ROUND)
    whole = shifted - ROUND
    rest = _fma(whole, 2.12194440e-4, _fma(whole, -0.693359375, clamped))
    series = _fma(_fma(_fma(1 / 5040, rest, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = _fma(_fma(_fma(_fma(series, rest, 1 / 6), rest, 1 / 2), rest, 1), rest, 1)
    power = np.int32((_F32(shifted).view(np.int32) + 127) << 23).view(np.float32)
    return _F32(0) if x < _F32(-87) else series * power


@kernel(inline="always")
def log(x: Any) -> Any:
    """Return the natural logarithm of a positive, normal fp32 value, to one part in 10**6."""
    bits = _F32(x).view(np.int32)
    power = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # which leaves a factor within 2**±0.5
    near_one = np.int32(bits - np.int32(power << 23)).view(np.float32)
    ratio = (near_one - _F32(1)) / (near_one + _F32(1))
    square = ratio * ratio
    series = _fma(_fma(_fma(2 / 7, square, 2 / 5), square, 2 / 3), square, 2)
    return _fma(_F32(power), 0.6931471805599453, series * ratio)


# Reordering lets these vectorise. The order then depends on the length alone, never on the batch.
@kernel(fastmath={"reassoc"})
def total(values: np.ndarray) -> Any:
    result = _F32(0)
    for index in range(len(values)):
        result += values[index]
    return result


@kernel(fastmath={"reassoc"})
def inverse_rms(values: np.ndarray, eps: float) -> Any:
    result = _F32(0)
    for index in range(len(values)):
        result += values[index] * values[index]
    return _F32(1 / np.sqrt(result / len(values) + eps))


@kernel()
def largest(values: np.ndarray) -> Any:
    """Return the maximum. It is found among the bit patterns, because integer maxima vectorise."""
    bits = values.view(np.int32)
    best = np.int32(-(2**31))
    for index in range(len(bits)):
        best = max(best, np.int32(bits[index] ^ (bits[index] >> 31 & 0x7FFFFFFF)))
    return np.int32(best ^ (best >> 31 & 0x7FFFFFFF)).view(np.float32)
