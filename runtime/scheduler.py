"""The scheduler picks each step's requests and their blocks, and commits the step's output.

It sees time and models only through its clock and executor, so replay drives this same code.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from runtime.blocks import BlockPool
from runtime.budget import Capacity
from runtime.config import EngineConfig
from runtime.counters import Counters
from runtime.limits import BLOCK_TOKENS
from runtime.proposers.adaptive import PassCosts
from runtime.proposers.interface import DraftKv, Proposer
from runtime.proposers.planner import DraftPlanner
from runtime.request import FinishReason, Request
from runtime.step import DRAFT_REREAD, NAN_TOKEN, Clock, Executor, ScheduledRequest, StepOutput


@dataclass(frozen=True)
class SchedulingPolicy:
    """The defaults are this engine's. Replay changes them to schedule as another engine does."""

    prefill_share: float = 0.5  # Draft tokens leave this share of a step to waiting prompts.
    prefill_first: bool = False  # If set, no request decodes while a prompt can be read.
    proposer: Proposer | None = None  # If given, it plans in place of the config's proposer.


_OWN_POLICY = SchedulingPolicy()


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        capacity: Capacity,
        clock: Clock,
        executor: Executor,
        overlap: bool = False,
        pass_costs: PassCosts | None = None,
        policy: SchedulingPolicy = _OWN_POLICY,
    ) -> None:
        """With `overlap`, each step is launched before the previous one's result is read. Only
        `k: auto` needs `pass_costs`."""
        self.clock, self.pass_costs, self._policy = clock, pass_costs, policy
        self.counters = Counters()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.on_step: list[Callable[[list[ScheduledRequest], StepOutput], None]] = []
        self.on_finish: list[Callable[[Request], None]] = []
        self._may_overlap = overlap
        self._in_flight: tuple[list[ScheduledRequest], Callable[[], StepOutput]] | None = None
        self.configure(config, capacity, executor)

    def configure(
        self, config: EngineConfig, capacity: Capacity, executor: Executor, keep_kv: bool = False
    ) -> None:
        """Change config between steps. Unless `keep_kv`, running requests are recomputed."""
        assert self._in_flight is None
        if not keep_kv:
            while self.running:
                self._preempt()
            self.target_pool = BlockPool(capacity.target_blocks)
            self.draft_pool = BlockPool(capacity.draft_blocks)
            self._free_slots = list(reversed(range(config.max_batch)))
        self.config, self.capacity, self.executor = config, capacity, executor
        self._chunk = config.prefill_chunk
        self._max_running = min(config.max_batch, self._chunk)  # every decode is sure of its row
        while len(self.running) > self._max_running:
            self._preempt()
        proposer, self._planner = self._policy.proposer or config.proposer, None
        if config.max_k:
            draft_kv = DraftKv(self.draft_pool, capacity.draft_context, self.counters)
            self._planner = DraftPlanner(
                config, proposer, executor, self.target_pool, draft_kv, self.pass_costs
            )
        self.overlaps = self._may_overlap and not (config.max_k and proposer.needs_last_token)

    def reset(self) -> None:
        """Drop what earlier requests left behind: cached prefixes and acceptance rates."""
        self.drain()
        self.target_pool.reset()
        self.draft_pool.reset()
        self.configure(self.config, self.capacity, self.executor, keep_kv=True)

    def detach(self) -> None:
        """Let go of the executor, and so of its memory, until the next `configure`."""
        vars(self).pop("executor", None)
        self._planner = None

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self._in_flight)

    def add(self, request: Request, arrived_at: float | None = None) -> None:
        request.max_length = request.fit(self.capacity.context)
        request.arrived_at = self.clock.monotonic() if arrived_at is None else arrived_at
        self.waiting.append(request)

    def abort(self, request: Request, reason: FinishReason = "abort") -> None:
        if request.finish_reason is None:
            self._finish(request, reason)

    def step(self) -> None:
        """Schedule a step, launch it, and commit the step that has finished."""
        step = self._schedule(decode=False) if self._policy.prefill_first else []
        step = step or self._schedule(decode=True)
        launched = (step, self.executor.launch(step)) if step else None
        if self.overlaps:
            launched, self._in_flight = self._in_flight, launched
        if launched:
            self._commit(launched[0], launched[1]())

    def drain(self) -> None:
        """Commit the step in flight, if there is one."""
        launched, self._in_flight = self._in_flight, None
        if launched:
            self._commit(launched[0], launched[1]())

    def _schedule(self, decode: bool) -> list[ScheduledRequest]:
        """Choose the next step, within the token budget `prefill_chunk`.

        Each decode gets a row first. Then the policy's share is set aside for prefill, draft tokens
        and the draft's catch-up take what they can, and all that is left goes to prefill.
        """
        preemptions = self.counters.preemptions
        step, prefilling = self._schedule_decodes(decode)
        spare = self._chunk - len(step)
        pending = 0
        for request in prefilling:
            pending += request.length - request.target.computed
        if self.waiting and preemptions == self.counters.preemptions:
            pending = self._admit(prefilling, pending, spare)
        if self._planner and step:
            kept = (
                min(pending, ceil(self._chunk * self._policy.prefill_share), spare)
                if pending
                else 0
            )
            spare -= self._planner.plan(step, len(self.running), spare - kept)
        for request in prefilling:
            if not spare:
                break
            uncomputed = request.length - request.target.computed
            rows = min(uncomputed, spare)
            spare -= rows
            step.append(ScheduledRequest(request, request.epoch, request.length, uncomputed, rows))
        for scheduled in step:
            request = scheduled.request
            request.target.computed += scheduled.rows + scheduled.k
            if scheduled.rows == scheduled.uncomputed:
                request.length += scheduled.k + 1
        return step

    def _schedule_decodes(self, decode: bool) -> tuple[list[ScheduledRequest], list[Request]]:
        """Schedule a row for each decoding request, and list those still in prefill."""
        step, prefilling = [], []
        for request in self.running:  # preemption shortens the list from its end as this goes
            length, block_table = request.length, request.target
            if length - block_table.computed > 1:
                prefilling.append(request)
            elif decode and length < request.max_length:
                while length > block_table.room and not self.target_pool.grow(block_table, length):
                    if self._preempt() is request:
                        break
                else:
                    step.append(ScheduledRequest(request, request.epoch, length, 1, 1))
        return step, prefilling

    def _admit(self, prefilling: list[Request], pending: int, spare: int) -> int:
        """Start waiting requests, in order, while this step has rows for them."""
        while self.waiting and pending < spare and len(self.running) < self._max_running:
            request = self.waiting[0]
            length, block_table = request.length, request.target
            if not self.target_pool.open(block_table, request.block_hashes(length - 1), length):
                break
            if request.scheduled_at is None:
                request.scheduled_at = self.clock.monotonic()
                request.cached_tokens = block_table.computed
                self.counters.prompt_tokens += length
                self.counters.cached_tokens += block_table.computed
            request.slot = self._free_slots.pop()
            self.running.append(self.waiting.popleft())
            prefilling.append(request)
            pending += length - block_table.computed
        return pending

    def _commit(self, step: list[ScheduledRequest], output: StepOutput) -> None:
        counters = self.counters
        counters.steps += 1
        counters.request_steps += len(step)
        counters.head_passes += output.head_passes
        for observe in self.on_step:
            observe(step, output)
        for index, scheduled in enumerate(step):
            request = scheduled.request
            if scheduled.epoch != request.epoch:
                continue
            tokens = request.tokens
            before = len(tokens)
            if scheduled.rows < scheduled.uncomputed:
                block_hashes = request.block_hashes(before - scheduled.uncomputed + scheduled.rows)
                self.target_pool.publish(request.target, block_hashes)
                continue
            picked = output.tokens[index]
            reason = self._emit(request, picked)
            emitted = len(tokens) - before
            counters.generation_tokens += emitted
            if output.reports and index in output.reports:
                request.reports += output.reports[index][:emitted]
            if scheduled.k:
                self._count_acceptance(scheduled, len(picked) - 1, emitted)
            if reason != "error":
                self._publish(scheduled, before)
            if reason:
                self._finish(request, reason)

    def _emit(self, request: Request, picked: Sequence[int]) -> FinishReason | None:
        """Append tokens up to the first that ends the request. A stop outranks the length cap."""
        if request.first_token_at is None:
            request.first_token_at = self.clock.monotonic()
        for token in picked:
            if token == NAN_TOKEN:
                return "error"
            request.tokens.append(token)
            if (request.watch and request.watch(token)) or token in request.stop_ids:
                return "stop"
        return "length" if len(request.tokens) >= request.max_length else None

    def _count_acceptance(self, scheduled: ScheduledRequest, accepted: int, emitted: int) -> None:
        """Take the rejected drafts off the lengths that scheduling advanced."""
        request, rejected = scheduled.request, scheduled.k - accepted
        request.length -= rejected
        request.target.computed -= rejected
        if scheduled.draft_rows and request.draft.room:
            request.draft.computed -= rejected
        if self._planner and self._planner.adaptive:
            self._planner.adaptive.observe(scheduled, accepted)
        request.drafts += 1
        request.draft_tokens += scheduled.k
        request.accepted_tokens += accepted
        self.counters.by_drafted[scheduled.k] += 1
        self.counters.by_accepted[accepted] += 1
        self.counters.emitted_tokens += emitted

    def _publish(self, scheduled: ScheduledRequest, length_before: int) -> None:
        """Offer the prefix cache the blocks that this step filled with committed tokens."""
        request = scheduled.request
        length = len(request.tokens)
        if (length - 1) // BLOCK_TOKENS > request.target.published:
            self.target_pool.publish(request.target, request.block_hashes(length - 1))
        if scheduled.draft_rows:
            read = length_before - scheduled.draft_uncomputed + scheduled.draft_rows
            settled = length - DRAFT_REREAD if scheduled.k else read
            if settled // BLOCK_TOKENS > request.draft.published:
                self.draft_pool.publish(request.draft, request.block_hashes(settled))

    def _preempt(self) -> Request:
        """Send the youngest running request back to wait. It recomputes what the cache loses."""
        request = self.running.pop()
        self._release(request)
        self.waiting.appendleft(request)
        self.counters.preemptions += 1
        return request

    def _finish(self, request: Request, reason: FinishReason) -> None:
        if request.slot < 0:
            self.waiting.remove(request)
        else:
            self.running.remove(request)
            self._release(request)
        request.finish_reason, request.finished_at = reason, self.clock.monotonic()
        for observe in self.on_finish:
            observe(request)

    def _release(self, request: Request) -> None:
        self.target_pool.release(request.target)
        self.draft_pool.release(request.draft)
        self._free_slots.append(request.slot)
        request.slot, request.length = -1, len(request.tokens)
        request.epoch += 1
