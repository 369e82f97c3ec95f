"""Take a measured config or the trials away, and compare with another study."""

import streamlit as st

from dashboard.data import CachedFindings, load
from dashboard.widgets import choice, conclusion, download, entry, heading, table
from runtime.config import EngineConfig
from runtime.settings import user_path
from tuner.engines import ENGINES
from tuner.export import builtin_text, export_text
from tuner.report.charts import finalist_names
from tuner.report.compare import compare_studies
from tuner.report.findings import Findings
from tuner.report.trial_table import trials_csv
from tuner.result import Result


def render() -> None:
    findings = load()
    if findings.result and findings.result.exportable:
        _render_config(findings, findings.result)
    else:
        conclusion("A config can be exported once the study has measured it and ended.")
    if len(trials := findings.trials):
        download(
            f"Download all {len(trials):,} trials as CSV", lambda: trials_csv(trials), "trials.csv"
        )
    heading("Compare with another study")
    if other := entry("Its folder", "other", "").strip():
        table(compare_studies(findings, Findings.of(user_path(other))))


def _render_config(findings: CachedFindings, result: Result) -> None:
    top, finalists = st.container(), result.exportable
    names = finalist_names(finalists)
    winner = next((i for i, finalist in enumerate(finalists) if finalist is result.winner), 0)
    first, second = st.columns(2)
    with first:
        index = choice("Measured config", "config", range(len(names)), winner, names.__getitem__)
    with second:
        engine = choice("Engine", "engine", ["builtin", *ENGINES], result.engine)
    config = EngineConfig.parse(finalists[index].config)
    if engine == "builtin":
        name, text = "tuned.yaml", builtin_text(findings, config)
    else:
        adapter = ENGINES[engine]
        name, text = (
            adapter.file_name,
            export_text(findings, adapter, config, finalists[index].flags),
        )
    with top:
        standing = "Measured" if engine == result.engine else "Not measured"
        conclusion(f"{standing} on the {engine} engine: {names[index]}.")
    shown = findings.base_file.hide(text) if engine == result.engine != "builtin" else text
    st.code(shown, "yaml" if name.endswith("yaml") else "bash", wrap_lines=True)
    download(f"Download {name}", text, name)
