"""An external engine schedules differently from ours, and replay follows it.

Its draft has no pool of its own and never catches up. It reads every row that the target does, in
the same step.
"""

from dataclasses import dataclass, field

from runtime.budget import Capacity
from runtime.config import EngineConfig
from runtime.errors import BudgetError
from runtime.limits import BLOCK_TOKENS
from runtime.proposers.draft_model import DraftModel
from runtime.proposers.interface import DraftKv
from runtime.proposers.registry import NO_DRAFT
from runtime.scheduler import SchedulingPolicy
from runtime.step import ScheduledRequest
from tuner.replay.costs import StepLoad


@dataclass
class ExternalPolicy:
    context: int
    kv_tokens: dict[str, int]  # as the engine reported with each draft that it could run
    block_tokens: int
    drafts_ahead: bool  # these two as its adapter declares
    prefill_first: bool
    request_seconds: float = 0  # what its HTTP front adds to each request
    # By draft, its measured time over the cost model's. The engine shows no steps to fit again.
    corrections: dict[str, float] = field(default_factory=dict)

    def correction(self, config: EngineConfig, batch: int) -> float:
        """Return the factor on a step's time. A draft's own holds only while it drafts."""
        plain = self.corrections.get(NO_DRAFT, 1)
        return self.corrections.get(config.draft, plain) if config.k_at(batch) else plain

    def capacity(self, config: EngineConfig) -> Capacity:
        if config.draft not in self.kv_tokens:
            raise BudgetError(f"The engine could not run with {config.draft}.")
        tokens = self.kv_tokens[config.draft]
        context = min(self.context, tokens)
        return Capacity(0, 0, 0, -(-tokens // BLOCK_TOKENS), 0, context, context)

    def scheduling(self, config: EngineConfig) -> SchedulingPolicy:
        proposer = LockStepDraft(config.draft) if config.proposer.needs_kv else None
        return SchedulingPolicy(0, self.prefill_first, proposer)


class LockStepDraft(DraftModel):
    """It shares the target's blocks and reads what the target reads, so it never catches up."""

    def plan_model(self, scheduled: ScheduledRequest, k: int, budget: int, kv: DraftKv) -> int:
        scheduled.k = scheduled.depth = k
        return 0


def in_lock_step(load: StepLoad, config: EngineConfig, drafts_ahead: bool) -> StepLoad:
    """Return `load` with the work that an external engine's draft does in that step."""
    if not config.proposer.needs_kv:
        return load
    k = config.k_at(load.entries)
    depths = (k,) * load.entries if drafts_ahead else load.ks or (0,)
    keys = load.keys * max(*depths, 1)
    return load._replace(
        draft_rows=load.rows, depths=depths, draft_keys=keys, draft_pairs=load.pairs
    )
