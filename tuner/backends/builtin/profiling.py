"""This module times real steps over rows, context length and head passes, for the cost model."""

from collections.abc import Iterable, Iterator
from statistics import median

from runtime.engine import Engine
from runtime.execution.probe import Probe, time_probes
from runtime.limits import BLOCK_TOKENS, MAX_K
from runtime.params import SamplingParams
from runtime.step import DRAFT_REREAD
from tuner.replay.costs import DRAFT, HOST, KNOTS, SCORE, VERIFY, Timing, describe

# A series of growing steps ends after one this slow; the model goes on from there in a line.
_SLOW_SECONDS = 0.5
_SHORT, _LONG = 48, 1024
_BATCHES = (1, 4, 16, 64)


def profile(engine: Engine, params: SamplingParams) -> list[Timing]:
    """Time the idle engine's draft model if it has one, and otherwise its target."""
    capacity, config = engine.scheduler.capacity, engine.config
    drafting = config.proposer.needs_kv
    context = min(capacity.context, capacity.draft_context) if drafting else capacity.context
    room = max(context - 2, 1)
    short, long = min(_SHORT, room), min(_LONG, room)
    knots = [rows for rows in KNOTS if rows <= config.prefill_chunk]
    batches = [count for count in _BATCHES if count <= config.max_batch]

    def split(rows: int, most: int) -> list[int]:
        return [min(most, rows - start) for start in range(0, rows, most)]

    series: list[Iterable[list[Probe]]]
    if drafting:
        reread = min(DRAFT_REREAD, short)
        series = [
            ([Probe(n + DRAFT_REREAD, 1, 0, n) for n in split(rows, room)] for rows in knots),
            ([Probe(short, 1, 1, reread)] * count for count in knots if count <= config.max_batch),
            ([Probe(short, 1, 2, reread)] * count for count in knots if count <= config.max_batch),
            ([Probe(long, 1, 1, reread)] * count for count in batches),
            [[Probe(long, 1, 0, max(min(32, long - DRAFT_REREAD), 1))]],
        ]
    else:
        most = max(min(MAX_K, context - short), 1)
        verified = [
            rows for rows in knots if rows <= min(config.verify_chunk, most * config.max_batch)
        ]
        series = [
            ([Probe(short, 1, n - 1) for n in split(rows, most)] for rows in verified),
            ([Probe(n, n) for n in split(rows, room)] for rows in knots if rows > 32),
            ([Probe(long)] * count for count in batches),
            [[Probe(long, min(16, long))]],
        ]
    timings = [timing for steps in series for timing in _time_series(engine, steps, params)]
    engine.scheduler.reset()
    return timings


def _time_series(
    engine: Engine, steps: Iterable[list[Probe]], params: SamplingParams
) -> Iterator[Timing]:
    config, capacity = engine.config, engine.scheduler.capacity
    drafting = config.proposer.needs_kv
    slow = _SLOW_SECONDS / (4 if drafting else 1)
    for probes in steps:
        blocks = sum(-(-(probe.length + probe.k) // BLOCK_TOKENS) for probe in probes)
        if len(probes) > config.max_batch or (
            len(probes) > 1 and blocks * 3 > capacity.target_blocks
        ):
            return
        _zero_blocks(engine, blocks)
        runner = engine.scheduler.executor
        step, samples = time_probes(runner, probes, params, capacity, drafting, slow / 2)
        typical = [median(phase) for phase in zip(*samples[1:], strict=True)]
        phases = (DRAFT,) if drafting else (DRAFT, SCORE, VERIFY, HOST)
        parts = tuple(((phase,), typical[phase]) for phase in phases)
        yield Timing(
            describe(step), config.draft, config.verify_chunk, parts, config.tensor_parallel
        )
        if sum(typical) > slow:
            return


def _zero_blocks(engine: Engine, blocks: int) -> None:
    """Write the blocks, since untouched memory reads too fast and stale bytes may be denormal."""
    config, library = engine.config, engine.library
    block_bytes, start = library.target.footprint.block_bytes, 0
    if config.proposer.needs_kv:
        start = engine.scheduler.capacity.target_blocks * block_bytes
        block_bytes = library.load(config.draft).footprint.block_bytes
    engine.arena[start : start + blocks * block_bytes].zero_()
