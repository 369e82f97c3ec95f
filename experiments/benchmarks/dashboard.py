"""This times the dashboard on a large study, and what an open page does to a measurement.

python -m experiments.benchmarks.dashboard STUDY_DIR [--screenshots DIR] [--trials N] [--pairs N]
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from playwright.sync_api import Browser, Page
from rich.console import Console

from experiments.benchmarks.grown import add_scrapes, add_trials, seconds_of
from experiments.browser import PAGES, chromium, dashboard_on
from tuner.backends.builtin.worker import BuiltinWorker
from tuner.measure.statistics import Estimate, Ratio
from tuner.report.view import StudyView
from tuner.study.progress import Progress

SCRAPES = 8640  # a day
SETTLING_SECONDS = 40  # a browser compacts its heap about half a minute after loading a page
LAPTOP: Any = {"width": 1366, "height": 900}


def show(page: Page, url: str) -> None:
    page.goto(url)
    page.locator(".conclusion").wait_for()


def speed(browser: Browser, url: str, view: StudyView) -> dict[str, Any]:
    page = browser.new_page(viewport=LAPTOP)
    report: dict[str, Any] = {
        "first paint, cold server and browser": seconds_of(lambda: show(page, url))
    }
    report["then its first chart"] = seconds_of(page.locator(".main-svg").first.wait_for)
    waits, trials = [], len(view.trials)
    for count in range(trials + 1, trials + 4):
        add_trials(view, count)
        waits.append(seconds_of(page.get_by_text(f"{count:,}", exact=True).wait_for))
    report["a new trial appears"] = waits
    for name in PAGES[1:]:
        report[f"first paint of {name}"] = seconds_of(partial(show, page, f"{url}/{name}"))
    show(page, f"{url}/what-if")
    report["what if"] = []
    for concurrency in (2, 8, 32):
        page.locator(".st-key-amount input").fill(str(concurrency))
        page.keyboard.press("Enter")
        report["what if"].append(
            seconds_of(page.get_by_text(f"at {concurrency} at a time").wait_for)
        )
    page.close()
    return report


@contextmanager
def suspended(processes: list[psutil.Process]) -> Iterator[None]:
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def disturbance(browser: Browser, url: str, view: StudyView, pairs: int) -> dict[str, Any]:
    """Repeat one real request while the live page is open on this machine.

    In one run of each pair, the browser and the dashboard's server are suspended.
    """
    predictor, lead = view.predictor, view.lead
    assert predictor and lead
    worker = BuiltinWorker(predictor.base, [lead.draft], lead.prefill_chunk).load()
    progress = Progress(view.folder, lead.target, view.objective, Console(quiet=True))
    progress.status.study, worker.on_step = view.name, progress.observe
    progress.status.finalists, progress.status.deadline = view.finalists, time.time() + 3600
    progress.start("confirm", "Measuring the finalists", 2 * pairs)
    loaded = predictor.with_load(concurrency=1, requests=1)
    window = loaded.windows(loaded.study.workload.loads[0])[0]
    show(browser.new_page(viewport=LAPTOP), url)
    time.sleep(SETTLING_SECONDS)
    others, seconds = psutil.Process().children(recursive=True), np.zeros((2, pairs))
    used = -sum(sum(process.cpu_times()[:2]) for process in others)
    for pair in range(pairs):
        for is_open in (pair % 2, 1 - pair % 2):
            with suspended([] if is_open else others):
                seconds[is_open, pair] = worker.measure(lead, window).seconds
            progress.advance()
    used += sum(sum(process.cpu_times()[:2]) for process in others)
    closed, opened = (np.stack([np.ones(pairs), side], -1)[:, None] for side in seconds)
    ratio = Ratio.of(opened, closed)
    speedup = Estimate(ratio.centre, pairs, ratio.error).interval(0.05)
    return {
        "throughput, open over suspended": speedup.model_dump(),
        "share of one core that the browser and the server used": used / seconds[1].sum(),
    }


def screenshots(browser: Browser, url: str, folder: Path) -> None:
    for scheme in ("light", "dark"):
        page = browser.new_page(viewport=LAPTOP | {"height": 1400}, color_scheme=scheme)
        for name in PAGES:
            show(page, f"{url}/{name}")
            page.wait_for_timeout(2500)
            page.screenshot(path=folder / f"{name or 'study'}-{scheme}.png")
        page.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--screenshots", type=Path, help="only take these")
    parser.add_argument("--pairs", type=int, default=72, help="of open and suspended; 0 for none")
    parser.add_argument("--trials", type=int, default=10_000)
    options = parser.parse_args()
    with chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        view = StudyView.of(Path(shutil.copytree(options.folder, Path(scratch, "study"))))
        add_trials(view, 0 if options.screenshots else options.trials)
        add_scrapes(view, SCRAPES)
        with dashboard_on(view.folder.path) as url:
            if options.screenshots:
                screenshots(browser, url, options.screenshots)
                return
            print(json.dumps(speed(browser, url, view), indent=2), flush=True)
            if options.pairs:
                print(json.dumps(disturbance(browser, url, view, options.pairs), indent=2))


if __name__ == "__main__":
    main()
