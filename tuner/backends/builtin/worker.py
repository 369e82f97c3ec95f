"""A worker holds one loaded engine, which records, profiles and measures every config."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Self

import torch
from prometheus_client import Metric

from runtime.budget import Footprint, divide_memory
from runtime.config import EngineConfig
from runtime.engine import Engine
from runtime.execution.memory import default_memory
from runtime.models.library import ModelLibrary
from runtime.models.weights import WeightSource, stored_weights
from runtime.params import SamplingParams
from runtime.proposers.registry import NO_DRAFT, proposer_for
from runtime.request import Request
from runtime.step import ScheduledRequest, StepOutput
from tuner.backends.builtin import equality, profiling, recording
from tuner.backends.hardware import processor_name
from tuner.backends.protocol import EngineInfo
from tuner.config.study import Study
from tuner.measure.workers import LOCAL
from tuner.replay.costs import DRAFT, HOST, SCORE, VERIFY, Timing, describe
from tuner.replay.record import Answer, Guesses
from tuner.storage.result import Difference
from tuner.workload.corpus import Corpus, Prompt, build_corpus, shared_start
from tuner.workload.prompts import Sample
from tuner.workload.runs import Run, drive
from tuner.workload.windows import Job, Window


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{processor_name()}, {vectors}, {torch.get_num_threads()} threads"


class BuiltinWorker:
    """The constructor checks every model. `fetch` downloads the weights, and `load` reads them."""

    name = LOCAL

    def __init__(
        self,
        base: EngineConfig,
        drafts: list[str],
        largest_chunk: int,
        weights: WeightSource = stored_weights,
    ) -> None:
        self.library = ModelLibrary(base, weights)
        self.tokenizer, self.base = self.library.tokenizer, base
        self._drafts = [name for name in drafts if proposer_for(name).needs_kv]
        self._largest_chunk, self._weights = largest_chunk, weights
        for name in self._drafts:
            self.library.check_draft(name)
        self.hardware = describe_hardware(self.library.device)
        self.revisions = {name: files.revision for name, files in self.library.checkpoints.items()}
        self.timings: list[Timing] = []  # of every real step since `take_timings`
        self.on_step: Callable[[EngineConfig, list[ScheduledRequest], StepOutput], None] = (
            lambda *_: None
        )

    @classmethod
    def for_study(cls, study: Study) -> Self:
        return cls(study.base_config, study.drafts, max(study.search.prefill_chunk))

    def fetch(self) -> None:
        for name in self.revisions:
            self.library.fetch(name)

    def load(self) -> Self:
        """Load the models, and settle `base.memory` if the study left it open."""
        library, deployment = self.library, self.library.deployment
        self.footprints: dict[str, Footprint] = {
            name: library.load(name).footprint for name in (self.base.target, *self._drafts)
        }
        largest = self.base.replace(
            prefill_chunk=self._largest_chunk, tensor_parallel=deployment.tensor_parallel
        )
        default = default_memory(largest, library.target, None)
        self.base = self.base.replace(memory=self.base.memory or default)
        # Recording and profiling answer for every config, so a tight budget does not bind them.
        self._unconstrained = largest.replace(
            memory=max(self.base.memory or 0, default), draft=NO_DRAFT
        )
        self.engine = Engine(self._unconstrained, library)
        self.padded = self.overlaps = self.engine.stream.overlaps
        return self

    def close(self) -> None:
        self.library.close()

    def shard(self, ranks: int) -> None:
        """Load the target again on so many ranks. No other change of config needs that."""
        if ranks != self.library.deployment.tensor_parallel:
            self.close()
            del self.engine
            self.library = ModelLibrary(self.base.replace(tensor_parallel=ranks), self._weights)
            gc.collect()  # an engine's parts refer to each other, and the device needs the room
            self.load()

    def context(self, verify_chunk: int) -> int:
        """Return the longest request that some config without speculation can serve."""
        plain = self.base.replace(draft=NO_DRAFT, verify_chunk=verify_chunk)
        return divide_memory(plain, self.footprints[self.base.target], None).context

    def inspect(self, study: Study, sample: Sample) -> tuple[EngineInfo, Corpus]:
        for ranks in study.ranks:
            self.library.check_ranks(ranks)
        context = self.context(min(study.search.verify_chunk))
        versions = {name: version(name) for name in ("torch", "transformers")}
        info = EngineInfo(self.base, self.hardware, self.revisions, versions)
        return info, build_corpus(sample, study.workload, self.tokenizer, context, study.seed)

    def sizes(self, ranks: int) -> tuple[dict[str, Footprint], bool, bool]:
        """Return the models' footprints, and whether steps are padded and whether they overlap."""
        self.shard(ranks)
        return self.footprints, self.padded, self.overlaps

    def answer(self, prompts: list[Prompt], tail: int) -> list[Answer]:
        self.engine.reconfigure(self._unconstrained)
        self._warm_up(Window([], 1, shared_start(prompts)))
        with self._timing_steps():
            return recording.record_answers(self.engine, prompts, tail)

    def guess(self, draft: str, prompt: Prompt, answer: Answer) -> Guesses:
        stop_ids = self.engine.prepare(prompt.tokens, prompt.params).request.stop_ids
        vocabulary = self.library.shape.vocabulary
        return recording.record_guesses(
            self.library.load(draft), prompt, answer, vocabulary, stop_ids
        )

    def profile(self, draft: str, params: SamplingParams) -> list[Timing]:
        self.engine.reconfigure(self._unconstrained.replace(draft=draft, k=2))
        return profiling.profile(self.engine, params)

    def measure(self, config: EngineConfig, window: Window) -> Run:
        """Serve `window` from empty caches.

        Raise BudgetError if `config` does not fit the device.
        """
        self.shard(config.tensor_parallel)
        engine = self.engine
        if config != engine.config:
            engine.reconfigure(config)
        while True:  # Compiling a kernel is part of a server's start, so such a run is repeated.
            self._warm_up(window)
            compiled, timed = self.library.compiled, len(self.timings)
            with self._timing_steps():
                run, requests = self._drive(window)
            if compiled == self.library.compiled:
                break
            del self.timings[timed:]
        run.outputs = [request.output for request in requests]
        return run

    def probe(self, window: Window) -> Run:
        """Serve `window` without speculation, and keep no timing of it."""
        self.shard(self.base.tensor_parallel)
        if self.engine.config != self._unconstrained:
            self.engine.reconfigure(self._unconstrained)
        self.engine.scheduler.reset()
        return self._drive(window)[0]

    def compare(self, job: Job, plain: list[int], speculated: list[int]) -> Difference | None:
        if plain != speculated:
            self.engine.reconfigure(self._unconstrained)
        return equality.compare(self.engine, job.tokens, job.params, plain, speculated)

    def collect(self) -> Iterable[Metric]:
        """Return the metrics of whichever engine is loaded."""
        return self.engine.metrics.registry.collect() if hasattr(self, "engine") else ()

    def take_timings(self) -> list[Timing]:
        timings, self.timings = self.timings, []
        return timings

    def _warm_up(self, window: Window) -> None:
        self.engine.scheduler.reset()
        self._drive(window.warm_up())

    def _drive(self, window: Window) -> tuple[Run, list[Request]]:
        engine = self.engine

        def make_request(job: Job) -> Request:
            request = engine.request(job.tokens, job.params).request
            request.private_from = job.private_from
            return request

        try:
            return drive(engine.scheduler, engine.step, window, make_request)
        finally:
            engine.abort_all()

    @contextmanager
    def _timing_steps(self) -> Iterator[None]:
        scheduler, config = self.engine.scheduler, self.engine.config
        last: tuple[float, Request] | None = None

        def observe(step: list[ScheduledRequest], output: StepOutput) -> None:
            nonlocal last
            now = time.perf_counter()
            parts = list(zip(((DRAFT,), (SCORE,), (VERIFY,)), output.seconds, strict=True))
            # Between two steps of one request there is no idle time, so the gap is the host's.
            if last and not scheduler.overlaps and last[1] is step[0].request:
                parts.append(((HOST,), max(now - last[0] - sum(output.seconds), 0)))
            last = now, step[0].request
            kind = config.draft, config.verify_chunk
            self.timings.append(Timing(describe(step), *kind, tuple(parts), config.tensor_parallel))
            self.on_step(config, step, output)

        scheduler.on_step.append(observe)
        try:
            yield
        finally:
            scheduler.on_step.remove(observe)
