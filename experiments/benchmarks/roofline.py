"""This measures how near each phase of a step comes to what this CPU can do.

python -m experiments.benchmarks.roofline
"""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from runtime import Engine, EngineConfig, SamplingParams
from runtime.execution.probe import Probe, time_probes
from runtime.kernels.cpu import CpuKernels, linear
from runtime.kernels.cpu.arrays import aligned
from runtime.kernels.cpu.processor import PANEL_COLUMNS
from runtime.kernels.cpu.scalars import total
from tuner.config.study import BUILT_IN_TARGET

DRAFT = BUILT_IN_TARGET.replace("1.7B", "135M")
STEPS = {
    "target, 1 row": [Probe(96)],
    "target, 6 rows": [Probe(96, 1, 5)],
    "target, 12 rows": [Probe(96, 1, 11)],
    "target, 8 requests": [Probe(96)] * 8,
    "target, 8 requests of 2 rows": [Probe(96, 1, 1)] * 8,
    "target, 32 requests": [Probe(96)] * 32,
    "target, prefill of 96": [Probe(96, 96)],
    "target, 96 rows at a context of 2,000": [Probe(2000, 96)],
    "target, 1 row at a context of 2,000": [Probe(2000)],
    "draft, 5 passes": [Probe(96, 1, 5, 2)],
}


def on_every_core(scheduled: Callable[[int], object]) -> float:
    """Return the least of five times."""
    threads, times = torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(scheduled, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


def limits(int8: bool) -> tuple[float, float]:
    """Return bytes read per second, and operations per second on weights in the cache."""
    threads, kernels = torch.get_num_threads(), CpuKernels(torch.bfloat16)
    memory = np.ones((threads, 2**29 // threads), np.float32)
    bandwidth = memory.nbytes / on_every_core(lambda thread: total(memory[thread]))
    size, rows, repeats = 512, 48, 1000
    matrix = kernels.pack([torch.randn(size, size)], int8=int8)

    def multiply(_: int) -> None:
        words = np.full(rows * linear.room(matrix), 0x3F803F80, np.int32).view(np.float32)
        out = aligned(rows * size, np.float32).reshape(rows, size)
        for _ in range(repeats):
            linear.multiply_panels(out, words, matrix, 0, size // PANEL_COLUMNS)

    return bandwidth, 2 * rows * size**2 * repeats * threads / on_every_core(multiply)


def main() -> None:
    engine = Engine(
        EngineConfig(target=BUILT_IN_TARGET, draft=DRAFT, k=5, device="cpu", memory="1GiB")
    )
    engine.arena.zero_()
    report = {}
    for name, probes in STEPS.items():
        drafting = name.startswith("draft")
        # The machine's speed drifts, so its limits are measured beside each step.
        bandwidth, flops = np.maximum(limits(drafting), limits(drafting))
        model = engine.library.load(DRAFT if drafting else BUILT_IN_TARGET)
        shape, footprint = model.shape, model.footprint
        head = shape.vocabulary * shape.width
        body = shape.parameters - head
        read = footprint.weight_bytes + sum(p.length for p in probes) * footprint.block_bytes / 16
        operations = 0.0
        for length, rows, k, _ in probes:
            rows, picks = (1, 1) if drafting else (rows + k, k + 1)
            attention = 2 * shape.layers * shape.heads * shape.head_size * (length - rows / 2)
            operations += 2 * (rows * (body + attention) + picks * head)
        least = max(read / bandwidth, operations / flops) * (probes[0].k if drafting else 1)
        scheduler, params = engine.scheduler, SamplingParams(temperature=0)
        _, samples = time_probes(
            scheduler.executor, probes, params, scheduler.capacity, drafting, 1
        )
        seconds = float(np.median([sum(sample) for sample in samples[1:]]))
        report[name] = (
            f"{seconds * 1000:.0f} ms; roofline {least * 1000:.0f} ms, {least / seconds:.0%}; "
            f"{bandwidth / 1e9:.0f} GB/s and {flops / 1e9:.0f} GFLOP/s"
        )
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
