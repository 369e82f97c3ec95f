"""Acceptance as one number: the chance that a draft token stands, were it the same for each."""

import scipy


def tokens_per_step(chance: float, k: float) -> float:
    return (1 - chance ** (k + 1)) / (1 - chance)


def chance_of(length: float, k: float) -> float:
    """The inverse of `tokens_per_step`."""
    high = 1 - 1e-6
    wanted = min(max(length, 1), tokens_per_step(high, k))
    return scipy.optimize.brentq(lambda chance: tokens_per_step(chance, k) - wanted, 0, high)
