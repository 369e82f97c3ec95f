"""A study's few leading figures, while it runs and once it has ended."""

from tuner.progress import Status
from tuner.report.charts import best_so_far
from tuner.report.findings import Findings
from tuner.report.summary import finalist_label
from tuner.scoring import UNITS


def live_lines(status: Status) -> list[str]:
    """The measurement under way, then what each finalist has shown so far."""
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


def key_figures(findings: Findings) -> dict[str, str]:
    """The best and the baseline are predicted until there is a measured result."""
    trials, objective, result = findings.trials, findings.objective, findings.result
    if result and result.winner and result.winner.measured and result.baseline:
        kind, values = "measured", [result.winner.measured, result.baseline.measured]
    else:
        sides = trials, trials[trials["draft"] == "none"]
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
