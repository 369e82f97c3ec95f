"""Each page's conclusion and charts. The dashboard and the HTML report lay out the same ones."""

from typing import NamedTuple

import plotly.graph_objects as go

from runtime.config import is_model
from tuner.report import charts, sweeps
from tuner.report.findings import Findings
from tuner.report.production import production_charts, production_conclusion
from tuner.report.summary import headline
from tuner.space import label, short_name
from tuner.watch import history

_WATCH_POINTS = 700
_WORTHWHILE = 1.03


class Section(NamedTuple):
    conclusion: str
    figures: dict[str, go.Figure]


def overview(findings: Findings) -> Section:
    figures, trials = {}, findings.trials
    if len(trials):
        figures["history"] = charts.history(trials, findings.objective)
    if findings.finalists:
        figures["finalists"] = charts.predicted_and_measured(findings.finalists, findings.objective)
    return Section(headline(findings.result) if findings.result else "", figures)


def trade_offs(findings: Findings, load: str, metric: str, draft: str | None) -> Section:
    predictor, trials, lead = findings.predictor, findings.trials, findings.lead
    if not predictor or f"{metric} @ {load}" not in trials:
        return Section("Trade-offs appear once the search has begun.", {})
    figures = {
        "front": charts.trade_off(trials, findings.finalists, load, metric, predictor.study.slo)
    }
    config, sentence = lead or predictor.plainest, "No speculative config was searched."
    ours = not predictor.study.engine.outside
    if lead and draft:
        table = sweeps.speedups(predictor, lead.replace(draft=draft))
        figures["speedups"] = sweeps.speedup_map(table, draft)
        sentence = f"By replay, a fixed k with {short_name(draft)} {_reach(table)}."
    if is_model(config.draft) and ours:
        figures["memory"] = sweeps.memory_split(predictor, config)
    if findings.result and findings.result.knobs:
        figures["importance"] = charts.knob_importance(findings.result.knobs)
    figures |= {
        knob: sweeps.chunk_effect(predictor, config, knob)
        for knob in ("prefill_chunk", "verify_chunk")[: 1 + ours]
    }
    if findings.finalists:
        figures["compared"] = charts.predicted_and_measured(findings.finalists, findings.objective)
    return Section(sentence, figures)


def _reach(speedups: dict[int, dict[int, float]]) -> str:
    best = {batch: max(by_k.values()) for batch, by_k in speedups.items()}
    if not (paying := [batch for batch, speedup in best.items() if speedup > _WORTHWHILE]):
        return "pays at no batch size"
    every = len(paying) == len(best)
    batches = "at every batch size shown" if every else f"in batches of up to {max(paying)}"
    return f"gives up to {max(best.values()):.2f}x, and pays {batches}"


def acceptance(findings: Findings) -> Section:
    recorded, lead = findings.acceptance, findings.lead
    if not recorded or not lead:
        return Section("Acceptance appears once a study with a draft has begun its search.", {})
    figures = {
        "positions": charts.acceptance_by_position(recorded, findings.finalists),
        "categories": charts.acceptance_by_category(recorded),
    }
    if any(finalist.measured_seconds for finalist in findings.finalists):
        figures["time"] = charts.step_time(findings.finalists)
    entry = next(entry for entry in recorded if entry.draft == lead.draft)
    ranked = sorted((length, name) for name, length in entry.length_by_category.items())
    ends = dict.fromkeys(f"{length:.1f} ({name})" for length, name in ranked[:1] + ranked[-1:])
    chain = label(lead.replace(k=entry.k, tree_depth=0, copy_from=0))
    return Section(f"By replay, {chain} yields {' to '.join(ends) or 'no'} tokens a step.", figures)


def production(findings: Findings) -> Section:
    looks = history.read(findings.folder.path / history.FILE, _WATCH_POINTS)
    if not looks:
        return Section(
            f"Nothing is watched yet. Start with: tuner watch URL --study {findings.folder.path}",
            {},
        )
    winner = findings.result.winner if findings.result else None
    tuned = next(iter(winner.measured_figures.values()), {}) if winner else {}
    return Section(production_conclusion(looks[-1]), production_charts(looks, tuned))
