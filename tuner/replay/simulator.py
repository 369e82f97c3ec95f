"""The engine's own scheduler on a virtual clock, with the record standing in for the models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice

from runtime.budget import Capacity, Footprint, divide
from runtime.config import MAX_K, EngineConfig, is_model
from runtime.request import Request
from runtime.scheduler import Scheduler
from runtime.step import Outcome, Work, bucket, verify_chunks
from tuner.replay.costs import CostModel, StepLoad, describe
from tuner.replay.record import Record
from tuner.runs import Run, drive
from tuner.workload.traffic import Job, Window

_STOP = -2  # stands for an answer's last token, whether an end token or a stop string ended it
_STOP_IDS = frozenset([_STOP])


@dataclass(slots=True)
class _Script:
    tokens: list[int]
    runs: list[int]
    position: int = 0  # as the device would know it, which may be a step ahead of the host
    epoch: int = 0


class _Device:
    """Both the clock and the executor."""

    def __init__(self, timer: Callable[[StepLoad], tuple[float, ...]], chunk: int, padded: bool):
        self._timer = timer
        self._now = self._free_at = 0.0
        self._head_passes = cache(
            lambda ks, entries: len(verify_chunks(ks, chunk, bucket(entries) * padded))
        )

    def monotonic(self) -> float:
        return self._now

    def sleep(self, seconds: float) -> None:
        self._now += seconds

    def lookup(self, request: Request, k: int) -> Sequence[int]:
        return range(k if request.state.runs[request.output_length] >= 0 else 0)

    def launch(self, step: list[Work]) -> Callable[[], Outcome]:
        picked = []
        for work in step:
            if work.rows == work.behind:
                script = work.request.state
                if script.epoch != work.epoch:
                    script.epoch, script.position = work.epoch, work.request.output_length
                start = script.position
                run = script.runs[start]
                script.position = start + 1 + (work.k and (run if run < work.k else work.k))
                picked.append(script.tokens[start : script.position])
        load = describe(step)
        draft, score, verify, host = self._timer(load)
        self._now += host
        done = self._free_at = max(self._free_at, self._now) + draft + score + verify

        def wait() -> Outcome:
            if done > self._now:
                self._now = done
            passes = self._head_passes(load.ks, load.entries)
            return Outcome(picked, (draft, score, verify), passes, {})

        return wait


@dataclass
class Simulator:
    """Everything that replay needs. It is plain data, so a study folder can hold it."""

    record: Record
    costs: CostModel
    footprints: dict[str, Footprint]
    overlap: bool

    def __post_init__(self) -> None:
        self._script = cache(self._write_script)
        self._runs = cache(self.record.runs)
        self._timer = cache(self.costs.timer)

    def capacity(self, config: EngineConfig) -> Capacity:
        draft = self.footprints[config.draft] if is_model(config.draft) else None
        return divide(config, self.footprints[config.target], draft)

    def run(self, config: EngineConfig, window: Window) -> Run:
        """Raises BudgetError if `config` does not fit its memory."""
        timer = self._timer(config.draft, config.verify_chunk)
        device = _Device(timer, config.verify_chunk, self.costs.padded)
        scheduler = Scheduler(config, self.capacity(config), device, device, self.overlap)

        def make_request(job: Job) -> Request:
            recorded = self.record.prompts[job.source].params
            natural = job.params.ignore_eos == recorded.ignore_eos
            length = job.params.max_tokens or 1
            script = self._script(job.source, config.draft, config.verification, length, natural)
            return Request(
                job.tokens, job.params, _STOP_IDS, None, job.private_from, state=_Script(*script)
            )

        drive(scheduler, scheduler.step, window.warm_up(), make_request)
        return drive(scheduler, scheduler.step, window, make_request)[0]

    def _write_script(
        self, source: int, draft: str, method: str, length: int, natural: bool
    ) -> tuple[list[int], list[int]]:
        """An answer for a request of up to `length` tokens. Past the record, it repeats."""
        answer = self.record.answers[source]
        needed = max(length, answer.length) + 2 * (MAX_K + 1)
        tokens = list(islice(cycle(answer.tokens), needed))
        if natural and answer.stopped:
            tokens[answer.length - 1] = _STOP
        return tokens, list(islice(cycle(self._runs(source, draft, method)), needed))
