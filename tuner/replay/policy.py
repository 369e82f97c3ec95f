"""A replay policy says how one engine sizes its KV, schedules its steps and runs its draft."""

from dataclasses import dataclass, field

from runtime.budget import Capacity, Footprint, divide_memory
from runtime.config import EngineConfig
from runtime.errors import BudgetError
from runtime.limits import BLOCK_TOKENS
from runtime.proposers.draft_model import DraftModel
from runtime.proposers.interface import DraftKv
from runtime.proposers.registry import NO_DRAFT
from runtime.scheduler import SchedulingPolicy
from runtime.step import ScheduledRequest
from tuner.replay.costs import StepLoad
from tuner.workload.runs import Run
from tuner.workload.windows import Job, Window


class ReplayPolicy:
    """This is the built-in engine's policy. Another engine overrides what it does differently."""

    def capacity(self, config: EngineConfig, footprints: dict[str, Footprint]) -> Capacity:
        draft = footprints[config.draft] if config.proposer.needs_kv else None
        return divide_memory(config, footprints[config.target], draft)

    def scheduling(self, config: EngineConfig) -> SchedulingPolicy:
        return SchedulingPolicy()

    def step_load(self, load: StepLoad, config: EngineConfig) -> StepLoad:
        """Return the work that the engine does in a step that the scheduler made as `load`."""
        return load

    def correction(self, config: EngineConfig, batch: int) -> float:
        """Return the factor on a step's time."""
        return 1

    def private_from(self, job: Job, shared: int) -> int | None:
        """Return where `job` stops using the prefix cache, if its prompt shares `shared` tokens."""
        return job.private_from

    def as_served(self, run: Run, window: Window) -> Run:
        """Return a replayed run as the engine's clients would time it."""
        return run

    def knows_each_token(self, config: EngineConfig) -> bool:
        """Say whether the record shows which draft tokens are accepted, and not only how many."""
        return True


@dataclass
class ExternalPolicy(ReplayPolicy):
    """An external engine's draft has no pool of its own and never catches up. It reads every row
    that the target does, in the same step."""

    context: int
    kv_tokens: dict[str, int]  # as the engine reported with each draft that it could run
    block_tokens: int
    drafts_ahead: bool  # these two as its adapter declares
    prefill_first: bool
    request_seconds: float = 0  # what its HTTP front adds to each request
    # By draft, its measured time over the cost model's. The engine shows no steps to fit again.
    corrections: dict[str, float] = field(default_factory=dict)

    def correction(self, config: EngineConfig, batch: int) -> float:
        """A draft's own correction holds only while it drafts."""
        plain = self.corrections.get(NO_DRAFT, 1)
        return self.corrections.get(config.draft, plain) if config.k_at(batch) else plain

    def capacity(self, config: EngineConfig, footprints: dict[str, Footprint]) -> Capacity:
        if config.draft not in self.kv_tokens:
            raise BudgetError(f"The engine could not run with {config.draft}.")
        tokens = self.kv_tokens[config.draft]
        context = min(self.context, tokens)
        return Capacity(0, 0, 0, -(-tokens // BLOCK_TOKENS), 0, context, context)

    def scheduling(self, config: EngineConfig) -> SchedulingPolicy:
        proposer = LockStepDraft(config.draft) if config.proposer.needs_kv else None
        return SchedulingPolicy(0, self.prefill_first, proposer)

    def step_load(self, load: StepLoad, config: EngineConfig) -> StepLoad:
        return in_lock_step(load, config, self.drafts_ahead)

    def private_from(self, job: Job, shared: int) -> int | None:
        if job.private_from is not None:
            shared = job.private_from
        return shared - shared % self.block_tokens

    def as_served(self, run: Run, window: Window) -> Run:
        return run.delayed(self.request_seconds, window.concurrency)

    def knows_each_token(self, config: EngineConfig) -> bool:
        return not config.proposer.records_guesses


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
