"""This table puts two studies side by side."""

import pandas as pd

from tuner.measure.scoring import UNITS
from tuner.report.view import StudyView
from tuner.report.words import config_label, speedup_text


def _column(view: StudyView) -> dict[str, str]:
    result = view.result
    if result is None:
        return {"verdict": "no finished study in this folder"}
    measured = result.winner.measured if result.winner else None
    return {
        "verdict": result.verdict,
        "target": result.best["target"],
        "loads": ", ".join(view.loads),
        "winner": config_label(result.best),
        "measured": f"{measured:.4g} {UNITS[result.objective]}" if measured else "not measured",
        "measured speedup": speedup_text(result.speedup),
        **{
            knob: str(result.best[knob])
            for knob in ("prefill_chunk", "verify_chunk", "draft_kv_share")
        },
        "hardware": result.hardware,
    }


def compare_studies(this: StudyView, other: StudyView) -> pd.DataFrame:
    return pd.DataFrame({"this study": _column(this), "the other": _column(other)}).fillna("")
