"""This matrix product is for a few rows, where reading the weights takes all the time."""

import triton
import triton.language as tl

from runtime.kernels.cuda.overlap import prefetch, wait_for_inputs


@triton.jit(do_not_specialize=["rows", "ahead"])
def linear(  # type: ignore[no-untyped-def]
    out,
    x,
    weight,
    bias,
    rows,
    outputs,
    inputs,
    ahead,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    THREADS: tl.constexpr,
    BIAS: tl.constexpr,
    SWAP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * COLUMNS
    if OVERLAP:
        if ahead > 0:
            thread = tl.arange(0, THREADS)
            line = tl.minimum(first + thread % COLUMNS, outputs - 1)
            prefetch(weight + line * inputs + thread // COLUMNS * ahead, ahead * 2)
    wait_for_inputs(OVERLAP)
    row, column, depth = tl.arange(0, ROWS), first + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    weights = weight + tl.minimum(column, outputs - 1)[:, None] * inputs + depth[None, :]
    values = x + row[:, None] * inputs + depth[None, :]
    if SWAP:
        total = tl.zeros([COLUMNS, ROWS], tl.float32)
    else:
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for low in range(0, inputs, DEPTH):
        inside = (depth < inputs - low)[None, :]
        w = tl.load(weights + low, inside, 0.0, eviction_policy="evict_first")
        v = tl.load(values + low, inside & (row < rows)[:, None], 0.0)
        if SWAP:
            total = tl.dot(w, tl.trans(v), total)
        else:
            total = tl.dot(v, tl.trans(w), total)
    if SWAP:
        total = tl.trans(total)
    if BIAS:
        total += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)[None, :]
    written = (row < rows)[:, None] & (column < outputs)[None, :]
    tl.store(out + row[:, None] * outputs + column[None, :], total, written)
