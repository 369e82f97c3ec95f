"""These charts replay a config with one thing changed."""

from contextlib import suppress

import plotly.graph_objects as go

from runtime.config import EngineConfig
from runtime.errors import BudgetError
from tuner.measure.scoring import UNITS
from tuner.report.style import COLOURS, GREY, draft_label, figure, hatched
from tuner.search.predictor import Predictor

_BATCHES = (1, 2, 4, 8, 16, 32)
_KS = (1, 2, 3, 4, 6, 8)


def speedups(predictor: Predictor, config: EngineConfig) -> dict[int, dict[int, float]]:
    """Return the predicted throughput over that without speculation, by batch size and then k."""
    table = {}
    for batch in (size for size in _BATCHES if size <= config.max_batch):
        loaded = predictor.with_load(
            concurrency=batch, requests=max(2 * batch, 8), objective="throughput"
        )
        plain = loaded.predict(config.without_draft()).merit("throughput") or float("inf")
        table[batch] = {
            k: loaded.predict(config.replace(k=k, tree_depth=0, copy_from=0)).merit("throughput")
            / plain
            for k in _KS
        }
    return table


def speedup_map(table: dict[int, dict[int, float]], draft: str) -> go.Figure:
    heat = go.Heatmap(
        x=[str(batch) for batch in table],
        y=[str(k) for k in _KS],
        z=[[row[k] for row in table.values()] for k in _KS],
        zmid=1,
        colorscale=[[0, COLOURS[1]], [0.5, "#F2F2F2"], [1, COLOURS[4]]],
        texttemplate="%{z:.2f}x",
        textfont={"color": "black"},
        showscale=False,
        xgap=2,
        ygap=2,
    )
    axes = {"xaxis": {"type": "category"}, "yaxis": {"type": "category"}}
    return figure(
        f"Predicted speedup with {draft_label(draft)}",
        "requests at a time",
        "k",
        heat,
        **axes,
    )


def memory_split(predictor: Predictor, config: EngineConfig) -> go.Figure:
    simulator, rows = predictor.simulator.of(config), {}
    for share in predictor.study.search.draft_kv_share:
        with suppress(BudgetError):
            changed = config.replace(draft_kv_share=share)
            capacity = simulator.capacity(changed)
            target = capacity.target_blocks * simulator.footprints[config.target].block_bytes
            loads = predictor.predict(changed).loads.values()
            rows[str(share)] = {
                "draft weights": capacity.draft_weight_bytes,
                "verify workspace": capacity.workspace_bytes,
                "draft KV": capacity.kv_bytes - target,
                "target KV": target,
                "preemptions": sum(figures["preemptions"] for figures in loads),
            }
    parts = zip(
        ("draft weights", "verify workspace", "draft KV", "target KV"),
        (GREY, *COLOURS),
        strict=False,
    )
    bars = [
        go.Bar(
            x=list(rows),
            y=[row[name] / 2**20 for row in rows.values()],
            name=name,
            marker=hatched(colour),
        )
        for name, colour in parts
    ]
    counts = [row["preemptions"] for row in rows.values()]
    line = _dashed(list(rows), counts, "preemptions", COLOURS[-1], yaxis="y2")
    title = "Memory and preemptions by KV split, predicted"
    layout = {
        "barmode": "stack",
        "xaxis": {"type": "category"},
        "yaxis2": _right("preemptions", [*counts, 4]),
    }
    return figure(title, "draft_kv_share", "MiB", *bars, line, **layout)


def chunk_effect(predictor: Predictor, config: EngineConfig, knob: str) -> go.Figure:
    objective = predictor.study.objectives[0]
    sizes = sorted(getattr(predictor.study.search, knob))
    scores = {str(size): predictor.predict(config.replace(**{knob: size})) for size in sizes}
    scores = {size: score for size, score in scores.items() if score.loads}
    first_token = [
        max(figures["ttft_p95"] for figures in s.loads.values()) for s in scores.values()
    ]
    lines = (
        _dashed(
            list(scores), [s.values[objective] for s in scores.values()], objective, COLOURS[0]
        ),
        _dashed(list(scores), first_token, "ttft_p95", COLOURS[1], yaxis="y2"),
    )
    axes = {"xaxis": {"type": "category"}, "yaxis": {"rangemode": "tozero"}}
    right = _right("ttft_p95 (s)", first_token)
    return figure(
        f"Effect of {knob}, predicted", knob, UNITS[objective], *lines, **axes, yaxis2=right
    )


def _dashed(x: list[str], y: list[float], name: str, colour: str, **options: str) -> go.Scatter:
    style = {
        "line": {"dash": "dash", "color": colour},
        "marker": {"symbol": "circle-open", "size": 8},
        "cliponaxis": False,
    }
    return go.Scatter(x=x, y=y, name=name, mode="lines+markers", **style, **options)


def _right(title: str, values: list[float]) -> dict:
    top = 1.3 * max(values, default=0) or 1
    return {
        "title": title,
        "overlaying": "y",
        "side": "right",
        "range": [0, top],
        "showgrid": False,
        "tickmode": "auto",
        "automargin": True,
    }
