"""These Triton kernels sample and verify over the vocabulary.

They read logits as they are stored.
"""

import triton
import triton.language as tl

from runtime import step
from runtime.kernels import noise
from runtime.proposers import branching

_FIRST, _SECOND = map(tl.constexpr, noise.MULTIPLIERS)
_TOKEN_OFFSET = tl.constexpr(noise.TOKEN_OFFSET)
_ALMOST_ONE = tl.constexpr(noise.ALMOST_ONE)
_RESIDUAL_FLOOR = tl.constexpr(noise.RESIDUAL_FLOOR)
_BROKEN = tl.constexpr(step.NAN_TOKEN)
_OPTIONS = tl.constexpr(branching.OPTIONS)
_CONFIDENCE_TEMPERATURE = tl.constexpr(branching.CONFIDENCE_TEMPERATURE)
_NO_CONFIDENCE = tl.constexpr(branching.NO_CONFIDENCE)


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
def load_logits(logits, row, token, VOCABULARY: tl.constexpr):  # type: ignore[no-untyped-def]
    at = logits + row.to(tl.int64) * VOCABULARY + token
    return tl.load(at, token < VOCABULARY, float("-inf")).to(tl.float32)


@triton.jit
def _scaled(logits, temperature, cutoff, row, token, VOCABULARY: tl.constexpr):  # type: ignore[no-untyped-def]
    x = load_logits(logits, row, token, VOCABULARY)
    return tl.where(x < tl.load(cutoff + row), float("-inf"), x / tl.load(temperature + row))


@triton.jit
def _log_sum(score):  # type: ignore[no-untyped-def]
    top = tl.maximum(tl.max(score), -1e30)
    return top + tl.log(tl.sum(tl.exp(score - top)))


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
    score = load_logits(logits, row, token, VOCABULARY)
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
def choose(  # type: ignore[no-untyped-def]
    picks, scores, tokens, PARTS: tl.constexpr, PARTS_BLOCK: tl.constexpr
):
    """Pick the best of the blocks' winners. The grid is rows."""
    row, part = tl.program_id(0), tl.arange(0, PARTS_BLOCK)
    score = tl.load(scores + row * PARTS + part, part < PARTS, float("-inf"))
    best, index = tl.max(score, 0, return_indices=True)
    token = tl.load(tokens + row * PARTS + index)
    tl.store(picks + row, tl.where(tl.abs(best) == float("inf"), _BROKEN, token))


@triton.jit
def log_mass_in_block(  # type: ignore[no-untyped-def]
    out,
    logits,
    temperature,
    cutoff,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is rows by blocks of the vocabulary."""
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = _scaled(logits, temperature, cutoff, row, token, VOCABULARY)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), _log_sum(score))


@triton.jit
def _take_best(score, rank):  # type: ignore[no-untyped-def]
    """Return the OPTIONS highest scores, best first, and the `rank` of each. Low ranks win ties."""
    option = tl.arange(0, _OPTIONS)
    scores, ranks = tl.zeros([_OPTIONS], tl.float32), tl.zeros([_OPTIONS], tl.int32)
    for index in tl.static_range(_OPTIONS):
        best = tl.max(score)
        taken = tl.min(tl.where(score == best, rank, 2147483647))
        scores = tl.where(option == index, best, scores)
        ranks = tl.where(option == index, taken, ranks)
        score = tl.where(rank == taken, float("-inf"), score)
    return scores, ranks


@triton.jit
def options_in_block(  # type: ignore[no-untyped-def]
    masses,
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
    """Keep a block's best tokens and its log mass. The grid is rows by blocks of the vocabulary."""
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score, heat = load_logits(logits, row, token, VOCABULARY), tl.load(temperature + row)
    if heat > 0:
        score = tl.where(score < tl.load(cutoff + row), float("-inf"), score)
        score += heat * _gumbel(seeds, positions, row, token)
    score /= _CONFIDENCE_TEMPERATURE
    part = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(masses + part, _log_sum(score))
    best, taken = _take_best(tl.where(score != score, float("-inf"), score), token)
    tl.store(scores + part * _OPTIONS + tl.arange(0, _OPTIONS), best)
    tl.store(tokens + part * _OPTIONS + tl.arange(0, _OPTIONS), taken)


@triton.jit
def choose_options(  # type: ignore[no-untyped-def]
    confidence,
    options,
    masses,
    scores,
    tokens,
    PARTS: tl.constexpr,
    PARTS_BLOCK: tl.constexpr,
):
    """Pick the best of the blocks' best tokens. The grid is rows."""
    row, part, kept = (
        tl.program_id(0),
        tl.arange(0, PARTS_BLOCK),
        tl.arange(0, PARTS_BLOCK * _OPTIONS),
    )
    mass = _log_sum(tl.load(masses + row * PARTS + part, part < PARTS, float("-inf")))
    at, inside = row * PARTS * _OPTIONS + kept, kept < PARTS * _OPTIONS
    score, token = tl.load(scores + at, inside, float("-inf")), tl.load(tokens + at, inside, 0)
    best, taken = _take_best(score, token)
    sure, option = best - mass, row * _OPTIONS + tl.arange(0, _OPTIONS)
    tl.store(confidence + option, tl.where(sure > _NO_CONFIDENCE, sure, _NO_CONFIDENCE))
    tl.store(options + option, taken)
