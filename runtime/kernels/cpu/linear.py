"""These matrix products read weights that are packed into panels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from runtime.kernels.cpu.scalars import only_prange, widen
from runtime.kernels.cpu.tile import PANEL_COLUMNS, PANEL_ROWS, tile_product

# Activations are walked in slabs that stay in the L2 cache while the weights stream past.
_SLAB_ROWS = 48
_SLAB_DEPTH = 2048
_PREFETCH_BYTES = 4096
_CACHE_LINE = 64
_FILL_DEPTH = 256  # so that the part of a panel being filled stays in the L1 cache

_tile = tile_product(PANEL_ROWS, PANEL_COLUMNS)
# A row or two leave too few sums in flight to hide an addition's latency, so they take two panels.
_FEW_ROWS = 2
_twin_tile = tile_product(_FEW_ROWS, PANEL_COLUMNS, panels=2)


class Panels(NamedTuple):
    panels: np.ndarray  # [panels, depth, PANEL_COLUMNS]: fp32, int8, or bf16 held as int16
    affine: np.ndarray  # [2, columns]: scales and biases; empty if there are none
    outputs: int

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes + self.affine.nbytes


@njit(cache=True, nogil=True)
def multiply_panels(
    out: np.ndarray, tiles: np.ndarray, panels: np.ndarray, first: int, last: int
) -> None:
    rows, columns = out.shape
    num_tiles, depth, tile_rows = tiles.shape
    line_bytes = PANEL_COLUMNS * panels.itemsize
    while rows <= _FEW_ROWS and first + 1 < last:
        here = first * depth * PANEL_COLUMNS
        _twin_tile(
            rows,
            (out, first * PANEL_COLUMNS, columns),
            (tiles, 0, tile_rows, 1),
            (panels, here, PANEL_COLUMNS),
            depth,
            (here + 2 * depth * PANEL_COLUMNS, line_bytes),
        )
        first += 2
    num_slabs = -(-rows // _SLAB_ROWS)
    slab_tiles = -(-num_tiles // num_slabs)
    for low in range(0, num_tiles, slab_tiles):
        count = min(slab_tiles, num_tiles - low)
        slab_depth = _SLAB_DEPTH if count > 1 else depth
        for top in range(0, depth, slab_depth):
            lines = min(slab_depth, depth - top)
            for panel in range(first, last):
                here = (panel * depth + top) * PANEL_COLUMNS
                for index in range(count):
                    # One tile prefetches just ahead of itself. Several share out the next panel,
                    # so that memory stays busy during all of the arithmetic.
                    ahead = (here + _PREFETCH_BYTES // panels.itemsize, line_bytes)
                    if count > 1:
                        share = (depth + index * lines // count) * PANEL_COLUMNS
                        ahead = (here + share, -(-line_bytes // count))
                    row = (low + index) * tile_rows
                    _tile(
                        min(tile_rows, rows - row),
                        (out, row * columns + panel * PANEL_COLUMNS, columns),
                        (tiles, ((low + index) * depth + top) * tile_rows, tile_rows, 1),
                        (panels, here, PANEL_COLUMNS),
                        lines,
                        ahead,
                    )


@njit(cache=True, nogil=True)
def _interleave(x: np.ndarray, tiles: np.ndarray) -> None:
    """Copy rows of `x` [rows, depth] into `tiles` [tiles, depth, rows of a tile]."""
    tile_rows = tiles.shape[2]
    for row in range(len(x)):
        tile, lane = divmod(row, tile_rows)
        source, column = x[row], tiles[tile, :, lane]
        for index in range(len(source)):
            column[index] = source[index]


@njit(cache=True, nogil=True)
def _finish(out: np.ndarray, affine: np.ndarray) -> None:
    scale, bias = affine[0], affine[1]
    for row in range(len(out)):
        line = out[row]
        for column in range(len(line)):
            line[column] = line[column] * scale[column] + bias[column]


@njit(cache=True, nogil=True, parallel=only_prange())
def multiply(x: np.ndarray, panels: np.ndarray, affine: np.ndarray, threads: int) -> np.ndarray:
    """Multiply `x` [rows, depth] by `panels`, then apply any scale and bias in `affine`."""
    (rows, depth), count = x.shape, len(panels)
    num_tiles = -(-rows // PANEL_ROWS)
    tiles = np.empty((num_tiles, depth, -(-rows // num_tiles)), np.float32)
    _interleave(x, tiles)
    out = np.zeros((rows, count * PANEL_COLUMNS), np.float32)
    for part in prange(threads):
        index = np.int64(part)
        multiply_panels(
            out, tiles, panels, count * index // threads, count * (index + 1) // threads
        )
    if affine.size:
        _finish(out, affine)
    return out


@njit(cache=True, nogil=True)
def gather_columns(panels: np.ndarray, affine: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return rows of the original weight, so that a packed matrix can also embed."""
    out = np.empty((len(columns), panels.shape[1]), np.float32)
    for row, column in enumerate(columns):
        panel, lane = divmod(column, PANEL_COLUMNS)
        scale = affine[0, column] if affine.size else np.float32(1)
        for index in range(out.shape[1]):
            out[row, index] = widen(panels[panel, index, lane]) * scale
    return out


@njit(cache=True, nogil=True, parallel=only_prange())
def _fill(panels: np.ndarray, weight: np.ndarray, first: int) -> None:
    """Write the rows of `weight` as the columns of `panels` from `first` on."""
    rows, depth = weight.shape
    for panel in prange(first // PANEL_COLUMNS, -(-(first + rows) // PANEL_COLUMNS)):
        top: Any = np.int64(panel) * PANEL_COLUMNS - first
        low, high = max(-top, 0), min(PANEL_COLUMNS, rows - top)
        for start in range(0, depth, _FILL_DEPTH):
            for lane in range(low, high):
                source = weight[top + lane, start : start + _FILL_DEPTH]
                column = panels[panel, start:, lane]
                for index in range(len(source)):
                    column[index] = source[index]


def pack(parts: Sequence[Tensor], bias: Tensor | None, int8: bool) -> Panels:
    """Pack weights into panels. Unless `int8`, bf16 stays bf16 and any other type becomes fp32."""
    outputs, depth = sum(map(len, parts)), parts[0].shape[1]
    count = -(-outputs // PANEL_COLUMNS)
    affine = np.zeros((2, count * PANEL_COLUMNS if int8 or bias is not None else 0), np.float32)
    if bias is not None:
        affine[0], affine[1, :outputs] = 1, bias.float().numpy()
    bf16 = all(part.dtype == torch.bfloat16 for part in parts)
    stored = np.dtype(np.int8 if int8 else np.int16 if bf16 else np.float32)
    # numpy asks the kernel for huge pages, which saves a TLB miss every 4 KiB of weights.
    size = count * depth * PANEL_COLUMNS * stored.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    panels = aligned.view(stored).reshape(count, depth, PANEL_COLUMNS)
    panels[-1] = 0
    first = 0
    for part in parts:
        if int8:
            scale = (part.abs().amax(1).float() / 127).clamp(min=1e-30)
            affine[0, first : first + len(part)] = scale.numpy()
            part = (part / scale[:, None]).round_().to(torch.int8)
        else:
            part = part.view(torch.int16) if bf16 else part.float()
        _fill(panels, part.numpy(), first)
        first += len(part)
    return Panels(panels, affine, outputs)
