"""In every chart, predictions are hollow, hatched or dashed, and measurements are solid."""

from collections.abc import Iterable
from html import escape
from typing import Any

import plotly.graph_objects as go

from runtime.proposers.registry import NO_DRAFT
from tuner.config.labels import short_name

# Okabe and Ito's palette, which colour-blind readers can tell apart. Its blue is lightened, to show
# on dark as well.
COLOURS = ("#1F87D1", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
GREY = "#8A8F98"


def text(value: object) -> str:
    """Escape a value, since Plotly reads labels as HTML and hover text as a template."""
    return escape(str(value), quote=False).replace("%{", "%&#123;")


def draft_label(draft: str) -> str:
    return "no speculation" if draft == NO_DRAFT else text(short_name(draft))


def draft_colours(drafts: Iterable[str]) -> dict[str, str]:
    names = sorted(set(drafts) - {NO_DRAFT})
    return {NO_DRAFT: GREY} | {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(names)}


def hatched(colour: str) -> dict[str, Any]:
    pattern = {"shape": "/", "fgcolor": colour, "solidity": 0.25, "fillmode": "overlay"}
    return {"color": "rgba(0,0,0,0)", "pattern": pattern, "line": {"color": colour, "width": 1.5}}


def figure(title: str, x: str, y: str, *traces: Any, **layout: Any) -> go.Figure:
    drawn = go.Figure(traces)
    drawn.update_layout(
        title={"text": title, "font": {"size": 15}, "x": 0, "xref": "paper"},
        xaxis_title=x,
        yaxis_title=y,
        height=380,
        margin={"l": 10, "r": 10, "t": 45, "b": 10},
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        template="none",
        uirevision=title,  # names the view that the dashboard keeps when new data arrives
    )
    drawn.update_xaxes(automargin=True)
    drawn.update_yaxes(automargin=True)
    return drawn.update_layout(**layout)
