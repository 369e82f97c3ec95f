"""The predictor scores any config by replaying the study's traffic."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import mean
from typing import Any

from runtime.config import EngineConfig
from runtime.errors import BudgetError
from runtime.proposers.registry import NO_DRAFT
from tuner.config.study import Load, Study
from tuner.measure.scoring import Score, cannot_run, requests_to_estimate, score
from tuner.replay.simulator import Simulator
from tuner.storage.folder import StudyFolder, study_file
from tuner.workload.runs import Run
from tuner.workload.traces import read_trace
from tuner.workload.windows import Window, make_window

# Long enough to show a queue growing, and short enough for a trial to take milliseconds.
_OPEN_LOOP_REQUESTS = 120, 1000
_HOPELESS = 4  # a utilisation at which the shortest window shows that for every config
_TRACE_WINDOWS = 3
_KEPT_VARIANTS = 32


@dataclass
class Predictor:
    """It is plain data that the study folder keeps, so that the dashboard can ask it too."""

    study: Study
    base: EngineConfig
    context: int
    simulator: Simulator

    def __post_init__(self) -> None:
        self._closed = cache(self._run_closed)
        self._variants: dict[str, Predictor] = {}
        self._scores: dict[str, Score] = {}
        self._windows: dict[tuple[Load, int | None], list[Window]] = {}

    def predict(self, config: EngineConfig) -> Score:
        key = config.model_dump_json()
        if key not in self._scores:
            self._scores[key] = self.predict_rounds(config, None)
        return self._scores[key]

    def predict_rounds(self, config: EngineConfig, sizes: Sequence[int] | None) -> Score:
        """Score `config`. With `sizes`, each load's windows have that many requests."""
        loads = self.study.workload.loads
        windows = map(self.windows, loads, sizes) if sizes else map(self.windows, loads)
        return self.predict_windows(config, windows)

    def predict_windows(self, config: EngineConfig, windows: Iterable[Sequence[Window]]) -> Score:
        """Score `config` on the given windows of each load."""
        try:
            runs = [[self.simulator.run(config, window) for window in each] for each in windows]
        except BudgetError:
            return cannot_run(self.study)
        return score(self.study, runs)

    def with_load(
        self, objective: str | None = None, slo: dict[str, float] | None = None, **workload: Any
    ) -> "Predictor":
        """Return a predictor for the same models and prompts, with another load or goal."""
        cleared = {"concurrency": (), "rate": (), "trace": (), "requests": None}
        study = self.study.replace(
            workload=self.study.workload.replace(**cleared | workload),
            objective=objective or self.study.objectives,
            slo=self.study.slo if slo is None else slo,
        )
        key = study.model_dump_json()
        if key not in self._variants:
            if len(self._variants) >= _KEPT_VARIANTS:
                self._variants.clear()
            self._variants[key] = replace(self, study=study)
        return self._variants.get(key) or replace(self, study=study)

    def windows(self, load: Load, size: int | None = None) -> list[Window]:
        """Return enough windows to use every recorded prompt and to estimate each percentile."""
        if (load, size) not in self._windows:
            study, prompts = self.study, self.simulator.record.prompts
            length = size or study.workload.requests or self._steady_size(load)
            wanted = max(len(prompts), *(2 * requests_to_estimate(x) for x in study.limits), 1)
            count = math.ceil(min(wanted, _OPEN_LOOP_REQUESTS[1]) / length)
            if load.kind != "concurrency":
                count = max(count, min(_TRACE_WINDOWS, _OPEN_LOOP_REQUESTS[0] // length))
            if load.kind == "trace":
                count = max(count, _TRACE_WINDOWS)
            self._windows[load, size] = [
                make_window(load, study.workload, prompts, self.context, length, index, study.seed)
                for index in range(count)
            ]
        return self._windows[load, size]

    def in_flight(self, load: Load) -> float:
        """Estimate how many requests run at once, if each is as quick as it is alone."""
        if load.kind == "concurrency":
            return load.value
        alone = self._closed(load, requests=16, concurrency=1)
        return self._rate(load) * mean(each.finished - each.arrived for each in alone.served)

    def utilisation(self, load: Load) -> float:
        """Return the rate of `load` over the highest that is served without speculation."""
        max_batch = self.base.max_batch
        full = self._closed(load, requests=max(2 * max_batch, 32), concurrency=max_batch)
        return self._rate(load) * full.seconds / max(len(full.served), 1)

    @property
    def baseline_config(self) -> EngineConfig:
        """This config has no speculation, and serves every request of the study."""
        return self.base.replace(draft=NO_DRAFT, verify_chunk=min(self.study.search.verify_chunk))

    def _steady_size(self, load: Load) -> int:
        if load.kind == "concurrency":
            return max(len(self.simulator.record.prompts), 4 * load.value)
        least, most = _OPEN_LOOP_REQUESTS
        size = min(max(least, round(20 * self.in_flight(load))), most)
        return least if size > least and self.utilisation(load) > _HOPELESS else size

    def _rate(self, load: Load) -> float:
        if load.kind == "trace":
            return read_trace(load.value).rate / self.study.workload.time_scale
        return load.value

    def _run_closed(self, load: Load, requests: int, concurrency: int) -> Run:
        """Replay the requests of `load`, sending each as another finishes."""
        study, prompts = self.study, self.simulator.record.prompts
        window = make_window(load, study.workload, prompts, self.context, requests, 0, study.seed)
        return self.simulator.run(self.baseline_config, replace(window, concurrency=concurrency))


def predictor_file(study: str) -> str:
    return study_file(study, "replay.json")


def read_predictor(folder: StudyFolder, study: str) -> Predictor | None:
    return folder.read(predictor_file(study), Predictor)
