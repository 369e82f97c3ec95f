"""These Triton kernels find the lowest logit that top-k, top-p and min-p keep, without a sort.

Floats are numbered in their order, and the cutoff's number is found four bits at a time. Each pass
weighs the tokens above 16 candidates, in all blocks of the vocabulary at once. The first passes
count tokens for top-k, and as many more add up their probabilities for top-p.
"""

import triton
import triton.language as tl

from runtime.kernels.cuda.sampling import load_logits

PASS_BITS = 4
CANDIDATES = 2**PASS_BITS
_PASS_BITS, _CANDIDATES = tl.constexpr(PASS_BITS), tl.constexpr(CANDIDATES)


@triton.jit
def _float_at(place):  # type: ignore[no-untyped-def]
    """Return the float with this place among all floats, an int64 below 2**32."""
    signed = (place - 2147483648).to(tl.int32)
    return tl.where(signed < 0, signed ^ 2147483647, signed).to(tl.float32, bitcast=True)


@triton.jit
def _candidates(place, done):  # type: ignore[no-untyped-def]
    return place + (tl.arange(0, _CANDIDATES).to(tl.int64) << (32 - _PASS_BITS * (done + 1)))


@triton.jit
def _search(  # type: ignore[no-untyped-def]
    sums, passes, wanted, top, BLOCKS: tl.constexpr, BLOCKS_BLOCK: tl.constexpr, SHARE: tl.constexpr
):
    """Return the highest place known to keep `wanted`, which may be a SHARE of the whole."""
    block, candidate = tl.arange(0, BLOCKS_BLOCK)[:, None], tl.arange(0, _CANDIDATES)[None, :]
    place = tl.full([], 0, tl.int64)
    for done in range(passes):
        at = sums + (done * BLOCKS + block) * _CANDIDATES + candidate
        kept, places = tl.sum(tl.load(at, block < BLOCKS, 0.0), 0), _candidates(place, done)
        if SHARE:  # The first pass's lowest candidate keeps everything.
            wanted *= tl.where(done == 0, tl.max(kept), 1.0)
        place = tl.max(tl.where((kept >= wanted) & (_float_at(places) <= top), places, place))
    return place


@triton.jit
def _raised(floor, place):  # type: ignore[no-untyped-def]
    found = _float_at(place)
    return tl.where(found > floor, found, floor)  # The lowest places are not numbers.


@triton.jit(do_not_specialize=["done"])
def cutoff_pass(  # type: ignore[no-untyped-def]
    out,
    sums,
    logits,
    tops,
    settings,
    done,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS_BLOCK: tl.constexpr,
    PASSES: tl.constexpr,
):
    """The grid is rows by blocks. `sums` is [rows, 2 * PASSES, blocks, CANDIDATES].

    When all passes are `done`, this writes the cutoffs, and the grid is rows.
    """
    BLOCKS: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    row, block = tl.program_id(0), tl.program_id(1)
    heat, top_k = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_p, min_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    top = tl.load(tops + row).to(tl.float32)
    by_k, by_p = (heat > 0) & (top_k > 0) & (top_k < VOCABULARY), (heat > 0) & (top_p < 1)
    counting, last = done < PASSES, done == 2 * PASSES
    if ~(last | tl.where(counting, by_k, by_p)):
        return
    sums += row.to(tl.int64) * 2 * PASSES * BLOCKS * _CANDIDATES
    k_passes = tl.where(by_k, tl.minimum(done, PASSES), 0)
    k_place = _search(sums, k_passes, top_k, top, BLOCKS, BLOCKS_BLOCK, False)
    p_sums, p_passes = sums + PASSES * BLOCKS * _CANDIDATES, tl.where(by_p, done - PASSES, 0)
    p_place = _search(p_sums, p_passes, top_p, top, BLOCKS, BLOCKS_BLOCK, True)
    floor = _raised(tl.where(heat > 0, top + heat * tl.log(min_p), top), k_place)
    if last:
        tl.store(out + row, _raised(floor, p_place))
        return

    x = load_logits(logits, row, block * BLOCK + tl.arange(0, BLOCK), VOCABULARY)
    weights = tl.where(counting, 1.0, tl.where(x < floor, 0.0, tl.exp((x - top) / heat)))
    floors = _float_at(_candidates(tl.where(counting, k_place, p_place), done % PASSES))
    kept = tl.sum(tl.where(x[None, :] < floors[:, None], 0.0, weights[None, :]), 1)
    tl.store(sums + (done * BLOCKS + block) * _CANDIDATES + tl.arange(0, _CANDIDATES), kept)
