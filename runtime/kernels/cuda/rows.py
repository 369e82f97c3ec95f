"""These Triton kernels treat each row by itself: normalisation, RoPE and the gated activation."""

import triton
import triton.language as tl


@triton.jit
def add_rms_norm(  # type: ignore[no-untyped-def]
    out, residual, update, weight, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr
):
    """The grid is rows."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(residual + at, inside, 0.0)
    if ADD:
        x = (x.to(tl.float32) + tl.load(update + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + at, wide * tl.load(weight + column, inside, 0.0).to(tl.float32), inside)


@triton.jit
def gated(out, gate_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """The grid is rows by blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def rope_store(  # type: ignore[no-untyped-def]
    queries,
    qkv,
    rotation,
    norms,
    eps,
    cache,
    slot_mapping,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    NORM: tl.constexpr,
):
    """The grid is rows by heads, the query heads first. `cache` starts at this layer."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.arange(0, HALF_BLOCK)
    inside = index < SIZE // 2
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + index
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + SIZE // 2, inside, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high) / SIZE + eps)
        weight = norms + tl.where(head < HEADS, 0, SIZE) + index
        low *= scale * tl.load(weight, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(weight + SIZE // 2, inside, 0.0).to(tl.float32)
    cos = tl.load(rotation + row * SIZE + index, inside, 0.0)
    sin = tl.load(rotation + row * SIZE + SIZE // 2 + index, inside, 0.0)
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin
    slot = tl.load(slot_mapping + row).to(tl.int64)
    if head < HEADS:
        query = queries + (row * HEADS + head) * SIZE + index
        tl.store(query, turned_low, inside)
        tl.store(query + SIZE // 2, turned_high, inside)
    elif slot >= 0:
        key = cache + slot // PAGE * BLOCK_STRIDE + ((head - HEADS) * PAGE + slot % PAGE) * SIZE
        tl.store(key + index, turned_low, inside)
        tl.store(key + SIZE // 2 + index, turned_high, inside)
        for half in tl.static_range(2):
            value = tl.load(source + KV_HEADS * SIZE + half * (SIZE // 2), inside)
            tl.store(key + KV_HEADS * PAGE * SIZE + half * (SIZE // 2) + index, value, inside)
