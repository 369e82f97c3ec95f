"""This page shows where drafts are accepted, and one answer token by token."""

import streamlit as st

from dashboard.data import load
from dashboard.live import follow
from dashboard.widgets import choice, conclusion, grid, heading
from tuner.config.labels import short_name
from tuner.report import sections
from tuner.report.answers import coloured_answer


def render() -> None:
    view = load()
    section, predictor, lead = sections.acceptance(view), view.predictor, view.lead
    conclusion(section.conclusion)
    grid(section.figures)
    if predictor and lead:
        heading("One recorded answer, as replay would produce it")
        prompts = predictor.simulator.record.prompts
        first, second = st.columns(2)
        with first:
            index = choice(
                "Answer",
                "answer",
                range(len(prompts)),
                show=lambda i: f"{i + 1}: {prompts[i].category}",
            )
        with second:
            draft = choice("Draft", "draft", predictor.study.drafts, lead.draft, short_name)
        st.html(coloured_answer(predictor, lead.replace(draft=draft), index))
    follow(view)
