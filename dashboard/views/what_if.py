"""On this page, replay answers for any config and load that is typed in."""

import streamlit as st

from dashboard.data import load
from dashboard.widgets import caption_html, choice, conclusion, entry, table
from runtime.errors import UserError
from runtime.proposers.registry import NO_DRAFT
from tuner.config.labels import short_name
from tuner.config.study import Workload
from tuner.report.what_if import read_typed, what_if

_TYPED = ("k", "prefill_chunk", "verify_chunk", "draft_kv_share", "tree_depth", "copy_from")
_AMOUNTS = {"concurrency": "requests at a time", "rate": "requests a second"}


def render() -> None:
    view, top = load(), st.container()
    predictor = view.predictor
    if not predictor:
        conclusion("Questions can be answered once a study has recorded and profiled.")
        return
    study, start = predictor.study, view.lead or predictor.baseline_config
    first, second, third = st.columns([1, 1, 2], gap="large")
    with first:
        draft = choice("draft", "draft", [NO_DRAFT, *study.drafts], start.draft, short_name)
        traffic = _choose_load(study.workload)
        limits = ", ".join(f"{name}: {seconds:g}s" for name, seconds in study.slo.items())
        slo = entry("slo", "slo", limits, "ttft_p95: 2s, tpot_p95: 150ms")
    with second:
        shown = [knob for knob in _TYPED if knob in study.engine.traits.knobs]
        typed = {knob: entry(knob, knob, str(getattr(start, knob))) for knob in shown}
    try:
        knobs = {knob: read_typed(text, knob) for knob, text in typed.items()} | {"draft": draft}
        answer = what_if(predictor, knobs, traffic, read_typed(slo, "the SLO"))
    except UserError as error:
        with top:
            conclusion(str(error))
        return
    with top:
        conclusion(answer.conclusion)
    with third:
        table(answer.table)
        st.html(caption_html("Measurement may have corrected the cost model since the search."))


def _choose_load(workload: Workload) -> dict[str, object]:
    usual = workload.loads[0]
    traces = {str(each): each.value for each in workload.loads if each.kind == "trace"}
    start = usual.kind if usual.kind in _AMOUNTS else str(usual)
    kind = choice("load", "load", [*_AMOUNTS, *traces], start)
    if kind in traces:
        scale = entry("time_scale", "time_scale", f"{workload.time_scale:g}")
        return {"trace": [traces[kind]], "time_scale": scale}
    amount = f"{usual.value:g}" if usual.kind in _AMOUNTS else "1"
    return {kind: entry(_AMOUNTS[kind], "amount", amount)}
