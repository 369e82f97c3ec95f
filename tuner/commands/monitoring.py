"""`tuner monitoring` writes Prometheus rules and a Grafana dashboard."""

import json
from pathlib import Path

from tuner.storage.files import replace_file, yaml_text
from tuner.watch.grafana import grafana_dashboard
from tuner.watch.monitor import Monitor
from tuner.watch.rules import prometheus_rules


def write_monitoring(folder: Path, study: Path | None) -> None:
    rules = prometheus_rules(Monitor(study) if study else None)
    files = {
        "specdec-rules.yaml": yaml_text(rules, "For `rule_files` in prometheus.yml."),
        "specdec-grafana.json": json.dumps(grafana_dashboard(), indent=2) + "\n",
    }
    for name, text in files.items():
        replace_file(folder / name, text.encode())
        print(folder / name)
