"""A run is what each request of a window saw, from a real or a replayed scheduler."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runtime.counters import Counters
from runtime.errors import RequestError
from runtime.request import Request
from runtime.scheduler import Scheduler
from runtime.step import ScheduledRequest, StepOutput
from tuner.workload.windows import Job, Window


class Served(NamedTuple):
    """All times are in seconds from the run's start."""

    arrived: float
    first_token: float
    finished: float
    tokens: int


@dataclass
class Run:
    served: list[Served]
    failed: int
    seconds: float
    counters: Counters = field(default_factory=Counters)
    phase_seconds: tuple[float, float, float] = (0, 0, 0)  # draft, score, verify
    outputs: list[list[int]] = field(default_factory=list)  # for each job; measured runs only
    unread: tuple[str, ...] = ()  # The figures that the engine's counters do not give.

    def delayed(self, seconds: float, concurrency: int | None) -> "Run":
        """Return the run as it would be if each request had spent `seconds` on its way in."""
        served = [request._replace(arrived=request.arrived - seconds) for request in self.served]
        in_a_row = len(served) / concurrency if concurrency else 1
        return replace(self, served=served, seconds=self.seconds + in_a_row * seconds)


def drive(
    scheduler: Scheduler,
    step: Callable[[], None],
    window: Window,
    make_request: Callable[[Job], Request],
) -> tuple[Run, list[Request]]:
    """Serve `window`. A request's latency counts from its arrival, even if a step was running."""
    clock, before = scheduler.clock, scheduler.counters.copy()
    requests = [make_request(job) for job in window.jobs]
    start, limit = clock.monotonic(), window.concurrency
    pending = deque((start + job.arrival, r) for job, r in zip(window.jobs, requests, strict=True))
    running, waiting = scheduler.running, scheduler.waiting
    phases = [0.0, 0.0, 0.0]

    def time_phases(_: list[ScheduledRequest], output: StepOutput) -> None:
        draft, score, verify = output.seconds
        phases[:] = phases[0] + draft, phases[1] + score, phases[2] + verify

    scheduler.on_step.append(time_phases)
    try:
        while pending or running or waiting:
            while pending and (
                len(running) + len(waiting) < limit if limit else pending[0][0] <= clock.monotonic()
            ):
                due, request = pending.popleft()
                try:
                    scheduler.add(request, None if limit else due)
                except RequestError:
                    request.finish_reason = "error"
            if running or waiting:
                step()
            elif pending:
                scheduler.drain()
                clock.sleep(max(pending[0][0] - clock.monotonic(), 1e-9))
        scheduler.drain()
    finally:
        scheduler.on_step.remove(time_phases)

    served = [
        Served(
            r.arrived_at - start, r.first_token_at - start, r.finished_at - start, r.output_length
        )
        for r in requests
        if r.finish_reason != "error" and r.first_token_at is not None and r.finished_at is not None
    ]
    seconds = max((request.finished for request in served), default=clock.monotonic() - start)
    counters = scheduler.counters.plus(before, -1)
    failed = len(requests) - len(served)
    return Run(served, failed, seconds, counters, (phases[0], phases[1], phases[2])), requests
