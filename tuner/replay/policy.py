"""How an outside engine's scheduling differs from ours. Its draft has no pool and never catches
up: it reads every row that the target does, in the same step."""

from dataclasses import dataclass, field

from runtime.budget import Capacity
from runtime.config import BLOCK_TOKENS, EngineConfig, is_model
from runtime.errors import BudgetError
from runtime.proposers.planner import DraftPlanner
from runtime.request import Request
from runtime.scheduler import Scheduler
from runtime.step import Work
from tuner.replay.costs import StepLoad


@dataclass
class Policy:
    context: int
    kv_tokens: dict[str, int]  # as the engine reported with each draft that it could run
    block_tokens: int
    drafts_ahead: bool  # these two as its adapter declares
    prefill_first: bool
    request_seconds: float = 0  # what its HTTP front adds to each request
    # By draft, its measured time over the cost model's. The engine shows no steps to fit again.
    corrections: dict[str, float] = field(default_factory=dict)

    def correction(self, config: EngineConfig, batch: int) -> float:
        """A draft's own correction holds only while it is switched on."""
        plain = self.corrections.get("none", 1)
        return self.corrections.get(config.draft, plain) if config.k_at(batch) else plain

    def capacity(self, config: EngineConfig) -> Capacity:
        if config.draft not in self.kv_tokens:
            raise BudgetError(f"The engine could not run with {config.draft}.")
        tokens = self.kv_tokens[config.draft]
        context = min(self.context, tokens)
        return Capacity(0, 0, 0, -(-tokens // BLOCK_TOKENS), 0, context, context)

    @property
    def scheduler(self) -> type[Scheduler]:
        return _PrefillFirst if self.prefill_first else _DecodeFirst


def in_lock_step(load: StepLoad, config: EngineConfig, drafts_ahead: bool) -> StepLoad:
    """`load` with the work that an outside engine's draft does in that step."""
    if not is_model(config.draft):
        return load
    k = config.k_at(load.entries)
    depths = (k,) * load.entries if drafts_ahead else load.ks or (0,)
    keys = load.keys * max(*depths, 1)
    return load._replace(
        draft_rows=load.rows, depths=depths, draft_keys=keys, draft_pairs=load.pairs
    )


class _LockStepPlanner(DraftPlanner):
    def _plan_draft_model(self, work: Work, k: int, allowance: int) -> int:
        work.k = work.depth = k
        return 0


class _DecodeFirst(Scheduler):
    planner_type = _LockStepPlanner
    prefill_share = 0


class _PrefillFirst(_DecodeFirst):
    def _schedule(self) -> list[Work]:
        self._decoding = False
        if step := super()._schedule():
            return step
        self._decoding = True
        return super()._schedule()

    def _schedule_decodes(self) -> tuple[list[Work], list[Request]]:
        if self._decoding:
            return super()._schedule_decodes()
        return [], [each for each in self.running if each.length - each.target.computed > 1]
