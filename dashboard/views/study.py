"""This page shows the study as it runs, and then its verdict."""

import streamlit as st

from dashboard.data import CachedView, load
from dashboard.live import follow, progress_panel
from dashboard.widgets import chart, download, grid, heading, lines
from tuner.config.engine import traits_of
from tuner.report import charts, sections
from tuner.report.overview import key_figures
from tuner.report.summary import change_lines, knob_lines, reasons
from tuner.storage.result import Result


def render() -> None:
    view = load()
    progress_panel(view)
    if len(view.trials):
        _render_charts(view)
    follow(view)


def _render_charts(view: CachedView) -> None:
    figures = key_figures(view)
    for column, (label, value) in zip(st.columns(len(figures)), figures.items(), strict=True):
        column.metric(label, value, border=True)
    grid(sections.overview(view).figures)
    left, right = st.columns(2, gap="large")
    if recorded := view.acceptance:
        with left:
            chart(charts.acceptance_by_position(recorded, view.finalists), "positions")
    if result := view.result:
        with right:
            _render_config(view, result)
        heading("Why")
        lines(reasons(result) + result.notes)


def _render_config(view: CachedView, result: Result) -> None:
    heading("Tuned config")
    lines(knob_lines(result))
    if changes := change_lines(result):
        heading(f"To change in your {result.engine} config")
        lines(changes)
    if not traits_of(result.engine).has_config_file and view.folder.tuned.is_file():
        download("Download tuned.yaml", view.folder.tuned.read_bytes(), "tuned.yaml")
