"""The finalists are measured on one loaded engine, which changes config without a restart."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from runtime.errors import BudgetError
from tuner.backends.protocol import Reporter
from tuner.measure.rounds import FinalistError, Round
from tuner.measure.schedules import Serve
from tuner.measure.traffic import Traffic
from tuner.storage.result import Equality
from tuner.workload.runs import Run
from tuner.workload.windows import Window

if TYPE_CHECKING:
    from tuner.backends.builtin.worker import BuiltinWorker

_KEPT_TIMINGS = 3000


class BuiltinMeasurer:
    def __init__(self, traffic: Traffic, progress: Reporter) -> None:
        self._traffic, self._measurements, self._progress = traffic, traffic.measurements, progress

    def run[T](self, worker: "BuiltinWorker", index: int, work: Callable[[Serve], T]) -> T:
        config = self._measurements.finalists[index].config

        def serve(window: Window) -> Run:
            run = worker.measure(config, window)
            self._progress.observe_run(config, run)
            return run

        try:
            return work(serve)
        except BudgetError as error:
            raise FinalistError(str(error)) from error

    def finish(self, worker: "BuiltinWorker", rounds: list[Round]) -> None:
        """Compare the rounds' answers, and keep their step timings to correct the cost model."""
        measurements, finalists = self._measurements, self._measurements.finalists
        checks = [
            (index, self._compare(worker, each, plain, index))
            for each in rounds
            for plain in [i for i in sorted(each.runs) if not finalists[i].speculates][:1]
            for index in each.runs
            if finalists[index].speculates
        ]
        timings = worker.take_timings()
        for index, equality in checks:
            finalists[index].equality += equality
        measurements.timings = (measurements.timings + timings)[-_KEPT_TIMINGS:]

    def _compare(self, worker: "BuiltinWorker", served: Round, plain: int, index: int) -> Equality:
        equality, config = Equality(), self._measurements.finalists[index].config
        windows = self._traffic.windows(served.number)
        for window, ours, theirs in zip(
            windows, served.runs[plain], served.runs[index], strict=True
        ):
            for job, *pair in zip(window.jobs, ours.outputs, theirs.outputs, strict=True):
                if all(pair) and job.params.repeats_under(config.verification):
                    equality.add(worker.compare(job, *pair))
        return equality
