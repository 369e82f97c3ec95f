"""This module keeps a page current.

Even the smallest Streamlit rerun costs the browser over 100 ms, which a study on the same machine
would feel. So the page asks a route of ours for the progress panel, and reruns only when there is
news to chart.
"""

import time
from html import escape
from pathlib import Path

import streamlit as st
from starlette.requests import Request
from starlette.responses import JSONResponse

from dashboard.data import CachedView, load
from dashboard.widgets import caption_html, conclusion_html
from runtime.errors import UserError
from tuner.report import overview
from tuner.report.html import bullets

_SCRIPT = Path(__file__).with_name("live.js").read_text()
_SECONDS, _WHILE_MEASURING_SECONDS = 1, 3


def _panel(view: CachedView) -> str:
    status, parts = view.status, [conclusion_html(overview.conclusion(view))]
    if result := view.result:
        engine = f"the {result.engine} engine"
        parts.append(caption_html(f"{view.title} on {result.hardware}, with {engine}."))
    elif status and status.running:
        bar = f'<progress value="{status.done / status.total:.2f}" style="width:100%"></progress>'
        parts += [escape(overview.phase_line(status)), bar, bullets(overview.live_lines(status))]
    return "".join(parts)


def _news(view: CachedView, topic: str) -> dict[str, object]:
    return {
        "version": str(view.watch_version if topic == "watch" else view.version),
        "seconds": _WHILE_MEASURING_SECONDS if view.measuring else _SECONDS,
    }


def _look(topic: str) -> dict[str, object]:
    try:
        view = load()
        return _news(view, topic) | {"panel": _panel(view)}
    except UserError as error:
        return {"version": str(error), "seconds": _SECONDS}


def answer(request: Request) -> JSONResponse:
    return JSONResponse(_look(request.path_params["topic"]))


def progress_panel(view: CachedView) -> None:
    st.html(f'<div class="live">{_panel(view)}</div>')


def follow(shown: CachedView | None, topic: str = "study") -> None:
    """Call it last, so that a slow page is not rerun before it has been drawn. `shown` is None on
    a page that shows an error."""
    news = _news(shown, topic) if shown else _look(topic)
    mount = st.components.v2.component("live", js=_SCRIPT)
    mount(
        key="live", data=news | {"topic": topic, "drawn": time.time()}, on_news_change=lambda: None
    )
