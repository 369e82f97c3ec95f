"""What every page draws with. Users' text goes through here, and stays text."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any, TypeVar

import plotly.graph_objects as go
import streamlit as st

from dashboard.data import CachedFindings, load

T = TypeVar("T")

REFRESH_SECONDS = 1


def conclusion(sentence: str) -> None:
    st.html(
        f'<p class="conclusion" style="font-size:1.3rem;font-weight:600">{escape(sentence)}</p>'
    )


def lines(items: Sequence[str]) -> None:
    st.html(f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>")


def chart(figure: go.Figure, key: str) -> None:
    st.plotly_chart(figure, key=key, config={"displaylogo": False})


def side_by_side(**figures: go.Figure) -> None:
    for column, (key, figure) in zip(st.columns(len(figures)), figures.items(), strict=True):
        with column:
            chart(figure, key)


def choice(
    label: str, key: str, options: Sequence[T], default: Any = None, show: Callable[[T], str] = str
) -> T:
    """A selection that the page's address keeps, so that a link restores it."""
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
    """Typed text that the page's address keeps."""
    st.session_state.setdefault(key, st.query_params.get(key, default))

    def remember() -> None:
        st.query_params[key] = st.session_state[key]

    return st.text_input(label, key=key, on_change=remember, placeholder=hint, max_chars=400)


def follow(shown: CachedFindings, draw: Callable[[CachedFindings], None] = lambda _: None) -> None:
    """Look at the folder every second, and redraw the whole page only if it has news. Drawing
    takes processor time from the study that is being measured."""
    version, first = shown.version, True

    @st.fragment(run_every=REFRESH_SECONDS)
    def poll() -> None:
        nonlocal first
        now = shown if first else load()
        if not first and now.version != version:
            st.rerun()
        first = False
        draw(now)

    poll()
