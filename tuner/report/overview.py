"""The overview sums a study up, while it runs and once it has ended."""

import time
from typing import get_args

from runtime.proposers.registry import NO_DRAFT
from tuner.measure.scoring import UNITS
from tuner.report.charts import best_so_far
from tuner.report.summary import headline
from tuner.report.view import StudyView
from tuner.report.words import finalist_label
from tuner.storage.status import Phase, Status

_PHASES = [phase for phase in get_args(Phase) if phase != "done"]


def conclusion(view: StudyView) -> str:
    status = view.status
    if view.result:
        return headline(view.result)
    if not status:
        return f"No study in {view.folder.path} yet. Start one with: tuner run --out DIR"
    if not status.running:
        return f"This study stopped in its {status.phase} phase. The same command resumes it."
    return f"Tuning {view.title}. Now: {status.task}."


def phase_line(status: Status) -> str:
    left = max(status.deadline - time.time(), 0)
    phase = f"Phase {_PHASES.index(status.phase) + 1} of {len(_PHASES)}: {status.phase}"
    return f"{phase}, at most {left // 60:.0f} min {int(left % 60)} s left" if left else phase


def live_lines(status: Status) -> list[str]:
    """Describe the measurement under way, and then what each finalist has shown so far."""
    lines = [
        f"So far, {finalist_label(finalist)}: measured {finalist.measured:.4g}, predicted "
        f"{finalist.predicted:.4g} {UNITS[status.objective]}"
        for finalist in status.finalists
        if finalist.measured is not None
    ]
    if not (live := status.live):
        return lines
    now = f"{live.throughput:.1f} tokens/s, {live.step_seconds * 1000:.1f} ms a step"
    return [f"Measuring {live.config}: {now}, {live.acceptance_rate:.0%} accepted", *lines]


def key_figures(view: StudyView) -> dict[str, str]:
    """Return the headline figures. They are predicted until there is a measured result."""
    trials, objective, result = view.trials, view.objective, view.result
    if result and result.winner and result.winner.measured and result.baseline:
        kind, values = "measured", [result.winner.measured, result.baseline.measured]
    else:
        sides = trials, trials[trials["draft"] == NO_DRAFT]
        leaders = (best_so_far(rows, objective).dropna().tolist() for rows in sides)
        kind, values = "predicted", [each[-1] if each else None for each in leaders]
    best, baseline = ("none feasible" if value is None else f"{value:.4g}" for value in values)
    speedup = result and result.speedup.value
    return {
        "Configs searched": f"{len(trials):,}",
        f"Best {kind}, {UNITS[objective]}": best,
        f"Baseline {kind}, {UNITS[objective]}": baseline,
        "Measured speedup": f"{speedup:.2f}x" if speedup else "not yet",
    }
