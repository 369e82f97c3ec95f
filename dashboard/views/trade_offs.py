"""This page shows what each knob gains and costs."""

import streamlit as st

from dashboard.data import load
from dashboard.live import follow
from dashboard.widgets import choice, conclusion, grid
from tuner.config.labels import short_name
from tuner.report import sections


def render() -> None:
    view, top = load(), st.container()
    predictor, lead = view.predictor, view.lead
    traffic, metric, draft = "", "", None
    if predictor:
        first, second, third = st.columns(3)
        with first:
            traffic = choice("Load", "load", view.loads)
        with second:
            metric = choice("Latency", "metric", view.latency_metrics)
        if lead:
            with third:
                draft = choice("Draft", "draft", predictor.study.drafts, lead.draft, short_name)
    section = sections.trade_offs(view, traffic, metric, draft)
    with top:
        conclusion(section.conclusion)
    grid(section.figures)
    follow(view)
