"""This module shapes a draft tree. It takes numpy arrays as well as tensors, so replay shares it.

A tree is the draft's chain of first choices, with runners-up as leaves beside it. So the draft runs
as it does for a chain, and an accepted path differs from the chain in its last token at most.
"""

from typing import Any

OPTIONS = 4  # at each depth: the first choice and three runners-up
# A small model is less sure of its choices than the target's agreement with them warrants.
CONFIDENCE_TEMPERATURE = 0.6
UNDRAFTED = -1e9


def rank_nodes(log_confidence: Any) -> Any:
    """Rank the nodes of each tree by their chance to be accepted.

    The input is [trees, depth, OPTIONS], and the result is [trees, depth * OPTIONS]. A node never
    precedes its parent or a better sibling, so the first k always form a tree.
    """
    first = log_confidence[:, :, :1]
    chance = first.cumsum(1) + (log_confidence - first)
    return (-chance).reshape(len(chance), -1).argsort(stable=True).argsort()
