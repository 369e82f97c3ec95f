"""The real confirm loop judges this made-up engine and traffic, whose true speedup is known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from types import SimpleNamespace
from typing import Any

import numpy as np

from runtime.config import EngineConfig
from runtime.params import SamplingParams
from tuner.config.study import Study
from tuner.measure.loop import ConfirmLoop
from tuner.measure.rounds import Finalist, Measurements, Round
from tuner.measure.schedules import Bracketed, Interleaved, Serve
from tuner.measure.scoring import cannot_run
from tuner.measure.traffic import Traffic
from tuner.measure.workers import WorkerPool
from tuner.replay.record import Answer, Record
from tuner.workload.corpus import Corpus, Prompt
from tuner.workload.runs import Run, Served
from tuner.workload.windows import Window

TTFT_LIMIT = 0.5
_TOKEN_SECONDS = 0.08
_BATCH_GAIN = 7  # Recording answers in a batch is this much quicker than one by one.
_TTFT_SPREAD = 0.4
_RECORDED = 24


@dataclass(frozen=True)
class Scenario:
    """Two equally good speculative finalists meet a baseline. Spreads are of logarithms."""

    speedup: float = 1  # the truth, over all of the traffic
    rare_share: float = 0  # of the prompts,
    rare_time: float = 1  # whose time under speculation is this much of their time without
    variety: float = 0  # the spread of each finalist's gain over the other prompts
    noise: float = 0.02  # the spread of a run's time
    spikes: float = 0  # the share of runs that are slower by an exponential factor
    pauses: float = 0  # the share of runs during which everything stops for a minute
    shift: float = 1  # At some moment, the machine becomes this much slower for good.
    launch_noise: float | None = None  # If given, each config needs a launch, with this spread.
    replay_slope: float | None = 1  # how replay overstates gains; None if it knows only their mean
    over_limit: float | None = None  # the share of requests that miss `ttft_p95`
    requests: int = 1  # in a round
    prompts: int = 2048
    seconds: float = 450  # that are left for confirming


@cache
def _corpus(count: int) -> Corpus:
    params = SamplingParams(max_tokens=256, temperature=0)
    prompts = [Prompt([index], params, "all", 0) for index in range(count)]
    return Corpus(prompts[:_RECORDED], prompts[_RECORDED:], 4096, count, 0)


def _record(prompts: list[Prompt]) -> Record:
    return Record(list(prompts), [Answer([], 0, False)] * len(prompts), {})


class SimulatedEngine:
    """It plays the measurer, the recorder and replay's simulator, on a virtual clock."""

    start_seconds, launches_left = 40.0, 10

    def __init__(self, scenario: Scenario, seed: int, rounds: int = 24) -> None:
        self.scenario, self.rng, self.now = scenario, np.random.default_rng(seed), 0.0
        self.corpus, rng = _corpus(scenario.prompts), self.rng
        self._tokens = np.round(64 * rng.lognormal(0, 0.15, scenario.prompts)).astype(int)
        self._times = self._draw_times()
        self._shift_at = rng.uniform(0, scenario.seconds / 2)
        # Replay is wrong about the cost of each config's steps, and a little about each prompt.
        slope, mean = scenario.replay_slope or 0, 1 / scenario.speedup
        errors = rng.lognormal(0, 0.15, (3, 1)) * rng.lognormal(0, 0.02, self._times.shape)
        self._replayed = mean * (self._times / mean) ** slope * errors
        self._replayed[0] = errors[0]

        slo = {} if scenario.over_limit is None else {"ttft_p95": TTFT_LIMIT}
        self.study = Study.parse({"target": "t", "slo": slo, "search": {"rounds": rounds}})
        configs = [
            self.study.base_config.replace(draft="d" if k else "none", k=k) for k in range(3)
        ]
        finalists = [Finalist({}, each, (each.max_k,), cannot_run(self.study)) for each in configs]
        self.measurements = Measurements(sizes=[scenario.requests], finalists=finalists)

    def loop(self) -> ConfirmLoop:
        """Return the product's own loop, as one more `tuner run` would make it."""
        self._end = self.now + self.scenario.seconds
        replay: Any = SimpleNamespace(record=_record(self.corpus.recorded))
        replay.run = lambda config, window: self._replay(replay.record, config, window)
        self.traffic = traffic = Traffic(self.study, self.corpus, self.measurements, replay, self)
        launched = self.scenario.launch_noise is not None
        schedule = Bracketed(self, traffic) if launched else Interleaved(self, traffic)
        workers = WorkerPool(SimpleNamespace(name="simulated"))
        return ConfirmLoop(traffic, schedule, workers, lambda: self._end - self.now, lambda: None)

    def run[T](self, worker: Any, index: int, work: Callable[[Serve], T]) -> T:
        factor = 1.0
        if self.scenario.launch_noise is not None:
            factor = self.rng.lognormal(0, self.scenario.launch_noise)
            self.now, self.launches_left = self.now + self.start_seconds, self.launches_left - 1
        return work(
            lambda window: self.serve(index, [job.tokens[0] for job in window.jobs], factor)
        )

    def serve(self, index: int, prompts: list[int], factor: float = 1) -> Run:
        scenario, rng = self.scenario, self.rng
        factor *= rng.lognormal(0, scenario.noise)
        factor *= np.exp(rng.exponential(0.5)) if rng.random() < scenario.spikes else 1
        factor *= scenario.shift if self.now > self._shift_at else 1
        tokens = self._tokens[prompts]
        seconds = tokens * _TOKEN_SECONDS * self._times[index, prompts] * factor
        seconds[0] += 60 if rng.random() < scenario.pauses else 0
        within = NormalDist().inv_cdf(1 - (scenario.over_limit or 0.5))
        waits = TTFT_LIMIT * rng.lognormal(-within * _TTFT_SPREAD, _TTFT_SPREAD, len(prompts))
        self.now += seconds.sum()
        return _in_turn(seconds, waits, tokens)

    def finish(self, worker: Any, rounds: list[Round]) -> None:
        """No answer ever differs here."""

    def records_each_prompt(self, draft: str) -> bool:
        return draft == "none" or self.scenario.replay_slope is not None

    def record_more(self, count: int, drafts: list[str]) -> Record:
        self.now += (count - self.measurements.recorded) * 64 * _TOKEN_SECONDS / _BATCH_GAIN
        return _record(self.corpus.unseen[:count])

    def _draw_times(self) -> np.ndarray:
        """Return each config's time for each prompt, over the baseline's."""
        scenario, shape = self.scenario, (3, self.scenario.prompts)
        share, spread = scenario.rare_share, scenario.variety
        usual = (1 / scenario.speedup - share * scenario.rare_time) / (1 - share)
        times = usual * self.rng.lognormal(-(spread**2) / 2, spread, shape)
        times[:, self.rng.random(scenario.prompts) < share] = scenario.rare_time
        times[0] = 1
        return times

    def _replay(self, record: Record, config: EngineConfig, window: Window) -> Run:
        prompts = [record.prompts[job.source].tokens[0] for job in window.jobs]
        forced = [job.params.max_tokens for job in window.jobs if job.params.ignore_eos]
        tokens = np.array(forced) if forced else self._tokens[prompts]
        seconds = tokens * _TOKEN_SECONDS * self._replayed[config.max_k, prompts]
        seconds /= 1 if window.concurrency == 1 else _BATCH_GAIN
        return _in_turn(seconds, np.zeros(len(prompts)), tokens)


def _in_turn(seconds: np.ndarray, waits: np.ndarray, tokens: np.ndarray) -> Run:
    served, now = [], 0.0
    for took, wait, count in zip(seconds.tolist(), waits.tolist(), tokens.tolist(), strict=True):
        served.append(Served(now, now + wait, now + took, count))
        now += took
    return Run(served, 0, now)
