"""This is the product of activations and a matrix that is packed into panels."""

import numpy as np
from numba import prange

from runtime.kernels.cpu.instructions import INT8_GROUP, INT8_GROUP_WORDS
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.panels import SECTION_DEPTH, Panels
from runtime.kernels.cpu.processor import PANEL_COLUMNS, PANEL_ROWS
from runtime.kernels.cpu.scalars import ROUND, aligned, holds, prefetch, to_bf16
from runtime.kernels.cpu.tile import tile_product

# Activations are walked in slabs that stay in the L2 cache while the weights stream past.
_SLAB_ROWS = 8 * PANEL_ROWS
_PREFETCH_BYTES = 4096
_FAR_PREFETCH_BYTES = 32768  # for 12-bit weights, which a full tile uses as fast as they arrive

_tile = tile_product(PANEL_ROWS, PANEL_COLUMNS)
# In fp32, a row or two leave too few sums in flight to hide an addition's latency, so they take two
# panels.
_FEW_ROWS = 2
_twin_tile = tile_product(_FEW_ROWS, PANEL_COLUMNS, panels=2)


@kernel()
def _measure(data: np.ndarray, depth: int) -> tuple[int, int]:
    """Return the lines that `depth` weights of a column take, and the words that a row takes."""
    if holds(data, np.uint8):
        groups = -(-depth // INT8_GROUP)
        return groups * INT8_GROUP // 4, groups * INT8_GROUP_WORDS
    lines = -(-depth // 2) if holds(data, np.uint16) else depth
    return lines, lines


@kernel()
def _quantize(values: np.ndarray, words: np.ndarray) -> None:
    """Write each group of `values` as a sum that cancels the weights' 128, a scale, and int8s."""
    bits, small, scales = values.view(np.int32), words.view(np.int8), words.view(np.float32)
    for group in range(len(values) // INT8_GROUP):
        first, at = np.uint64(group * INT8_GROUP), group * INT8_GROUP_WORDS
        top, total, to = np.int32(0), np.int32(0), np.uint64(4 * at + 8)
        for index in range(np.uint64(INT8_GROUP)):
            top = max(top, np.int32(bits[first + index] & 0x7FFFFFFF))
        scale = np.int32(top).view(np.float32) / np.float32(127) + np.float32(1e-30)
        inverse = np.float32(1) / scale
        for index in range(np.uint64(INT8_GROUP)):
            shifted = np.float32(values[first + index] * inverse + ROUND)
            small[to + index] = rounded = np.int8(shifted.view(np.int32))
            total = np.int32(total + rounded)
        words[at], scales[at + 1] = -128 * total, scale


@kernel()
def _arrange(x: np.ndarray, data: np.ndarray, tiles: np.ndarray, first: int, last: int) -> None:
    """Write rows of `x` to `tiles` [tiles, words, rows of a tile], as `data` needs them."""
    _, count, tile_rows = tiles.shape
    padded = np.zeros(-(-x.shape[1] // INT8_GROUP) * INT8_GROUP, np.float32)
    words = np.empty(count, np.int32)
    halves, bits = words.view(np.int16), x.view(np.int32)
    for row in range(first * tile_rows, min(last * tile_rows, len(x))):
        values, source = x[row], words
        if holds(data, np.uint8):
            for index in range(len(values)):
                padded[index] = values[index]
            _quantize(padded, words)
        elif holds(data, np.uint16):
            halves[-1] = 0
            for index in range(len(values)):
                halves[index] = to_bf16(values[index])
        else:
            source = bits[row]
        column = tiles[row // tile_rows, :, row % tile_rows]
        for index in range(count):
            column[index] = source[index]


@kernel()
def multiply_panels(
    out: np.ndarray, tiles: np.ndarray, matrix: Panels, first: int, last: int
) -> None:
    data, starts, affine, inputs, _ = matrix
    (rows, columns), (num_tiles, words, tile_rows) = out.shape, tiles.shape
    dots = holds(data, np.uint8) or holds(data, np.uint16)
    stride = PANEL_COLUMNS * (4 if holds(data, np.uint8) else 1)
    near = _FAR_PREFETCH_BYTES if holds(data, np.uint16) else _PREFETCH_BYTES
    for column in range(first * PANEL_COLUMNS, last * PANEL_COLUMNS if affine.size else 0, 16):
        prefetch(affine, column)
        prefetch(affine, columns + column)
    slab_tiles = -(-num_tiles // -(-rows // _SLAB_ROWS))
    for low in range(0, num_tiles, slab_tiles):
        count = min(slab_tiles, num_tiles - low)
        for section in range(len(starts)):
            top, panel = _measure(data, section * SECTION_DEPTH)[1], first
            lines = _measure(data, min(SECTION_DEPTH, inputs - section * SECTION_DEPTH))[0]
            while not dots and rows <= _FEW_ROWS and panel + 1 < last:
                _twin_tile(
                    rows,
                    (out, panel * PANEL_COLUMNS, columns, section > 0),
                    (tiles, top * tile_rows, tile_rows, 1),
                    (data, starts[section, panel], stride),
                    lines,
                    (starts[section, panel + 2], stride * data.itemsize),
                )
                panel += 2
            while panel < last:
                here, size = (
                    starts[section, panel],
                    starts[section, panel + 1] - starts[section, panel],
                )
                for index in range(count):
                    # One tile prefetches just ahead of itself. Several share out the next panel,
                    # so that memory stays busy during all of the arithmetic.
                    ahead = size + index * size // count
                    if count == 1:
                        ahead = near // data.itemsize
                    row = (low + index) * tile_rows
                    _tile(
                        min(tile_rows, rows - row),
                        (out, row * columns + panel * PANEL_COLUMNS, columns, section > 0),
                        (tiles, ((low + index) * words + top) * tile_rows, tile_rows, 1),
                        (data, here, stride),
                        lines,
                        (here + ahead, -(-size * data.itemsize // (lines * count))),
                    )
                panel += 1
    if affine.size:
        own = slice(first * PANEL_COLUMNS, last * PANEL_COLUMNS)
        scale, bias = affine[0][own], affine[1][own]
        for row in range(rows):
            line = out[row][own]
            for column in range(len(line)):
                line[column] = line[column] * scale[column] + bias[column]


@kernel(threads=True)
def multiply(x: np.ndarray, matrix: Panels, threads: int) -> np.ndarray:
    """Multiply `x` [rows, inputs] by `matrix`, and apply its scales and biases."""
    data, starts, affine, inputs, outputs = matrix
    rows, count = len(x), starts.shape[1] - 1
    num_tiles = -(-rows // PANEL_ROWS)
    tiles = np.empty((num_tiles, _measure(data, inputs)[1], -(-rows // num_tiles)), np.int32)
    if num_tiles == 1:
        _arrange(x, data, tiles, 0, 1)
    else:
        for part in prange(threads):
            index = np.int64(part)
            _arrange(
                x, data, tiles, num_tiles * index // threads, num_tiles * (index + 1) // threads
            )
    out = aligned(rows * count * PANEL_COLUMNS, np.float32).reshape(rows, count * PANEL_COLUMNS)
    for part in prange(threads):
        index = np.int64(part)
        same = Panels(data, starts, affine, inputs, outputs)  # a thread cannot be given a tuple
        multiply_panels(out, tiles, same, count * index // threads, count * (index + 1) // threads)
    return out if outputs == out.shape[1] else out[:, :outputs].copy()
