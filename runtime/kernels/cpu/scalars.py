"""These scalar helpers are written so that LLVM vectorises the loops around them."""

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

_F32 = np.float32
_ROUND = _F32(1.5 * 2**23)  # adding this leaves the nearest integer in the low bits


def only_prange() -> dict[str, bool]:
    """Return numba's `parallel` options, under which only the marked loop starts threads."""
    others = (
        "comprehension",
        "reduction",
        "inplace_binop",
        "setitem",
        "numpy",
        "stencil",
        "fusion",
    )
    return dict.fromkeys(others, False)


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
    def to_bf16(value: Any, like: Any) -> Any:
        bits = np.float32(value).view(np.int32)
        return np.int16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0)

    return to_bf16 if like.dtype == types.int16 else lambda value, like: value


@njit(cache=True, inline="always")
def exp(x: Any) -> Any:
    """Return e**x in fp32, to about one part in 10**7. NaN stays NaN, and below e**-87 it is 0."""
    clamped = _F32(88) if x > _F32(88) else x
    shifted = _F32(clamped * _F32(1.4426950408889634) + _ROUND)
    whole = shifted - _ROUND
    rest = clamped - whole * _F32(0.693359375) + whole * _F32(2.12194440e-4)
    series = _F32(1 / 5040) * rest + _F32(1 / 720)
    series = (series * rest + _F32(1 / 120)) * rest + _F32(1 / 24)
    series = (series * rest + _F32(1 / 6)) * rest + _F32(1 / 2)
    series = (series * rest + _F32(1)) * rest + _F32(1)
    power = np.int32((_F32(shifted).view(np.int32) + 127) << 23).view(np.float32)
    return _F32(0) if x < _F32(-87) else series * power


# Reordering lets these vectorise. The order then depends on the length alone, never on the batch.
@njit(cache=True, nogil=True, fastmath={"reassoc"})
def total(values: np.ndarray) -> Any:
    result = _F32(0)
    for index in range(len(values)):
        result += values[index]
    return result


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def inverse_rms(values: np.ndarray, eps: float) -> Any:
    result = _F32(0)
    for index in range(len(values)):
        result += values[index] * values[index]
    return _F32(1 / np.sqrt(result / len(values) + eps))


@njit(cache=True, nogil=True)
def largest(values: np.ndarray) -> Any:
    """Return the maximum. It is found among the bit patterns, because integer maxima vectorise."""
    bits = values.view(np.int32)
    best = np.int32(-(2**31))
    for index in range(len(bits)):
        best = max(best, np.int32(bits[index] ^ (bits[index] >> 31 & 0x7FFFFFFF)))
    return np.int32(best ^ (best >> 31 & 0x7FFFFFFF)).view(np.float32)
