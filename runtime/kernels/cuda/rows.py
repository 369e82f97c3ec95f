"""These Triton kernels treat each row by itself: normalisation, RoPE and the gated activation."""

import triton
import triton.language as tl


@triton.jit
def add_rms_norm(  # type: ignore[no-untyped-def]
    out,
    residual,
    update,
    weight,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is rows."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x, scales = tl.load(residual + at, inside, 0.0), tl.load(weight + column, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + at, wide * scales.to(tl.float32), inside)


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
    HEADS_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    """The grid is rows by blocks of heads: queries, keys, values. `cache` starts at this layer."""
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    head = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
    inside = (index < SIZE // 2) & (head < HEADS + 2 * KV_HEADS)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + index
    read_low = tl.load(source, inside, 0.0).to(tl.float32)
    read_high = tl.load(source + SIZE // 2, inside, 0.0).to(tl.float32)
    cos = tl.load(rotation + row * SIZE + index, index < SIZE // 2, 0.0)
    sin = tl.load(rotation + row * SIZE + SIZE // 2 + index, index < SIZE // 2, 0.0)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    low, high = read_low, read_high
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
        weight = norms + tl.where(head < HEADS, 0, SIZE) + index
        low *= scale * tl.load(weight, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(weight + SIZE // 2, inside, 0.0).to(tl.float32)
    turns = head < HEADS + KV_HEADS
    turned_low = tl.where(turns, low * cos - high * sin, read_low)
    turned_high = tl.where(turns, high * cos + low * sin, read_high)

    query, is_query = queries + (row * HEADS + head) * SIZE + index, inside & (head < HEADS)
    tl.store(query, turned_low, is_query)
    tl.store(query + SIZE // 2, turned_high, is_query)
    kv = cache + slot // PAGE * BLOCK_STRIDE + ((head - HEADS) * PAGE + slot % PAGE) * SIZE + index
    is_kv = inside & (tl.where(head < HEADS, -1, slot) >= 0)
    tl.store(kv, turned_low, is_kv)
    tl.store(kv + SIZE // 2, turned_high, is_kv)
