"""These charts show the history of `tuner watch`."""

from collections.abc import Sequence
from datetime import UTC, datetime

import plotly.graph_objects as go

from tuner.report.style import COLOURS, GREY, figure
from tuner.watch.signals import Signals


def production_charts(
    scrapes: Sequence[Signals], tuned: dict[str, float | None]
) -> dict[str, go.Figure]:
    """Return the charts. `tuned` holds the figures that the study measured for its winner."""
    times = [datetime.fromtimestamp(scrape.time, UTC) for scrape in scrapes]

    def chart(
        title: str, unit: str, values: list[float | None], level: float | None = None
    ) -> go.Figure:
        line = go.Scatter(
            x=times, y=values, mode="lines", name="measured", line={"color": COLOURS[0]}
        )
        drawn = figure(title, "time (UTC)", unit, line, yaxis={"rangemode": "tozero"}, height=300)
        if level is not None:
            note = {"text": "measured in the study"}
            style = {"line": {"color": GREY}, "layer": "below", "annotation_position": "top left"}
            drawn.add_hline(level, annotation=note, **style)
        return drawn

    acceptance = chart(
        "Acceptance length", "tokens per step", [scrape.acceptance_length for scrape in scrapes]
    )
    expected = [scrape.expected_acceptance_length for scrape in scrapes]
    acceptance.add_scatter(
        x=times, y=expected, mode="lines", name="predicted", line={"color": GREY, "dash": "dash"}
    )
    drifted = [scrape.acceptance_length if "drift" in scrape.alerts else None for scrape in scrapes]
    acceptance.add_scatter(
        x=times, y=drifted, mode="markers", name="drift", marker={"color": COLOURS[-1], "size": 5}
    )
    per_token = [scrape.mean_seconds.get("tpot") for scrape in scrapes]
    return {
        "acceptance": acceptance,
        "throughput": chart(
            "Throughput", "tokens/s", [scrape.tokens_per_second for scrape in scrapes]
        ),
        "batch": chart(
            "Batch size", "requests", [scrape.batch for scrape in scrapes], tuned.get("batch")
        ),
        "tpot": chart("Mean time per output token", "seconds", per_token, tuned.get("tpot_p50")),
    }


def production_conclusion(latest: Signals) -> str:
    advice = latest.recommendation
    change = (
        f" Set k to {advice.k}, for a predicted {advice.predicted_gain:.2f}x." if advice else ""
    )
    return latest.conclusion + change
