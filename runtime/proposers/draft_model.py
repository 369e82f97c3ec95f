"""These proposers run a model. `execution/drafter.py` carries out their plans on the device."""

from dataclasses import dataclass

from runtime.proposers.branching import beam_width, most_nodes
from runtime.proposers.interface import DraftKv, Proposer
from runtime.step import DRAFT_REREAD, ScheduledRequest


@dataclass
class DraftModel(Proposer):
    """A smaller model drafts. With `copy_from`, a match that long is copied from instead."""

    model: str
    copy_from: int = 0
    tree_depth: int = 0
    kind: str = "model"
    needs_kv = records_guesses = True

    def __post_init__(self) -> None:
        self.needs_last_token = self.copy_from > 0

    def copy_length(self, match: int, k: int) -> int:
        return min(k, match) if 0 < self.copy_from <= match else 0

    def branches(self, scheduled: ScheduledRequest) -> bool:
        return self.tree_depth > 0 and not scheduled.request.params.per_request

    def plan_model(self, scheduled: ScheduledRequest, k: int, budget: int, kv: DraftKv) -> int:
        length, block_table = scheduled.length, scheduled.request.draft
        k = min(k, kv.context - length + 1)
        depth, width = self._shape(scheduled, k)
        if k < 1 or not _reserve(scheduled, length + max(k - 1, (depth - 1) * width), kv):
            kv.pool.release(block_table)
            return 0
        scheduled.draft_uncomputed = uncomputed = length - block_table.computed
        catch_up = uncomputed - DRAFT_REREAD if uncomputed > DRAFT_REREAD else 0
        if catch_up >= budget:
            scheduled.draft_rows = catch_up = budget
            block_table.computed += catch_up
        else:
            scheduled.draft_rows = uncomputed
            k = min(k, budget - catch_up)
            scheduled.depth, scheduled.width = self._shape(scheduled, k)
            scheduled.k = min(k, most_nodes(scheduled.depth, scheduled.width))
            block_table.computed = length + scheduled.k + 1 - DRAFT_REREAD
        kv.counters.catch_up_tokens += catch_up
        return catch_up

    def _shape(self, scheduled: ScheduledRequest, k: int) -> tuple[int, int]:
        """Return the depth and width for k draft tokens."""
        depth = min(k, self.tree_depth or k, scheduled.depth_limit)
        return depth, beam_width(k) if self.branches(scheduled) else 0


class DraftHead(DraftModel):
    """A head drafts from the target's hidden states. Only external engines can run one."""

    needs_hidden_states = True


def _reserve(scheduled: ScheduledRequest, tokens: int, kv: DraftKv) -> bool:
    """Give the request draft blocks for `tokens`. Return False if the pool has too few."""
    request, block_table = scheduled.request, scheduled.request.draft
    if tokens <= block_table.room:
        return True
    if block_table.room:
        reserved = kv.pool.grow(block_table, tokens)
    else:
        cached = request.block_hashes(scheduled.length - DRAFT_REREAD)
        reserved = kv.pool.open(block_table, cached, tokens)
    if not reserved:
        kv.counters.draft_waits += 1
    return reserved
