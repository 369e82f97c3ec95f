"""Whether timings from an earlier run still hold, and the words that say what was reused."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

from runtime.params import ENDLESS, SamplingParams
from tuner.measure.schedules import Serve
from tuner.report.summary import duration_text
from tuner.store import StudyFolder, fingerprint
from tuner.workload.traffic import Job, Window

_SAME_SPEED = 1.2
_TRIES = 3  # A passing hiccup should not cost a study its timings.
_PROBE_SECONDS, _PROBE_REQUESTS = 1.0, 4
_PROBE_PROMPT, _PROBE_ANSWER = 16, 8  # tokens


@dataclass
class Speed:
    """A probe's time on one engine. Every timing that is kept is tied to one of these."""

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


def check_speed(
    folder: StudyFolder, setting: Any, probe: Callable[[], float]
) -> tuple[Speed, str | None]:
    """Return the folder's Speed for this engine if it still holds, or else a new one. Also return a
    sentence on how the two compare, if the folder had one."""
    name = f"cache/speed-{fingerprint(setting)}.json"
    earlier, seconds, note = folder.read(name, Speed), probe(), None
    if earlier:
        probes = [seconds]
        while not (same := _alike(probes[-1], earlier.seconds)) and len(probes) < _TRIES:
            probes.append(probe())
        seconds = probes[-1] if same else median(probes)
        note = (
            f"A spot check found the engine at {earlier.seconds / seconds:.2f}x its speed of "
            f"{age_text(earlier.taken_at)}"
        )
        if same:
            return earlier, f"{note}."
        note += ", so its steps are timed again."
    speed = Speed(seconds, time.time())
    folder.write(name, Speed, speed)
    return speed, note


def age_text(moment: float) -> str:
    return f"{duration_text(max(time.time() - moment, 0))} ago"


def _alike(first: float, second: float) -> bool:
    return max(first, second) < _SAME_SPEED * min(first, second)
