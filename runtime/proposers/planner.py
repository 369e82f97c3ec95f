"""The planner shares a step's token budget among the draft tokens of its decoding requests."""

from runtime.blocks import BlockPool
from runtime.config import EngineConfig
from runtime.proposers.adaptive import AdaptiveLengths, PassCosts
from runtime.proposers.interface import DraftKv, Proposer
from runtime.step import Executor, ScheduledRequest


class DraftPlanner:
    """The scheduler makes a new planner for each config."""

    def __init__(
        self,
        config: EngineConfig,
        proposer: Proposer,
        executor: Executor,
        target_pool: BlockPool,
        draft_kv: DraftKv,
        pass_costs: PassCosts | None,
    ) -> None:
        self._proposer, self._lookup = proposer, executor.lookup
        self._target_pool, self._draft_kv = target_pool, draft_kv
        self._k_by_batch = [0] * (config.max_batch + 1)
        for batch, k in config.schedule.items():
            self._k_by_batch[batch:] = [k] * len(self._k_by_batch[batch:])
        self.adaptive = None
        if config.k == "auto":
            assert pass_costs is not None
            self.adaptive = AdaptiveLengths(pass_costs, proposer, config.tree_depth)

    def plan(self, step: list[ScheduledRequest], batch: int, budget: int) -> int:
        """Give each decode its draft tokens, and return how much of `budget` that took."""
        k = min(self._k_by_batch[batch], budget // len(step))
        if not k:
            return 0
        for scheduled in step:
            scheduled.depth_limit = min(k, scheduled.request.max_length - scheduled.length - 1)
        lengths = [self._most(scheduled, k) for scheduled in step]
        if self.adaptive:
            lengths = self.adaptive.choose(step, lengths)
        unclaimed = budget - k * len(step)
        for scheduled, wanted in zip(step, lengths, strict=True):
            allowance, block_table = unclaimed + k, scheduled.request.target
            end = scheduled.length + wanted
            if end > block_table.room and not self._target_pool.grow(block_table, end):
                wanted = block_table.room - scheduled.length  # Drafts never cause a preemption.
            if scheduled.match:
                scheduled.k, scheduled.lookup = wanted, scheduled.lookup[:wanted]
            elif wanted:
                allowance -= self._proposer.plan_model(scheduled, wanted, allowance, self._draft_kv)
            unclaimed = allowance - scheduled.k
        return budget - unclaimed

    def _most(self, scheduled: ScheduledRequest, k: int) -> int:
        """Return how many tokens to copy, or else how many the proposer's model may draft."""
        proposer, ahead = self._proposer, scheduled.depth_limit
        if proposer.needs_last_token:
            match, tokens = self._lookup(scheduled.request, ahead)
            if count := proposer.copy_length(match, len(tokens)):
                scheduled.match, scheduled.lookup = match, tokens
                return count
            if not proposer.needs_kv:
                return 0
        return k if ahead and proposer.branches(scheduled) else ahead
