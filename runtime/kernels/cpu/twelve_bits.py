"""This module stores a panel of bf16 weights in little over 12 bits each, and loses nothing.

A weight's high byte holds its sign and the top seven bits of its exponent. In a trained model,
nearly all weights of a panel have one of eight consecutive values there. So a 4-bit code stands for
the high byte: the sign, and the distance from the panel's base value. A line with any other weight
is kept whole, and so no panel is much larger than its bf16 weights.

A line is 32 columns of two weights each. In 16-bit units, a panel consists of:

- The base, the length of this header, and the numbers of the whole lines, padded with 0xFFFF.
- Each line in turn. In a short line, unit i has the low bytes of weights i and i + 32, for i below
  32. Unit 32 + i has the codes of weights i + 32, i + 48, i and i + 16, from its lowest bits up.
"""

from typing import Any

import numpy as np

from runtime.kernels.cpu.instructions import SHORT_LINE, WHOLE_LINE
from runtime.kernels.cpu.jit import kernel

_U16 = np.uint16
_VALUES = 8
_EACH_UNIT = 0x0001_0001_0001_0001
_HEADER_STEP = 16  # which keeps the lines aligned to 32 bytes


@kernel()
def plan(weights: np.ndarray, first: int, whole: np.ndarray) -> tuple[int, int]:
    """Choose the base that leaves the fewest whole lines, and mark those in `whole`.

    The panel is the rows of `weights` from column `first` on. Return the base and the panel's size.
    """
    lines = len(whole)
    lowest, highest = np.full(2 * lines, 0x7FFF, _U16), np.zeros(2 * lines, _U16)
    for row in range(len(weights)):
        part = weights[row, first : first + 2 * lines]
        for index in range(len(part)):
            size = _U16(part[index] & 0x7FFF)
            lowest[index], highest[index] = min(lowest[index], size), max(highest[index], size)
    changes = np.zeros(129, np.int64)  # in the number of lines that suit each base
    for line in range(lines):
        low = lowest[line] = min(lowest[2 * line], lowest[2 * line + 1]) >> 8
        high = highest[line] = max(highest[2 * line], highest[2 * line + 1]) >> 8
        if high < low + _VALUES:
            changes[max(high - _VALUES + 1, 0)] += 1
            changes[low + 1] -= 1
    base = suited = most = 0
    for value in range(128 - _VALUES + 1):
        suited += changes[value]
        if suited > most:
            base, most = value, suited
    for line in range(lines):
        whole[line] = lowest[line] < base or highest[line] >= base + _VALUES
    return base, _header(lines - most) + most * SHORT_LINE + (lines - most) * WHOLE_LINE


@kernel(inline="always")
def _header(whole_lines: int) -> int:
    return -(-(3 + whole_lines) // _HEADER_STEP) * _HEADER_STEP


@kernel(inline="always")
def _codes(weights: Any, base: int) -> Any:
    """Return the codes of the four weights in a 64-bit word, each in the low bits of its unit."""
    high_bytes = weights >> 8 & 255 * _EACH_UNIT
    return (
        high_bytes + (256 - base) * _EACH_UNIT
    ) & 7 * _EACH_UNIT | high_bytes >> 4 & 8 * _EACH_UNIT


@kernel()
def encode(lines: np.ndarray, base: int, whole: np.ndarray, out: np.ndarray) -> None:
    """Write `lines` [lines, 16], with four weights in each int64, to `out` as `plan` chose."""
    at, listed, low_bytes = _header(whole.sum()), 2, 255 * _EACH_UNIT
    out[:at] = 0xFFFF
    out[0], out[1] = base, at
    words = out.view(np.int64)
    for line in range(len(lines)):
        first = np.uint64(at // 4)
        if whole[line]:
            out[listed], listed, at = line, listed + 1, at + WHOLE_LINE
            for i in range(16):
                words[first + np.uint64(i)] = lines[line, i]
            continue
        at += SHORT_LINE
        for i in range(8):
            low = lines[line, i] & low_bytes | (lines[line, i + 8] & low_bytes) << 8
            words[first + np.uint64(i)] = low
        for i in range(4):
            words[first + np.uint64(8 + i)] = (
                _codes(lines[line, i + 8], base)
                | _codes(lines[line, i + 12], base) << 4
                | _codes(lines[line, i], base) << 8
                | _codes(lines[line, i + 4], base) << 12
            )


@kernel()
def decode_column(panel: np.ndarray, column: int, out: np.ndarray) -> None:
    """Write one column's weights to `out`, as fp32."""
    base, at, listed = np.int64(panel[0]), np.int64(panel[1]), 2
    for index in range(len(out)):
        i, whole = 2 * column + index % 2, panel[listed] == index // 2
        if whole:
            bits = np.int64(panel[at + i])
        else:
            code = np.int64(panel[at + 32 + i % 16]) >> 4 * (i // 16 ^ 2)
            low = np.int64(panel[at + i % 32]) >> 8 * (i // 32) & 255
            bits = (code & 8) << 12 | base + (code & 7) << 8 | low
        out[index] = np.uint32(bits << 16).view(np.float32)
        if index % 2:
            at, listed = at + (WHOLE_LINE if whole else SHORT_LINE), listed + whole
