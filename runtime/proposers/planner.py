"""How many tokens each decode drafts in a step, and the blocks and catch-up which that takes."""

from typing import TYPE_CHECKING

from runtime.config import EngineConfig, is_model
from runtime.proposers.adaptive import AdaptiveLengths
from runtime.proposers.branching import OPTIONS
from runtime.proposers.lookup import copy_length
from runtime.step import DRAFT_REREAD, Work

if TYPE_CHECKING:
    from runtime.scheduler import Scheduler


class DraftPlanner:
    """The scheduler's policy for speculation. It lasts as long as one config."""

    def __init__(self, config: EngineConfig, scheduler: "Scheduler") -> None:
        self._config, self._has_model = config, is_model(config.draft)
        self.looks_up = not self._has_model or config.copy_from > 0
        self._target_pool, self._draft_pool = scheduler.target_pool, scheduler.draft_pool
        self._draft_context, self._tree_depth = scheduler.capacity.draft_context, config.tree_depth
        self._lookup = scheduler.executor.lookup
        self._counters = scheduler.counters
        self._k_by_batch = [0] * (config.max_batch + 1)
        for batch, k in config.schedule.items():
            self._k_by_batch[batch:] = [k] * len(self._k_by_batch[batch:])
        self.adaptive = None
        if config.k == "auto":
            assert scheduler.pass_costs is not None
            self.adaptive = AdaptiveLengths(scheduler.pass_costs)

    def plan(self, step: list[Work], batch: int, budget: int) -> int:
        """Give decodes their draft tokens, and return how much of `budget` that took."""
        k = min(self._k_by_batch[batch], budget // len(step))
        if not k:
            return 0
        wishes = [min(k, work.request.max_length - work.length - 1) for work in step]
        if self.looks_up:
            wishes = list(map(self._look_up, step, wishes))
        if self.adaptive:
            wishes = self.adaptive.choose(step, wishes)
        unclaimed = budget - k * len(step)
        for work, wanted in zip(step, wishes, strict=True):
            allowance, lease = unclaimed + k, work.request.target
            if work.length + wanted > lease.room and not self._target_pool.grow(
                lease, work.length + wanted
            ):
                wanted = lease.room - work.length  # draft tokens never cause a preemption
            if work.match:
                work.k, work.lookup = wanted, work.lookup[:wanted]
            elif wanted:
                allowance -= self._plan_draft_model(work, wanted, allowance)
            unclaimed = allowance - work.k
        return budget - unclaimed

    def _look_up(self, work: Work, k: int) -> int:
        """Copy if the match allows; else leave all k to the draft model, if there is one."""
        match, tokens = self._lookup(work.request, k)
        if count := copy_length(self._config.draft, self._config.copy_from, match, len(tokens)):
            work.match, work.lookup = match, tokens
        return count or k * self._has_model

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
            work.k = work.depth = min(k, allowance - catch_up)
            if self._tree_depth:
                work.branches, work.depth = (
                    not request.params.per_request,
                    min(work.k, self._tree_depth),
                )
                work.k = min(work.k, work.depth * (OPTIONS if work.branches else 1))
            lease.computed = length + work.k + 1 - DRAFT_REREAD
        self._counters.catch_up_tokens += catch_up
        return catch_up
