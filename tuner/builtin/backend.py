"""Measures candidates on one loaded engine, which changes config without a restart."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from runtime.errors import BudgetError
from tuner.measure.rounds import CandidateError, Round
from tuner.measure.schedules import Serve, T
from tuner.measure.traffic import Traffic
from tuner.progress import Progress
from tuner.result import Equality
from tuner.runs import Run
from tuner.workload.traffic import Window

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed

_KEPT_TIMINGS = 3000


class BuiltinBackend:
    def __init__(self, traffic: Traffic, progress: Progress) -> None:
        self._traffic, self._measurements, self._progress = traffic, traffic.measurements, progress

    def run(self, testbed: "Testbed", index: int, work: Callable[[Serve], T]) -> T:
        config = self._measurements.candidates[index].config

        def serve(window: Window) -> Run:
            run = testbed.measure(config, window)
            self._progress.observe_run(config, run)
            return run

        try:
            return work(serve)
        except BudgetError as error:
            raise CandidateError(str(error)) from error

    def finish(self, testbed: "Testbed", rounds: list[Round]) -> None:
        """Also keep the timings of their steps, which correct the cost model."""
        measurements, candidates = self._measurements, self._measurements.candidates
        checks = [
            (index, self._compare(testbed, each, plain, index))
            for each in rounds
            for plain in [i for i in sorted(each.runs) if not candidates[i].speculative][:1]
            for index in each.runs
            if candidates[index].speculative
        ]
        timings = testbed.take_timings()
        for index, equality in checks:
            candidates[index].equality += equality
        measurements.timings = (measurements.timings + timings)[-_KEPT_TIMINGS:]

    def _compare(self, testbed: "Testbed", served: Round, plain: int, index: int) -> Equality:
        equality, config = Equality(), self._measurements.candidates[index].config
        windows = self._traffic.windows(served.number)
        for window, ours, theirs in zip(
            windows, served.runs[plain], served.runs[index], strict=True
        ):
            for job, *pair in zip(window.jobs, ours.outputs, theirs.outputs, strict=True):
                if all(pair) and job.params.repeats_under(config.verification):
                    equality.add(testbed.compare(job, *pair))
        return equality
