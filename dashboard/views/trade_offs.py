"""What each knob trades."""

import streamlit as st

from dashboard.data import load
from dashboard.live import follow
from dashboard.widgets import choice, conclusion, grid
from tuner.report import sections
from tuner.space import short_name


def render() -> None:
    findings, top = load(), st.container()
    predictor, lead = findings.predictor, findings.lead
    traffic, metric, draft = "", "", None
    if predictor:
        first, second, third = st.columns(3)
        with first:
            traffic = choice("Load", "load", findings.loads)
        with second:
            metric = choice("Latency", "metric", findings.latency_metrics)
        if lead:
            with third:
                draft = choice("Draft", "draft", predictor.study.drafts, lead.draft, short_name)
    section = sections.trade_offs(findings, traffic, metric, draft)
    with top:
        conclusion(section.conclusion)
    grid(section.figures)
    follow(findings)
