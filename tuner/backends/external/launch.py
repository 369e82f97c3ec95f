"""A launch starts an engine's server on loopback from its file, and ends it with its children."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from runtime.ports import free_port
from tuner.backends.hardware import gpus
from tuner.backends.processes import child_process
from tuner.config.engine import EngineSettings
from tuner.engines.files import BaseFile, put
from tuner.measure.rounds import FinalistError

_KEPT_LOG_BYTES = 2**20
_MEMORY_SLACK_MIB = 256
_POLL_SECONDS = 0.2
_ADDRESS = re.compile(r"ssl-.*|uds|api-prefix|host|port")  # where it would serve in production


class LaunchError(FinalistError):
    """The engine crashed, hung or did not do what its file asked."""


class PermanentLaunchError(LaunchError):
    """A second launch would do the same, or would take too long to find out."""


def visible_devices(settings: EngineSettings) -> str | None:
    return ",".join(map(str, settings.devices)) or os.environ.get("CUDA_VISIBLE_DEVICES")


class Launch:
    def __init__(
        self, settings: EngineSettings, base: BaseFile, text: str, tick: Callable[[], None]
    ) -> None:
        """Start the server, and return at once. `tick` is called during every later wait."""
        self.adapter, self.text, self.options = base.adapter, text, base.options(text)
        self._settings, self._tick, self._stack = settings, tick, ExitStack()
        self._devices = visible_devices(settings)
        self._idle_mib = [gpu.used_mib for gpu in gpus(self._devices)]
        folder = Path(self._stack.enter_context(TemporaryDirectory()))
        file, self._log, port = folder / self.adapter.file_name, folder / "log", free_port()
        options = self.adapter.parse(text)
        put(self.adapter, options, dict.fromkeys(filter(_ADDRESS.fullmatch, self.options)))
        file.write_text(self.adapter.write(options), "utf-8")

        key = self.options.get("api-key") or os.environ.get(self.adapter.key_variable)
        self.key = key and str(key[0] if isinstance(key, list | tuple) else key).split(",")[0]
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self._client = self._stack.enter_context(
            httpx.Client(
                base_url=self.url, headers=self.headers, timeout=settings.timeout, trust_env=False
            )
        )
        program = settings.command or [self.adapter.program]
        home = Path(settings.base or "").parent  # the file's paths count from there
        devices = {} if self._devices is None else {"CUDA_VISIBLE_DEVICES": self._devices}
        self._process = self._stack.enter_context(
            child_process(
                [
                    *program,
                    *self.adapter.arguments(file),
                    "--host",
                    "127.0.0.1",
                    "--port",
                    f"{port}",
                ],
                stdout=self._stack.enter_context(self._log.open("wb")),
                stderr=subprocess.STDOUT,
                env=os.environ | devices,
                cwd=home if home.is_dir() else None,
            )
        )

    def wait_until_ready(self) -> None:
        end = time.monotonic() + self._settings.timeout
        while time.monotonic() < end:
            self.require_alive()
            with suppress(httpx.TransportError):
                if self._client.get("/health", timeout=5).is_success:
                    return
            self._tick()
            time.sleep(_POLL_SECONDS)
        raise PermanentLaunchError(
            f"it was not ready after {self._settings.timeout:g} s (`engine.timeout`)"
        )

    def require_alive(self, wait: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(wait)
            raise LaunchError(f"it ended with status {status}: {_cause(self.log())}")

    def ask(self, path: str, body: Any = None) -> Any:
        """Return the server's reply, or raise HTTPStatusError if it refuses."""
        try:
            reply = self._client.request("GET" if body is None else "POST", path, json=body)
        except httpx.TransportError as error:
            self.require_alive(wait=2)
            raise LaunchError(f"it did not answer {path}") from error
        reply.raise_for_status()
        return reply.text if path == "/metrics" else reply.json()

    def log(self) -> str:
        """Return the server's log, or only its start and its end if it is long."""
        half = _KEPT_LOG_BYTES // 2
        with self._log.open("rb") as file:
            start = file.read(half)
            file.seek(max(self._log.stat().st_size - half, len(start)))
            text = (start + file.read()).decode(errors="replace")
        return re.sub(r"\x1b\[[0-9;]*m", "", text)

    def close(self) -> None:
        """End the server, and wait until its devices have freed its memory."""
        self._stack.close()
        end = time.monotonic() + self._settings.timeout
        while self._idle_mib and time.monotonic() < end:
            used = zip(gpus(self._devices), self._idle_mib, strict=False)
            if all(gpu.used_mib <= idle + _MEMORY_SLACK_MIB for gpu, idle in used):
                return
            time.sleep(_POLL_SECONDS)


def _cause(log: str) -> str:
    """Return the log's first exception. Those after it only say that start-up failed."""
    found = re.findall(r"\b\w*(?:Error|Exception): .+", log)
    found = found or re.findall(r".*(?:error|failed).*", log, re.IGNORECASE)
    found = found or log.strip().splitlines()[-1:] or ["it printed nothing"]
    return found[0].strip()[:300].rstrip(".")
