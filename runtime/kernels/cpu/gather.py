"""These functions copy one head's keys and values from their blocks into panels, for attention."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from runtime.kernels.cpu.instructions import load, shuffle
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.processor import BF16_DOT, PANEL_COLUMNS
from runtime.kernels.cpu.scalars import holds, prefetch
from runtime.limits import BLOCK_TOKENS

BLOCKS_AHEAD = 4  # The lists of pages go on for this many more, which are prefetched.


def panel_type(cache: np.ndarray) -> Any:
    """Return an empty array of the type that the panels have, in numba code only."""


@overload(panel_type, strict=False)
def _choose_panel_type(cache: Any) -> Any:
    if BF16_DOT and cache.dtype == types.int16:
        return lambda cache: np.empty(0, np.uint32)
    return lambda cache: np.empty(0, cache.dtype)


@intrinsic
def _copy_line(_: Any, panel: Any, to: Any, cache: Any, high: Any, low: Any) -> Any:
    """Copy BLOCK_TOKENS elements from `high`. A panel of pairs joins them with those from `low`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out = builder.gep(context.make_array(panel)(context, builder, values[0]).data, [values[1]])
        data = context.make_array(cache)(context, builder, values[2]).data
        element = context.get_data_type(cache.dtype)
        line, other = (
            load(builder, builder.gep(data, [at]), element, BLOCK_TOKENS) for at in values[3:]
        )
        if panel.dtype != cache.dtype:
            lanes = [lane + half for lane in range(BLOCK_TOKENS) for half in (0, BLOCK_TOKENS)]
            line = shuffle(builder, other, line, lanes)
        builder.store(line, builder.bitcast(out, line.type.as_pointer()), align=1)

    return types.void(panel, types.int64, cache, types.int64, types.int64), generate


@kernel()
def gather_keys(keys: np.ndarray, cache: np.ndarray, pages: np.ndarray, size: int) -> None:
    """Fill panels of PANEL_COLUMNS tokens from the `pages`, which are places in `cache`."""
    step = 2 if holds(keys, np.uint32) else 1
    for block in range(len(pages) - BLOCKS_AHEAD):
        page, ahead = pages[block], pages[block + BLOCKS_AHEAD]
        panel, lane = divmod(block * BLOCK_TOKENS, PANEL_COLUMNS)
        for line in range(size // step):
            at = line * step * BLOCK_TOKENS
            prefetch(cache, ahead + at)
            to = (panel * (size // step) + line) * PANEL_COLUMNS + lane
            _copy_line(keys, to, cache, page + at + (step - 1) * BLOCK_TOKENS, page + at)


@kernel()
def gather_values(
    values: np.ndarray, cache: np.ndarray, pages: np.ndarray, size: int, count: int
) -> None:
    """Fill panels that are `count` tokens deep."""
    step = 2 if holds(values, np.uint32) else 1
    lines = -(-count // step)
    for line in range(lines):
        block, token = divmod(line * step, BLOCK_TOKENS)
        at, ahead = pages[block] + token * size, pages[block + BLOCKS_AHEAD] + token * size
        # The dot product adds the high half first, so that half takes the earlier token. An odd
        # last token is paired with itself, since the slot after it may hold NaN.
        later = at + size * (line * step + 1 < count)
        for column in range(0, size, BLOCK_TOKENS):
            prefetch(cache, ahead + column * step)
            panel, lane = divmod(column, PANEL_COLUMNS)
            to = (panel * lines + line) * PANEL_COLUMNS + lane
            _copy_line(values, to, cache, at + column, later + column)
