"""This module packs a weight matrix into panels, in the format that suits the processor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from runtime.kernels.cpu import twelve_bits
from runtime.kernels.cpu.arrays import CACHE_LINE, aligned, holds
from runtime.kernels.cpu.instructions import INT8_GROUP
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.processor import BF16_DOT, INT8_DOT, PANEL_COLUMNS
from runtime.kernels.cpu.scalars import widen

# The inputs are cut into sections this deep, so that a section's activations stay in the L2 cache.
SECTION_DEPTH = 2048
_ALLOCATION_BYTES = 2**28
_QUANTIZED_ROWS = 512
_FILL_LINES = 128  # so that the part of a panel being filled stays in the L1 cache


class Panels(NamedTuple):
    """The type of `data` says how the weights are stored.

    float32, int16 (for bf16) and int8 have one weight of each column in a line. uint16 is bf16 in
    12 bits, with two. uint8 is int8 with 128 added, with four.
    """

    data: np.ndarray
    starts: np.ndarray  # [sections, panels + 1]: where each panel lies in `data`
    affine: np.ndarray  # [2, columns]: scales and biases; empty if there are none
    parts: np.ndarray  # the first panel of each stacked matrix, and then the number of panels
    inputs: int
    outputs: int

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.starts.nbytes + self.affine.nbytes


@kernel()
def _transpose(words: np.ndarray, first: int, lines: np.ndarray) -> None:
    """Write the rows of `words`, from word `first` on, as the columns of `lines`."""
    for start in range(0, len(lines), _FILL_LINES):
        for lane in range(PANEL_COLUMNS):
            source, column = words[lane, first + start :], lines[start : start + _FILL_LINES, lane]
            for index in range(len(column)):
                column[index] = source[index]


@kernel(threads=True)
def _fill(data: np.ndarray, starts: np.ndarray, words: np.ndarray, section_lines: int) -> None:
    for panel in prange(len(words)):
        for section in range(len(starts)):
            lines = data[starts[section, panel] : starts[section, np.int64(panel) + 1]]
            _transpose(words[panel], section * section_lines, lines.reshape(-1, PANEL_COLUMNS))


@kernel(threads=True)
def _plan_twelve_bits(weights: np.ndarray, plans: np.ndarray, whole: np.ndarray) -> None:
    for panel in prange(len(weights)):
        for section in range(len(plans)):
            first = section * SECTION_DEPTH
            marks = whole[panel, first // 2 : (first + SECTION_DEPTH) // 2]
            base, size = twelve_bits.plan(weights[panel], first, marks)
            plans[section, panel, 0], plans[section, panel, 1] = base, size


@kernel(threads=True)
def _fill_twelve_bits(
    data: np.ndarray, starts: np.ndarray, pairs: np.ndarray, plans: np.ndarray, whole: np.ndarray
) -> None:
    for panel in prange(len(pairs)):
        for section in range(len(plans)):
            first = section * SECTION_DEPTH // 2
            marks = whole[panel, first : first + SECTION_DEPTH // 2]
            lines = np.empty((len(marks), PANEL_COLUMNS), np.uint32)
            _transpose(pairs[panel], first, lines)
            out = data[starts[section, panel] :]
            twelve_bits.encode(lines.view(np.int64), plans[section, panel, 0], marks, out)


class Allocator:
    """This hands out parts of large arrays, for which numpy asks the system for huge pages.

    Those save a TLB miss every 4 KiB of weights. Memory that is not handed out is never mapped.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def panels(self, sizes: np.ndarray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        """Return the memory for panels of `sizes` [sections, panels], and where each one starts."""
        ends = sizes.cumsum().reshape(sizes.shape)
        starts = self.copy(np.hstack([ends - sizes, ends[:, -1:]]))
        return self._take(ends[-1, -1] * np.dtype(dtype).itemsize).view(dtype), starts

    def copy(self, array: np.ndarray) -> np.ndarray:
        copy = self._take(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[:] = array
        return copy

    def _take(self, size: int) -> np.ndarray:
        if size > len(self._free):
            self._free = aligned.py_func(max(size, _ALLOCATION_BYTES), np.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken


def _each_part(blocks: list[np.ndarray]) -> list[tuple[np.ndarray, slice]]:
    ends = np.cumsum([len(block) for block in blocks])
    return [(block, slice(end - len(block), end)) for block, end in zip(blocks, ends, strict=True)]


def _pack_twelve_bits(blocks: list[np.ndarray], memory: Allocator) -> tuple[np.ndarray, np.ndarray]:
    depth = blocks[0].shape[2]
    sections = -(-depth // SECTION_DEPTH)
    plans = [np.empty((sections, len(block), 2), np.int64) for block in blocks]
    whole = [np.empty((len(block), depth // 2), bool) for block in blocks]
    for block, plan, marks in zip(blocks, plans, whole, strict=True):
        _plan_twelve_bits(block.view(np.uint16), plan, marks)
    data, starts = memory.panels(np.hstack(plans)[:, :, 1], np.uint16)
    for (block, panels), plan, marks in zip(_each_part(blocks), plans, whole, strict=True):
        _fill_twelve_bits(data, starts[:, panels].copy(), block.view(np.uint32), plan, marks)
    return data, starts


def _pack_plain(blocks: list[np.ndarray], memory: Allocator) -> tuple[np.ndarray, np.ndarray]:
    depth, stored = blocks[0].shape[2], blocks[0].dtype.type
    word, each = (np.uint32, 4) if stored is np.uint8 else (stored, 1)
    depths = np.diff([*range(0, depth, SECTION_DEPTH), depth]) * PANEL_COLUMNS
    data, starts = memory.panels(depths[:, None].repeat(sum(map(len, blocks)), 1), stored)
    for block, panels in _each_part(blocks):
        part = starts[:, panels.start : panels.stop + 1] // each
        _fill(data.view(word), part, block.view(word), SECTION_DEPTH // each)
    return data, starts


def _in_panels(parts: list[Tensor], multiple: int) -> list[np.ndarray]:
    """Return the parts as [panels, PANEL_COLUMNS, depth], padded to a depth of that multiple."""
    missing = -parts[0].shape[1] % multiple
    if missing or any(len(part) % PANEL_COLUMNS for part in parts):
        joined = torch.cat(parts)
        parts = [functional.pad(joined, (0, missing, 0, -len(joined) % PANEL_COLUMNS))]
    return [part.contiguous().view(-1, PANEL_COLUMNS, part.shape[1]).numpy() for part in parts]


def pack(
    parts: Sequence[Tensor], bias: Tensor | None, int8: bool, bf16_inputs: bool, memory: Allocator
) -> Panels:
    """Pack weights into panels. Unless `int8`, bf16 stays bf16 and any other type becomes fp32.

    `bf16_inputs` allows a format whose product rounds the activations to bf16.
    """
    outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
    columns = -(-outputs // PANEL_COLUMNS) * PANEL_COLUMNS
    affine = np.zeros((2, columns if int8 or bias is not None else 0), np.float32)
    if bias is not None:
        affine[0], affine[1, :outputs] = 1, bias.float().numpy()
    shorten = False
    if int8:
        # Taken a few rows at a time, the fp32 copies stay in the cache.
        pieces = [piece for part in parts for piece in part.split(_QUANTIZED_ROWS)]
        scales = [(piece.abs().amax(1).float() / 127).clamp(min=1e-30) for piece in pieces]
        affine[0, :outputs] = torch.cat(scales).numpy()
        pairs = zip(pieces, scales, strict=True)
        rounded = [(piece / scale[:, None]).round_().to(torch.int8) for piece, scale in pairs]
        blocks = _in_panels(rounded, INT8_GROUP if INT8_DOT else 1)
        blocks = [block.view(np.uint8) ^ 128 for block in blocks] if INT8_DOT else blocks
    elif any(part.dtype != torch.bfloat16 for part in parts):
        blocks = _in_panels([part.float() for part in parts], 1)
    else:
        shorten = bf16_inputs and BF16_DOT
        blocks = _in_panels([part.view(torch.int16) for part in parts], 2 if shorten else 1)
    data, starts = (_pack_twelve_bits if shorten else _pack_plain)(blocks, memory)
    first_panels = np.cumsum([0, *map(len, blocks)])
    return Panels(data, starts, memory.copy(affine), memory.copy(first_panels), inputs, outputs)


@kernel()
def gather_columns(matrix: Panels, columns: np.ndarray) -> np.ndarray:
    """Return rows of the original weight, so that a packed matrix can also embed."""
    data, starts, affine, _, inputs, _ = matrix
    out = np.empty((len(columns), inputs), np.float32)
    for row, column in enumerate(columns):
        panel, lane = divmod(column, PANEL_COLUMNS)
        scale = affine[0, column] if affine.size else np.float32(1)
        for section in range(len(starts)):
            stored = data[starts[section, panel] :]
            part = out[row, section * SECTION_DEPTH : (section + 1) * SECTION_DEPTH]
            if holds(data, np.uint16):
                twelve_bits.decode_column(stored, lane, part)
            elif holds(data, np.uint8):
                for index in range(len(part)):
                    at = (index // 4 * PANEL_COLUMNS + lane) * 4 + index % 4
                    part[index] = (np.float32(stored[at]) - np.float32(128)) * scale
            else:
                for index in range(len(part)):
                    part[index] = widen(stored[index * PANEL_COLUMNS + lane]) * scale
    return out
