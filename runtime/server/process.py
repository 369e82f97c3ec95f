"""The serving process owns the socket, handles signals and reloads the config."""

import asyncio
import gc
import logging
import signal
import socket
from pathlib import Path

import uvicorn

from runtime.async_engine import AsyncEngine
from runtime.config import EngineConfig
from runtime.errors import UserError
from runtime.server.app import create_app

DRAIN_SECONDS = 300

_log = logging.getLogger(__name__)


async def _reload(served: AsyncEngine, path: Path, one_at_a_time: asyncio.Lock) -> None:
    async with one_at_a_time:
        try:
            await served.reconfigure(EngineConfig.load(path).require_faithful(path))
        except UserError as error:
            _log.error("Kept the running config. %s", error)
        else:
            _log.info("Reloaded %s.", path)


async def _serve(
    served: AsyncEngine, path: Path, bound: socket.socket, api_key: str | None, name: str | None
) -> None:
    async with served:
        reloads: set[asyncio.Task[None]] = set()
        lock = asyncio.Lock()

        def on_hangup() -> None:
            task = asyncio.create_task(_reload(served, path, lock))
            reloads.add(task)
            task.add_done_callback(reloads.discard)

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, on_hangup)
        # uvicorn drains on SIGTERM and then raises it again; ignored, it leaves a clean exit.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        settings = uvicorn.Config(
            create_app(served, api_key, name),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        host, port = bound.getsockname()[:2]
        bound.listen()
        _log.info("Serving %s on http://%s:%d", served.engine.config.target, host, port)
        server, lost = uvicorn.Server(settings), served.engine.library.lost
        lost.add_done_callback(lambda _: setattr(server, "should_exit", True))
        await server.serve([bound])
        if lost.done():
            raise lost.result()


def serve(path: Path, bound: socket.socket, api_key: str | None, name: str | None = None) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    served = AsyncEngine(EngineConfig.load(path).require_faithful(path))
    gc.freeze()  # A collection that walked all of torch's objects would stall every stream.
    gc.enable()
    asyncio.run(_serve(served, path, bound, api_key, name))
