"""How many tokens each decode drafts in a step, and the blocks and catch-up which that takes."""

from typing import TYPE_CHECKING

from runtime.config import LOOKUPS, EngineConfig
from runtime.step import DRAFT_REREAD, Work

if TYPE_CHECKING:
    from runtime.scheduler import Scheduler


class DraftPlanner:
    """The scheduler's policy for speculation. It lasts as long as one config."""

    def __init__(self, config: EngineConfig, scheduler: "Scheduler") -> None:
        self.looks_up = config.draft in LOOKUPS
        self._target_pool, self._draft_pool = scheduler.target_pool, scheduler.draft_pool
        self._draft_context = scheduler.capacity.draft_context
        self._lookup = scheduler.executor.lookup
        self._counters = scheduler.counters
        self._k_by_batch = [0] * (config.max_batch + 1)
        for batch, k in config.schedule.items():
            self._k_by_batch[batch:] = [k] * len(self._k_by_batch[batch:])

    def plan(self, step: list[Work], batch: int, budget: int) -> int:
        """Give decodes their draft tokens, and return how much of `budget` that took."""
        k = min(self._k_by_batch[batch], budget // len(step))
        if not k:
            return 0
        unclaimed = budget - k * len(step)
        for work in step:
            request = work.request
            allowance = unclaimed + k
            wanted = min(k, request.max_length - work.length - 1)
            lease = request.target
            if work.length + wanted > lease.room and not self._target_pool.grow(
                lease, work.length + wanted
            ):
                wanted = lease.room - work.length  # draft tokens never cause a preemption
            if wanted and self.looks_up:
                work.lookup = self._lookup(request, wanted)
                work.k = len(work.lookup)
            elif wanted:
                allowance -= self._plan_draft_model(work, wanted, allowance)
            unclaimed = allowance - work.k
        return budget - unclaimed

    def _plan_draft_model(self, work: Work, k: int, allowance: int) -> int:
        """Set the draft's rows and `work.k`. Returns the rows spent on catching up."""
        request, length = work.request, work.length
        lease, pool = request.draft, self._draft_pool
        k = min(k, self._draft_context - length + 1)
        needed = length + k - 1
        if k < 1:
            pool.release(lease)
            return 0
        if needed > lease.room and not (
            pool.grow(lease, needed)
            if lease.room
            else pool.open(lease, request.digests(length - DRAFT_REREAD), needed)
        ):
            pool.release(lease)
            self._counters.draft_waits += 1
            return 0
        work.draft_behind = behind = length - lease.computed
        catch_up = behind - DRAFT_REREAD if behind > DRAFT_REREAD else 0
        if catch_up >= allowance:
            work.draft_rows = catch_up = allowance
            lease.computed += catch_up
        else:
            work.draft_rows = behind
            work.k = min(k, allowance - catch_up)
            lease.computed = length + work.k + 1 - DRAFT_REREAD
        self._counters.catch_up_tokens += catch_up
        return catch_up
