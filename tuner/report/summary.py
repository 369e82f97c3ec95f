"""A result in plain words."""

from runtime.config import KNOBS, LEVERS, EngineConfig
from tuner.result import Finalist, Interval, KnobEffect, Result
from tuner.scoring import UNITS
from tuner.space import label


def config_label(config: dict) -> str:
    return label(EngineConfig.parse({"target": "-", **config}))


def finalist_label(finalist: Finalist) -> str:
    flags = "".join(f", {name}: {value}" for name, value in finalist.flags.items())
    return config_label(finalist.config) + flags


def speedup_text(speedup: Interval) -> str:
    value, low, high = speedup.value, speedup.low, speedup.high
    if value is None:
        return "not measured"
    interval = (
        f"95% interval {low:.2f} to {high:.2f}"
        if low and high
        else "too few rounds for an interval"
    )
    return f"{value:.2f}x ({interval})"


def headline(result: Result) -> str:
    """The conclusion in one sentence."""
    best, speedup = config_label(result.best), speedup_text(result.speedup)
    winner, baseline = result.winner, result.baseline
    drafted = [f for f in result.finalists if f.config["draft"] != "none"]
    gain = f"a measured {result.objective} speedup of {speedup}"
    match result.verdict:
        case "speculate" if baseline and baseline.unmet:
            return f"Speculate, with {best}: without it you miss {', '.join(baseline.unmet)}."
        case "speculate":
            return f"Speculate, with {best}: {gain}."
        case "no_speculation" if not drafted:
            return "Leave speculation off: no speculative config was in the running."
        case "no_speculation" if all(f.unmet or f.equality.faults for f in drafted):
            return "Leave speculation off: every speculative finalist failed a limit or a check."
        case "no_speculation":
            return f"Leave speculation off: at its best it gave {gain}."
        case "tie":
            return f"A tie, so leave speculation off: at its best it gave {gain}."
        case "infeasible":
            unmet = ", ".join(winner.unmet if winner else [])
            return f"Nothing meets this SLO and load. The closest is {best}, which misses {unmet}."
    if winner and winner.unproven and winner.rounds >= 3:
        limits = ", ".join(winner.unproven)
        return f"Unconfirmed: {best} leads, but too few requests were measured to prove {limits}."
    if winner and winner.measured:
        return f"Unconfirmed: {best} is the best measured so far; speculation gave {speedup}."
    return "Unconfirmed: the study stopped before anything was measured."


def provenance(result: Result) -> str:
    engine = f"with the {result.engine} engine"
    engine += (
        f", version {result.versions[result.engine]}" if result.engine in result.versions else ""
    )
    return f"The study's verdict: {headline(result)}\nMeasured on {result.hardware}, {engine}."


def _knob_text(effect: KnobEffect, value: object) -> str:
    spread = f"its worst value is predicted to lose {effect.spread:.0%}"
    spread += ", and it decides whether the limits hold" * effect.decides_feasibility
    reason = {
        "tuned": f"tuned; {spread}",
        "default": f"the default is as good as any; {spread}",
        "never bound": "never bound in this study, so it keeps its default",
        "pinned": "pinned by the study",
    }[effect.status]
    return f"{effect.knob}: {value} ({reason})"


def knob_lines(result: Result) -> list[str]:
    if not result.knobs:
        unused = set() if result.engine == "builtin" else {"verify_chunk", "draft_kv_share"}
        unused |= {"k", "draft_kv_share"} if result.best["draft"] == "none" else set()
        knobs = (knob for knob in (*KNOBS, *LEVERS) if knob in result.best.keys() - unused)
        return [f"{knob}: {result.best[knob]}" for knob in knobs]
    (draft, *effects), best = result.knobs, dict(EngineConfig.parse(result.best))
    used = [effect for effect in effects if effect.status != "unused"]
    return [
        f"draft: {result.best[draft.knob]}",
        *(_knob_text(e, best[e.knob]) for e in used),
    ]


def finalist_line(finalist: Finalist, result: Result) -> str:
    measured = "not measured" if finalist.measured is None else f"measured {finalist.measured:.4g}"
    chunks = {each.config["prefill_chunk"] for each in result.finalists}
    name = finalist_label(finalist) + f", chunk {finalist.config['prefill_chunk']}" * (
        len(chunks) > 1
    )
    line = f"{name}: {measured}, predicted {finalist.predicted:.4g}"
    line += f" {UNITS[result.objective]}"
    if finalist.unmet:
        line += f"; {'misses ' * bool(finalist.rounds)}{', '.join(finalist.unmet)}"
    if finalist.equality.faults:
        line += f"; DISQUALIFIED: {finalist.equality.faults} answers changed beyond rounding"
    return line


def reasons(result: Result) -> list[str]:
    lines, ours = [], result.engine == "builtin"
    if (winner := result.winner) and winner.measured is not None:
        if equality := winner.equality.compared:
            ties = len(winner.equality.differences)
            why = (
                "at a near-tie, within rounding" if ours else "no more often than rounding explains"
            )
            lines.append(
                f"{winner.equality.identical} of {equality} measured answers were identical to the "
                f"baseline's{f'; {ties} parted {why}' if ties else ''}."
            )
        if total := sum(winner.measured_seconds.values()):
            shares = (f"{name} {s / total:.0%}" for name, s in winner.measured_seconds.items())
            lines.append(f"Measured step time: {', '.join(shares)}.")
        if rates := winner.measured_acceptance_by_position:
            lines.append(
                f"Measured acceptance by position: {', '.join(f'{r:.0%}' for r in rates)}."
            )
        for load, figures in winner.measured_figures.items():
            limits = "".join(f", {name} {figures[name]:.3g} s" for name in result.slo)
            limits += f", cache hit rate {figures['cache_hit_rate']:.0%}" * ours
            lines.append(
                f"Measured at {load}, over {figures['requests']:.0f} requests: "
                f"{figures['throughput']:.4g} tokens/s, {figures['latency']:.3g} s end to end"
                f"{limits}."
            )
    for entry in result.acceptance:
        lengths = ", ".join(f"{name} {n:.1f}" for name, n in entry.length_by_category.items())
        draft = config_label({"draft": entry.draft, "k": entry.k})
        lines.append(f"Predicted tokens per step with {draft}: {lengths or 'no steps'}.")
    for title, unit, sides in (
        ("Predicted highest rate within the SLO", " requests/s", result.predicted_max_rate),
        ("Measured cost per million tokens", "", result.measured_cost_per_million_tokens),
    ):
        words = {"speculation": "with speculation", "baseline": "without"}
        if sides:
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
        f"Finalists, over {rounds} paired rounds": [
            finalist_line(f, result) for f in result.finalists
        ],
        "Why": reasons(result),
        "Notes": result.notes,
    }
    parts = ["\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
    launches = f" and {result.launches} launches" * bool(result.launches)
    effort = f"Searched {result.trials} distinct configs in {result.seconds:.0f} s{launches}"
    effort += f" on {result.hardware}."
    return "\n\n".join([headline(result), *parts, effort])
