"""This module checks whether speculation changed an external engine's answers.

The engine shows no margins to judge a single difference by, and its own answers vary with the
batch. So only the rate of differences can tell.
"""

from collections.abc import Iterable

import scipy

from tuner.storage.result import Difference, Equality
from tuner.workload.corpus import common_length

Pair = tuple[list[int], list[int]]

# Near-ties in bf16 flip about one token in a hundred, when only the shape of a step changes.
_ROUNDING_RATE = 0.02
_FALSE_ALARMS = 0.001


def _partings(pairs: Iterable[Pair]) -> tuple[list[int], int, int]:
    """Return where answers first differ, and how many tokens and answers were compared."""
    lengths = [(common_length(*pair), pair[0] != pair[1]) for pair in pairs]
    return [length for length, parted in lengths if parted], sum(map(sum, lengths)), len(lengths)


def compare(speculated: Iterable[Pair], baselines: Iterable[Pair]) -> Equality:
    """Compare the rates of difference. Each pair holds two answers to one greedy request."""
    usual, usual_tokens, _ = _partings(baselines)
    positions, tokens, answers = _partings(speculated)
    allowed = max(2 * len(usual) / max(usual_tokens, 1), _ROUNDING_RATE)
    fault = bool(scipy.stats.poisson.sf(len(positions) - 1, allowed * tokens) < _FALSE_ALARMS)
    differences = [
        Difference(position=at, margin=None, tolerance=0, fault=fault) for at in positions
    ]
    return Equality(compared=answers, identical=answers - len(positions), differences=differences)
