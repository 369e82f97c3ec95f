"""Two studies side by side."""

import pandas as pd

from tuner.report.findings import Findings
from tuner.report.summary import config_label, speedup_text
from tuner.scoring import UNITS


def _facts(findings: Findings) -> dict[str, str]:
    result = findings.result
    if result is None:
        return {"verdict": "no finished study in this folder"}
    measured = result.winner.measured if result.winner else None
    return {
        "verdict": result.verdict,
        "target": result.best["target"],
        "loads": ", ".join(findings.loads),
        "winner": config_label(result.best),
        "measured": f"{measured:.4g} {UNITS[result.objective]}" if measured else "not measured",
        "measured speedup": speedup_text(result.speedup),
        **{
            knob: str(result.best[knob])
            for knob in ("prefill_chunk", "verify_chunk", "draft_kv_share")
        },
        "hardware": result.hardware,
    }


def compare_studies(this: Findings, other: Findings) -> pd.DataFrame:
    return pd.DataFrame({"this study": _facts(this), "the other": _facts(other)}).fillna("")
