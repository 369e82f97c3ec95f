"""These notes tell a reader how a study's measurements went."""

import math

from tuner.backends.probe import Speed
from tuner.backends.protocol import Profile
from tuner.measure.rounds import Measurements
from tuner.measure.steadiness import launch_gaps
from tuner.measure.verdict import Analysis
from tuner.report.words import age_text, counted, finalist_label
from tuner.storage.result import FinalistResult
from tuner.study.cache import StageCache

_UNSTEADY = 1.2
_MISPREDICTED = 1.5
_EXPLAINS = 1.25


def profile_notes(
    cache: StageCache, profile: Profile, speed: Speed, measurements: Measurements
) -> list[str]:
    """Name each draft that could not run, and say what is reused from earlier runs."""
    notes = [f"{failure}. The next run tries it again." for failure in profile.failures]
    moments = {
        "recorded answers": cache.reused.get("record"),
        "step timings": speed.taken_at if "profile" in cache.reused else None,
        counted(len(measurements.rounds), "measured round"): measurements.measured_at,
    }
    if reused := [f"{what} from {age_text(at)}" for what, at in moments.items() if at]:
        notes.append(f"Reused: {', '.join(reused)}.")
    return notes


def steadiness_notes(measurements: Measurements, analysis: Analysis) -> list[str]:
    notes = []
    if measurements.disturbed:
        notes.append(
            f"Dropped and measured again: {counted(measurements.disturbed, 'round')} that a pause, "
            "another program or a failed request disturbed."
        )
    if unlike := len(measurements.rounds) - len(analysis.rounds):
        notes.append(
            f"Left out: {counted(unlike, 'round')} during which the machine ran at another speed."
        )
    gap = math.exp(max(map(abs, launch_gaps(measurements.rounds).values()), default=0))
    if gap > _UNSTEADY:
        notes.append(
            f"Two launches of the baseline were {gap:.2f}x apart on the same requests. Is "
            "something else using this machine?"
        )
    return notes


def waiting_notes(waiting: int, out_of_launches: bool) -> list[str]:
    if not waiting:
        return []
    limit = "`engine.launches`" if out_of_launches else "`budget`"
    return [
        f"{limit} left no room to measure {counted(waiting, 'more config')}. The same command goes "
        "on with that."
    ]


def prediction_notes(finalists: list[FinalistResult], objective: str) -> list[str]:
    """Name each finalist that measured far from its prediction, with the likeliest cause."""
    ratios = [f.measured / f.predicted if f.measured and f.predicted else 1 for f in finalists]
    return [
        f"{finalist_label(finalist)} measured {ratio:.2g} times its predicted {objective}: "
        f"{_cause(finalist, ratio, ratios[0], objective)}. The verdict rests on the measurement."
        for finalist, ratio in zip(finalists, ratios, strict=True)
        if _apart(ratio, 1, _MISPREDICTED)
    ]


def _cause(finalist: FinalistResult, ratio: float, baseline_ratio: float, objective: str) -> str:
    if not _apart(ratio, baseline_ratio, _EXPLAINS):
        return (
            "the error is there without speculation, so the engine ran these requests at another "
            "speed than its timed steps suggested"
        )
    for load, measured in finalist.measured_figures.items():
        predicted = finalist.predicted_figures[load]
        real, replayed = measured["acceptance_length"], predicted["acceptance_length"]
        if real and _apart(real, replayed, _EXPLAINS):
            return (
                f"its drafts yielded {real:.1f} tokens a step, and replay expected {replayed:.1f}"
            )
        if (measured["preemptions"] or 0) > 2 * predicted["preemptions"]:
            return "the engine preempted more requests than replay did"
    dearer = ratio > baseline_ratio if objective == "latency" else ratio < baseline_ratio
    return (
        f"acceptance was as predicted, so its steps cost {'more' if dearer else 'less'} than the "
        "cost model had them"
    )


def _apart(first: float, second: float, factor: float) -> bool:
    return max(first, second) > factor * min(first, second)
