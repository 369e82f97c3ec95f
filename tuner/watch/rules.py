"""These Prometheus rules give the signals that `tuner watch` shows.

Recording rules put every engine's series under one set of names, by scrape job. The alerts and the
Grafana dashboard read those.
"""

from typing import Any

from tuner.engines.metrics import DIALECTS, HISTOGRAMS
from tuner.watch.monitor import LOAD_FACTOR, Monitor

Rule = dict[str, Any]

_BUSY = "on (job) specdec:generation_tokens > 1"  # a second; with fewer there is nothing to judge
_DRIFT = 0.15  # above `watch`'s 10%, as PromQL cannot weigh how much answers differ
_USUAL_BREAK_EVEN = 1.2  # tokens a step, where no study says what a step costs


def _any_engine(template: str, name: str) -> str:
    series = (
        prefix + names[name]
        for prefixes, names in DIALECTS.values()
        for prefix in prefixes
        if name in names
    )
    return "\nor ".join(template.replace("SERIES", each) for each in series)


def _rate(name: str, by: str = "job", labels: str = "") -> str:
    return _any_engine(f'sum by ({by}) (rate(SERIES{{tp_rank=~"|0"{labels}}}[5m]))', name)


def _recordings() -> dict[str, str]:
    """Return the rules. SGLang counts only steps and tokens, and TensorRT-LLM only by position."""
    rows = _any_engine("avg by (job) (SERIES)", "rows_per_draft")
    first_positions = _rate("drafted_at", labels=',token_position="0"')
    positions = _rate("accepted_at", "job, position, token_position")
    rules = {name: _rate(name) for name in ("generation_tokens", "requests")} | {
        "drafts": f"{_rate('drafts')}\nor {first_positions}",
        "draft_tokens": f"{_rate('draft_tokens')}\nor specdec:drafts * (({rows}) - 1)",
        "accepted_tokens": f"{_rate('accepted_tokens')}\n"
        "or clamp_min(specdec:generation_tokens - specdec:requests - specdec:drafts, 0)",
        "acceptance_rate": "specdec:accepted_tokens / (specdec:draft_tokens > 0)",
        "acceptance_length": "1 + specdec:accepted_tokens / (specdec:drafts > 0)",
        "mean_k": "specdec:draft_tokens / (specdec:drafts > 0)",
        "acceptance_by_position": f"({positions})\n/ on (job) group_left () (specdec:drafts > 0)",
        "batch": _any_engine("avg by (job) (avg_over_time((SERIES > 0)[5m:]))", "running"),
        "waiting": _any_engine("avg by (job) (SERIES)", "waiting"),
        "kv_usage": _any_engine("max by (job) (SERIES)", "kv_usage"),
    }
    buckets = "sum by (job, le) (rate(SERIES_bucket[5m]))"
    return rules | {f"{name}_bucket": _any_engine(buckets, name) for name in HISTOGRAMS}


def _alert(name: str, condition: str, summary: str, minutes: int = 10) -> Rule:
    return {
        "alert": name,
        "expr": f"({condition}) and {_BUSY}",
        "for": f"{minutes}m",
        "labels": {"severity": "warning"},
        "annotations": {"summary": summary},
    }


def _speculation_alerts(monitor: Monitor | None) -> list[Rule]:
    length, off = "specdec:acceptance_length", "specdec:generation_tokens unless specdec:drafts > 0"
    expected, break_even = f"avg_over_time({length}[1d] offset 30m)", _USUAL_BREAK_EVEN
    if monitor:
        probability = monitor.tuned_probability
        expected = (
            f"((1 - {probability:.4f} ^ (specdec:mean_k + 1)) / {max(1 - probability, 1e-4):.4f})"
        )
        break_even = monitor.break_even or break_even
        if resting := [batch for batch, k in monitor.config.schedule.items() if not k]:
            off = f"({off}) unless specdec:batch >= {resting[0]}"
    alerts = [
        _alert(
            "AcceptanceDrift",
            f"abs(ln({length} / {expected})) > {_DRIFT}",
            "Acceptance has drifted; tune again.",
            minutes=15,
        ),
        _alert(
            "SpeculationLosing",
            f"{length} < {break_even:.2f}",
            "Speculation yields too few tokens a step to pay for itself.",
        ),
    ]
    if not monitor or monitor.config.k != "auto":  # which may rightly draft nothing
        alerts.append(_alert("SpeculationOff", off, "Tokens are generated, and none is drafted."))
    return alerts


def _study_alerts(monitor: Monitor) -> list[Rule]:
    alerts = [
        _alert(
            f"SloMissed_{limit.name.replace('.', '_')}",
            f"histogram_quantile({limit.percentile / 100:g}, specdec:{limit.metric}_bucket) "
            f"> {limit.seconds:g}",
            f"{limit.name} is above {limit.seconds:g} s.",
        )
        for limit in monitor.limits
    ]
    if monitor.batches:
        low, high = min(monitor.batches) / LOAD_FACTOR, max(monitor.batches) * LOAD_FACTOR
        condition = f"specdec:batch < {low:.3g} or specdec:batch > {high:.3g}"
        alerts.append(_alert("LoadDrift", condition, "The load is not the one tuned for.", 30))
    return alerts


def prometheus_rules(monitor: Monitor | None) -> dict[str, Any]:
    """Return the rule file. Without a study, drift is from the last day's acceptance."""
    rules = [{"record": f"specdec:{name}", "expr": expr} for name, expr in _recordings().items()]
    rules += _speculation_alerts(monitor) if not monitor or monitor.config.max_k else []
    rules += _study_alerts(monitor) if monitor else []
    rules.append(_alert("KvCacheFull", "specdec:kv_usage > 0.95", "Requests may be preempted."))
    return {"groups": [{"name": "speculative-decoding", "rules": rules}]}
