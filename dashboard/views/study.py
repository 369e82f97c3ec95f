"""The study as it runs, and its verdict."""

import time

import streamlit as st

from dashboard.data import CachedFindings, load
from dashboard.widgets import chart, conclusion, download, follow, grid, lines
from tuner.report import charts, sections
from tuner.report.summary import headline, knob_lines, reasons
from tuner.scoring import UNITS

_PHASES = ("load", "record", "profile", "search", "confirm")


def render() -> None:
    findings = load()
    follow(findings, _render_progress)
    result = findings.result
    if not len(findings.trials):
        return
    _render_figures(findings)
    grid(sections.overview(findings).figures)
    left, right = st.columns(2, gap="large")
    if recorded := findings.acceptance:
        with left:
            chart(charts.acceptance_by_position(recorded, findings.finalists), "positions")
    if result:
        with right:
            st.subheader("Tuned config")
            lines(knob_lines(result))
            if findings.folder.tuned.is_file():
                download("Download tuned.yaml", findings.folder.tuned.read_bytes(), "tuned.yaml")
        st.subheader("Why")
        lines(reasons(result) + result.notes)


def _render_progress(findings: CachedFindings) -> None:
    status = findings.status
    if findings.result:
        conclusion(f"{findings.title}. {headline(findings.result)}")
    elif not status:
        conclusion(f"No study in {findings.folder.path} yet. Start one with: tuner run --out DIR")
    elif not status.running:
        conclusion(f"This study stopped in its {status.phase} phase. The same command resumes it.")
    else:
        conclusion(f"Tuning {findings.title}. Now: {status.task}.")
        left = max(status.deadline - time.time(), 0)
        phase = f"Phase {_PHASES.index(status.phase) + 1} of {len(_PHASES)}: {status.phase}"
        st.progress(status.done / status.total, phase + f", at most {left:.0f} s left" * bool(left))
        if live := status.live:
            st.text(
                f"Measuring {live.config}: {live.throughput:.1f} tokens/s, "
                f"{live.step_seconds * 1000:.1f} ms a step, {live.acceptance_rate:.0%} accepted"
            )


def _render_figures(findings: CachedFindings) -> None:
    trials, objective = findings.trials, findings.objective
    unit = UNITS[objective]
    best, baseline = (
        charts.best_so_far(rows, objective).dropna().tail(1).tolist()
        for rows in (trials, trials[trials["draft"] == "none"])
    )
    speedup = findings.result and findings.result.speedup.value
    figures = {
        "Configs searched": f"{len(trials):,}",
        f"Best predicted, {unit}": f"{best[0]:.4g}" if best else "none feasible",
        f"Baseline predicted, {unit}": f"{baseline[0]:.4g}" if baseline else "none feasible",
        "Measured speedup": f"{speedup:.2f}x" if speedup else "not yet",
    }
    for column, (label, value) in zip(st.columns(len(figures)), figures.items(), strict=True):
        column.metric(label, value, border=True)
