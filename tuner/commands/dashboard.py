"""`tuner dashboard` runs Streamlit as a child process."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.ports import bind
from tuner.backends.processes import child_process


@contextmanager
def dashboard_process(folder: Path, port: int) -> Iterator[subprocess.Popen]:
    with bind("127.0.0.1", port) as probe:
        port = probe.getsockname()[1]
    # With -P, a `dashboard` in the current folder is not run in place of ours.
    command = [sys.executable, "-P", "-m", "dashboard", str(folder.resolve()), str(port)]
    with child_process(command, stdout=subprocess.DEVNULL) as process:
        print(f"Dashboard: http://127.0.0.1:{port}", file=sys.stderr, flush=True)
        yield process
