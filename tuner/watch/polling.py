"""These functions scrape every replica of a deployment, once or again and again."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from runtime.errors import UserError
from tuner.engines.metrics import MetricsSource, Reading
from tuner.watch.monitor import Monitor
from tuner.watch.signals import Signals, read_signals

_AT_ONCE = 32


def _ask_all[T](sources: list[MetricsSource], ask: Callable[[MetricsSource], T]) -> list[Future[T]]:
    """Ask all sources together, so that replicas which hang do not each hold up the scrape."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [pool.submit(ask, source) for source in sources]


def scrape_once(sources: list[MetricsSource], monitor: Monitor | None) -> Signals:
    total = Reading()
    for answer in _ask_all(sources, MetricsSource.totals):
        for replica in answer.result().values():
            total.add(replica)
    signals = read_signals(total, time.time(), None)
    if monitor:
        monitor.judge(total, signals)
    return signals


def keep_scraping(
    sources: list[MetricsSource], monitor: Monitor | None, interval: float, window: float
) -> Iterator[Signals]:
    """Yield the signals of the last `window` seconds. A source that is down raises an alert."""
    recent: deque[tuple[float, Reading]] = deque()
    since = time.monotonic()
    while True:
        change, problems = Reading(), []
        for answer in _ask_all(sources, MetricsSource.since_last):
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
        if monitor:
            monitor.judge(total, signals)
        if problems:
            signals.alerts["unreachable"] = " ".join(problems)
        yield signals
        time.sleep(interval)
