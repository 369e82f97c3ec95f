"""The simulator runs the engine's own scheduler on a virtual clock, with a record for models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle, islice
from typing import NamedTuple

from runtime.budget import Capacity, Footprint
from runtime.config import EngineConfig
from runtime.limits import MAX_K
from runtime.proposers.branching import stop_after, sure_passes
from runtime.proposers.registry import proposer_for
from runtime.request import Request
from runtime.scheduler import Scheduler
from runtime.step import ScheduledRequest, StepOutput, verify_chunks
from tuner.replay.costs import CostModel, describe, steady_load
from tuner.replay.policy import ExternalPolicy, ReplayPolicy
from tuner.replay.record import Record
from tuner.workload.runs import Run, drive
from tuner.workload.windows import Job, Window

_STOP = -2  # stands for an answer's last token, whether an end token or a stop string ended it
_STOP_IDS = frozenset([_STOP])


@dataclass(slots=True)
class _ReplayState:
    """This holds a request's answer, and what each proposer would achieve at each token."""

    source: int
    tokens: list[int]
    chain_runs: list[int]
    matches: list[int]
    lookup_runs: list[int]
    position: int = 0  # as the device would know it, which may be a step ahead of the host
    epoch: int = 0


class _Device:
    """The scheduler takes this as both its clock and its executor."""

    def __init__(self, simulator: "Simulator", policy: ReplayPolicy, config: EngineConfig) -> None:
        chunk, padded = config.verify_chunk, simulator.costs.padded
        self._timer = simulator.timer(config.draft, chunk)
        self._simulator, self._stops_early = simulator, config.tree_depth > 0 and not padded
        self._now = self._free_at = 0.0
        self._config, self._policy = config, policy
        self._head_passes = cache(lambda ks: len(verify_chunks(ks, chunk)))

    def monotonic(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        self._now += seconds

    def lookup(self, request: Request, k: int) -> tuple[int, Sequence[int]]:
        return request.state.matches[request.output_length], range(k)

    def launch(self, step: list[ScheduledRequest]) -> Callable[[], StepOutput]:
        picking = [scheduled for scheduled in step if scheduled.rows == scheduled.uncomputed]
        for scheduled in picking:
            script = scheduled.request.state
            if script.epoch != scheduled.epoch:
                script.epoch, script.position = scheduled.epoch, scheduled.request.output_length
        if self._stops_early:
            stop_after(picking, max(map(self._passes, picking), default=0))
        picked = []
        for scheduled in picking:
            script = scheduled.request.state
            start = script.position
            if scheduled.width:
                shape = scheduled.k, scheduled.depth, scheduled.width
                runs = self._simulator.tree_runs(script.source, self._config.draft, *shape)
                run = runs[start % len(runs)]
            else:
                run = (script.chain_runs if scheduled.depth else script.lookup_runs)[start]
            script.position = start + 1 + (run if run < scheduled.k else scheduled.k)
            picked.append(script.tokens[start : script.position])
        load = self._policy.step_load(describe(step), self._config)
        factor = self._policy.correction(self._config, load.entries)
        draft, score, verify, host = self._timer(load)
        draft, score, verify, host = factor * draft, factor * score, factor * verify, factor * host
        self._now += host
        done = self._free_at = max(self._free_at, self._now) + draft + score + verify

        def wait() -> StepOutput:
            if done > self._now:
                self._now = done
            passes = self._head_passes(load.ks)
            return StepOutput(picked, (draft, score, verify), passes, {})

        return wait

    def _passes(self, scheduled: ScheduledRequest) -> int:
        """Return the passes that the draft would make for this request alone."""
        if not scheduled.width:
            return scheduled.depth
        script = scheduled.request.state
        promise = self._simulator.tree_promise(script.source, self._config.draft, scheduled.width)
        return max(promise[script.position % len(promise)], sure_passes(scheduled))


class Machine(NamedTuple):
    costs: CostModel
    footprints: dict[str, Footprint]
    overlap: bool


@dataclass
class Simulator:
    """It holds all that replay needs, as plain data that a study folder can keep."""

    record: Record
    costs: CostModel
    footprints: dict[str, Footprint]
    overlap: bool
    policy: ExternalPolicy | None = None  # A study folder stores null for the default policy.
    # By `tensor_parallel`, where that differs from the base config's.
    sharded: dict[int, Machine] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._policy = self.policy or ReplayPolicy()
        self._script = cache(self._replay_lists)
        self._lookups = cache(self.record.lookups)
        self._chain_runs = cache(self.record.chain_runs)
        self.tree_runs = cache(self.record.tree_runs)
        self.tree_promise = cache(self.record.tree_promise)
        self.timer = cache(self.costs.timer)
        self._pass_costs = cache(self.costs.pass_costs)
        self._sharded = {n: Simulator(self.record, *each) for n, each in self.sharded.items()}

    def of(self, config: EngineConfig) -> "Simulator":
        """Return the simulator whose costs and sizes hold on `config`'s number of ranks."""
        return self._sharded.get(config.tensor_parallel, self)

    def capacity(self, config: EngineConfig) -> Capacity:
        return self._policy.capacity(config, self.of(config).footprints)

    def knows_each_token(self, config: EngineConfig) -> bool:
        return self._policy.knows_each_token(config)

    def decode_seconds(self, config: EngineConfig, batch: int, context: int) -> float:
        """Return the time of a step in which `batch` requests of `context` tokens all decode."""
        load = self._policy.step_load(steady_load(batch, config.k_at(batch), context), config)
        return sum(self.of(config).timer(config.draft, config.verify_chunk)(load))

    def run(
        self,
        config: EngineConfig,
        window: Window,
        observe: Callable[[list[ScheduledRequest], StepOutput], None] | None = None,
    ) -> Run:
        """Replay `window`. Raise BudgetError if `config` does not fit its memory."""
        if (other := self.of(config)) is not self:
            return other.run(config, window, observe)
        policy = self._policy
        device, capacity = _Device(self, policy, config), self.capacity(config)
        costs, scheduling = self._pass_costs(config.draft), policy.scheduling(config)
        scheduler = Scheduler(config, capacity, device, device, self.overlap, costs, scheduling)
        draft, method = config.draft, config.verification

        def make_request(job: Job) -> Request:
            natural = job.params.ignore_eos == self.record.prompts[job.source].params.ignore_eos
            lists = self._script(job.source, draft, method, job.params.max_tokens or 1, natural)
            script = _ReplayState(job.source, *lists)
            private = policy.private_from(job, self.record.prompts[job.source].shared)
            return Request(job.tokens, job.params, _STOP_IDS, None, private, state=script)

        drive(scheduler, scheduler.step, window.warm_up(), make_request)
        if observe:
            scheduler.on_step.append(observe)
        run = drive(scheduler, scheduler.step, window, make_request)[0]
        return policy.as_served(run, window)

    def _replay_lists(
        self, source: int, draft: str, method: str, length: int, natural: bool
    ) -> tuple[list[int], list[int], list[int], list[int]]:
        """Return the lists for a request of up to `length` tokens. Past the record, they repeat."""
        answer = self.record.answers[source]
        chain_runs = (
            self._chain_runs(source, draft, method) if proposer_for(draft).records_guesses else [0]
        )
        needed = max(length, answer.length) + 2 * (MAX_K + 1)
        lists = answer.tokens, chain_runs, *self._lookups(source)
        tokens, chain_runs, matches, copies = (list(islice(cycle(x), needed)) for x in lists)
        if natural and answer.stopped:
            tokens[answer.length - 1] = _STOP
        return tokens, chain_runs, matches, copies
