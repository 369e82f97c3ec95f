"""This page shows what `tuner watch` has seen, against the study."""

from dashboard.data import load
from dashboard.live import follow
from dashboard.widgets import conclusion, grid
from tuner.report import sections


def render() -> None:
    view = load()
    section = sections.production(view)
    conclusion(section.conclusion)
    grid(section.figures)
    follow(view, "watch")
