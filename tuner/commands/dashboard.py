"""`tuner dashboard`: Streamlit as a child process."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from runtime.ports import bind
from tuner.processes import child_process

_SETTINGS = {
    "server.address": "127.0.0.1",
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "browser.serverAddress": "127.0.0.1",
    "runner.postScriptGC": "false",  # a full collection every second would disturb measurements
    "client.toolbarMode": "viewer",
    "logger.hideWelcomeMessage": "true",
    "logger.level": "warning",
}


@contextmanager
def dashboard_process(folder: Path, port: int) -> Iterator[subprocess.Popen]:
    with bind("127.0.0.1", port) as probe:
        port = probe.getsockname()[1]
    package = find_spec("dashboard")
    assert package and package.origin
    options = [f"--{key}={value}" for key, value in {**_SETTINGS, "server.port": port}.items()]
    script = str(Path(package.origin).with_name("app.py"))
    command = [
        sys.executable,
        "-P",  # so that a `dashboard` in the current folder is not run in place of ours
        "-m",
        "dashboard",
        "run",
        script,
        *options,
        "--",
        str(folder.resolve()),
    ]
    with child_process(command, stdout=subprocess.DEVNULL) as process:
        print(f"Dashboard: http://127.0.0.1:{port}", file=sys.stderr, flush=True)
        yield process
