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
            self.adaptive = AdaptiveLengths(pass_costs)

    def plan(self, step: list[ScheduledRequest], batch: int, budget: int) -> int:
        """Give each decode its draft tokens, and return how much of `budget` that took."""
        k = min(self._k_by_batch[batch], budget // len(step))
        if not k:
            return 0
        lengths = [min(k, each.request.max_length - each.length - 1) for each in step]
        if self._proposer.needs_last_token:
            lengths = list(map(self._look_up, step, lengths))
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

    def _look_up(self, scheduled: ScheduledRequest, k: int) -> int:
        """Return how many tokens to copy, or else how many the proposer's model may draft."""
        match, tokens = self._lookup(scheduled.request, k)
        if count := self._proposer.copy_length(match, len(tokens)):
            scheduled.match, scheduled.lookup = match, tokens
            return count
        return k if self._proposer.needs_kv else 0
