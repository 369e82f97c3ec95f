"""`tuner watch`."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from runtime.errors import UserError
from tuner.report.findings import Findings
from tuner.watch import history
from tuner.watch.judge import Judge
from tuner.watch.scrape import Reading, Source
from tuner.watch.signals import Signals, read_signals

_AT_ONCE = 32

T = TypeVar("T")


def _ask_all(sources: list[Source], ask: Callable[[Source], T]) -> list[Future[T]]:
    """Together, so that replicas which hang do not each hold up the look."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [pool.submit(ask, source) for source in sources]


def look_once(sources: list[Source], judge: Judge | None) -> Signals:
    total = Reading()
    for answer in _ask_all(sources, Source.totals):
        for replica in answer.result().values():
            total.add(replica)
    signals = read_signals(total, time.time(), None)
    if judge:
        judge.judge(total, signals)
    return signals


def keep_looking(
    sources: list[Source], judge: Judge | None, interval: float, window: float
) -> Iterator[Signals]:
    """Each look covers the last `window` seconds. A source that is down is an alert, not an end."""
    recent: deque[tuple[float, Reading]] = deque()
    since = time.monotonic()
    while True:
        change, problems = Reading(), []
        for answer in _ask_all(sources, Source.since_last):
            try:
                change.add(answer.result())
            except UserError as error:
                problems.append(str(error))
        now = time.monotonic()
        recent.append((now, change))
        while recent[0][0] <= now - window:
            since = recent.popleft()[0]
        total = Reading()
        for _, reading in recent:
            total.add(reading)
        signals = read_signals(total, time.time(), now - since)
        if judge:
            judge.judge(total, signals)
        if problems:
            signals.alerts["unreachable"] = " ".join(problems)
        yield signals
        time.sleep(interval)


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


def watch(
    sources: list[Source],
    study: Path | None,
    once: bool,
    as_json: bool,
    interval: float,
    window: float,
) -> None:
    judge, console = Judge(Findings.last_finished(study)) if study else None, Console()

    def line(signals: Signals) -> str:
        return json.dumps({**signals.model_dump(), "conclusion": signals.conclusion})

    if once:
        signals = look_once(sources, judge)
        if as_json:
            print(line(signals))
        else:
            console.print(_table(signals))
        return
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        for signals in keep_looking(sources, judge, interval, window):
            history.append((study or Path()) / history.FILE, signals)
            if as_json:
                print(line(signals), flush=True)
            elif console.is_terminal:
                live.update(_table(signals), refresh=True)
            else:
                print(signals.conclusion, flush=True)
