"""The study as it runs, and its verdict."""

import time

import streamlit as st

from dashboard.data import CachedFindings, load
from dashboard.widgets import caption, chart, conclusion, download, follow, grid, heading, lines
from tuner.report import charts, sections
from tuner.report.glance import key_figures, live_lines
from tuner.report.summary import change_lines, headline, knob_lines, reasons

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
            heading("Tuned config")
            lines(knob_lines(result))
            if changes := change_lines(result):
                heading(f"To change in your {result.engine} config")
                lines(changes)
            if result.engine == "builtin" and findings.folder.tuned.is_file():
                download("Download tuned.yaml", findings.folder.tuned.read_bytes(), "tuned.yaml")
        heading("Why")
        lines(reasons(result) + result.notes)


def _render_progress(findings: CachedFindings) -> None:
    status = findings.status
    if result := findings.result:
        conclusion(headline(result))
        caption(f"{findings.title} on {result.hardware}, with the {result.engine} engine.")
    elif not status:
        conclusion(f"No study in {findings.folder.path} yet. Start one with: tuner run --out DIR")
    elif not status.running:
        conclusion(f"This study stopped in its {status.phase} phase. The same command resumes it.")
    else:
        conclusion(f"Tuning {findings.title}. Now: {status.task}.")
        left = max(status.deadline - time.time(), 0)
        phase = f"Phase {_PHASES.index(status.phase) + 1} of {len(_PHASES)}: {status.phase}"
        st.progress(status.done / status.total, phase + f", at most {left:.0f} s left" * bool(left))
        lines(live_lines(status))


def _render_figures(findings: CachedFindings) -> None:
    figures = key_figures(findings)
    for column, (label, value) in zip(st.columns(len(figures)), figures.items(), strict=True):
        column.metric(label, value, border=True)
