import pytest
from playwright.sync_api import expect

from experiments.browser import CHROMIUM, chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """It fails the test if it reaches past loopback, runs injected script or shows a traceback."""
    page, trouble = browser.new_page(viewport={"width": 1440, "height": 1800}), []
    page.set_default_timeout(30_000)
    local = ("http://127.0.0.1", "file:", "data:", "blob:")
    page.route(
        lambda url: not url.startswith(local), lambda r: (trouble.append(r.request.url), r.abort())
    )
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    yield page
    assert page.get_by_test_id("stException").count() == 0
    page.close()
    assert not trouble
