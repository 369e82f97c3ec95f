"""Real Chromium on folders that no study is running in."""

from playwright.sync_api import expect

from experiments.browser import PAGES, dashboard_on
from tests.tuner.worlds import finished_study, world


def test_what_if_replays_the_studys_trace(page, tmp_path):
    (tmp_path / "t.csv").write_text("timestamp\n" + "\n".join(map(str, range(0, 300, 10))))
    predictor = world(workload={"trace": str(tmp_path / "t.csv")}, objective="throughput")
    finished_study(tmp_path, predictor, predictor.base, trials=2)
    faster = world(workload={"trace": str(tmp_path / "t.csv"), "time_scale": 0.5})
    (figures,) = faster.predict(faster.base).loads.values()
    with dashboard_on(tmp_path) as url:
        page.goto(f"{url}/what-if?draft=none&time_scale=0.5")
        expect(page.locator(".conclusion")).to_have_text(
            f"By replay at trace t.csv, no speculation gives {figures['throughput']:.4g} tokens/s."
        )


def test_missing_damaged_and_newer_studies_get_a_plain_message(page, tmp_path):
    with dashboard_on(tmp_path / "study") as url:
        for name in PAGES:
            page.goto(f"{url}/{name}")
            expect(page.locator(".conclusion")).to_contain_text(
                "once" if name not in ("", "production") else "yet"
            )
            assert page.get_by_test_id("stException").count() == 0
        (tmp_path / "study").mkdir()
        for content, message in (
            ('{"format_version": 1, "ver', "damaged"),
            ('{"format_version": 2}', "newer"),
        ):
            (tmp_path / "study" / "result.json").write_text(content)
            page.goto(url)
            expect(page.locator(".conclusion")).to_contain_text(message)
        (tmp_path / "study" / "result.json").unlink()
        expect(page.locator(".conclusion")).to_contain_text("No study in")
        expect(page.locator(".st-key-live")).to_be_attached()
    expect(page.locator(".live")).to_contain_text("not answering")
