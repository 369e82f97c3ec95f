"""This paged attention in Triton serves prefill, decode and verification rows alike."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["entries", "table_stride", "table_step", "splits"])
def attend(  # type: ignore[no-untyped-def]
    out,
    log_sums,
    queries,
    cache,
    starts,
    context,
    tables,
    tree_mask,
    entries,
    table_stride,
    table_step,
    splits,
    SCALE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The grid is tiles by KV heads by splits of the context. `cache` starts at this layer.

    A tile is LANES // GROUP rows of one entry, with every query head of one group. Entry e's tiles
    begin at starts[e] // rows + e, which needs no count from the host and wastes at most one each.
    `out` is [rows, heads, splits, SIZE] and `log_sums` [rows, heads, splits], in base 2.
    """
    ROWS: tl.constexpr = LANES // GROUP
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    entry, past = tile * 0, entries
    while past - entry > 1:
        middle = (entry + past) // 2
        reached = tl.load(starts + middle) // ROWS + middle <= tile
        entry, past = tl.where(reached, middle, entry), tl.where(reached, past, middle)
    start = tl.load(starts + entry)
    rows = tl.load(starts + entry + 1) - start
    first = (tile - start // ROWS - entry) * ROWS
    if first >= rows:
        return

    lane, dimension = tl.arange(0, LANES), tl.arange(0, SIZE_BLOCK)
    row = first + lane // GROUP
    live = (lane < ROWS * GROUP) & (row < rows)
    vector = ((start + row).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    inside = live[:, None] & (dimension < SIZE)[None, :]
    query = tl.load(queries + vector[:, None] * SIZE + dimension[None, :], inside, 0.0)
    hides = tl.load(tree_mask + start + row, live, 0)
    earlier = tl.load(context + entry) - rows
    keys = earlier + tl.minimum(first + ROWS, rows)
    span = tl.cdiv(tl.cdiv(keys, splits), KEYS) * KEYS

    top = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, SIZE_BLOCK], tl.float32)
    low, high = split * span, tl.minimum(keys, (split + 1) * span)
    while low < high:  # Triton 3.6's interpreter cannot take a `range` of tensors under numpy 2.4
        key = low + tl.arange(0, KEYS)
        low += KEYS
        block = tl.load(tables + entry * table_stride + key // PAGE * table_step, key < keys, 0)
        at = block.to(tl.int64) * BLOCK_STRIDE + (kv_head * PAGE + key % PAGE) * SIZE
        pages = cache + at[:, None] + dimension[None, :]
        written = (key < keys)[:, None] & (dimension < SIZE)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(pages, written, 0.0)), input_precision="ieee")
        back = (earlier + row)[:, None] - key[None, :] - 1
        hid = (hides[:, None] >> tl.minimum(tl.maximum(back, 0), 63).to(tl.int64)) & 1
        visible = (back == -1) | ((back >= 0) & (hid == 0))
        scores = tl.where(visible, scores * SCALE, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(pages + KV_HEADS * PAGE * SIZE, written, 0.0)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee"
        )
        top, total = new_top, total * shrink + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # a split with no visible key, which weighs nothing
    part = vector * splits + split
    tl.store(out + part[:, None] * SIZE + dimension[None, :], mixed / total[:, None], inside)
    tl.store(log_sums + part, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def merge(  # type: ignore[no-untyped-def]
    out, parts, log_sums, splits, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, SPLITS: tl.constexpr
):
    """Join the splits that `attend` left apart. The grid is rows times heads."""
    vector = tl.program_id(0).to(tl.int64)
    split, dimension = tl.arange(0, SPLITS), tl.arange(0, SIZE_BLOCK)
    part = vector * splits + split
    log_sum = tl.load(log_sums + part, split < splits, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    inside = (split < splits)[:, None] & (dimension < SIZE)[None, :]
    mixed = tl.load(parts + part[:, None] * SIZE + dimension[None, :], inside, 0.0)
    merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + vector * SIZE + dimension, merged, dimension < SIZE)
