"""The finalists are measured on an external engine, with a launch for each."""

import math
from collections.abc import Callable
from itertools import chain

from tuner.backends.external import equality
from tuner.backends.external.launch import PermanentLaunchError
from tuner.backends.external.launches import Launches
from tuner.backends.external.worker import ExternalWorker
from tuner.backends.protocol import Reporter
from tuner.measure.rounds import Round, rounds_of
from tuner.measure.schedules import Serve
from tuner.measure.scoring import pooled_counters
from tuner.measure.traffic import Traffic
from tuner.search.shortlist import LEAST_DRAFTING
from tuner.workload.corpus import Prompt
from tuner.workload.runs import Run
from tuner.workload.windows import Window

_LEAST_LAUNCHES = 3  # Every run may measure one finalist between two baselines.
_ENOUGH_STEPS = 100  # to be sure that an engine which drafts nothing is not just out of matches


class ExternalMeasurer:
    def __init__(
        self,
        traffic: Traffic,
        launches: Launches,
        warm_up: list[Prompt],
        workers: int,
        progress: Reporter,
    ) -> None:
        self._traffic, self._measurements, self._launches = traffic, traffic.measurements, launches
        self._warm_up, self._workers, self._progress = warm_up, workers, progress
        self._limit = max(traffic.study.engine.launches, self._used + _LEAST_LAUNCHES)

    @property
    def start_seconds(self) -> float:
        return self._launches.start_seconds

    @property
    def launches_left(self) -> int:
        return self._limit - self._used

    def run[T](self, worker: ExternalWorker, index: int, work: Callable[[Serve], T]) -> T:
        """Call `work` in a new launch, so that all finalists start from the same caches."""
        finalist, runs = self._measurements.finalists[index], list[Run]()
        config, workload = finalist.config, self._traffic.study.workload

        def serve(window: Window) -> Run:
            runs.append(worker.measure(config, window))
            self._progress.observe_run(config, runs[-1])
            return runs[-1]

        def launched(_: object) -> T:
            worker.warm_up(self._warm_up, workload.largest_batch(config.max_batch))
            result, counters = work(serve), pooled_counters(runs)
            share = max((x["drafting_share"] for x in finalist.predicted.loads.values()), default=0)
            expected = share * counters.request_steps >= LEAST_DRAFTING * _ENOUGH_STEPS
            if (
                not counters.drafts
                and share > LEAST_DRAFTING
                and expected
                and not self._drafted(index)
            ):
                raise PermanentLaunchError("it drafted nothing")
            return result

        worker.close()
        return self._launches.run(worker, config, finalist.flags, launched)

    def finish(self, worker: ExternalWorker, rounds: list[Round]) -> None:
        """Compare answers with the baseline that has the same flags, as a flag may change them."""
        finalists, rounds = self._measurements.finalists, self._measurements.rounds + rounds
        usual = self._pairs([(each.number, each.runs[0], each.closing) for each in rounds])
        plain = [i for i, each in enumerate(finalists) if not (each.speculates or each.failure)]
        for index, finalist in enumerate(finalists):
            if finalist.speculates:
                baseline = next((i for i in plain if finalists[i].flags == finalist.flags), 0)
                shared = rounds_of(rounds, baseline, index)
                pairs = self._pairs([(x.number, x.runs[baseline], x.runs[index]) for x in shared])
                finalist.equality = equality.compare(pairs, usual)

    @property
    def _used(self) -> int:
        return math.ceil(self._launches.count / self._workers)

    def _drafted(self, index: int) -> bool:
        rounds = rounds_of(self._measurements.rounds, index)
        return any(run.counters.drafts for each in rounds for run in each.runs[index])

    def _pairs(self, served: list[tuple[int, list[Run], list[Run]]]) -> list[equality.Pair]:
        """Return both answers to each greedy request of these rounds."""
        pairs = []
        for number, *sides in served:
            jobs = chain(*(window.jobs for window in self._traffic.windows(number)))
            outputs = (chain(*(run.outputs for run in side)) for side in sides)
            pairs += [
                (ours, theirs)
                for job, ours, theirs in zip(jobs, *outputs, strict=True)
                if ours and theirs and not job.params.temperature
            ]
        return pairs
