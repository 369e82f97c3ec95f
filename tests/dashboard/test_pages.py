"""Real Chromium on a real study of the toy models, whose names and prompts are hostile."""

import csv
import json
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from rich.console import Console

from experiments.browser import CHROMIUM, dashboard_on, wait_for_dashboard
from runtime import EngineConfig
from runtime.ports import free_port
from runtime.settings import read_yaml
from tests.helpers import eventually
from tuner.config.labels import label
from tuner.report.html import write_report
from tuner.report.summary import headline
from tuner.report.view import StudyView
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder
from tuner.storage.status import LiveFigures
from tuner.study.progress import Progress
from tuner.watch import history
from tuner.watch.signals import Recommendation, Signals

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")

DRAFT = "=1+1 <i>**d**:red[x]"
CATEGORY = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def study(toys, tuner, tmp_path_factory):
    """It is suspended at the start of its search, for the first test to watch."""
    folder, port = tmp_path_factory.mktemp("study"), free_port()
    shutil.copytree(toys.draft, folder / DRAFT)
    rows = [
        {"prompt": f"<script>{i}</script>", "category": ["a", CATEGORY][i % 2]} for i in range(12)
    ]
    (folder / "p.json").write_text(json.dumps(rows))
    spec = {"target": toys.target, "memory": "16MiB", "budget": "1h", "slo": {"e2e_p50": "60s"}}
    spec["workload"] = {"prompts": "p.json", "max_tokens": 24, "temperature": 1, "requests": 4}
    spec["search"] = {
        "draft": ["ngram", DRAFT],
        "k": [2, 3, 4],
        "trials": 150,
        "rounds": 3,
        "finalists": 3,
    }
    (folder / "s.yaml").write_text(yaml_text(spec))
    out = folder / "out"
    with (folder / "log").open("w") as log:  # as on a terminal, where the dashboard stays open
        command = "run", folder / "s.yaml", "--out", out, "--dashboard", "--port", port
        process = tuner(*command, stdout=log, env={"TTY_COMPATIBLE": "1"})
    eventually(lambda: process.poll() is not None or len(StudyView.of(out).trials) > 3)
    assert process.poll() is None, (folder / "log").read_text()
    suspend_between_writes(process, out)
    yield SimpleNamespace(
        out=out, process=process, url=wait_for_dashboard(port, process), draft=str(folder / DRAFT)
    )
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert psutil.wait_procs(children, 30, None)[1] == [] or all(
        child.status() == psutil.STATUS_ZOMBIE for child in children if child.is_running()
    )


@pytest.fixture
def finished(study):
    study.process.send_signal(signal.SIGCONT)
    eventually(lambda: StudyView.of(study.out).result)
    return StudyView.of(study.out)


def suspend_between_writes(process, out):
    """Stopped in the middle of a commit, the study would hold the database's lock."""
    while True:
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        if not (out / "study.db-journal").exists():
            return
        process.send_signal(signal.SIGCONT)
        time.sleep(0.003)


def plot(page, key):
    return page.locator(f".st-key-{key} .js-plotly-plot")


def traces(page, key):
    expect(plot(page, key).locator(".main-svg").first).to_be_visible()
    return {trace.get("name"): trace for trace in plot(page, key).evaluate("plot => plot.data")}


def metric(page, title):
    return page.get_by_test_id("stMetric").filter(has_text=title).get_by_test_id("stMetricValue")


def type_in(page, key, text):
    page.locator(f".st-key-{key} input").fill(text)
    page.keyboard.press("Enter")


def test_the_study_page_follows_a_running_study_and_keeps_its_zoom(study, page, tmp_path):
    so_far = len(StudyView.of(study.out).trials)
    page.goto(study.url)
    expect(page.locator(".conclusion")).to_contain_text("Tuning target. Now: Searching by replay")
    expect(page.get_by_text("Phase 4 of 5: search")).to_be_visible()
    expect(metric(page, "Configs searched")).to_have_text(str(so_far))
    area = plot(page, "history").locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 60, area["y"] + 30)
    page.mouse.down()
    page.mouse.move(area["x"] + 260, area["y"] + 160, steps=5)
    page.mouse.up()
    eventually(lambda: plot(page, "history").evaluate("plot => !plot.layout.xaxis.autorange"))
    zoom = plot(page, "history").evaluate("plot => plot.layout.xaxis.range")

    study.process.send_signal(signal.SIGCONT)
    result = eventually(lambda: StudyView.of(study.out).result)
    expect(page.locator(".conclusion")).to_contain_text(headline(result))
    expect(metric(page, "Configs searched")).to_have_text(str(result.trials))
    expect(metric(page, "Measured speedup")).to_have_text(f"{result.speedup.value:.2f}x")
    expect(metric(page, "Best measured")).to_have_text(f"{result.winner.measured:.4g}")
    bars = traces(page, "finalists")
    assert bars["measured"]["y"] == [finalist.measured for finalist in result.finalists]
    assert bars["predicted"]["y"] == [finalist.predicted for finalist in result.finalists]
    assert "pattern" in bars["predicted"]["marker"].keys() - bars["measured"]["marker"].keys()
    assert traces(page, "positions")["ngram, predicted"]["y"] == result.acceptance[0].by_position
    assert max(traces(page, "history")["best so far"]["x"]) == result.trials - 1 > so_far
    eventually(
        lambda: plot(page, "history").evaluate("plot => plot.layout.xaxis.range") == zoom, 10
    )
    with page.expect_download() as download:
        page.get_by_text("Download tuned.yaml").click()
    assert Path(download.value.path()).read_bytes() == (study.out / "tuned.yaml").read_bytes()


def test_trade_offs(study, finished, page):
    page.goto(f"{study.url}/trade-offs?draft=ngram")
    expect(page.locator(".conclusion")).to_contain_text("a fixed k with ngram")
    figures = [finalist.measured_figures["1 at a time"] for finalist in finished.finalists]
    points = traces(page, "front")
    assert points["measured"]["x"] == [each["e2e_p50"] for each in figures]
    assert max(points["Pareto front"]["y"]) == finished.trials["throughput"].max()
    assert plot(page, "front").evaluate("plot => plot.layout.shapes[0].x1") == 60
    expect(plot(page, "front").locator(".legend")).to_contain_text(DRAFT)
    (importance,) = traces(page, "importance").values()
    assert importance["x"] == sorted(effect.spread for effect in finished.result.knobs)
    assert traces(page, "verify_chunk")["throughput"]["x"] == ["16", "64", "256"]


def test_acceptance_and_a_link_that_restores_the_selection(study, finished, page):
    page.goto(f"{study.url}/acceptance")
    expect(plot(page, "categories")).to_contain_text(CATEGORY)
    page.locator(".st-key-answer input").click()
    page.get_by_role("option").nth(2).click()
    text = "".join(finished.predictor.simulator.record.answers[2].pieces)
    printable = "".join(filter(str.isalnum, text))
    for _ in range(2):
        eventually(
            lambda: (
                "".join(filter(str.isalnum, page.locator(".answer").text_content())) == printable
            )
        )
        page.goto(eventually(lambda: "answer=2" in page.evaluate("location.href") and page.url))
    assert set(traces(page, "time")) == {"draft", "score", "verify"}


def test_what_if(study, finished, page):
    predictor = finished.predictor
    page.goto(f"{study.url}/what-if?draft=ngram&k=1:5,3:0")
    type_in(page, "amount", "6")
    config = finished.lead.replace(draft="ngram", k={1: 5, 3: 0})
    rate = predictor.with_load(concurrency=6).predict(config).values["throughput"]
    expect(page.locator(".conclusion")).to_contain_text(
        f"at 6 at a time, {label(config)} gives {rate:.4g} tokens/s"
    )
    type_in(page, "slo", "ttft_p50: 1us")
    expect(page.locator(".conclusion")).to_contain_text("misses ttft_p50")
    type_in(page, "k", "99")
    expect(page.locator(".conclusion")).to_contain_text("from 0 to 32")


def test_production(study, finished, page):
    page.goto(f"{study.url}/production")
    expect(page.locator(".conclusion")).to_contain_text("Nothing is watched yet")
    for second, length in enumerate([3, 1.5]):
        scrape = Signals(time=second, engines=[], speculating=True, acceptance_length=length)
        if length < 2:
            scrape.alerts["drift"], scrape.recommendation = (
                "Drifted.",
                Recommendation(k=1, predicted_gain=1.2),
            )
        history.append(study.out / history.FILE, scrape)
    expect(page.locator(".conclusion")).to_have_text("Drifted. Set k to 1, for a predicted 1.20x.")
    lines = traces(page, "acceptance")
    assert (lines["measured"]["y"], lines["drift"]["y"]) == ([3, 1.5], [None, 1.5])


def test_export(study, finished, page, tmp_path):
    page.goto(f"{study.url}/export?config=1")
    with page.expect_download() as download:
        page.get_by_text("Download tuned.yaml").click()
    download.value.save_as(tmp_path / "t.yaml")
    assert EngineConfig.load(tmp_path / "t.yaml") == EngineConfig.parse(
        finished.finalists[1].config
    )
    page.goto(f"{study.url}/export?config=0&engine=vllm&other={study.out}")
    with page.expect_download() as download:
        page.get_by_text("Download vllm.yaml").click()
    assert "speculative-config" not in read_yaml(Path(download.value.path()))
    expect(page.locator(".facts tr").nth(1).locator("td")).to_have_text(
        [finished.result.verdict] * 2
    )
    with page.expect_download() as download:
        page.get_by_text("trials as CSV").click()
    rows = list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))
    assert [float(row["throughput"]) for row in rows] == finished.trials["throughput"].tolist()


def test_the_dashboard_is_on_loopback_and_never_loads_torch(study, finished):
    (server,) = [p for p in psutil.Process(study.process.pid).children(True) if p.net_connections()]
    assert {c.laddr.ip for c in server.net_connections()} == {"127.0.0.1"}
    libraries = " ".join(mapped.path for mapped in server.memory_maps())
    for host, status in (("localhost", 200), ("rebound.example", 400)):
        assert httpx.get(f"{study.url}/live/study", headers={"Host": host}).status_code == status
    assert "pandas" in libraries
    assert "libtorch" not in libraries


def test_the_report_draws_offline_and_holds_no_text_unless_asked(study, finished, page, tmp_path):
    plain = write_report(study.out, tmp_path / "plain.html", with_text=False)
    assert 'class="answer"' not in plain.read_text()
    page.goto(write_report(study.out, tmp_path / "full.html", with_text=True).as_uri())
    expect(page.locator(".conclusion").first).to_have_text(headline(finished.result))
    expect(page.locator(".answer")).to_be_visible()
    assert page.locator(".js-plotly-plot").count() >= 10
    assert page.locator("img, i").count() == 0


def test_a_measurement_shows_as_it_happens_and_redraws_no_chart(finished, page, tmp_path):
    folder = StudyFolder(shutil.copytree(finished.folder.path, tmp_path / "study"))
    progress = Progress(folder, "t", "throughput", Console(quiet=True))
    progress.status.study = finished.name
    progress.start("confirm", "Measuring", 4)
    with dashboard_on(folder.path) as url:
        page.goto(url)
        expect(metric(page, "Measured speedup")).to_have_text("not yet")
        expect(plot(page, "history")).to_be_visible()
        progress.status.live = LiveFigures(
            config=CATEGORY, throughput=12.5, acceptance_rate=0.75, step_seconds=0.2
        )
        progress.status.finalists, progress.status.done = finished.finalists, 1
        progress.show(now=True)
        first, second = page.locator(".live li").first, page.locator(".live li").nth(1)
        expect(first).to_have_text(
            f"Measuring {CATEGORY}: 12.5 tokens/s, 200.0 ms a step, 75% accepted"
        )
        expect(second).to_contain_text(f"measured {finished.finalists[0].measured:.4g}")
        expect(page.locator(".live progress")).to_have_attribute("value", "0.25")
        assert plot(page, "finalists").count() == 0
        progress.start("done", "Done", 1)
        expect(page.locator(".conclusion")).to_have_text(headline(finished.result))
        expect(plot(page, "finalists")).to_be_visible()
