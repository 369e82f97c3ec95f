"""Made-up steps of a chosen size serve to time the device and to find its peak of memory."""

import time
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from runtime.budget import Capacity
from runtime.limits import BLOCK_TOKENS
from runtime.params import SamplingParams
from runtime.request import Request
from runtime.step import DRAFT_REREAD, ScheduledRequest


class Probe(NamedTuple):
    """A probe is a sequence of `length` tokens, whose last `rows` the target reads."""

    length: int
    rows: int = 1
    k: int = 0
    draft_rows: int = 0  # 0 with k above 0 stands for a lookup


def probe_step(
    probes: Sequence[Probe], params: SamplingParams, capacity: Capacity
) -> list[ScheduledRequest]:
    """Return a step for these probes.

    Running it overwrites the pools' first blocks, so the engine must be idle and then reset its
    prefix cache.
    """
    pools = cycle(range(capacity.target_blocks)), cycle(range(max(capacity.draft_blocks, 1)))
    step = []
    for slot, (length, rows, k, draft_rows) in enumerate(probes):
        request = Request([position % 64 for position in range(length)], params, slot=slot)
        for block_table, pool in zip((request.target, request.draft), pools, strict=True):
            block_table.blocks = list(islice(pool, -(-(length + k) // BLOCK_TOKENS)))
        draft_uncomputed = draft_rows + (DRAFT_REREAD if draft_rows and not k else 0)
        lookup = () if draft_rows else [0] * k
        depth = k if draft_rows else 0
        step.append(
            ScheduledRequest(
                request, 0, length, rows, rows, k, depth, draft_uncomputed, draft_rows, lookup
            )
        )
    return step


def time_probes(
    runner: Any,
    probes: Sequence[Probe],
    params: SamplingParams,
    capacity: Capacity,
    propose_only: bool,
    seconds: float,
) -> tuple[list[ScheduledRequest], list[tuple[float, ...]]]:
    """Repeat a step for about `seconds`, and return it with each repeat's times.

    The times are for each phase and then for the host. The first repeat may include compiling or
    faulting pages in.
    """
    step, samples = probe_step(probes, params, capacity), list[tuple[float, ...]]()
    launch = runner.repeater(step, propose_only)
    while len(samples) < 2 or (len(samples) < 8 and sum(map(sum, samples[1:])) < seconds):
        start = time.perf_counter()
        phases = launch()().seconds
        alone = time.perf_counter() - start
        if runner.stream.overlaps:  # Behind another step, the phases do not wait for the host.
            launch()
            phases = launch()().seconds
        samples.append((*phases, max(alone - sum(phases), 0)))
    return step, samples
