"""The dashboard's speed on a large study, and what an open page does to a measurement.

python -m experiments.benchmarks.dashboard STUDY_DIR [--screenshots DIR]
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import optuna
from playwright.sync_api import Browser, Page
from rich.console import Console

from experiments.browser import chromium, dashboard_on
from tuner.builtin.testbed import Testbed
from tuner.progress import Progress
from tuner.report.findings import Findings
from tuner.trials import storage_url
from tuner.watch import history
from tuner.watch.signals import Signals

TRIALS, LOOKS = 10_000, 8640
PAGES = ("", "trade-offs", "acceptance", "what-if", "production", "export")
LAPTOP: Any = {"width": 1366, "height": 900}


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return round(time.perf_counter() - start, 2)


def enlarge(findings: Findings) -> optuna.Study:
    """Repeat its trials, and add a day of made-up looks."""
    url = storage_url(findings.folder)
    storage = optuna.storages.RDBStorage(url)
    with storage.engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
    study = optuna.load_study(study_name=findings.name, storage=storage)
    bare = [optuna.create_trial(values=t.values, user_attrs=t.user_attrs) for t in study.trials]
    study.add_trials(islice(cycle(bare), TRIALS - len(bare)))
    for index in range(LOOKS):
        length = 3.4 - index // 7000 + index % 50 / 200
        look = Signals(time=time.time() + 10 * (index - LOOKS), engines=[], speculating=True)
        look.acceptance_length, look.expected_acceptance_length, look.batch = length, 3.5, 1
        look.tokens_per_second, look.mean_seconds = 5 * length, {"tpot": 0.16 / length}
        look.alerts = {"drift": "Acceptance has drifted; tune again."} if length < 3 else {}
        history.append(findings.folder.path / history.FILE, look)
    return study


def show(page: Page, url: str) -> None:
    page.goto(url)
    page.locator(".conclusion").wait_for()


def speed(browser: Browser, url: str, study: optuna.Study) -> dict[str, Any]:
    page = browser.new_page(viewport=LAPTOP)
    report: dict[str, Any] = {
        "first paint, cold server and browser": seconds_of(lambda: show(page, url))
    }
    report["then its first chart"] = seconds_of(page.locator(".main-svg").first.wait_for)
    trial = optuna.create_trial(
        values=[1], user_attrs=study.get_trials(deepcopy=False)[0].user_attrs
    )
    waits = []
    for count in range(TRIALS + 1, TRIALS + 4):
        study.add_trial(trial)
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
    loaded = predictor.under(concurrency=1, requests=2)
    window, ratios = loaded.windows(loaded.study.workload.loads[0])[0], []
    for _ in range(3):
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
    parser.add_argument("--screenshots", type=Path, help="only take these, of the study as it is")
    options = parser.parse_args()
    with chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        findings = Findings.of(Path(shutil.copytree(options.folder, Path(scratch, "study"))))
        study = None if options.screenshots else enlarge(findings)
        with dashboard_on(findings.folder.path) as url:
            if study is None:
                screenshots(browser, url, options.screenshots)
                return
            print(json.dumps(speed(browser, url, study), indent=2), flush=True)
            print("open over closed, then the median:", disturbance(browser, url, findings))


if __name__ == "__main__":
    main()
