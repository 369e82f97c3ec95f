"""These helpers start servers, and time them all with one client."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from runtime.ports import free_port
from tuner.backends.processes import child_process

# llama-server drops a connection after a stream without saying so.
_NEW_CONNECTIONS = httpx.Limits(max_keepalive_connections=0)


class Server(NamedTuple):
    url: str
    process: psutil.Process
    start_seconds: float


def our_command(config: Path) -> list[str]:
    return [sys.executable, "-m", "tuner", "serve", str(config)]


@contextmanager
def serving(
    command: Sequence[str], log: Path, flags: str = "--", health: str = "/health"
) -> Iterator[Server]:
    """Start a server on loopback. `flags` is what comes before `host` and `port` in its options."""
    port = free_port()
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    command = [*command, f"{flags}host", "127.0.0.1", f"{flags}port", str(port)]
    with (
        log.open("w") as file,
        child_process(command, stdout=file, stderr=subprocess.STDOUT) as keeper,
    ):
        wait_until_up(url + health, keeper)
        (process,) = psutil.Process(keeper.pid).children()
        yield Server(url, process, time.perf_counter() - start)


def wait_until_up(url: str, process: subprocess.Popen) -> None:
    with httpx.Client() as client:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if client.get(url).is_success:
                    return
            time.sleep(0.1)
    raise RuntimeError(f"The server for {url} ended before it was ready.")


def stream_chats(
    url: str, prompts: Sequence[str], concurrency: int, model: str = "", **settings: Any
) -> dict[str, float]:
    """Return output tokens per second, with prefill and counted from usage, and the mean TTFT."""

    def ask(prompt: str) -> tuple[int, float]:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, **settings}
        body |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        sent, first, tokens = time.perf_counter(), 0.0, 0
        with client.stream("POST", "/v1/chat/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if not first and any(c["delta"].get("content") for c in chunk["choices"]):
                        first = time.perf_counter() - sent
                    tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        return tokens, first

    with (
        httpx.Client(base_url=url, timeout=None, limits=_NEW_CONNECTIONS) as client,
        ThreadPoolExecutor(concurrency) as pool,
    ):
        model = model or client.get("/v1/models").json()["data"][0]["id"]
        start = time.perf_counter()
        tokens, waits = zip(*pool.map(ask, prompts), strict=True)
        seconds = time.perf_counter() - start
    return {"tokens_per_second": sum(tokens) / seconds, "ttft": sum(waits) / len(waits)}
