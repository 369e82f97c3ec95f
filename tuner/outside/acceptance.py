"""Acceptance from an engine's counters, which is all that an opaque draft shows of itself."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from runtime.config import MAX_K
from runtime.counters import Counters
from tuner.watch.chance import chance_of
from tuner.watch.scrape import Reading
from tuner.watch.signals import read_signals


def read_counters(reading: Reading, k: int) -> Counters:
    """What happened in `reading`, where no step drafted more than `k` tokens."""
    counters = Counters(
        prompt_tokens=round(reading.count("cache_queries")),
        cached_tokens=round(reading.count("cache_hits")),
        preemptions=round(reading.count("preemptions")),
    )
    signals = read_signals(reading, 0, None)
    if not (k and signals.acceptance_length and signals.mean_k):
        return counters
    steps, rates = round(reading.count("drafts")), signals.acceptance_by_position[:k]
    if not rates:  # SGLang has none by position
        rates = list(chance_of(signals.acceptance_length, k) ** np.arange(1, k + 1))
    reached = np.round(steps * np.array([1, *rates, 0])).astype(int)
    accepted = np.repeat(np.arange(len(rates) + 1), -np.diff(reached))[::-1]
    # No engine says which steps drafted less than k, only how many tokens they all drafted.
    least = np.maximum(accepted, 1)
    room, spare = k - least, round(signals.mean_k * steps) - least.sum()
    drafted = least + np.clip(spare - (room.cumsum() - room), 0, room)
    counters.by_accepted = np.bincount(accepted, minlength=MAX_K + 1).tolist()
    counters.by_drafted = np.bincount(drafted, minlength=MAX_K + 1).tolist()
    return counters


def unread_figures(reading: Reading) -> tuple[str, ...]:
    """Return the figures that `read_counters` had to leave at 0, or to make up for replay."""
    given = {name for name, _ in reading.counts}
    needs = {
        "cache_hit_rate": "cache_queries",
        "preemptions": "preemptions",
        "accepted_per_position": "accepted_at" if reading.count("drafts") else None,
    }
    lacking = (figure for figure, series in needs.items() if series and series not in given)
    return "draft_waits", "drafted_per_position", *lacking


def likely_hits(
    by_accepted: Sequence[int], k: int, lengths: Sequence[int], cut_short: bool
) -> list[list[bool]]:
    """For answers of `lengths`, whether the draft guesses each token, such that drafting `k` would
    accept runs of just the lengths that were counted. Replay then tells what any smaller k would.

    The token after a whole run was never guessed, and it is a hit as often as those before it were.
    So is the token after each answer's last run, if the engine had `cut_short` its draft there.
    """
    rng, counts = np.random.default_rng(0), np.array(by_accepted[: k + 1])
    reached = counts[::-1].cumsum()[::-1]
    late = k // 2
    chance = reached[late + 1 :].sum() / max(reached[late:-1].sum(), 1)
    runs = rng.permutation(np.repeat(np.arange(k + 1), counts))
    unknown = runs == k
    unknown[: len(lengths) * cut_short] = True
    ends = unknown & (rng.random(len(runs)) < chance)
    steps = ([True] * runs[index] + [bool(ends[index])] for index in rng.permutation(len(runs)))
    hits = cycle([hit for step in steps for hit in step] or [False])
    # An answer's first token comes from its prefill.
    return [[False, *islice(hits, length - 1)] for length in lengths]
