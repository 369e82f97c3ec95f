"""`k: auto` gives each step's rows to the draft tokens likeliest to be accepted, while they pay."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from runtime.proposers.branching import OPTIONS
from runtime.proposers.interface import Proposer
from runtime.step import DRAFT_REREAD, ScheduledRequest

_HOPE = 0.6  # the acceptance assumed before any is seen, with the weight of one token
_REQUEST_PRIOR_WEIGHT = 40  # a request's own record counts beside this many tokens of everyone's
_MEMORY = 0.985  # the share of a record that each further token leaves standing
# Records also fade with every step, back towards hope. So a draft that was dropped is tried again
# every hundred steps or so, which is how a change for the better is noticed.
_FADE = 0.998
_LONGEST_MATCH = 8
_WORTH_IT = 1.01
_FIRST_DEPTH = 4  # of trees
_RUNNER_UP = 0.25  # the chance that a node is right, given that its better siblings are wrong


class PassCosts(NamedTuple):
    """Each of these gives the seconds for one pass of so many rows, with the output head."""

    target: Callable[[int], float]
    draft: Callable[[int], float]


@dataclass(slots=True)
class _Record:
    hits: float = 0
    tries: float = 0


@lru_cache(maxsize=4096)
def _tree_nodes(chance: float, count: int, deepest: int) -> list[tuple[float, int]]:
    """Return the chance and depth of a typical tree's nodes, given that of a first choice."""
    options = [chance] + [
        min((1 - chance) * _RUNNER_UP * (1 - _RUNNER_UP) ** rank, chance)
        for rank in range(OPTIONS - 1)
    ]
    nodes: list[tuple[float, int]] = []
    frontier = [(-1.0, 0)]
    while frontier and len(nodes) <= count:
        against, depth = heapq.heappop(frontier)
        nodes.append((-against, depth))
        for option in options if depth < deepest else ():
            heapq.heappush(frontier, (against * option, depth + 1))
    return nodes[1:]


class AdaptiveLengths:
    def __init__(self, costs: PassCosts, proposer: Proposer, tree_depth: int) -> None:
        self._costs, self._branches, self._tree_depth = costs, proposer.branches, tree_depth
        self._deepest = min(tree_depth, _FIRST_DEPTH)
        # Under 0, the draft model's record; above, that of copies after a match of that length.
        self._records: dict[int, _Record] = defaultdict(_Record)

    def observe(self, scheduled: ScheduledRequest, accepted: int) -> None:
        depth = scheduled.depth or scheduled.k
        tries = min(accepted + 1, depth)  # those after the first miss were never tested
        hits: float = accepted
        if scheduled.width:
            # A tree does not show whether its first choices were right. So the chance moves towards
            # the one at which a typical tree would have done as well as this.
            chance = self._chance(scheduled)
            nodes = _tree_nodes(round(chance, 2), scheduled.k, scheduled.depth_limit)
            hits = tries * chance + (1 - chance) * (accepted - sum(each for each, _ in nodes))
        record, kept = self._records[min(scheduled.match, _LONGEST_MATCH)], _MEMORY**tries
        record.hits, record.tries = record.hits * kept + hits, record.tries * kept + tries
        if not scheduled.match:
            request = scheduled.request
            request.recent_hits = request.recent_hits * kept + hits
            request.recent_tries = request.recent_tries * kept + tries

    def choose(self, step: list[ScheduledRequest], most: list[int]) -> list[int]:
        """Return a k of at most `most` for each decode, for the most expected tokens a second.

        This also sets the depth that each tree may reach.
        """
        for record in self._records.values():
            record.hits *= _FADE
            record.tries *= _FADE
        # The best depth for trees changes slowly, so only those near the last one are tried.
        near = {self._deepest + change for change in (-1, 0, 1)}
        depths = sorted(near.intersection(range(1, self._tree_depth + 1))) or [0]
        plans = {depth: self._best_offers(step, most, depth) for depth in depths}
        self._deepest = max(plans, key=lambda depth: plans[depth][0])
        chosen, reached = [0] * len(step), [0] * len(step)
        for _, depth, index in plans[self._deepest][1]:
            chosen[index] += 1
            step[index].depth_limit = reached[index] = max(reached[index], depth)
        return chosen

    def _best_offers(
        self, step: list[ScheduledRequest], most: list[int], deepest: int
    ) -> tuple[float, list[tuple[float, int, int]]]:
        """Return the best rate of tokens, and the draft tokens that give it.

        Each of those is minus its chance, its depth, and its request's index.
        """
        offers = []
        for index, scheduled in enumerate(step):
            chance = self._chance(scheduled)
            if not scheduled.match and self._branches(scheduled):
                limit = min(deepest, scheduled.depth_limit)
                nodes = _tree_nodes(round(chance, 2), most[index], limit)
                offers += [(-each, depth, index) for each, depth in nodes]
            else:
                offers += [(-(chance**depth), depth, index) for depth in range(1, most[index] + 1)]
        offers.sort()

        target, draft = self._costs
        tokens, drafting_seconds = float(len(step)), 0.0
        best, taken = _WORTH_IT * tokens / target(len(step)), 0
        drafting = [0] * (max(most) + 1)  # requests in each of the draft's passes
        depths = [0] * len(step)
        for count, (against, depth, index) in enumerate(offers, 1):
            tokens -= against
            if not step[index].match and depth > depths[index]:
                depths[index] = depth
                rows, drafting[depth] = drafting[depth], drafting[depth] + 1
                drafting_seconds += draft(rows + 1) - (draft(rows) if rows else 0)
                drafting_seconds += self._catch_up_seconds(step[index]) if depth == 1 else 0
            if (rate := tokens / (target(len(step) + count) + drafting_seconds)) > best:
                best, taken = rate, count
        return best, offers[:taken]

    def _chance(self, scheduled: ScheduledRequest) -> float:
        record = self._records[min(scheduled.match, _LONGEST_MATCH)]
        common = (record.hits + _HOPE) / (record.tries + 1)
        if scheduled.match:
            return common
        request, weight = scheduled.request, _REQUEST_PRIOR_WEIGHT
        own = (request.recent_hits + weight * common) / (request.recent_tries + weight)
        return min(max(own, 0), 1)

    def _catch_up_seconds(self, scheduled: ScheduledRequest) -> float:
        """Return this step's share of the draft's catch-up, which later steps also use."""
        request = scheduled.request
        uncomputed = scheduled.length - request.draft.computed
        if uncomputed <= DRAFT_REREAD:
            return 0
        steps_left = max(min(request.max_length - scheduled.length, 384) / 3, 1)
        return (self._costs.draft(uncomputed) - self._costs.draft(1)) / steps_left
