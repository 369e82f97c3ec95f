"""These rules shape a draft tree, in the engine and in replay.

A tree grows by beam search. Each pass of the draft reads the likeliest nodes of one depth, and
offers a few children for each. A node's chance is the product of the draft's confidences along its
path. The k likeliest nodes are then verified, and they always form a tree.
"""

from runtime.step import ScheduledRequest

OPTIONS = 4  # children of a node that the draft reads
WIDEST = 2  # nodes that it reads at one depth; a wider beam adds under 1% of accepted tokens
# A small model is less sure of its choices than the target's agreement with them warrants.
CONFIDENCE_TEMPERATURE = 0.6
NO_CONFIDENCE = -100.0  # the lowest log confidence in a token
UNDRAFTED = -1e9  # the log chance of a node that does not exist
# After its sure passes, the draft goes on only while some beam has this chance of being accepted.
WORTH_A_PASS = 0.6
_SURE_PASSES = 2
_WIDE_FROM = 6


def beam_width(k: int) -> int:
    return WIDEST if k >= _WIDE_FROM else 1


def most_nodes(depth: int, width: int) -> int:
    """Return how many nodes `depth` passes offer. A width of 0 stands for a chain."""
    return OPTIONS * (1 + (depth - 1) * width) if width else depth


def sure_passes(scheduled: ScheduledRequest) -> int:
    """Return the passes that the draft makes however unsure it is. They offer k nodes or more."""
    passes = _SURE_PASSES
    while passes < scheduled.depth and most_nodes(passes, scheduled.width) < scheduled.k:
        passes += 1
    return min(passes, scheduled.depth)


def stop_after(step: list[ScheduledRequest], passes: int) -> None:
    """Note in `step` that the draft made no more than `passes` passes."""
    for scheduled in step:
        scheduled.depth = min(scheduled.depth, passes)
