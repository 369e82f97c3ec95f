"""The study as it runs, and its verdict."""

import streamlit as st

from dashboard.data import CachedFindings, load
from dashboard.live import follow, progress_panel
from dashboard.widgets import chart, download, grid, heading, lines
from tuner.report import charts, sections
from tuner.report.glance import key_figures
from tuner.report.summary import change_lines, knob_lines, reasons
from tuner.result import Result


def render() -> None:
    findings = load()
    progress_panel(findings)
    if len(findings.trials):
        _render_findings(findings)
    follow(findings)


def _render_findings(findings: CachedFindings) -> None:
    figures = key_figures(findings)
    for column, (label, value) in zip(st.columns(len(figures)), figures.items(), strict=True):
        column.metric(label, value, border=True)
    grid(sections.overview(findings).figures)
    left, right = st.columns(2, gap="large")
    if recorded := findings.acceptance:
        with left:
            chart(charts.acceptance_by_position(recorded, findings.finalists), "positions")
    if result := findings.result:
        with right:
            _render_config(findings, result)
        heading("Why")
        lines(reasons(result) + result.notes)


def _render_config(findings: CachedFindings, result: Result) -> None:
    heading("Tuned config")
    lines(knob_lines(result))
    if changes := change_lines(result):
        heading(f"To change in your {result.engine} config")
        lines(changes)
    if result.engine == "builtin" and findings.folder.tuned.is_file():
        download("Download tuned.yaml", findings.folder.tuned.read_bytes(), "tuned.yaml")
