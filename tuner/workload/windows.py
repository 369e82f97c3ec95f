"""A window says which prompt arrives when. Replay and measurement use the same windows."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.errors import UserError
from runtime.limits import BLOCK_TOKENS
from runtime.params import ENDLESS, SamplingParams
from tuner.config.study import Load, Workload
from tuner.workload.corpus import Prompt, running_text, shared_start
from tuner.workload.traces import HASH_BLOCK_TOKENS, Trace, read_trace

_NEAREST = 4  # a trace's request takes the least used of this many prompts of about its length


class Job(NamedTuple):
    source: int  # the index of the prompt that it is, or ends with
    tokens: list[int]
    params: SamplingParams
    arrival: float
    private_from: int | None


@dataclass(frozen=True)
class Window:
    jobs: list[Job]
    concurrency: int | None  # None: jobs arrive on schedule, whatever is still running
    # What every prompt starts with. A server in use has it cached, so a run starts with it so too.
    warm_prefix: list[int]

    def warm_up(self) -> "Window":
        """Return one short request that caches the shared prefix, for the draft as well."""
        prefix = self.warm_prefix[: len(self.warm_prefix) // BLOCK_TOKENS * BLOCK_TOKENS]
        params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
        return Window([Job(0, [*prefix, 0], params, 0, None)], 1, [])


def fitting_requests(
    trace: Trace, workload: Workload, prompts: list[Prompt], context: int
) -> np.ndarray:
    """Return the indices of the trace's requests that fit `context`."""
    inputs, outputs = _scaled_lengths(trace, workload)
    longest = max(len(prompt.tokens) for prompt in prompts)
    shortest = min(len(prompt.tokens) for prompt in prompts)
    needed = np.maximum(inputs, shortest if inputs.any() else longest) + np.maximum(outputs, 1)
    return np.flatnonzero(needed <= context)


def trace_notes(workload: Workload, prompts: list[Prompt], context: int) -> list[str]:
    notes = []
    for path in map(Path, workload.trace):
        trace = read_trace(path)
        total = len(trace.seconds)
        fitting = len(fitting_requests(trace, workload, prompts, context))
        if not fitting:
            raise UserError(
                f"No request in {path.name} fits the context of {context} tokens. Set "
                "`workload.length_scale` below 1, or raise `memory`."
            )
        if fitting < total:
            notes.append(
                f"{total - fitting:,} of the {total:,} requests in {path.name} do not fit the "
                f"context of {context} tokens, and were left out; `length_scale` shortens them."
            )
        if trace.failed:
            notes.append(f"{trace.failed:,} failed requests in {path.name} were left out.")
        if trace.input_tokens.any() or trace.output_tokens.any():
            notes.append(
                f"Prompts are padded to the lengths in {path.name}, and answers run to them. "
                "Replay cannot model what that does to acceptance; measurement includes it."
            )
    return notes


def make_window(
    load: Load,
    workload: Workload,
    prompts: list[Prompt],
    context: int,
    size: int,
    index: int,
    seed: int,
    warm: list[int] | None = None,
) -> Window:
    """Return window number `index`, of `size` requests.

    Successive windows take successive prompts. `warm` is what they all start with, if the caller
    knows that already.
    """
    rng = np.random.default_rng([seed, index])
    warm = shared_start(prompts) if warm is None else warm
    if load.kind == "trace":
        trace = read_trace(load.value)
        return Window(_trace_jobs(trace, workload, prompts, context, size, rng), None, warm)
    arrivals = np.zeros(size)
    if load.kind == "rate" and size > 1:
        # Gamma gaps, as vLLM's benchmark draws them, scaled to give the window the exact rate.
        gaps = rng.gamma(workload.burstiness, size=size) + 1e-12
        arrivals[1:] = gaps[:-1].cumsum() / gaps.sum() * size / load.value
    jobs = []
    for count, arrival in enumerate(arrivals.tolist()):
        source = (index * size + count) % len(prompts)
        prompt = prompts[source]
        private_from = prompt.shared if count >= len(prompts) else None
        jobs.append(Job(source, prompt.tokens, prompt.params, arrival, private_from))
    return Window(jobs, load.value if load.kind == "concurrency" else None, warm)


def _scaled_lengths(trace: Trace, workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    inputs, outputs = (
        np.ceil(counts * workload.length_scale).astype(int)
        for counts in (trace.input_tokens, trace.output_tokens)
    )
    return inputs, outputs


def _trace_jobs(
    trace: Trace,
    workload: Workload,
    prompts: list[Prompt],
    context: int,
    size: int,
    rng: np.random.Generator,
) -> list[Job]:
    """Make each request from the prompt nearest its length, with filler for the difference."""
    fitting = fitting_requests(trace, workload, prompts, context)
    rows = fitting[rng.integers(max(len(fitting) - size, 0) + 1) :][:size]
    inputs, outputs = _scaled_lengths(trace, workload)
    lengths = np.array([len(prompt.tokens) for prompt in prompts])
    text = running_text(prompts)
    uses: Counter[int] = Counter()
    jobs = []
    for row in rows.tolist():
        wanted, output = int(inputs[row]), int(outputs[row])
        distance = np.abs(lengths - wanted) if wanted else np.zeros(len(lengths))
        order = np.argsort(distance + rng.random(len(lengths)))
        order = order[lengths[order] + output <= context]
        source = min(order[: _NEAREST if wanted else None].tolist(), key=uses.__getitem__)
        prompt = prompts[source]
        params = prompt.params
        cap = output or min(params.max_tokens or 1, context - max(wanted, len(prompt.tokens)))
        changes = ENDLESS if output else {}
        params = params.model_copy(update={"max_tokens": cap, "min_tokens": 0, **changes})

        missing, start = max(wanted - len(prompt.tokens), 0), min(prompt.head, prompt.shared)
        ids = trace.prefixes[row] if trace.prefixes else []
        stride = max(round(HASH_BLOCK_TOKENS * workload.length_scale), 1)
        filler = [token for key in ids for token in _passage(text, f"{key}", stride)][:missing]
        shared = start + len(filler) if missing else prompt.shared
        filler += _passage(text, f"row {row}", missing - len(filler))
        tokens = prompt.tokens[:start] + filler + prompt.tokens[start:]
        arrival = float(trace.seconds[row] - trace.seconds[rows[0]]) * workload.time_scale
        jobs.append(
            Job(source, tokens, params, arrival, shared if missing or uses[source] else None)
        )
        uses[source] += 1
    return jobs


def _passage(text: list[int], key: str, length: int) -> list[int]:
    """Return real text that depends on `key` alone.

    Its first tokens are drawn singly, so that two keys are unlikely to start alike.
    """
    rng = random.Random(key)
    lead, start = rng.choices(text, k=4), rng.randrange(len(text))
    return (lead + [text[(start + offset) % len(text)] for offset in range(length)])[:length]
