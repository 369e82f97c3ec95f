"""Real Chromium on the dashboard, for its tests and its benchmark."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from playwright.sync_api import Browser, sync_playwright

from runtime.ports import bind
from tuner.commands.dashboard import dashboard_process

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )


def wait_for_dashboard(port: int) -> str:
    url = f"http://127.0.0.1:{port}"
    for _ in range(600):
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/_stcore/health", verify=False).is_success:
                return url
        time.sleep(0.1)
    raise TimeoutError("the dashboard did not start")


@contextmanager
def dashboard_on(folder: Path) -> Iterator[str]:
    with bind("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    with dashboard_process(folder, port):
        yield wait_for_dashboard(port)
