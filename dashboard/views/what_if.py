"""Change anything, and replay answers."""

import streamlit as st

from dashboard.data import load
from dashboard.widgets import choice, conclusion, entry, table
from runtime.errors import UserError
from tuner.report.what_if import read_typed, what_if
from tuner.space import short_name

_TYPED = ("k", "prefill_chunk", "verify_chunk", "draft_kv_share", "tree_depth", "copy_from")


def render() -> None:
    findings, top = load(), st.container()
    predictor = findings.predictor
    if not predictor:
        conclusion("Questions can be answered once a study has recorded and profiled.")
        return
    study, start = predictor.study, findings.lead or predictor.plainest
    usual = next((x for x in study.workload.loads if x.kind != "trace"), ("concurrency", 1))
    first, second, third = st.columns([1, 1, 2], gap="large")
    with first:
        draft = choice("draft", "draft", ["none", *study.drafts], start.draft, short_name)
        kind = choice("load", "load", ["concurrency", "rate"], usual[0])
        amount = entry("requests at a time, or per second", "amount", f"{usual[1]:g}")
        limits = ", ".join(f"{name}: {seconds:g}s" for name, seconds in study.slo.items())
        slo = entry("slo", "slo", limits, "ttft_p95: 2s, tpot_p95: 150ms")
    with second:
        shown = _TYPED[:2] if study.engine.outside else _TYPED
        typed = {knob: entry(knob, knob, str(getattr(start, knob))) for knob in shown}
    try:
        knobs = {knob: read_typed(text, knob) for knob, text in typed.items()} | {"draft": draft}
        answer = what_if(predictor, knobs, {kind: amount}, read_typed(slo, "the SLO"))
    except UserError as error:
        with top:
            conclusion(str(error))
        return
    with top:
        conclusion(answer.conclusion)
    with third:
        table(answer.table)
