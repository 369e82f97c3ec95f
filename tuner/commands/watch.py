"""`tuner watch` shows whether speculation is still paying off in production."""

import json
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tuner.engines.metrics import MetricsSource
from tuner.watch import history
from tuner.watch.monitor import Monitor
from tuner.watch.polling import keep_scraping, scrape_once
from tuner.watch.signals import Signals


def _table(signals: Signals) -> Group:
    table = Table.grid(padding=(0, 2))
    shown = signals.model_dump(exclude={"time", "alerts", "speculating"}, exclude_none=True)
    for name, value in shown.items():
        if value not in ([], {}):
            rounded = json.loads(
                json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}")
            )
            table.add_row(
                name.replace("_", " "), Text(json.dumps(rounded).strip("[]{}").replace('"', ""))
            )
    return Group(Text(signals.conclusion), table)


def watch_engines(
    sources: list[MetricsSource],
    study: Path | None,
    once: bool,
    as_json: bool,
    interval: float,
    window: float,
) -> None:
    monitor, console = Monitor(study) if study else None, Console()

    def line(signals: Signals) -> str:
        return json.dumps({**signals.model_dump(), "conclusion": signals.conclusion})

    if once:
        signals = scrape_once(sources, monitor)
        if as_json:
            print(line(signals))
        else:
            console.print(_table(signals))
        return
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        for signals in keep_scraping(sources, monitor, interval, window):
            history.append((study or Path()) / history.FILE, signals)
            if as_json:
                print(line(signals), flush=True)
            elif console.is_terminal:
                live.update(_table(signals), refresh=True)
            else:
                print(signals.conclusion, flush=True)
