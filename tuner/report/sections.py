"""A section is one page's conclusion and charts. The dashboard and the HTML report share them."""

from typing import NamedTuple

import plotly.graph_objects as go

from tuner.config.labels import label, short_name
from tuner.report import charts, sweeps
from tuner.report.production import production_charts, production_conclusion
from tuner.report.summary import headline
from tuner.report.view import StudyView
from tuner.watch import history

_WATCH_POINTS = 700
_WORTHWHILE = 1.03


class Section(NamedTuple):
    conclusion: str
    figures: dict[str, go.Figure]


def overview(view: StudyView) -> Section:
    figures, trials = {}, view.trials
    if len(trials):
        figures["history"] = charts.history(trials, view.objective)
    if view.finalists:
        figures["finalists"] = charts.predicted_and_measured(view.finalists, view.objective)
    return Section(headline(view.result) if view.result else "", figures)


def trade_offs(view: StudyView, load: str, metric: str, draft: str | None) -> Section:
    predictor, trials, lead = view.predictor, view.trials, view.lead
    if not predictor or f"{metric} @ {load}" not in trials:
        return Section("Trade-offs appear once the search has begun.", {})
    figures = {"front": charts.trade_off(trials, view.finalists, load, metric, predictor.study.slo)}
    config, sentence = lead or predictor.baseline_config, "No speculative config was searched."
    knobs = predictor.study.engine.traits.knobs
    if lead and draft:
        table = sweeps.speedups(predictor, lead.replace(draft=draft))
        figures["speedups"] = sweeps.speedup_map(table, draft)
        sentence = f"By replay, a fixed k with {short_name(draft)} {_reach(table)}."
    if config.proposer.needs_kv and "draft_kv_share" in knobs:
        figures["memory"] = sweeps.memory_split(predictor, config)
    if view.result and view.result.knobs:
        figures["importance"] = charts.knob_importance(view.result.knobs)
    figures |= {
        knob: sweeps.chunk_effect(predictor, config, knob)
        for knob in ("prefill_chunk", "verify_chunk")
        if knob in knobs
    }
    if view.finalists:
        figures["compared"] = charts.predicted_and_measured(view.finalists, view.objective)
    return Section(sentence, figures)


def _reach(speedups: dict[int, dict[int, float]]) -> str:
    best = {batch: max(by_k.values()) for batch, by_k in speedups.items()}
    if not (paying := [batch for batch, speedup in best.items() if speedup > _WORTHWHILE]):
        return "pays at no batch size"
    every = len(paying) == len(best)
    batches = "at every batch size shown" if every else f"in batches of up to {max(paying)}"
    return f"gives up to {max(best.values()):.2f}x, and pays {batches}"


def acceptance(view: StudyView) -> Section:
    recorded, lead = view.acceptance, view.lead
    if not recorded or not lead:
        return Section("Acceptance appears once a study with a draft has begun its search.", {})
    figures = {
        "positions": charts.acceptance_by_position(recorded, view.finalists),
        "categories": charts.acceptance_by_category(recorded),
    }
    if any(finalist.measured_seconds for finalist in view.finalists):
        figures["time"] = charts.step_time(view.finalists)
    entry = next(entry for entry in recorded if entry.draft == lead.draft)
    ranked = sorted((length, name) for name, length in entry.length_by_category.items())
    ends = dict.fromkeys(f"{length:.1f} ({name})" for length, name in ranked[:1] + ranked[-1:])
    chain = label(lead.replace(k=entry.k, tree_depth=0, copy_from=0))
    return Section(f"By replay, {chain} yields {' to '.join(ends) or 'no'} tokens a step.", figures)


def production(view: StudyView) -> Section:
    scrapes = history.read(view.folder.path / history.FILE, _WATCH_POINTS)
    if not scrapes:
        return Section(
            f"Nothing is watched yet. Start with: tuner watch URL --study {view.folder.path}",
            {},
        )
    winner = view.result.winner if view.result else None
    tuned = next(iter(winner.measured_figures.values()), {}) if winner else {}
    return Section(production_conclusion(scrapes[-1]), production_charts(scrapes, tuned))
