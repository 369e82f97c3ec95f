"""This Grafana dashboard reads the recording rules of `rules.py`."""

from typing import Any

from tuner.engines.metrics import HISTOGRAMS

_SOURCE = {"type": "prometheus", "uid": "${source}"}
_TITLES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2e": "End to end"}
_WIDTH, _HEIGHT, _COLUMNS = 8, 8, 3


def _series(name: str) -> str:
    return f'specdec:{name}{{job=~"$job"}}'


# Each panel's unit, and its queries by their legends.
_PANELS = {
    "Tokens a step": ("none", {"{{job}}": _series("acceptance_length")}),
    "Acceptance rate": ("percentunit", {"{{job}}": _series("acceptance_rate")}),
    "Acceptance by position": (
        "percentunit",
        {"{{job}} {{position}}{{token_position}}": _series("acceptance_by_position")},
    ),
    **{
        _TITLES[name]: (
            "s",
            {
                f"{{{{job}}}} p{rank}": f"histogram_quantile(0.{rank}, {_series(name + '_bucket')})"
                for rank in (50, 95)
            },
        )
        for name in HISTOGRAMS
    },
    "Tokens a second": ("none", {"{{job}}": _series("generation_tokens")}),
    "Requests in a replica": (
        "none",
        {"{{job}} running": _series("batch"), "{{job}} waiting": _series("waiting")},
    ),
    "KV cache in use": ("percentunit", {"{{job}}": _series("kv_usage")}),
}


def _panel(index: int, title: str, unit: str, queries: dict[str, str]) -> dict[str, Any]:
    row, column = divmod(index, _COLUMNS)
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": title,
        "datasource": _SOURCE,
        "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "targets": [
            {"refId": letter, "datasource": _SOURCE, "expr": query, "legendFormat": legend}
            for letter, (legend, query) in zip("AB", queries.items(), strict=False)
        ],
    }


def grafana_dashboard() -> dict[str, Any]:
    jobs = {
        "name": "job",
        "type": "query",
        "datasource": _SOURCE,
        "query": "label_values(specdec:generation_tokens, job)",
        "refresh": 2,  # when the time range changes
        "multi": True,
        "includeAll": True,
        "allValue": ".+",
    }
    return {
        "uid": "specdec-tuner",
        "title": "Speculative decoding",
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {
            "list": [{"name": "source", "type": "datasource", "query": "prometheus"}, jobs]
        },
        "panels": [
            _panel(index, title, *panel) for index, (title, panel) in enumerate(_PANELS.items())
        ],
    }
