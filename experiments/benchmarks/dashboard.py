"""The dashboard's speed on a large study, and what an open page does to a measurement.

python -m experiments.benchmarks.dashboard STUDY_DIR [--screenshots DIR]
"""

import argparse
import json
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from playwright.sync_api import Browser, Page
from rich.console import Console

from experiments.browser import chromium, dashboard_on
from tuner.builtin.testbed import Testbed
from tuner.progress import Progress
from tuner.report.findings import Findings
from tuner.trials import ATTRIBUTE
from tuner.watch import history
from tuner.watch.signals import Signals

TRIALS, LOOKS = 10_000, 8640
PAGES = ("", "trade-offs", "acceptance", "what-if", "production", "export")
LAPTOP: Any = {"width": 1366, "height": 900}


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return round(time.perf_counter() - start, 2)


def add_trials(findings: Findings, total: int) -> None:
    """Repeat its first trials until it has `total`."""
    with closing(sqlite3.connect(findings.folder.database)) as database, database:
        query = "SELECT value_json FROM trial_user_attributes ORDER BY trial_id LIMIT 300"
        stored = [value for (value,) in database.execute(query)]
        count, study = database.execute("SELECT count(*), max(study_id) FROM trials").fetchone()
        for number in range(count, total):
            insert = "INSERT INTO trials (number, study_id, state) VALUES (?, ?, 'COMPLETE')"
            row = database.execute(insert, (number, study)).lastrowid
            insert = (
                "INSERT INTO trial_user_attributes (trial_id, key, value_json) VALUES (?, ?, ?)"
            )
            database.execute(insert, (row, ATTRIBUTE, stored[number % len(stored)]))


def add_looks(findings: Findings) -> None:
    """A day of made-up history."""
    for index in range(LOOKS):
        length = 3.4 - index // 7000 + index % 50 / 200
        look = Signals(time=time.time() + 10 * (index - LOOKS), engines=[], speculating=True)
        look.acceptance_length, look.expected_acceptance_length, look.batch = length, 3.5, 1
        look.tokens_per_second, look.mean_seconds = 5 * length, {"tpot": 0.16 / length}
        look.alerts = {"drift": "Acceptance has drifted; tune again."} if length < 3 else {}
        history.append(findings.folder.path / history.FILE, look)


def show(page: Page, url: str) -> None:
    page.goto(url)
    page.locator(".conclusion").wait_for()


def speed(browser: Browser, url: str, findings: Findings) -> dict[str, Any]:
    page = browser.new_page(viewport=LAPTOP)
    report: dict[str, Any] = {
        "first paint, cold server and browser": seconds_of(lambda: show(page, url))
    }
    report["then its first chart"] = seconds_of(page.locator(".main-svg").first.wait_for)
    waits = []
    for count in range(TRIALS + 1, TRIALS + 4):
        add_trials(findings, count)
        waits.append(seconds_of(page.get_by_text(f"{count:,}", exact=True).wait_for))
    report["a new trial appears"] = waits
    for name in PAGES[1:]:
        report[f"first paint of {name}"] = seconds_of(lambda name=name: show(page, f"{url}/{name}"))  # type: ignore[misc]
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


def disturbance(browser: Browser, url: str, findings: Findings) -> list[float]:
    """Throughput with the live page open over that with it closed, the browser on this machine."""
    predictor, lead = findings.predictor, findings.lead
    assert predictor and lead
    testbed = Testbed(predictor.base, [lead.draft], lead.prefill_chunk)
    testbed.load()
    progress = Progress(findings.folder, lead.target, findings.objective, Console(quiet=True))
    progress.status.study, testbed.on_step = findings.name, progress.observe
    progress.start("confirm", "Measuring the finalists", 1)
    loaded = predictor.under(concurrency=1, requests=1)
    window, ratios = loaded.windows(loaded.study.workload.loads[0])[0], []
    for _ in range(9):
        page = browser.new_page(viewport=LAPTOP)
        show(page, url)
        page.locator(".main-svg").first.wait_for()
        time.sleep(2)
        watched = testbed.measure(lead, window).seconds
        page.close()
        time.sleep(1)
        ratios.append(round(testbed.measure(lead, window).seconds / watched, 3))
    return [*ratios, median(ratios)]


def screenshots(browser: Browser, url: str, folder: Path) -> None:
    for scheme in ("light", "dark"):
        page = browser.new_page(viewport=LAPTOP | {"height": 1400}, color_scheme=scheme)
        for name in PAGES:
            show(page, f"{url}/{name}")
            page.wait_for_timeout(2000)
            page.screenshot(path=folder / f"{name or 'study'}-{scheme}.png")
        page.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--screenshots", type=Path, help="only take these")
    options = parser.parse_args()
    with chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        findings = Findings.of(Path(shutil.copytree(options.folder, Path(scratch, "study"))))
        add_trials(findings, 0 if options.screenshots else TRIALS)
        add_looks(findings)
        with dashboard_on(findings.folder.path) as url:
            if options.screenshots:
                screenshots(browser, url, options.screenshots)
                return
            print(json.dumps(speed(browser, url, findings), indent=2), flush=True)
            print("open over closed, then the median:", disturbance(browser, url, findings))


if __name__ == "__main__":
    main()
