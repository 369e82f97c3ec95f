"""This file routes to the pages. Streamlit runs it for every redraw."""

from collections.abc import Callable
from pathlib import Path

import streamlit as st

from dashboard.live import follow
from dashboard.views import acceptance, export, production, study, trade_offs, what_if
from dashboard.widgets import conclusion
from runtime.errors import UserError

_KEEP_VIEW = Path(__file__).with_name("keep_view.js").read_text()
PAGES = {
    "Study": study.render,
    "Trade-offs": trade_offs.render,
    "Acceptance": acceptance.render,
    "What if": what_if.render,
    "Production": production.render,
    "Export": export.render,
}


def _page(title: str, render: Callable[[], None]) -> st.Page:
    def draw() -> None:
        try:
            render()
        except UserError as error:
            conclusion(str(error))
            follow(None)

    path = title.lower().replace(" ", "-")
    return st.Page(draw, title=title, url_path=path, default=title == "Study")


st.set_page_config(page_title="specdec-tuner", layout="wide")
st.html("<style>.stMainBlockContainer {padding-top: 4rem}</style>")
st.html(f"<script>{_KEEP_VIEW}</script>", unsafe_allow_javascript=True)
st.navigation([_page(*item) for item in PAGES.items()], position="top").run()
