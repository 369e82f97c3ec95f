"""Continuous batching: who runs in each step, on which blocks, and what a step's result changes.

It sees time and models only through its clock and executor, so replay drives this same code.
"""

from collections import deque
from collections.abc import Callable, Sequence
from math import ceil

from runtime.blocks import BlockPool
from runtime.budget import Capacity
from runtime.config import BLOCK_TOKENS, EngineConfig
from runtime.counters import Counters
from runtime.proposers.adaptive import PassCosts
from runtime.proposers.planner import DraftPlanner
from runtime.request import FinishReason, Request
from runtime.step import BROKEN, DRAFT_REREAD, Clock, Executor, Outcome, Work


class Scheduler:
    planner_type = DraftPlanner
    prefill_share = 0.5  # of a step's rows, which draft tokens must leave to waiting prompts

    def __init__(
        self,
        config: EngineConfig,
        capacity: Capacity,
        clock: Clock,
        executor: Executor,
        overlap: bool = False,
        pass_costs: PassCosts | None = None,
    ) -> None:
        """With `overlap`, each step is launched before the previous one's result is read. Only
        `k: auto` needs `pass_costs`."""
        self.clock, self.pass_costs = clock, pass_costs
        self.counters = Counters()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.on_step: list[Callable[[list[Work], Outcome], None]] = []
        self.on_finish: list[Callable[[Request], None]] = []
        self._may_overlap = overlap
        self._in_flight: tuple[list[Work], Callable[[], Outcome]] | None = None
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
            self._seats = list(reversed(range(config.max_batch)))
        self.config, self.capacity, self.executor = config, capacity, executor
        self._chunk = config.prefill_chunk
        self._max_running = min(config.max_batch, self._chunk)  # every decode is sure of its row
        while len(self.running) > self._max_running:
            self._preempt()
        self._planner = self.planner_type(config, self) if config.max_k else None
        # A lookup needs the last token, so it cannot run ahead of the device.
        self._overlap = self._may_overlap and not (self._planner and self._planner.looks_up)

    def forget(self) -> None:
        """Drop what earlier requests left behind: cached prefixes, and their acceptance."""
        self.drain()
        self.target_pool.forget()
        self.draft_pool.forget()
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
        """Schedule, run, commit."""
        step = self._schedule()
        launched = (step, self.executor.launch(step)) if step else None
        if self._overlap:
            launched, self._in_flight = self._in_flight, launched
        if launched:
            self._commit(launched[0], launched[1]())

    def drain(self) -> None:
        """Commit the step in flight, if there is one."""
        launched, self._in_flight = self._in_flight, None
        if launched:
            self._commit(launched[0], launched[1]())

    def _schedule(self) -> list[Work]:
        """Spend `prefill_chunk`: a row for each decode, then up to half kept for prefill, then
        draft tokens and the draft's catch-up, and all that is left on prefill."""
        preemptions = self.counters.preemptions
        step, prefilling = self._schedule_decodes()
        spare = self._chunk - len(step)
        pending = 0
        for request in prefilling:
            pending += request.length - request.target.computed
        if self.waiting and preemptions == self.counters.preemptions:
            pending = self._admit(prefilling, pending, spare)
        if self._planner and step:
            kept = min(pending, ceil(self._chunk * self.prefill_share), spare) if pending else 0
            spare -= self._planner.plan(step, len(self.running), spare - kept)
        for request in prefilling:
            if not spare:
                break
            behind = request.length - request.target.computed
            rows = min(behind, spare)
            spare -= rows
            step.append(Work(request, request.epoch, request.length, behind, rows))
        for work in step:
            request = work.request
            request.target.computed += work.rows + work.k
            if work.rows == work.behind:
                request.length += work.k + 1
        return step

    def _schedule_decodes(self) -> tuple[list[Work], list[Request]]:
        """One row for each request that is past its prefill, and the requests that are not."""
        step, prefilling = [], []
        for request in self.running:  # preemption shortens the list from its end as this goes
            length, lease = request.length, request.target
            if length - lease.computed > 1:
                prefilling.append(request)
            elif length < request.max_length:
                while length > lease.room and not self.target_pool.grow(lease, length):
                    if self._preempt() is request:
                        break
                else:
                    step.append(Work(request, request.epoch, length, 1, 1))
        return step, prefilling

    def _admit(self, prefilling: list[Request], pending: int, spare: int) -> int:
        """Seat waiting requests, in order, while this step has rows for them."""
        while self.waiting and pending < spare and len(self.running) < self._max_running:
            request = self.waiting[0]
            length, lease = request.length, request.target
            if not self.target_pool.open(lease, request.digests(length - 1), length):
                break
            if request.scheduled_at is None:
                request.scheduled_at = self.clock.monotonic()
                request.cached_tokens = lease.computed
                self.counters.prompt_tokens += length
                self.counters.cached_tokens += lease.computed
            request.seat = self._seats.pop()
            self.running.append(self.waiting.popleft())
            prefilling.append(request)
            pending += length - lease.computed
        return pending

    def _commit(self, step: list[Work], outcome: Outcome) -> None:
        counters = self.counters
        counters.steps += 1
        counters.request_steps += len(step)
        counters.head_passes += outcome.head_passes
        for observe in self.on_step:
            observe(step, outcome)
        for index, work in enumerate(step):
            request = work.request
            if work.epoch != request.epoch:
                continue
            tokens = request.tokens
            before = len(tokens)
            if work.rows < work.behind:
                digests = request.digests(before - work.behind + work.rows)
                self.target_pool.publish(request.target, digests)
                continue
            picked = outcome.tokens[index]
            reason = self._emit(request, picked)
            emitted = len(tokens) - before
            counters.generation_tokens += emitted
            if outcome.reports and index in outcome.reports:
                request.reports += outcome.reports[index][:emitted]
            if work.k:
                self._count_acceptance(work, len(picked) - 1, emitted)
            if reason != "error":
                self._publish(work, before)
            if reason:
                self._finish(request, reason)

    def _emit(self, request: Request, picked: Sequence[int]) -> FinishReason | None:
        """Append tokens up to the first that ends the request. A stop outranks the length cap."""
        if request.first_token_at is None:
            request.first_token_at = self.clock.monotonic()
        for token in picked:
            if token == BROKEN:
                return "error"
            request.tokens.append(token)
            if (request.watch and request.watch(token)) or token in request.stop_ids:
                return "stop"
        return "length" if len(request.tokens) >= request.max_length else None

    def _count_acceptance(self, work: Work, accepted: int, emitted: int) -> None:
        """Take the rejected drafts off the lengths that scheduling advanced."""
        request, rejected = work.request, work.k - accepted
        request.length -= rejected
        request.target.computed -= rejected
        if work.draft_rows and request.draft.room:
            request.draft.computed -= rejected
        if self._planner and self._planner.adaptive:
            self._planner.adaptive.observe(work, accepted)
        request.drafts += 1
        request.draft_tokens += work.k
        request.accepted_tokens += accepted
        self.counters.by_drafted[work.k] += 1
        self.counters.by_accepted[accepted] += 1
        self.counters.emitted_tokens += emitted

    def _publish(self, work: Work, length_before: int) -> None:
        """Offer the prefix cache the blocks that this step filled with committed tokens."""
        request = work.request
        length = len(request.tokens)
        if (length - 1) // BLOCK_TOKENS > request.target.published:
            self.target_pool.publish(request.target, request.digests(length - 1))
        if work.draft_rows:
            read = length_before - work.draft_behind + work.draft_rows
            settled = length - DRAFT_REREAD if work.k else read
            if settled // BLOCK_TOKENS > request.draft.published:
                self.draft_pool.publish(request.draft, request.digests(settled))

    def _preempt(self) -> Request:
        """Send the youngest running request back to wait. It recomputes what the cache loses."""
        request = self.running.pop()
        self._unseat(request)
        self.waiting.appendleft(request)
        self.counters.preemptions += 1
        return request

    def _finish(self, request: Request, reason: FinishReason) -> None:
        if request.seat < 0:
            self.waiting.remove(request)
        else:
            self.running.remove(request)
            self._unseat(request)
        request.finish_reason, request.finished_at = reason, self.clock.monotonic()
        for observe in self.on_finish:
            observe(request)

    def _unseat(self, request: Request) -> None:
        self.target_pool.release(request.target)
        self.draft_pool.release(request.draft)
        self._seats.append(request.seat)
        request.seat, request.length = -1, len(request.tokens)
        request.epoch += 1
