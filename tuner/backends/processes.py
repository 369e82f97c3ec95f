"""These child processes never outlive this one, even if it is killed outright.

A child runs in a process group of its own, under a small keeper, which is this file as a program.
The keeper holds the read end of a pipe from us. When that closes, however we ended, it ends the
group.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_GRACE_SECONDS = 10
_PR_SET_PDEATHSIG = 1


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen]:
    """Yield a process that ends when `command` does, with the same status."""
    keeper = subprocess.Popen(
        [sys.executable, "-I", __file__, *command],
        stdin=subprocess.PIPE,
        **options,
        start_new_session=True,
    )
    try:
        yield keeper
    finally:
        assert keeper.stdin
        keeper.stdin.close()
        keeper.wait()


def _end_with_keeper() -> None:
    """End the child if its keeper dies, since a Ray worker kills its children outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _keep(command: list[str]) -> int:
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=_end_with_keeper
        )
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def signal_group(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, number)

    def end_with_parent() -> None:
        os.read(0, 1)
        signal_group(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        signal_group(signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    status = child.wait()
    signal_group(signal.SIGKILL)  # whatever it left behind
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
