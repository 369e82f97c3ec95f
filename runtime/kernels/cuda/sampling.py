"""These Triton kernels sample and verify over the vocabulary.

They read logits as they are stored.
"""

import triton
import triton.language as tl

from runtime import step
from runtime.kernels import noise

_FIRST, _SECOND = map(tl.constexpr, noise.MULTIPLIERS)
_TOKEN_OFFSET = tl.constexpr(noise.TOKEN_OFFSET)
_ALMOST_ONE = tl.constexpr(noise.ALMOST_ONE)
_RESIDUAL_FLOOR = tl.constexpr(noise.RESIDUAL_FLOOR)
_BROKEN = tl.constexpr(step.NAN_TOKEN)


@triton.jit
def _mix(value):  # type: ignore[no-untyped-def]
    value = (value ^ (value >> 16)) * _FIRST
    value = (value ^ (value >> 15)) * _SECOND
    return value ^ (value >> 15)


@triton.jit
def _gumbel(seeds, positions, row, token):  # type: ignore[no-untyped-def]
    key = _mix(tl.load(seeds + row).to(tl.uint32) ^ _mix(tl.load(positions + row).to(tl.uint32)))
    bits = _mix(key ^ _mix((token + _TOKEN_OFFSET).to(tl.uint32)))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, _ALMOST_ONE)
    # -log(1 - u), by its series where 1 - u would round.
    waited = tl.where(u < 0.015625, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
    return -tl.log(waited)


@triton.jit
def _load(logits, row, token, VOCABULARY: tl.constexpr):  # type: ignore[no-untyped-def]
    at = logits + row.to(tl.int64) * VOCABULARY + token
    return tl.load(at, token < VOCABULARY, float("-inf")).to(tl.float32)


@triton.jit
def _scaled(logits, temperature, cutoff, row, token, VOCABULARY: tl.constexpr):  # type: ignore[no-untyped-def]
    x = _load(logits, row, token, VOCABULARY)
    return tl.where(x < tl.load(cutoff + row), float("-inf"), x / tl.load(temperature + row))


@triton.jit
def _store_best(scores, tokens, score, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Keep this block's winner. A NaN becomes +inf, which `choose` reports as broken."""
    best, index = tl.max(tl.where(score != score, float("inf"), score), 0, return_indices=True)
    part = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + part, best)
    tl.store(tokens + part, tl.program_id(1) * BLOCK + index)


@triton.jit
def pick_in_block(  # type: ignore[no-untyped-def]
    scores,
    tokens,
    logits,
    temperature,
    cutoff,
    seeds,
    positions,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is rows by blocks of the vocabulary."""
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = _load(logits, row, token, VOCABULARY)
    score = tl.where(score < tl.load(cutoff + row), float("-inf"), score)
    heat = tl.load(temperature + row)
    if heat > 0:
        score += heat * _gumbel(seeds, positions, row, token)
    _store_best(scores, tokens, score, BLOCK)


@triton.jit
def pick_residual_in_block(  # type: ignore[no-untyped-def]
    scores,
    tokens,
    masses,
    target,
    temperature,
    target_cutoff,
    draft,
    draft_cutoff,
    offsets,
    seeds,
    positions,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is rows by blocks of the vocabulary."""
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target_score = _scaled(target, temperature, target_cutoff, row, token, VOCABULARY)
    draft_score = _scaled(draft, temperature, draft_cutoff, row, token, VOCABULARY)
    target_probs = tl.exp(target_score + tl.load(offsets + 2 * row))
    residual = tl.maximum(target_probs - tl.exp(draft_score + tl.load(offsets + 2 * row + 1)), 0.0)
    score = tl.log(residual + _RESIDUAL_FLOOR * target_probs)
    _store_best(scores, tokens, score + _gumbel(seeds, positions, row, token), BLOCK)
    tl.store(masses + row * tl.num_programs(1) + tl.program_id(1), tl.sum(residual))


@triton.jit
def choose(picks, scores, tokens, PARTS: tl.constexpr, PARTS_BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Pick the best of the blocks' winners. The grid is rows."""
    row, part = tl.program_id(0), tl.arange(0, PARTS_BLOCK)
    score = tl.load(scores + row * PARTS + part, part < PARTS, float("-inf"))
    best, index = tl.max(score, 0, return_indices=True)
    token = tl.load(tokens + row * PARTS + index)
    tl.store(picks + row, tl.where(tl.abs(best) == float("inf"), _BROKEN, token))


@triton.jit
def log_mass_in_block(  # type: ignore[no-untyped-def]
    out, logits, temperature, cutoff, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    """The grid is rows by blocks of the vocabulary."""
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = _scaled(logits, temperature, cutoff, row, token, VOCABULARY)
    top = tl.maximum(tl.max(score), -1e30)
    mass = tl.sum(tl.exp(score - top))
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), top + tl.log(mass))


@triton.jit
def _from_key(key):  # type: ignore[no-untyped-def]
    """Return the float whose place among all floats is `key`, an int64 below 2**32."""
    signed = (key - 2147483648).to(tl.int32)
    return tl.where(signed < 0, signed ^ 2147483647, signed).to(tl.float32, bitcast=True)


@triton.jit
def _weigh(  # type: ignore[no-untyped-def]
    logits,
    row,
    floor,
    top,
    heat,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
):
    """Return the number, or else the weight, of the tokens whose logit reaches `floor`."""
    sums = tl.zeros([BLOCK], tl.float32)
    for low in range(0, VOCABULARY, BLOCK):
        x = _load(logits, row, low + tl.arange(0, BLOCK), VOCABULARY)
        sums += tl.where(x < floor, 0.0, 1.0 if COUNT else tl.exp((x - top) / heat))
    return tl.sum(sums)


@triton.jit
def _highest_floor(  # type: ignore[no-untyped-def]
    logits,
    row,
    wanted,
    top,
    heat,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    COUNT: tl.constexpr,
):
    """Find the highest floor that keeps `wanted`, bit by bit, so that nothing is sorted."""
    key, bit = tl.full([], 0, tl.int64), tl.full([], 2147483648, tl.int64)
    for _ in range(BITS):
        floor = _from_key(key + bit)
        kept = _weigh(logits, row, floor, top, heat, VOCABULARY, BLOCK, COUNT)
        key, bit = tl.where((kept >= wanted) & (floor <= top), key + bit, key), bit // 2
    floor = _from_key(key)
    return tl.where(floor != floor, float("-inf"), floor)


@triton.jit
def cutoff(  # type: ignore[no-untyped-def]
    out, logits, settings, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr
):
    """The grid is rows. BITS is how many leading bits of an fp32 the logits' type can set."""
    row = tl.program_id(0)
    heat, top_k = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_p, min_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for low in range(0, VOCABULARY, BLOCK):
        tops = tl.maximum(tops, _load(logits, row, low + tl.arange(0, BLOCK), VOCABULARY))
    top = tl.max(tops)
    floor = top
    if heat > 0:
        floor = top + heat * tl.log(min_p)
        if (top_k > 0) & (top_k < VOCABULARY):
            kth = _highest_floor(logits, row, top_k, top, heat, VOCABULARY, BLOCK, BITS, True)
            floor = tl.maximum(floor, kth)
        if top_p < 1:
            mass = top_p * _weigh(logits, row, floor, top, heat, VOCABULARY, BLOCK, False)
            nucleus = _highest_floor(logits, row, mass, top, heat, VOCABULARY, BLOCK, BITS, False)
            floor = tl.maximum(floor, nucleus)
    tl.store(out + row, floor)
