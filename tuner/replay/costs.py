"""The cost model says how long a step takes on this hardware.

Each pass over a model costs a rising, piecewise-linear function of its rows. Attention adds a cost
for each key read and each query-key pair. All of it is one non-negative least-squares fit.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # which loads a subpackage when it is first used, and replay alone needs none

from runtime.proposers.adaptive import PassCosts
from runtime.step import DRAFT_REREAD, ScheduledRequest, padded_rows, verify_chunks

KNOTS = (1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
DRAFT, SCORE, VERIFY, HOST = range(4)


class StepLoad(NamedTuple):
    """A step's cost depends on nothing but this."""

    entries: int
    rows: int
    draft_rows: int  # in the draft's first pass
    ks: tuple[int, ...]  # of the entries that pick a token
    depths: tuple[int, ...]  # of those that use the draft model, once for each row of a pass
    keys: int
    pairs: int
    draft_keys: int
    draft_pairs: int


def describe(step: list[ScheduledRequest]) -> StepLoad:
    rows = keys = pairs = draft_rows = draft_keys = draft_pairs = 0
    ks, depths = [], []
    for scheduled in step:
        k = scheduled.k
        count = scheduled.rows + k
        end = scheduled.length - scheduled.uncomputed + count
        rows += count
        keys += end
        pairs += count * (end - count // 2)
        if scheduled.rows == scheduled.uncomputed:
            ks.append(k)
        if count := scheduled.draft_rows:
            end = scheduled.length - scheduled.draft_uncomputed + count
            draft_rows += count
            draft_keys += (scheduled.depth or 1) * end
            depths += [scheduled.depth] * (scheduled.width or 1)
            draft_pairs += count * (end - count // 2)
    return StepLoad(
        len(step), rows, draft_rows, tuple(ks), tuple(depths), keys, pairs, draft_keys, draft_pairs
    )


def steady_load(batch: int, k: int, context: int) -> StepLoad:
    """Return a step in which every request decodes, and drafts `k` tokens with a model."""
    keys, ks = batch * context, (k,) * batch
    drafting = (DRAFT_REREAD * batch, ks, ks) if k else (0, ks, ())
    return StepLoad(batch, batch * (k + 1), *drafting, keys, keys * (k + 1), keys * k, 0)


class Timing(NamedTuple):
    """This is one timed step."""

    load: StepLoad
    draft: str
    verify_chunk: int
    # Each item is some phases and the time that they took together.
    seconds: tuple[tuple[tuple[int, ...], float], ...]
    ranks: int = 1


def _passes(
    load: Sequence, draft: str, verify_chunk: int, padded: bool
) -> Iterator[tuple[int, str, int]]:
    """Yield the phase, the curve and the rows of each pass in a step."""
    _, rows, draft_rows, ks, depths = load[:5]
    pad = padded_rows if padded else int
    yield HOST, "step", 1
    yield SCORE, "target", pad(rows)
    for chunk in verify_chunks(ks, verify_chunk):
        yield VERIFY, "head", chunk.rows
    if draft_rows:
        yield DRAFT, f"model {draft}", pad(draft_rows)
        for ahead in range(max(depths)):
            count = sum(depth > ahead for depth in depths)
            if ahead:
                yield DRAFT, f"model {draft}", pad(count)
            for start in range(0, count, verify_chunk):
                yield DRAFT, f"head {draft}", min(verify_chunk, count - start)
    elif any(ks):
        yield DRAFT, "lookup", 1


def _rates(draft: str) -> list[tuple[int, str, str]]:
    """Return the phase, the name and the StepLoad field of each cost that is linear."""
    rates = [(HOST, "entries", "entries"), (SCORE, "keys", "keys"), (SCORE, "pairs", "pairs")]
    return [
        *rates,
        (DRAFT, f"keys {draft}", "draft_keys"),
        (DRAFT, f"pairs {draft}", "draft_pairs"),
    ]


def _basis(rows: int, knots: Sequence[int]) -> list[float]:
    """Return a constant, and then the rows that fall in each segment. The last has no end."""
    edges = pairwise([*knots[:-1], float("inf")]) if len(knots) > 1 else ()
    return [1, *(min(max(rows - low, 0), high - low) for low, high in edges)]


@dataclass
class CostModel:
    curves: dict[str, tuple[list[int], list[float]]]  # knots, and the weights of `_basis`
    rates: dict[str, float]
    padded: bool

    @classmethod
    def fit(cls, timings: Sequence[Timing], padded: bool, opaque: bool = False) -> "CostModel":
        """Fit a model that minimises the relative error of each timing.

        `opaque` timings show only whole steps, so they can place the bends of the target's curve
        and of no other.
        """
        passes = [list(_passes(t.load, t.draft, t.verify_chunk, padded)) for t in timings]
        seen: dict[str, set[int]] = defaultdict(set)
        for _, curve, rows in (item for items in passes for item in items):
            seen[curve].add(rows)
        knots = {curve: _knots(rows) for curve, rows in seen.items()}
        if opaque:
            knots |= {c: sorted({1, max(rows)}) for c, rows in seen.items() if c != "target"}
        names = [name for timing in timings for _, name, _ in _rates(timing.draft)]
        sizes = dict.fromkeys(names, 1) | {curve: len(at) for curve, at in knots.items()}
        starts = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
        basis = cache(lambda curve, rows: _basis(rows, knots[curve]))

        equations, targets = [], []
        for timing, items in zip(timings, passes, strict=True):
            terms = np.zeros((4, sum(sizes.values())))
            for phase, curve, rows in items:
                terms[phase, starts[curve] : starts[curve] + sizes[curve]] += basis(curve, rows)
            for phase, name, field in _rates(timing.draft):
                terms[phase, starts[name]] = getattr(timing.load, field)
            total = sum(seconds for _, seconds in timing.seconds)
            for phases, seconds in timing.seconds:
                equations.append(terms[list(phases)].sum(0) / total)
                targets.append(seconds / total)
        # Opaque timings cannot tell a curve that flattens, with dear attention, from a straight
        # one. Past its first few rows a real pass never flattens, so there its slopes only rise.
        sums = np.eye(sum(sizes.values()))
        if opaque:
            at = knots["target"]
            rising = slice(starts["target"] + bisect(at, 4) + 1, starts["target"] + len(at))
            sums[rising, rising] = np.tri(len(sums[rising]))
        weights = (sums @ _solve(np.array(equations) @ sums, np.array(targets))).tolist()
        curves = {c: (at, weights[starts[c] : starts[c] + len(at)]) for c, at in knots.items()}
        return cls(curves, {name: weights[starts[name]] for name in names}, padded)

    def pass_seconds(self, curve: str, rows: int) -> float:
        knots, weights = self.curves.get(curve, ([1], [0.0]))
        return sum(term * weight for term, weight in zip(_basis(rows, knots), weights, strict=True))

    def pass_costs(self, draft: str) -> PassCosts:
        """Return the costs that the engine would have timed for `k: auto`."""

        def both(body: str, head: str) -> Callable[[int], float]:
            return cache(lambda rows: self.pass_seconds(body, rows) + self.pass_seconds(head, rows))

        return PassCosts(both("target", "head"), both(f"model {draft}", f"head {draft}"))

    def timer(self, draft: str, verify_chunk: int) -> Callable[[StepLoad], tuple[float, ...]]:
        """Return a function that gives a step's seconds in draft, score, verify and the host."""
        entry, key, pair, draft_key, draft_pair = (
            self.rates.get(n, 0) for _, n, _ in _rates(draft)
        )
        pass_seconds = cache(self.pass_seconds)

        @lru_cache(maxsize=2**16)
        def passes(shape: tuple) -> list[float]:
            seconds = [0.0, 0.0, 0.0, entry * shape[0]]
            for phase, curve, rows in _passes(shape, draft, verify_chunk, self.padded):
                seconds[phase] += pass_seconds(curve, rows)
            return seconds

        def timer(load: StepLoad) -> tuple[float, ...]:
            propose, score, verify, host = passes(load[:5])
            propose += draft_key * load.draft_keys + draft_pair * load.draft_pairs
            return propose, score + key * load.keys + pair * load.pairs, verify, host

        return timer


def _knots(seen: set[int]) -> list[int]:
    """Return the rows at which a curve may bend. Every segment must hold a timing."""
    knots = [1]
    for knot in KNOTS[1:]:
        if knot <= max(seen) and any(knots[-1] < rows <= knot for rows in seen):
            knots.append(knot)
    return knots if len(knots) > 1 or max(seen) == 1 else [1, max(seen)]


def _solve(equations: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve with reweighting, so that a step which the machine interrupted counts for little."""
    scale = np.maximum(np.linalg.norm(equations, axis=0), 1e-30)
    equations, trust = equations / scale, np.ones(len(targets))
    for _ in range(3):
        weighted = equations * trust[:, None], targets * trust
        weights, _ = scipy.optimize.nnls(*weighted, maxiter=100 * len(scale))
        trust = np.sqrt(0.1 / np.maximum(np.abs(equations @ weights - targets), 0.1))
    return weights / scale
