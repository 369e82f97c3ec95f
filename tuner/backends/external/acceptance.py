"""An external engine shows only counters of acceptance, so replay's record is built from those."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from runtime.counters import Counters
from runtime.limits import MAX_K
from tuner.engines.metrics import Reading
from tuner.replay.acceptance import acceptance_probability


def read_counters(reading: Reading, k: int) -> Counters:
    """Return what happened in `reading`, in which no step drafted more than `k` tokens."""
    counters = Counters(
        prompt_tokens=round(reading.count("cache_queries")),
        cached_tokens=round(reading.count("cache_hits")),
        preemptions=round(reading.count("preemptions")),
    )
    if not (k and (counts := reading.draft_counts())):
        return counters
    steps = round(counts.drafts)
    rates = [accepted / counts.drafts for accepted in counts.accepted_by_position[:k]]
    if not rates:  # SGLang does not count by position.
        probability = acceptance_probability(1 + counts.accepted / counts.drafts, k)
        rates = list(probability ** np.arange(1, k + 1))
    reached = np.round(steps * np.array([1, *rates, 0])).astype(int)
    accepted = np.repeat(np.arange(len(rates) + 1), -np.diff(reached))[::-1]
    # No engine says which steps drafted less than k, only how many tokens they all drafted.
    least = np.maximum(accepted, 1)
    room, spare = k - least, round(counts.drafted) - least.sum()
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


def synthesize_hits(
    by_accepted: Sequence[int], k: int, lengths: Sequence[int], cut_short: bool
) -> list[list[bool]]:
    """Make up, for each token of answers of `lengths`, whether the draft guesses it.

    The engine counted how many steps accepted 0, 1, ... `k` tokens. Those steps are shuffled and
    laid end to end, each as its hits and then a miss. Replay at `k` then gives the same counts, and
    replay at a smaller k gives a prediction.

    The draft never tried the token after `k` hits. That token is made a hit as often as the ones
    before it were. The same goes for each answer's last step, if the engine has `cut_short` its
    draft there.
    """
    rng, counts = np.random.default_rng(0), np.array(by_accepted[: k + 1])
    reached = counts[::-1].cumsum()[::-1]
    late = k // 2
    probability = reached[late + 1 :].sum() / max(reached[late:-1].sum(), 1)
    runs = rng.permutation(np.repeat(np.arange(k + 1), counts))
    unknown = runs == k
    if cut_short:
        unknown[: len(lengths)] = True
    ends = unknown & (rng.random(len(runs)) < probability)
    steps = ([True] * runs[index] + [bool(ends[index])] for index in rng.permutation(len(runs)))
    hits = cycle([hit for step in steps for hit in step] or [False])
    # An answer's first token comes from its prefill.
    return [[False, *islice(hits, length - 1)] for length in lengths]
