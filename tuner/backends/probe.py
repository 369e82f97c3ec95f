"""One short request shows how fast an engine is at the moment."""

import time
from dataclasses import dataclass
from statistics import median

from runtime.params import ENDLESS, SamplingParams
from tuner.measure.schedules import Serve
from tuner.workload.windows import Job, Window

_PROBE_SECONDS, _PROBE_REQUESTS = 1.0, 4
_PROBE_PROMPT, _PROBE_ANSWER = 16, 8  # tokens


@dataclass
class Speed:
    """This is a probe's time on one engine. Every timing that is kept is tied to one of these."""

    seconds: float
    taken_at: float


def probe_seconds(serve: Serve, context: int) -> float:
    """Return the usual time of one short request, which is the same in every study."""
    answer = min(_PROBE_ANSWER, context // 2)
    params = SamplingParams(temperature=0).replace(max_tokens=answer, **ENDLESS)
    prompt = list(range(32, 32 + min(_PROBE_PROMPT, context - answer)))
    window = Window([Job(0, prompt, params, 0, None)], 1, [])
    serve(window)
    times, end = list[float](), time.monotonic() + _PROBE_SECONDS
    while len(times) < _PROBE_REQUESTS or time.monotonic() < end:
        times.append(serve(window).seconds)
    return median(times)
