"""Replay answers the questions that are typed into the dashboard."""

from typing import Any, NamedTuple

import pandas as pd
from ruamel.yaml import YAML, YAMLError

from runtime.config import EngineConfig
from runtime.errors import UserError
from tuner.config.labels import label
from tuner.engines import ENGINES
from tuner.search.predictor import Predictor

MAX_CONCURRENCY = 256
_SHOWN = {
    "throughput": "throughput (tokens/s)",
    "goodput": "goodput (requests/s)",
    "latency": "mean end to end (s)",
    "ttft_p95": "ttft_p95 (s)",
    "tpot_p95": "tpot_p95 (s)",
    "acceptance_length": "tokens per drafting step",
    "batch": "mean batch",
    "preemptions": "preemptions",
}


class WhatIf(NamedTuple):
    conclusion: str
    table: pd.DataFrame


def read_typed(text: str, what: str) -> Any:
    """Read a value as it would stand in a study file. A mapping needs no braces."""
    text = text.strip()
    if ":" in text and not text.startswith("{"):
        text = f"{{{text}}}"
    try:
        return YAML(typ="safe", pure=True).load(text.replace(":", ": "))
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {what}; write it as in a study file.") from error


def what_if(predictor: Predictor, knobs: dict[str, Any], load: dict[str, Any], slo: Any) -> WhatIf:
    """Predict a config under a load, beside the same config without speculation."""
    config = EngineConfig.parse({**dict(predictor.base), **knobs}, "Config")
    engine = predictor.study.engine
    if (adapter := ENGINES.get(engine.name)) and (lacking := adapter.lacks(config)):
        raise UserError(f"{engine.name} lacks {' and '.join(lacking)}.")
    loaded = predictor.with_load("throughput", slo or {}, **load)
    if max(loaded.study.workload.concurrency, default=1) > MAX_CONCURRENCY:
        raise UserError(f"This page replays at most {MAX_CONCURRENCY} requests at a time.")
    loaded.simulator.capacity(config)  # says why, if it does not fit
    ours, plain = loaded.predict(config), loaded.predict(config.without_draft())
    (name, figures), (_, baseline) = (next(iter(score.loads.items())) for score in (ours, plain))
    unmet = [limit for limit, value in ours.constraints.items() if value > 0]
    verdict = f"; it misses {', '.join(unmet)}" if unmet else ""
    if slo and not unmet:
        verdict = "; it meets the SLO"
    shown = {key: text for key, text in _SHOWN.items() if key in figures}
    shown |= {limit: f"{limit} (s)" for limit in loaded.study.slo}
    table = pd.DataFrame(
        {
            title: [f"{side[key]:.4g}" for key in shown]
            for title, side in (("predicted", figures), ("predicted without speculation", baseline))
        },
        index=list(shown.values()),
    )
    ratio = baseline["latency"] / max(figures["latency"], 1e-9)
    sentence = f"By replay at {name}, {label(config)} gives {figures['throughput']:.4g} tokens/s"
    gain = f" and answers {ratio:.2f}x as fast as no speculation" if config.speculates else ""
    return WhatIf(f"{sentence}{gain}{verdict}.", table)
