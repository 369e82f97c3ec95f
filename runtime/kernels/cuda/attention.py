"""This paged attention in Triton serves prefill, decode and verification rows alike.

A tile is LANES // GROUP rows of one entry, with every query head of one group. A long context is
split into parts, which run side by side and are then merged. Only the device knows the lengths, so
each program works out for itself which part is its own.
"""

import triton
import triton.language as tl


@triton.jit
def _find_part(  # type: ignore[no-untyped-def]
    part,
    starts,
    context,
    entries,
    spare,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    SHORTEST: tl.constexpr,
):
    """Return a part's entry, its number within the entry, and how often the context is split.

    Each tile has one part, and the `spare` parts go to the entries in proportion to their work.
    A part that is left over gets the entry ENTRIES.
    """
    entry = tl.arange(0, ENTRIES)
    inside = entry < entries
    rows = tl.load(starts + entry + 1, inside, 0) - tl.load(starts + entry, inside, 0)
    tiles, keys = tl.cdiv(rows, ROWS), tl.load(context + entry, inside, 0)
    span = tl.maximum(tl.sum(tiles * keys.to(tl.float32)) / spare, SHORTEST)
    splits = tl.maximum((keys / span + 0.5).to(tl.int32), 1)
    ends = tl.cumsum(tiles * splits)
    # One reduction finds all three, since at most one entry holds the part.
    within = part - (ends - tiles * splits)
    packed = (within.to(tl.int64) << 32) | (splits << 16) | entry
    found = tl.max(tl.where((within >= 0) & (part < ends), packed, -1))
    low = found.to(tl.int32)
    return tl.where(found < 0, ENTRIES, low & 65535), (found >> 32).to(tl.int32), low >> 16


@triton.jit
def _attend_keys(  # type: ignore[no-untyped-def]
    state,
    query,
    cache,
    table,
    table_step,
    low,
    high,
    own,
    hides,
    SCALE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Add the keys from `low` to `high` to a running softmax. `own` is each lane's own key."""
    top, total, mixed = state
    offset, dimension = tl.arange(0, KEYS), tl.arange(0, query.shape[1])
    in_page = cache + (offset % PAGE * SIZE)[:, None] + dimension[None, :]
    for first in tl.range(low, high, KEYS, num_stages=STAGES):
        key, page = first + offset, first // PAGE + offset // PAGE
        if MASKED or query.shape[1] != SIZE:
            block = tl.load(table + page * table_step, key < high, 0)
            pages = in_page + block.to(tl.int64)[:, None] * BLOCK_STRIDE
            written = (key < high)[:, None] & (dimension < SIZE)[None, :]
            keys, values = tl.load(pages, written, 0.0), tl.load(pages + VALUES, written, 0.0)
        else:
            block = tl.load(table + page * table_step)
            pages = in_page + block.to(tl.int64)[:, None] * BLOCK_STRIDE
            keys, values = tl.load(pages), tl.load(pages + VALUES)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if MASKED:
            back = own[:, None] - key[None, :]
            shift = tl.minimum(tl.maximum(back - 1, 0), 63).to(tl.int64)
            visible = (back == 0) | ((back > 0) & ((hides[:, None] >> shift) & 1 == 0))
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, shrink = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee"
        )
    return top, total, mixed


@triton.jit(do_not_specialize=["entries", "table_stride", "table_step", "spare"])
def attend(  # type: ignore[no-untyped-def]
    out,
    partial,
    log_sums,
    row_parts,
    queries,
    cache,
    starts,
    context,
    tables,
    tree_mask,
    entries,
    table_stride,
    table_step,
    spare,
    SCALE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    ENTRIES: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The grid is parts times KV heads. `cache` starts at this layer.

    A row whose context is not split goes to `out`. The others go to `partial`, which is
    [parts, KV_HEADS, LANES, SIZE], with `log_sums` in base 2. For each row, `row_parts` gets its
    first lane there and its number of parts.
    """
    ROWS: tl.constexpr = LANES // GROUP
    part, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    entry, within, splits = _find_part(
        part, starts, context, entries, spare, ENTRIES, ROWS, 4 * LANES
    )
    if entry == ENTRIES:
        return
    start = tl.load(starts + entry)
    rows = tl.load(starts + entry + 1) - start
    earlier = tl.load(context + entry) - rows
    # The last tiles see the most keys, so they start first.
    first, split = (tl.cdiv(rows, ROWS) - 1 - within // splits) * ROWS, within % splits

    lane, dimension = tl.arange(0, LANES), tl.arange(0, SIZE_BLOCK)
    row = first + lane // GROUP
    live = (lane < ROWS * GROUP) & (row < rows)
    vector = ((start + row).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    inside = live[:, None] & (dimension < SIZE)[None, :]
    query = tl.load(queries + vector[:, None] * SIZE + dimension[None, :], inside, 0.0)
    keys = earlier + tl.minimum(first + ROWS, rows)
    span = tl.cdiv(tl.cdiv(keys, splits), KEYS) * KEYS
    low, high = split * span, tl.minimum(keys, (split + 1) * span)
    hides = tl.load(tree_mask + start + row, live, 0)
    # A tree hides only the last 63 keys, so every lane sees all keys before `clear`.
    clear = tl.maximum(earlier + first - 63, 0)
    clear = tl.maximum(low, tl.minimum(clear, high) // KEYS * KEYS)

    state = (
        tl.full([LANES], -1e30, tl.float32),
        tl.zeros([LANES], tl.float32),
        tl.zeros([LANES, SIZE_BLOCK], tl.float32),
    )
    for masked in tl.static_range(2):
        state = _attend_keys(
            state,
            query,
            cache + kv_head * PAGE * SIZE,
            tables + entry * table_stride,
            table_step,
            clear if masked else low,
            high if masked else clear,
            earlier + row,
            hides,
            SCALE,
            BLOCK_STRIDE,
            KV_HEADS * PAGE * SIZE,
            SIZE,
            PAGE,
            KEYS,
            masked,
            1 if masked else STAGES,
        )
    top, total, mixed = state

    total = tl.where(total == 0, 1.0, total)  # a part with no visible key, which weighs nothing
    mixed *= (1 / total)[:, None]
    held = tl.program_id(0) * LANES + lane
    if splits == 1:
        tl.store(out + vector[:, None] * SIZE + dimension[None, :], mixed, inside)
    else:
        tl.store(partial + held.to(tl.int64)[:, None] * SIZE + dimension[None, :], mixed, inside)
        tl.store(log_sums + held, top + tl.log2(total), live)
    leads = live & (lane % GROUP + kv_head + split == 0)
    tl.store(row_parts + 2 * (start + row), held, leads)
    tl.store(row_parts + 2 * (start + row) + 1, splits, leads)


@triton.jit(do_not_specialize=["entries"])
def merge(  # type: ignore[no-untyped-def]
    out,
    partial,
    log_sums,
    row_parts,
    starts,
    entries,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """Join the parts that `attend` left apart. The grid is rows by KV heads."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    held, splits = tl.load(row_parts + 2 * row), tl.load(row_parts + 2 * row + 1)
    if (row >= tl.load(starts + entries)) | (splits == 1):
        return
    head, dimension = tl.minimum(tl.arange(0, GROUP_BLOCK), GROUP - 1), tl.arange(0, SIZE_BLOCK)
    top = tl.full([GROUP_BLOCK], -1e30, tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    mixed = tl.zeros([GROUP_BLOCK, SIZE_BLOCK], tl.float32)
    for first in range(0, splits, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[:, None]
        lanes = (held + (split * KV_HEADS + kv_head) * LANES + head[None, :]).to(tl.int64)
        log_sum = tl.load(log_sums + lanes, split < splits, float("-inf"))
        inside = (split < splits)[:, :, None] & (dimension < SIZE)[None, None, :]
        parts = tl.load(partial + lanes[:, :, None] * SIZE + dimension[None, None, :], inside, 0.0)
        new_top = tl.maximum(top, tl.max(log_sum, 0))
        weights, shrink = tl.exp2(log_sum - new_top[None, :]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 0)
        mixed = mixed * shrink[:, None] + tl.sum(parts * weights[:, :, None], 0)
    vector = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + head
    at = out + vector[:, None] * SIZE + dimension[None, :]
    tl.store(at, mixed / total[:, None], (dimension < SIZE)[None, :])
