"""Every page draws with these widgets. Users' text goes through them, and stays text."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from tuner.report.html import bullets


def conclusion_html(sentence: str) -> str:
    style = "font-size:1.3rem;font-weight:600;margin:0"
    return f'<p class="conclusion" style="{style}">{escape(sentence)}</p>'


def caption_html(note: str) -> str:
    return f'<p style="opacity:.7;font-size:.9rem;margin:0">{escape(note)}</p>'


def conclusion(sentence: str) -> None:
    st.html(conclusion_html(sentence))


def heading(title: str) -> None:
    st.html(f'<h2 style="font-size:1.1rem;padding:0;margin:0">{escape(title)}</h2>')


def lines(items: list[str]) -> None:
    st.html(bullets(items))


def table(frame: pd.DataFrame) -> None:
    style = "<style>.facts :is(td, th) {padding: .25em 2em .25em 0; text-align: left}</style>"
    st.html(style + frame.to_html(border=0, classes="facts"))


def download(label: str, content: str | bytes | Callable[[], str], name: str) -> None:
    """Offer a file without the usual redraw, which would withdraw it before the next click."""
    st.download_button(label, content, name, on_click="ignore")


def chart(figure: go.Figure, key: str) -> None:
    st.plotly_chart(figure, key=key, config={"displaylogo": False})


def grid(figures: dict[str, go.Figure]) -> None:
    """Draw the figures, two to a row."""
    for index, (key, figure) in enumerate(figures.items()):
        if index % 2 == 0:
            columns = st.columns(2, gap="large")
        with columns[index % 2]:
            chart(figure, key)


def choice[T](
    label: str, key: str, options: Sequence[T], default: Any = None, show: Callable[[T], str] = str
) -> T:
    """Draw a selection that the page's address keeps, so that a link restores it."""
    spelled = [str(option) for option in options]
    wanted = st.query_params.get(key, str(default))
    if st.session_state.get(key) not in spelled:
        st.session_state[key] = wanted if wanted in spelled else spelled[0]

    def remember() -> None:
        st.query_params[key] = st.session_state[key]

    shown = dict(zip(spelled, map(show, options), strict=True))
    picked = st.selectbox(
        label, spelled, format_func=shown.__getitem__, key=key, on_change=remember
    )
    return options[spelled.index(picked)]


def entry(label: str, key: str, default: str, hint: str = "") -> str:
    """Draw a text field whose value the page's address keeps."""
    st.session_state.setdefault(key, st.query_params.get(key, default))

    def remember() -> None:
        st.query_params[key] = st.session_state[key]

    return st.text_input(label, key=key, on_change=remember, placeholder=hint, max_chars=400)
