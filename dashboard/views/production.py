"""What `tuner watch` has seen, against the study."""

from dashboard.data import load
from dashboard.live import follow
from dashboard.widgets import conclusion, grid
from tuner.report import sections


def render() -> None:
    findings = load()
    section = sections.production(findings)
    conclusion(section.conclusion)
    grid(section.figures)
    follow(findings, "watch")
