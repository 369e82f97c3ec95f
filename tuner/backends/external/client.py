"""This client sends a window of traffic over the OpenAI API, and times what comes back."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from tuner.backends.external.launch import Launch, LaunchError, PermanentLaunchError
from tuner.workload.runs import Served

_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class StreamedReply:
    """All times are in seconds from the window's start."""

    arrived: float
    times: list[float] = field(default_factory=list)  # of each chunk
    pieces: list[str] = field(default_factory=list)
    tokens: int = 0  # from its usage, since a chunk may hold any number
    stopped: bool = False
    error: str | None = None

    @property
    def served(self) -> Served | None:
        if self.error or not (self.tokens and self.times):
            return None
        return Served(self.arrived, self.times[0], self.times[-1], self.tokens)


def send(
    launch: Launch,
    bodies: Sequence[dict[str, Any]],
    arrivals: Sequence[float],
    concurrency: int | None,
    timeout: float,
) -> list[StreamedReply]:
    """Send the requests, and raise if none is served.

    A scheduled request's latency counts from when it was due.
    """
    replies = [StreamedReply(arrival) for arrival in arrivals]
    try:
        asyncio.run(_send_all(launch, bodies, replies, concurrency, timeout))
    except TimeoutError as error:
        raise PermanentLaunchError(
            f"it sent nothing for {timeout:g} s (`engine.timeout`)"
        ) from error
    errors = [reply.error or "it gave no usage" for reply in replies if not reply.served]
    launch.require_alive(wait=3 if errors else 0)
    if len(errors) == len(replies):
        raise LaunchError(f"it served no request: {errors[0]}")
    return replies


async def _send_all(
    launch: Launch,
    bodies: Sequence[dict[str, Any]],
    replies: list[StreamedReply],
    concurrency: int | None,
    timeout: float,
) -> None:
    payloads = [json.dumps(body | _STREAM).encode() for body in bodies]
    async with aiohttp.ClientSession(
        launch.url,
        headers=launch.headers | {"Content-Type": "application/json"},
        # llama-server drops a connection after a stream without saying so.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_read=timeout, sock_connect=timeout),
        read_bufsize=2**22,
    ) as session:
        start = time.perf_counter()

        async def user(requests: Iterator[tuple[bytes, StreamedReply]]) -> None:
            for payload, reply in requests:
                if concurrency:
                    reply.arrived = time.perf_counter() - start
                else:
                    await asyncio.sleep(start + reply.arrived - time.perf_counter())
                await _stream(session, payload, reply, start)

        requests = zip(payloads, replies, strict=True)
        users = [requests] * concurrency if concurrency else [iter([each]) for each in requests]
        await asyncio.gather(*map(user, users))


async def _stream(
    session: aiohttp.ClientSession, payload: bytes, reply: StreamedReply, start: float
) -> None:
    try:
        async with session.post("/v1/completions", data=payload) as response:
            if not response.ok:
                reply.error = f"{response.status} {(await response.text())[:200]}"
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _take(json.loads(line.removeprefix(b"data: ")), reply, start)
    except TimeoutError:
        raise
    except aiohttp.ClientError as error:
        reply.error = str(error)


def _take(chunk: dict[str, Any], reply: StreamedReply, start: float) -> None:
    if "error" in chunk:
        reply.error = str(chunk["error"])[:200]
    for choice in chunk.get("choices", ()):
        reply.times.append(time.perf_counter() - start)
        reply.pieces.append(choice["text"])
        reply.stopped = choice.get("finish_reason") == "stop"
    reply.tokens = (chunk.get("usage") or {}).get("completion_tokens", reply.tokens)
