"""These proposers run a model. `execution/drafter.py` carries out their plans on the device."""

from dataclasses import dataclass

from runtime.proposers.branching import OPTIONS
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

    def plan_model(self, scheduled: ScheduledRequest, k: int, budget: int, kv: DraftKv) -> int:
        length, block_table = scheduled.length, scheduled.request.draft
        k = min(k, kv.context - length + 1)
        if k < 1 or not _reserve(scheduled, length + k - 1, kv):
            kv.pool.release(block_table)
            return 0
        scheduled.draft_uncomputed = uncomputed = length - block_table.computed
        catch_up = uncomputed - DRAFT_REREAD if uncomputed > DRAFT_REREAD else 0
        if catch_up >= budget:
            scheduled.draft_rows = catch_up = budget
            block_table.computed += catch_up
        else:
            scheduled.draft_rows = uncomputed
            scheduled.k = scheduled.depth = min(k, budget - catch_up)
            if self.tree_depth:
                self._make_tree(scheduled)
            block_table.computed = length + scheduled.k + 1 - DRAFT_REREAD
        kv.counters.catch_up_tokens += catch_up
        return catch_up

    def _make_tree(self, scheduled: ScheduledRequest) -> None:
        scheduled.branches = not scheduled.request.params.per_request
        scheduled.depth = min(scheduled.k, self.tree_depth)
        scheduled.k = min(scheduled.k, scheduled.depth * (OPTIONS if scheduled.branches else 1))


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
