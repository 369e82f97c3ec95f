"""A worker runs one engine at a time on its devices, and does all that a study asks of it."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import httpx

from runtime.config import EngineConfig
from runtime.errors import UserError
from tuner.backends.external.acceptance import read_counters, unread_figures
from tuner.backends.external.calibration import Calibration, Calibrator
from tuner.backends.external.client import StreamedReply, send
from tuner.backends.external.launch import Launch, LaunchError, visible_devices
from tuner.backends.hardware import core_count, gpus, processor_name
from tuner.config.engine import EngineSettings
from tuner.config.study import Study
from tuner.engines.adapter import ServerInfo
from tuner.engines.files import BaseFile
from tuner.engines.metrics import MetricsSource, Reading
from tuner.measure.workers import LOCAL
from tuner.replay.record import Answer
from tuner.workload.corpus import Corpus, Prompt, build_corpus
from tuner.workload.prompts import Sample
from tuner.workload.runs import Run
from tuner.workload.windows import Job, Window

_METRICS_LAG_SECONDS = 0.1  # engines count a request just after they have answered it
_WARM_UP_TOKENS = 8


class _EngineTokenizer:
    size = sys.maxsize  # the engine refuses an id that it lacks

    def __init__(self, launch: Launch) -> None:
        self._ask, self._adapter = launch.ask, launch.adapter

    @cached_property
    def chats(self) -> bool:
        try:
            self._adapter.encode_chat(self._ask, [{"role": "user", "content": "Hello"}])
        except httpx.HTTPStatusError:
            return False
        return True

    def encode(self, text: str) -> list[int]:
        return self._adapter.encode(self._ask, text, True)

    def encode_chat(self, messages: Any) -> list[int]:
        return self._adapter.encode_chat(self._ask, messages)


class ExternalWorker:
    name = LOCAL

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._launch: Launch | None = None
        self.tick: Callable[[], None] = lambda: None  # called while an engine is waited for
        names = Counter(gpu.name for gpu in gpus(visible_devices(settings)))
        cards = ", ".join(f"{count} x {name}" for name, count in names.items())
        self.hardware = cards or f"{processor_name()}, {core_count()} cores"

    def runs(self, text: str) -> bool:
        return self._launch is not None and self._launch.text == text

    def start(self, base: BaseFile, text: str) -> ServerInfo:
        """Start the engine from the file `text`, unless it is running from that already."""
        if not self.runs(text):
            self.close()
            launch = self._launch = Launch(self._settings, base, text, self.tick)
            self._sent: Counter[tuple[int, ...]] = Counter()
            launch.wait_until_ready()
            try:
                self._model = launch.ask("/v1/models")["data"][0]["id"]
                self._server = launch.adapter.server_info(launch.ask, launch.options, launch.log())
            except (httpx.HTTPStatusError, LookupError, ValueError) as error:
                raise LaunchError(f"it does not answer as {base.engine} does: {error}") from error
            self._metrics = MetricsSource(launch.url, False, launch.key)
        return self._server

    def log(self) -> str:
        return self._launch.log() if self._launch else ""

    def close(self) -> None:
        launch, self._launch = self._launch, None
        if launch:
            launch.close()

    def corpus(self, study: Study, sample: Sample, context: int) -> Corpus:
        tokenizer = _EngineTokenizer(self._running)
        try:
            return build_corpus(sample, study.workload, tokenizer, context, study.seed)
        except httpx.HTTPStatusError as error:
            raise LaunchError(f"it would not read a prompt: {error.response.text[:200]}") from error

    def warm_up(self, prompts: list[Prompt], batch: int) -> None:
        """Send short requests, since an engine's first steps are slow.

        They cache the shared prefix.
        """
        for size in {1, min(batch, len(prompts))}:
            jobs = [
                Job(0, each.tokens, each.params.replace(max_tokens=most, min_tokens=0), 0, None)
                for each in prompts[:size]
                for most in [min(_WARM_UP_TOKENS, each.params.max_tokens or 1)]
            ]
            self._send(Window(jobs, size, []))

    def answer(self, prompts: list[Prompt], batch: int) -> list[Answer]:
        jobs = [Job(0, prompt.tokens, prompt.params, 0, None) for prompt in prompts]
        answers = []
        for reply in self._send(Window(jobs, batch, [])):
            if not reply.served:
                raise LaunchError(f"it refused a prompt: {reply.error}")
            # Text does not always split again into the tokens that it came from.
            tokens = (self._tokens(reply) + [0] * reply.tokens)[: reply.tokens]
            answers.append(Answer(tokens, reply.tokens, reply.stopped, [], reply.pieces))
        return answers

    def calibrate(
        self,
        config: EngineConfig,
        prompts: list[Prompt],
        batch: int,
        rows: int,
        request_seconds: float | None = None,
    ) -> Calibration:
        ahead = self._running.adapter.drafts_ahead
        calibrator = Calibrator(self._send, config, self._server, prompts, ahead)
        return calibrator.run(batch, rows, request_seconds)

    def measure(self, config: EngineConfig, window: Window) -> Run:
        self._scrape()
        replies = self._send(window)
        served = [request for reply in replies if (request := reply.served)]
        seconds, reading = max(request.finished for request in served), self._scrape()
        counters = read_counters(reading, config.max_k)
        counters.generation_tokens = sum(request.tokens for request in served)
        # It does not count its steps, so they are taken from how many requests were under way.
        under_way = sum(request.finished - request.arrived for request in served) / seconds
        counters.request_steps = max(
            counters.generation_tokens - counters.accepted_tokens, counters.drafts
        )
        counters.steps = round(
            counters.request_steps / min(max(under_way, 1), self._server.max_batch)
        )
        outputs = [self._tokens(reply) if reply.served else [] for reply in replies]
        failed, unread = len(replies) - len(served), unread_figures(reading)
        return Run(served, failed, seconds, counters, outputs=outputs, unread=unread)

    @property
    def _running(self) -> Launch:
        assert self._launch
        return self._launch

    def _scrape(self) -> Reading:
        """Return what the engine has counted since the last call."""
        time.sleep(_METRICS_LAG_SECONDS)
        try:
            return self._metrics.since_last()
        except UserError as error:
            self._running.require_alive(wait=2)
            raise LaunchError(str(error).rstrip(".")) from error

    def _tokens(self, reply: StreamedReply) -> list[int]:
        text = "".join(reply.pieces)
        return self._running.adapter.encode(self._running.ask, text, False) if text else []

    def _send(self, window: Window) -> list[StreamedReply]:
        self.tick()
        launch, bodies = self._running, []
        for job in window.jobs:
            fields = launch.adapter.sampling(job.params, self._sent[tuple(job.tokens)])
            bodies.append({"model": self._model, "prompt": job.tokens, **fields})
            self._sent[tuple(job.tokens)] += 1
        arrivals = [job.arrival for job in window.jobs]
        return send(launch, bodies, arrivals, window.concurrency, self._settings.timeout)
