"""This is the product of activations and a matrix that is packed into panels."""

import numpy as np

from runtime.kernels.cpu.arrays import holds, prefetch_all, row_of
from runtime.kernels.cpu.instructions import INT8_GROUP, INT8_GROUP_WORDS
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.panels import SECTION_DEPTH, Panels
from runtime.kernels.cpu.processor import AVX512, PANEL_COLUMNS, PANEL_ROWS
from runtime.kernels.cpu.scalars import ROUND, to_bf16
from runtime.kernels.cpu.team import (
    ROW_PADDING,
    WORTH_THREADS,
    Team,
    begin,
    even_share,
    finish,
    next_buffer,
    output,
    team_kernel,
    wait,
)
from runtime.kernels.cpu.tile import tile_product

# Activations are walked in slabs that stay in the L2 cache while the weights stream past.
_SLAB_TILES = 11 if AVX512 else 8
_PREFETCH_BYTES = 4096
_FAR_PREFETCH_BYTES = 9216  # for the dot products, which use their weights sooner
_IDLE_PREFETCH_BYTES = 2**15 * PANEL_COLUMNS // 2  # half of the L2 cache

_tile = tile_product(PANEL_ROWS, PANEL_COLUMNS)
# In fp32, a row or two leave too few sums in flight to hide an addition's latency, so they take two
# panels.
_FEW_ROWS = 2
_twin_tile = tile_product(_FEW_ROWS, PANEL_COLUMNS, panels=2)


@kernel(inline="always")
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
    bits, small, sums = values.view(np.int32), words.view(np.int8), words.view(np.int32)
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
        sums[at], words[at + 1] = -128 * total, scale


@kernel(inline="always")
def _row_words(data: np.ndarray) -> int:
    """Return how far apart a section's rows of activations are. A constant saves registers."""
    return _measure(data, SECTION_DEPTH)[1] + ROW_PADDING


@kernel()
def _convert(values: np.ndarray, data: np.ndarray, words: np.ndarray) -> None:
    """Write one row's section of activations to `words`, as the weights in `data` need them."""
    if holds(data, np.uint8):
        whole = len(values) - len(values) % INT8_GROUP
        _quantize(values[:whole], words)
        if whole < len(values):
            last = np.zeros(INT8_GROUP, np.float32)
            for index in range(len(values) - whole):
                last[index] = values[whole + index]
            _quantize(last, words[_measure(data, whole)[1] :])
    elif holds(data, np.uint16):
        halves = words.view(np.int16)
        if len(values) % 2:
            halves[len(values)] = 0
        for index in range(len(values)):
            halves[index] = to_bf16(values[index])
    else:
        for index in range(len(values)):
            words[index] = values[index]


@kernel()
def multiply_panels(
    out: np.ndarray, words: np.ndarray, matrix: Panels, first: int, last: int
) -> None:
    data, starts, affine, _, inputs, outputs = matrix
    rows, out_stride, row_words = len(out), out.strides[0] // out.itemsize, _row_words(data)
    dots = holds(data, np.uint8) or holds(data, np.uint16)
    stride = PANEL_COLUMNS * (4 if holds(data, np.uint8) else 1)
    near = _FAR_PREFETCH_BYTES if dots else _PREFETCH_BYTES
    own = slice(first * PANEL_COLUMNS, min(last * PANEL_COLUMNS, outputs))
    scale, bias = row_of(affine, 0)[own], row_of(affine, 1)[own]
    prefetch_all(scale)
    prefetch_all(bias)
    tiles = -(-rows // PANEL_ROWS)
    slab_tiles = -(-tiles // -(-tiles // _SLAB_TILES))
    tile_rows, taller = divmod(rows, tiles)
    for low in range(0, tiles, slab_tiles):
        count = min(slab_tiles, tiles - low)
        for section in range(len(starts)):
            top, panel = section * rows * row_words, first
            lines = _measure(data, min(SECTION_DEPTH, inputs - section * SECTION_DEPTH))[0]
            while not dots and rows <= _FEW_ROWS and panel + 1 < last:
                _twin_tile(
                    rows,
                    (out, panel * PANEL_COLUMNS, out_stride, section > 0),
                    (words, top, 1, row_words),
                    (data, starts[section, panel], stride, lines * stride),
                    lines,
                    (starts[section, panel + 2], stride * data.itemsize),
                    (),
                )
                panel += 2
            while panel < last:
                here = starts[section, panel]
                size = starts[section, panel + 1] - here
                for index in range(count):
                    # One tile prefetches just ahead of itself. Several share out the next panel,
                    # so that memory stays busy during all of the arithmetic.
                    ahead = size + index * size // count if count > 1 else near // data.itemsize
                    row = (low + index) * tile_rows + min(low + index, taller)
                    _tile(
                        tile_rows + (low + index < taller),
                        (out, row * out_stride + panel * PANEL_COLUMNS, out_stride, section > 0),
                        (words, top + row * row_words, 1, row_words),
                        (data, here, stride, 0),
                        lines,
                        (here + ahead, -(-size * data.itemsize // (lines * count))),
                        (),
                    )
                panel += 1
    for row in range(rows if len(scale) else 0):
        line = row_of(out, row)[own]
        for column in range(len(line)):
            line[column] = line[column] * scale[column] + bias[column]


@kernel()
def _own_panels(team: Team, start: int, end: int) -> tuple[int, int]:
    first, last = even_share(team, end - start)
    return start + first, start + last


def room(matrix: Panels) -> int:
    """Return the values of a team's buffer that each row needs in a product with `matrix`."""
    widest = max(matrix.outputs + PANEL_COLUMNS, len(matrix.starts) * SECTION_DEPTH)
    return widest + len(matrix.starts) * ROW_PADDING


@team_kernel
def linear(team: Team, x: np.ndarray, matrix: Panels) -> np.ndarray:
    """Multiply `x` [rows, inputs] by `matrix`, and apply its scales and biases.

    A thread takes the same share of each stacked matrix, since the next stage needs those columns
    together. To fetch them from another core can take as long as to fetch them from memory.
    """
    data, starts, _, parts, inputs, outputs = matrix
    rows, words, few = len(x), next_buffer(team), x.size < WORTH_THREADS
    step = len(parts) - 1 if few else 1  # The first thread alone will use what comes of few values.
    first, last = _own_panels(team, 0, parts[step])
    prefetch_all(data[starts[0, first] :][: _FAR_PREFETCH_BYTES // data.itemsize])
    first, last = begin(team, -(-inputs // INT8_GROUP), x.size)
    first, last = first * INT8_GROUP, last * INT8_GROUP
    for section in range(first // SECTION_DEPTH, -(-last // SECTION_DEPTH) if first < last else 0):
        low, high = max(first, section * SECTION_DEPTH), min(last, (section + 1) * SECTION_DEPTH)
        at = section * rows * _row_words(data) + _measure(data, low % SECTION_DEPTH)[1]
        for row in range(rows):
            _convert(row_of(x, row)[low:high], data, words[at + row * _row_words(data) :])
    finish(team)

    out = output(team, rows, outputs)
    for part in range(0, len(parts) - 1, step):
        first, last = _own_panels(team, parts[part], parts[part + step])
        wait(
            team, data[starts[0, first] : starts[0, last]][: _IDLE_PREFETCH_BYTES // data.itemsize]
        )
        for row in range(rows if few and team.thread else 0):
            prefetch_all(words[row * _row_words(data) :][: _measure(data, inputs)[1]])
        multiply_panels(out, words, matrix, first, last)
    finish(team)
    return out
