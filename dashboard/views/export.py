"""This page offers a measured config and the trials, and compares with another study."""

import streamlit as st

from dashboard.data import CachedView, load
from dashboard.widgets import choice, conclusion, download, entry, heading, table
from runtime.config import EngineConfig
from runtime.settings import user_path
from tuner.config.engine import BUILTIN
from tuner.engines import ENGINES
from tuner.report.charts import finalist_names
from tuner.report.compare import compare_studies
from tuner.report.exports import export_file, without_secrets
from tuner.report.trial_table import trials_csv
from tuner.report.view import StudyView
from tuner.storage.result import Result


def render() -> None:
    view = load()
    if view.result and view.result.exportable:
        _render_config(view, view.result)
    else:
        conclusion("A config can be exported once the study has measured it and ended.")
    if len(trials := view.trials):
        download(
            f"Download all {len(trials):,} trials as CSV", lambda: trials_csv(trials), "trials.csv"
        )
    heading("Compare with another study")
    if other := entry("Its folder", "other", "").strip():
        table(compare_studies(view, StudyView.of(user_path(other))))


def _render_config(view: CachedView, result: Result) -> None:
    top, finalists = st.container(), result.exportable
    names = finalist_names(finalists)
    winner = next((i for i, finalist in enumerate(finalists) if finalist is result.winner), 0)
    first, second = st.columns(2)
    with first:
        index = choice("Measured config", "config", range(len(names)), winner, names.__getitem__)
    with second:
        engine = choice("Engine", "engine", [BUILTIN, *ENGINES], result.engine)
    config = EngineConfig.parse(finalists[index].config)
    name, text = export_file(view, engine, config, finalists[index].flags)
    with top:
        state = "Measured" if engine == result.engine else "Not measured"
        conclusion(f"{state} on the {engine} engine: {names[index]}.")
    shown = without_secrets(view, text) if engine == result.engine else text
    st.code(shown, "yaml" if name.endswith("yaml") else "bash", wrap_lines=True)
    download(f"Download {name}", text, name)
