"""The dashboard's tests and its benchmark drive it in real Chromium."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from experiments.benchmarks.servers import wait_until_up
from runtime.ports import free_port
from tuner.commands.dashboard import dashboard_process

PAGES = ("", "trade-offs", "acceptance", "what-if", "production", "export")
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )


def wait_for_dashboard(port: int, process: subprocess.Popen) -> str:
    wait_until_up(f"http://127.0.0.1:{port}/_stcore/health", process)
    return f"http://127.0.0.1:{port}"


@contextmanager
def dashboard_on(folder: Path) -> Iterator[str]:
    port = free_port()
    with dashboard_process(folder, port) as process:
        yield wait_for_dashboard(port, process)
