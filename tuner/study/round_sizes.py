"""A round has as many requests as the budget allows and the SLO needs."""

import math

from tuner.config.study import Load
from tuner.measure.slo import requests_to_prove
from tuner.search.predictor import Predictor

_PLANNED_ROUNDS = 12
_SHORTEST_ROUND_SECONDS = 0.5  # Anything briefer measures the machine's jitter.


def round_sizes(predictor: Predictor, seconds: float) -> list[int]:
    """Return each load's requests in a round, so that a config's planned rounds take `seconds`."""
    loads = predictor.study.workload.loads
    return [_round_size(predictor, load, seconds / _PLANNED_ROUNDS / len(loads)) for load in loads]


def _round_size(predictor: Predictor, load: Load, seconds: float) -> int:
    """Return as many requests as `seconds` allow: from one full batch up to four, or up to what
    the SLO needs."""
    study = predictor.study
    if study.workload.requests:
        return study.workload.requests
    run = predictor.simulator.run(predictor.baseline_config, predictor.windows(load)[0])
    each = run.seconds / max(len(run.served), 1)
    batch = math.ceil(predictor.in_flight(load))
    least, most = (batch, 4 * batch) if load.kind == "concurrency" else (4, max(16, 8 * batch))
    if load == ("concurrency", 1):
        most = 1
    proof = max(map(requests_to_prove, study.limits), default=0)
    for_slo = math.ceil(2 * proof / min(study.usual_rounds, _PLANNED_ROUNDS))
    most = max(most, for_slo, math.ceil(_SHORTEST_ROUND_SECONDS / each))
    return max(least, min(int(seconds / each), most, 1000))
