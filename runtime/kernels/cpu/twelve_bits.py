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
def _code(weight: Any, base: Any) -> Any:
    return _U16(_U16(_U16(weight >> 8) - base) & 7 | _U16(weight >> 12) & 8)


@kernel()
def encode(lines: np.ndarray, base: int, whole: np.ndarray, out: np.ndarray) -> None:
    """Write `lines` [lines, 64] to `out`, as `plan` chose."""
    at, listed, offset = _header(whole.sum()), 2, _U16(base)
    out[:at] = 0xFFFF
    out[0], out[1] = base, at
    short = np.empty((len(lines), SHORT_LINE), _U16)
    for line in range(len(lines)):
        for i in range(32):
            short[line, i] = lines[line, i] & 255 | lines[line, i + 32] << 8
        for i in range(16):
            short[line, 32 + i] = (
                _code(lines[line, i + 32], offset)
                | _code(lines[line, i + 48], offset) << 4
                | _code(lines[line, i], offset) << 8
                | _code(lines[line, i + 16], offset) << 12
            )
    for line in range(len(lines)):
        rest = out[at:]
        if whole[line]:
            out[listed], listed, at = line, listed + 1, at + WHOLE_LINE
            for i in range(WHOLE_LINE):
                rest[i] = lines[line, i]
        else:
            at += SHORT_LINE
            for i in range(SHORT_LINE):
                rest[i] = short[line, i]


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
