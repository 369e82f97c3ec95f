"""These charts show a study's trials and measurements."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from runtime.proposers.registry import NO_DRAFT
from tuner.measure.scoring import UNITS
from tuner.report.style import COLOURS, GREY, draft_colours, draft_label, figure, hatched, text
from tuner.report.words import finalist_label
from tuner.storage.result import Acceptance, FinalistResult, KnobEffect

_MOST_POINTS = 1200
_KNOB_COLUMNS = ["trial", "k", "prefill_chunk", "verify_chunk", "draft_kv_share"]
_HOVER = "trial %{customdata[0]}: k %{customdata[1]}, prefill %{customdata[2]}, " + (
    "verify %{customdata[3]}, share %{customdata[4]}<br>predicted %{y:.4g}<extra></extra>"
)


def best_so_far(trials: pd.DataFrame, objective: str) -> pd.Series:
    """Return the best feasible value up to each trial."""
    values = trials[objective].where(trials["feasible"])
    return (values.cummin() if objective == "latency" else values.cummax()).ffill()


def _predicted_points(trials: pd.DataFrame, x: str, y: str) -> list[go.Scatter]:
    """Return a trace for each draft. A long search is sampled, to keep the browser quick."""
    colours = draft_colours(trials["draft"])
    shown = trials[trials["fits"]]
    shown = shown.iloc[::-1].iloc[:: len(shown) // _MOST_POINTS + 1].iloc[::-1]
    return [
        go.Scatter(
            x=rows[x].tolist(),
            y=rows[y].tolist(),
            mode="markers",
            name=draft_label(str(draft)),
            marker={
                "symbol": rows["feasible"]
                .map({True: "circle-open", False: "x-thin-open"})
                .tolist(),
                "color": colours[str(draft)],
                "size": 7,
            },
            customdata=rows[_KNOB_COLUMNS].to_numpy().tolist(),
            hovertemplate=_HOVER,
        )
        for draft, rows in shown.groupby("draft")
    ]


def history(trials: pd.DataFrame, objective: str) -> go.Figure:
    lines = []
    plain = trials[trials["draft"] == NO_DRAFT]
    for name, rows, colour in (
        ("best so far", trials, COLOURS[-1]),
        ("best baseline", plain, GREY),
    ):
        best = best_so_far(rows, objective).dropna().drop_duplicates()
        if len(best):
            x, y = [*rows["trial"][best.index], trials["trial"].iloc[-1]], [*best, best.iloc[-1]]
            line = {"shape": "hv", "dash": "dash", "color": colour}
            lines.append(go.Scatter(x=x, y=y, mode="lines", name=name, line=line))
    points = _predicted_points(trials, "trial", objective)
    return figure(
        "Trials, predicted by replay; crosses miss a limit",
        "trial",
        UNITS[objective],
        *points,
        *lines,
    )


def finalist_names(finalists: Sequence[FinalistResult]) -> list[str]:
    names = list(map(finalist_label, finalists))
    return [
        name if names.count(name) == 1 else f"{name} (#{i + 1})" for i, name in enumerate(names)
    ]


def _two_line_names(finalists: Sequence[FinalistResult]) -> list[str]:
    return [text(name).replace(", k", "<br>k") for name in finalist_names(finalists)]


def predicted_and_measured(finalists: Sequence[FinalistResult], objective: str) -> go.Figure:
    names = _two_line_names(finalists)
    bars = [
        go.Bar(
            x=names,
            y=values,
            name=kind,
            marker=marker,
            texttemplate="%{y:.3g}",
            textposition="outside",
            cliponaxis=False,
        )
        for kind, values, marker in (
            ("predicted", [f.predicted for f in finalists], hatched(GREY)),
            ("measured", [f.measured for f in finalists], {"color": COLOURS[0]}),
        )
    ]
    return figure("Finalists: predicted against measured", "", UNITS[objective], *bars)


def pareto_front(trials: pd.DataFrame, latency: str, throughput: str) -> pd.DataFrame:
    ordered = trials[trials["fits"]].sort_values([latency, throughput], ascending=[True, False])
    return ordered[ordered[throughput] > ordered[throughput].cummax().shift(fill_value=-1)]


def trade_off(
    trials: pd.DataFrame,
    finalists: Sequence[FinalistResult],
    load: str,
    metric: str,
    slo: dict[str, float],
) -> go.Figure:
    x, y = f"{metric} @ {load}", f"throughput @ {load}"
    front = pareto_front(trials, x, y)
    line = {"dash": "dash", "color": COLOURS[-1], "shape": "hv"}
    traces = _predicted_points(trials, x, y)
    traces.append(
        go.Scatter(
            x=front[x].tolist(), y=front[y].tolist(), mode="lines", name="Pareto front", line=line
        )
    )
    named = zip(finalist_names(finalists), finalists, strict=True)
    measured = {text(name): finalist for name, finalist in named if finalist.measured_figures}
    colours, drafts = draft_colours(trials["draft"]), [f.config["draft"] for f in measured.values()]
    marker = {"symbol": "diamond", "size": 14, "line": {"color": "white", "width": 1}}
    traces.append(
        go.Scatter(
            x=[finalist.measured_figures[load][metric] for finalist in measured.values()],
            y=[finalist.measured_figures[load]["throughput"] for finalist in measured.values()],
            text=list(measured),
            mode="markers",
            name="measured",
            marker=marker | {"color": [colours.get(draft, GREY) for draft in drafts]},
        )
    )
    title = f"Throughput against {metric}; hollow points are predicted"
    drawn = figure(
        title, f"{metric} (s)", "tokens/s", *traces, uirevision=f"{x} {y}", yaxis_rangemode="tozero"
    )
    if metric in slo:
        box = {"fillcolor": COLOURS[2], "opacity": 0.12, "line_width": 0}
        drawn.add_vrect(
            0,
            slo[metric],
            annotation_text="within the SLO",
            **box,
            annotation_position="bottom left",
        )
    return drawn


def knob_importance(effects: Sequence[KnobEffect]) -> go.Figure:
    ordered = sorted(effects, key=lambda effect: effect.spread)
    bar = go.Bar(
        y=[effect.knob for effect in ordered],
        x=[effect.spread for effect in ordered],
        text=[effect.status for effect in ordered],
        textposition="outside",
        cliponaxis=False,
        orientation="h",
        marker=hatched(COLOURS[0]),
    )
    axis = {"tickformat": ".0%", "range": [0, 1.25 * ordered[-1].spread + 0.01]}
    return figure(
        "Knob importance, predicted", "lost at the knob's worst value", "", bar, xaxis=axis
    )


def acceptance_by_position(
    recorded: Sequence[Acceptance], finalists: Sequence[FinalistResult]
) -> go.Figure:
    colours = draft_colours([a.draft for a in recorded] + [f.config["draft"] for f in finalists])
    series = [
        (f"{draft_label(a.draft)}, predicted", a.draft, a.by_position, False) for a in recorded
    ]
    # Of a draft's finalists, the one with the longest line.
    lines = sorted(finalists, key=lambda f: len(f.measured_acceptance_by_position or []))
    longest = {f.config["draft"]: f.measured_acceptance_by_position or [] for f in lines}
    series += [
        (f"{draft_label(draft)}, measured", draft, rates, True) for draft, rates in longest.items()
    ]
    traces = [
        go.Scatter(
            x=list(range(1, len(rates) + 1)),
            y=rates,
            name=name,
            mode="lines+markers",
            line={"color": colours[draft], "dash": "solid" if measured else "dash"},
            marker={"symbol": "diamond" if measured else "circle-open", "size": 8},
        )
        for name, draft, rates, measured in series
        if rates
    ]
    axes = {"yaxis": {"tickformat": ".0%", "range": [0, 1.02]}, "xaxis": {"dtick": 1}}
    legend = {"orientation": "v", "yref": "paper", "y": 1, "yanchor": "top"}
    title = "Acceptance by position"
    return figure(
        title, "draft position", "accepted", *traces, **axes, showlegend=True, legend=legend
    )


def acceptance_by_category(recorded: Sequence[Acceptance]) -> go.Figure:
    colours = draft_colours(entry.draft for entry in recorded)
    bars = [
        go.Bar(
            x=[text(name) for name in entry.length_by_category],
            y=list(entry.length_by_category.values()),
            name=f"{draft_label(entry.draft)}, k = {entry.k}",
            marker=hatched(colours[entry.draft]),
        )
        for entry in recorded
    ]
    title = "Tokens per step by prompt category, predicted"
    return figure(title, "", "tokens per step", *bars, xaxis={"type": "category"}, showlegend=True)


def step_time(finalists: Sequence[FinalistResult]) -> go.Figure:
    named = zip(_two_line_names(finalists), finalists, strict=True)
    timed = {name: f.measured_seconds for name, f in named if f.measured_seconds}
    bars = [
        go.Bar(
            y=list(timed),
            x=[s[phase] for s in timed.values()],
            name=phase,
            orientation="h",
            marker_color=colour,
        )
        for phase, colour in zip(next(iter(timed.values()), ()), COLOURS, strict=False)
    ]
    title, unit = "Where the steps' time goes, measured", "seconds, for the same requests"
    return figure(title, unit, "", *bars, barmode="stack", legend_traceorder="normal")
