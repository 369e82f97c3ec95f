"""The summary gives a result in plain words."""

import math

from runtime.config import EngineConfig
from runtime.proposers.registry import proposer_for
from tuner.config.engine import traits_of
from tuner.measure.scoring import UNITS
from tuner.report.words import config_label, counted, duration_text, finalist_label, speedup_text
from tuner.search.k_schedule import LOSES
from tuner.storage.result import CLOSE, Equality, FinalistResult, KnobEffect, Result, Stop

_STOPS: dict[Stop | None, str] = {
    "settled": "no config could run",
    "budget": "the `budget` ran out",
    "rounds": "the limit on `search.rounds` was reached",
    "launches": "the limit on `engine.launches` was reached",
    "interrupt": "the study was interrupted",
}
_OUTCOMES = {"met": "met", "missed": "missed", "unknown": "not known"}


def headline(result: Result) -> str:
    """Return the conclusion in one sentence."""
    best, speedup = config_label(result.best), speedup_text(result.speedup)
    winner, baseline = result.winner, result.baseline
    drafted = [f for f in result.finalists if f.speculates]
    gain = f"a measured {result.objective} speedup of {speedup}"
    match result.verdict:
        case "speculate" if baseline and baseline.unmet:
            missed = ", ".join(baseline.unmet)
            return f"Speculate, with {best}: without it you miss {missed}, and it gave {gain}."
        case "speculate":
            return f"Speculate, with {best}: {gain}."
        case "no_speculation" if not drafted:
            return "Leave speculation off: no speculative config was in the running."
        case "no_speculation" if all(f.unmet or f.equality.faults for f in drafted):
            failed = "Leave speculation off: every speculative finalist failed a limit or a check"
            return (
                f"{failed}; at its best it gave {gain}." if result.speedup.value else f"{failed}."
            )
        case "no_speculation":
            return f"Leave speculation off: at its best it gave {gain}."
        case "tie":
            return f"A tie, so leave speculation off: at its best it gave {gain}."
        case "infeasible":
            unmet = ", ".join(winner.unmet if winner else [])
            return f"Nothing meets this SLO and load. The closest is {best}, which misses {unmet}."
    if not (winner and winner.measured is not None):
        cause = _STOPS.get(result.stopped_by, "the study stopped")
        return f"Unconfirmed: {cause} before a round of the finalists was complete."
    so_far = f" So far, speculation gave {gain}." if result.speedup.value else ""
    if winner.unproven:
        limits = ", ".join(winner.unproven)
        return f"Unconfirmed: {best} leads, but whether it meets {limits} is not known yet.{so_far}"
    if (result.speedup.high or math.inf) < 1 + CLOSE:
        so_far += " Another finalist may still do better."
    return f"Unconfirmed: whether speculation pays is not known yet.{so_far}"


def outlook(result: Result) -> list[str]:
    """For an unconfirmed result, say why measuring ended and what would settle the verdict."""
    if result.verdict != "unconfirmed" or not (result.stopped_by and result.finalists):
        return []
    ended = f"Measuring ended because {_STOPS[result.stopped_by]}."
    if result.rounds_to_settle is None or result.seconds_to_settle is None:
        return [
            ended,
            "If the figures stay as they are, more rounds will not settle it: there are too few "
            "prompts for their variety, or a latency lies right at its limit.",
        ]
    more, time = counted(result.rounds_to_settle, "more round"), result.seconds_to_settle
    return [ended, f"An estimated {more}, or {duration_text(time)}, would settle it."]


def load_lines(result: Result, config: EngineConfig, speedups: dict[int, float]) -> list[str]:
    """Say at which loads `config` was measured, and what replay expects of it at others."""
    if not speedups:
        return []
    loads = ", ".join(result.exportable[0].measured_figures) if result.exportable else "no load"
    lines = [f"The study measured at {loads}. At other batch sizes all is predicted by replay."]
    if len(config.schedule) > 1:
        steps = (f"{k} from {counted(batch, 'request')}" for batch, k in config.schedule.items())
        lines.append(f"k follows the batch size: {', '.join(steps)}.")
    # Only some sizes are replayed, so a loss may begin just past the last size that gains.
    starts = [1, *(batch + 1 for batch in speedups)]
    losses = [
        (start, batch, speedup)
        for start, (batch, speedup) in zip(starts, speedups.items(), strict=False)
        if speedup < LOSES
    ]
    if not losses:
        reach = f" up to {max(speedups)}" if config.k_at(max(speedups)) else ""
        return [*lines, f"It is predicted to lose at no batch size{reach}."]
    start, batch, speedup = losses[0]
    cause = "" if config.k_at(batch) else ", as the engine still runs the draft at k = 0"
    return [
        *lines,
        f"It is predicted to lose to no speculation from a batch of {start} "
        f"({speedup:.2f}x at {batch}{cause}).",
    ]


def _knob_text(effect: KnobEffect, value: object) -> str:
    spread = f"its worst value is predicted to lose {effect.spread:.0%}"
    if effect.decides_feasibility:
        spread += ", and it decides whether the limits hold"
    reason = {
        "tuned": f"tuned; {spread}",
        "default": f"the default is as good as any; {spread}",
        "never bound": "no value is predicted to matter at this load, so it keeps its default",
        "pinned": "pinned by the study",
    }[effect.status]
    return f"{effect.knob}: {value} ({reason})"


def knob_lines(result: Result) -> list[str]:
    if not result.knobs:
        unused = {"tensor_parallel"}
        if not proposer_for(result.best["draft"]).speculates:
            unused |= {"k", "draft_kv_share"}
        shown = result.best.keys() - unused
        knobs = (knob for knob in traits_of(result.engine).knobs if knob in shown)
        return [f"{knob}: {result.best[knob]}" for knob in knobs]
    (draft, *effects), best = result.knobs, dict(EngineConfig.parse(result.best))
    used = [effect for effect in effects if effect.status != "unused"]
    return [
        f"draft: {result.best[draft.knob]}",
        *(_knob_text(e, best[e.knob]) for e in used),
    ]


def finalist_line(finalist: FinalistResult, result: Result) -> str:
    measured = "not measured" if finalist.measured is None else f"measured {finalist.measured:.4g}"
    chunks = {each.config["prefill_chunk"] for each in result.finalists}
    name = finalist_label(finalist)
    if len(chunks) > 1:
        name += f", chunk {finalist.config['prefill_chunk']}"
    line = f"{name}: {measured}, predicted {finalist.predicted:.4g}"
    line += f" {UNITS[result.objective]}"
    if finalist.rounds != max(each.rounds for each in result.finalists) and finalist.rounds:
        line += f", over {counted(finalist.rounds, 'round')}"
    if finalist.speedup and finalist.speedup.value:
        line += f"; {speedup_text(finalist.speedup)}"
    if finalist.unmet:
        unmet = ", ".join(finalist.unmet)
        line += f"; misses {unmet}" if finalist.rounds else f"; {unmet}"
    if finalist.equality.faults:
        line += f"; DISQUALIFIED: {finalist.equality.faults} answers changed beyond rounding"
    return line


def _equality_line(equality: Equality) -> str:
    line = (
        f"{equality.identical} of {equality.compared} measured answers were identical to the "
        "baseline's."
    )
    if not (differing := len(equality.differences)):
        return line
    if all(difference.margin is not None for difference in equality.differences):
        return f"{line} The other {differing} differed at a near-tie that rounding explains."
    return f"{line} The other {differing} differed, which is no more often than rounding explains."


def _measured_lines(result: Result, winner: FinalistResult) -> list[str]:
    lines = []
    if winner.equality.compared:
        lines.append(_equality_line(winner.equality))
    if total := sum(winner.measured_seconds.values()):
        shares = (f"{name} {s / total:.0%}" for name, s in winner.measured_seconds.items())
        lines.append(f"Measured step time: {', '.join(shares)}.")
    if rates := winner.measured_acceptance_by_position:
        lines.append(f"Measured acceptance by position: {', '.join(f'{r:.0%}' for r in rates)}.")
    # Release 0.1.0, whose results lack `stopped_by`, stored 0 for an engine that it launched.
    hits_were_read = result.stopped_by or not result.launches
    for load, figures in winner.measured_figures.items():
        limits = "".join(f", {name} {figures[name]:.3g} s" for name in result.slo)
        if hits_were_read and (hits := figures["cache_hit_rate"]) is not None:
            limits += f", cache hit rate {hits:.0%}"
        lines.append(
            f"Measured at {load}, over {figures['requests']:.0f} requests: "
            f"{figures['throughput']:.4g} tokens/s, {figures['latency']:.3g} s end to end{limits}."
        )
    if winner.slo:
        outcomes = (f"{name} {_OUTCOMES[outcome]}" for name, outcome in winner.slo.items())
        lines.append(f"The SLO, by an exact 95% bound: {', '.join(outcomes)}.")
    return lines


def reasons(result: Result) -> list[str]:
    lines = outlook(result)
    if result.replayed_prompts:
        lines.append(
            "The speedup is that of the measured rounds, adjusted by replay for how their prompts "
            f"differ from all {result.replayed_prompts} recorded ones."
        )
    if (winner := result.winner) and winner.measured is not None:
        lines += _measured_lines(result, winner)
    lines += load_lines(result, EngineConfig.parse(result.best), result.predicted_speedup_by_batch)
    for entry in result.acceptance:
        lengths = ", ".join(f"{name} {n:.1f}" for name, n in entry.length_by_category.items())
        draft = config_label({"draft": entry.draft, "k": entry.k})
        lines.append(f"Predicted tokens per step with {draft}: {lengths or 'no steps'}.")
    rate = "Predicted highest rate within the SLO"
    if result.verdict == "infeasible":
        rate = (
            "The SLO is missed at this load, but is predicted to hold for random arrivals of up to"
        )
        if result.predicted_max_rate and not any(result.predicted_max_rate.values()):
            lines.append("Replay finds no request rate at which this SLO holds, however low.")
    for title, unit, sides in (
        (rate, " requests/s", result.predicted_max_rate),
        ("Measured cost per million tokens", "", result.measured_cost_per_million_tokens),
    ):
        words = {"speculation": "with speculation", "baseline": "without"}
        if any(sides.values()):
            figures_text = (f"{value:.3g}{unit} {words[side]}" for side, value in sides.items())
            lines.append(f"{title}: {', '.join(figures_text)}.")
    if result.pareto:
        lines.append(
            f"The predicted Pareto front has {len(result.pareto)} configs; see result.json."
        )
    return lines


def change_lines(result: Result) -> list[str]:
    if not result.speedup_over_current:
        return []
    if not result.changes:
        return ["Nothing: it is the best that was measured."]
    gain = speedup_text(result.speedup_over_current)
    return [*result.changes, f"Measured {result.objective} speedup over it: {gain}."]


def summary(result: Result) -> str:
    rounds = max((finalist.rounds for finalist in result.finalists), default=0)
    sections = {
        "Config": knob_lines(result),
        f"To change in your {result.engine} config": change_lines(result),
        f"Finalists, over {counted(rounds, 'paired round')}": [
            finalist_line(f, result) for f in result.finalists
        ],
        "Why": reasons(result),
        "Notes": result.notes,
    }
    parts = ["\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
    launches = f" and {result.launches} launches" if result.launches else ""
    effort = f"Searched {result.trials} distinct configs in {result.seconds:.0f} s{launches}"
    effort += f" on {result.hardware}."
    return "\n\n".join([headline(result), *parts, effort])
