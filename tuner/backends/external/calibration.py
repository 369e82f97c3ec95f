"""This module times an engine's steps from its client, by when their chunks arrive."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, cycle, islice
from statistics import mean, median

import numpy as np

from runtime.config import EngineConfig
from runtime.params import ENDLESS
from tuner.backends.external.client import StreamedReply
from tuner.engines.adapter import ServerInfo
from tuner.replay.costs import DRAFT, HOST, KNOTS, SCORE, VERIFY, StepLoad, Timing, steady_load
from tuner.replay.policy import in_lock_step
from tuner.workload.corpus import Prompt, running_text
from tuner.workload.windows import Job, Window

_SLOW_SECONDS = 2.0  # a series of growing steps ends after one this slow
_TINY, _SHORT = 8, 128  # tokens of a prompt
_FULL_BATCH_ROWS = 4  # for each request
_LEAST_STEPS, _PLAIN_STEPS, _STEADY_STEPS = 4, 14, 120


@dataclass
class Calibration:
    timings: list[Timing]
    request_seconds: float


def step_seconds(replies: list[StreamedReply]) -> float | None:
    """Return the usual gap between chunks while every request was decoding.

    Some engines send a step's tokens one by one, so the usual gap is the one that most of the time
    is spent in.
    """
    if not all(reply.served for reply in replies):
        return None
    start, end = max(r.times[0] for r in replies), min(r.times[-1] for r in replies)
    spans = ([at for at in reply.times if start <= at <= end] for reply in replies)
    gaps = np.concatenate([np.diff(times) for times in spans])
    if not gaps.any():
        return None
    usual = np.quantile(gaps, 0.5, weights=gaps, method="inverted_cdf")
    return float(gaps[(gaps > 0.7 * usual) & (gaps < 1.5 * usual)].mean())


class Calibrator:
    def __init__(
        self,
        send: Callable[[Window], list[StreamedReply]],
        config: EngineConfig,
        server: ServerInfo,
        prompts: list[Prompt],
        drafts_ahead: bool,
    ) -> None:
        self._send, self._config, self._server = send, config, server
        self._prompts, self._drafts_ahead = prompts, drafts_ahead
        self._text = running_text(prompts)
        self._offsets, self._turns = count(0, 7), cycle(prompts)

    def run(self, batch: int, rows: int, request_seconds: float | None) -> Calibration:
        """Time steps for up to `batch` requests and up to `rows` rows.

        Without a draft, this also measures `request_seconds`. With a draft, it must be given.
        """
        timings = list(self._decodes(batch, rows))
        if request_seconds is None:
            quickest = min((timing.seconds[0][1] for timing in timings), default=0)
            request_seconds = max(min(self._first_tokens(1)) - quickest, 0)
        timings += self._prefills(batch, request_seconds)
        # A machine's speed drifts, so the steps that count most are timed again, and then
        # over answers of their real length.
        busiest = max((t.load.entries for t in timings if t.load.entries <= batch), default=1)
        timings += filter(None, (self._decode(size, _SHORT) for size in {1, busiest}))
        end = time.monotonic() + _STEADY_STEPS * timings[0].seconds[0][1]
        answer = min(round(mean(each.params.max_tokens or 1 for each in self._prompts)), _SHORT)
        while time.monotonic() < end and (timing := self._decode(busiest, _SHORT, answer)):
            timings.append(timing)
        return Calibration(timings, request_seconds)

    def _prefills(self, batch: int, request_seconds: float) -> Iterator[Timing]:
        # These also show what the rows of a full batch cost, which an export's k schedule rests on.
        prompts = max(len(prompt.tokens) for prompt in self._prompts) * batch
        longest = min(max(prompts, _FULL_BATCH_ROWS * self._server.max_batch), self._room(1))
        for size in (min(n, self._room(1)) for n in KNOTS if _TINY <= n <= self._server.chunk):
            seconds = median(self._first_tokens(size))
            load = StepLoad(1, size, 0, (0,), (), size, size * (size - size // 2), 0, 0)
            yield self._timing(load, max(seconds - request_seconds, seconds / 2))
            if seconds > _SLOW_SECONDS or size >= longest:
                return

    def _decodes(self, batch: int, rows: int) -> Iterator[Timing]:
        k, last = self._config.max_k, 1
        most = min(max(batch, -(-rows // (k + 1))), self._server.max_batch)
        for size in sorted({batch, most, *(size for size in KNOTS if size < most)}):
            if not (timing := self._decode(size, _SHORT if size <= batch else _TINY)):
                break
            yield timing
            last = min(size, batch)
            if timing.seconds[0][1] > _SLOW_SECONDS:
                break
        if mean(len(prompt.tokens) for prompt in self._prompts) > _SHORT:
            yield from filter(None, [self._decode(min(last, 8), self._server.context)])

    def _decode(self, batch: int, length: int, answer: int = 0) -> Timing | None:
        k = self._config.max_k
        tokens = min(max(_PLAIN_STEPS, _LEAST_STEPS * (k + 1), answer), self._server.context // 2)
        length = min(length, self._room(tokens))
        chosen = islice(self._turns, batch)
        jobs = [self._job(prompt, prompt.tokens[-length:], tokens) for prompt in chosen]
        if seconds := step_seconds(self._send(Window(jobs, batch, []))):
            context = round(mean(len(job.tokens) for job in jobs) + tokens / 2)
            return self._timing(steady_load(batch, k, context), seconds)
        return None

    def _first_tokens(self, length: int) -> list[float]:
        """Return times to the first token, for prompts that start unlike any in the cache."""
        waits: list[float] = []
        while len(waits) < 5 and sum(waits) < _SLOW_SECONDS * 2:
            start = next(self._offsets) % len(self._text)
            tokens = list(islice(cycle(self._text), start, start + length))
            (reply,) = self._send(Window([self._job(self._prompts[0], tokens, 1)], 1, []))
            waits.append(reply.times[0] - reply.arrived)
        return waits

    def _room(self, answer: int) -> int:
        return max(self._server.context - answer - self._config.max_k - 1, 1)

    def _job(self, prompt: Prompt, tokens: list[int], answer: int) -> Job:
        return Job(0, tokens, prompt.params.replace(max_tokens=answer, **ENDLESS), 0, None)

    def _timing(self, load: StepLoad, seconds: float) -> Timing:
        config, whole = self._config, (((DRAFT, SCORE, VERIFY, HOST), seconds),)
        load = in_lock_step(load, config, self._drafts_ahead)
        return Timing(load, config.draft, config.verify_chunk, whole)
