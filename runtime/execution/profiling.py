"""These steps run outside the engine's pools, to learn what the device can do."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from runtime.budget import Capacity, divide_memory
from runtime.config import EngineConfig
from runtime.execution.probe import Probe, probe_step, time_probes
from runtime.execution.runner import Runner
from runtime.execution.streams import Stream
from runtime.limits import MAX_K
from runtime.models.transformer import Transformer
from runtime.params import SamplingParams
from runtime.proposers.adaptive import PassCosts
from runtime.step import DRAFT_REREAD

_ROWS = (1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)
_WAYS_OF_SAMPLING = (
    SamplingParams(temperature=0),
    SamplingParams(top_p=0.9),
    SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=1),
)
_SLOW_SECONDS = 0.25  # larger passes are taken to follow the line of the last two


def _scratch_runner(
    config: EngineConfig, target: Transformer, draft: Transformer | None, stream: Stream
) -> tuple[Runner, Capacity]:
    """Return a runner whose pools have one block each, which all positions share."""
    footprints = target.footprint, draft.footprint if draft else None
    capacity = divide_memory(config.replace(memory=2**60), *footprints)
    capacity = replace(capacity, target_blocks=1, draft_blocks=int(draft is not None))
    size = sum(footprint.block_bytes for footprint in footprints if footprint)
    arena = torch.zeros(size, dtype=torch.uint8, device=stream.device)
    return Runner(config, capacity, target, draft, arena, stream), capacity


def run_largest_step(config: EngineConfig, target: Transformer) -> None:
    plain = config.without_draft()
    runner, capacity = _scratch_runner(plain, target, None, Stream(target.kernels.device))
    length = min(config.prefill_chunk, capacity.context - 1)
    probes = [Probe(length, length)] * min(config.prefill_chunk // length, config.max_batch)
    runner.launch(probe_step(probes, SamplingParams(), capacity))()


def warm_up(runner: Runner, config: EngineConfig, capacity: Capacity) -> None:
    """Run each way of sampling once, so that no request waits for a GPU to load its kernels.

    This overwrites the pools' first blocks.
    """
    drafts = config.proposer.needs_kv and capacity.draft_blocks > 0
    k = min(config.max_k, 2) * (drafts or config.proposer.needs_last_token)
    if capacity.context < DRAFT_REREAD + k + 1:
        return
    for params in _WAYS_OF_SAMPLING:
        for count in range(1, min(config.max_batch, 2) + 1):
            probes = [Probe(DRAFT_REREAD, 1, k, DRAFT_REREAD * (drafts and k > 0))] * count
            runner.launch(probe_step(probes, params, capacity))()


def time_passes(
    config: EngineConfig, target: Transformer, draft: Transformer | None, stream: Stream
) -> PassCosts:
    """Time passes of growing size over both models, for `k: auto` to choose by."""
    most = _ROWS[-1]
    config = config.replace(prefill_chunk=2 * most, max_batch=most, max_context=2 * MAX_K)
    runner, capacity = _scratch_runner(config, target, draft, stream)
    params = SamplingParams(temperature=0)

    def curve(drafting: bool) -> Callable[[int], float]:
        times: list[float] = []
        for rows in _ROWS:
            probes = [Probe(1, 1, int(drafting), int(drafting))] * rows
            _, samples = time_probes(runner, probes, params, capacity, drafting, 0.02)
            fastest = min(sample[0] if drafting else sum(sample[:3]) for sample in samples)
            times.append(max([fastest, *times]))
            if len(times) > 2 and fastest > _SLOW_SECONDS / (4 if drafting else 1):
                break
        knots = _ROWS[: len(times)]
        slope = (times[-1] - times[-3]) / (knots[-1] - knots[-3])
        return cache(lambda n: float(np.interp(n, knots, times)) + slope * max(n - knots[-1], 0))

    return PassCosts(curve(False), curve(True) if draft else lambda rows: 0)
