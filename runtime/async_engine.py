"""`AsyncEngine` runs the engine on a thread of its own, for asyncio callers."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Self

from runtime.completion import Completion, OutputReader
from runtime.config import EngineConfig
from runtime.engine import Engine, PromptInput
from runtime.errors import OverloadError, RankError, UserError
from runtime.params import SamplingParams
from runtime.request import Request

MAX_WAITING = 1024
MAX_UNREAD_TOKENS = 4096

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Channel:
    """A channel carries output from the engine's thread to one caller.

    Each of its counts is written by one side only.
    """

    loop: asyncio.AbstractEventLoop
    streams: bool
    queue: asyncio.Queue[tuple[int, Completion] | Exception] = field(default_factory=asyncio.Queue)
    sent_tokens: int = 0
    read_tokens: int = 0

    def send(self, item: tuple[int, Completion] | Exception) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.queue.put_nowait, item)


class AsyncEngine:
    engine: Engine

    def __init__(
        self,
        engine: Engine | EngineConfig,
        max_waiting: int = MAX_WAITING,
        max_unread_tokens: int = MAX_UNREAD_TOKENS,
    ) -> None:
        """Start the thread.

        Given a config, the engine also loads there, so that only one thread ever runs kernels.
        """
        self._max_waiting, self._max_unread_tokens = max_waiting, max_unread_tokens
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._open: dict[
            Request, tuple[OutputReader, int, _Channel]
        ] = {}  # the engine thread's own
        self._outstanding = 0  # the callers' own
        self._finished: list[Request] = []
        loaded: Future[Engine] = Future()
        self._thread = threading.Thread(target=self._start, args=(engine, loaded), daemon=True)
        self._thread.start()
        loaded.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    async def close(self) -> None:
        """Finish the requests in hand, then stop."""
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    async def generate(self, prompt: PromptInput, params: SamplingParams) -> Completion:
        reader = await asyncio.to_thread(self.engine.prepare, prompt, params)
        (completion,) = [part async for _, part in self.run([reader], stream=False)]
        return completion

    async def stream(
        self, prompt: PromptInput, params: SamplingParams
    ) -> AsyncGenerator[Completion]:
        """Yield each step's part of the answer. Closing the generator aborts the request."""
        reader = await asyncio.to_thread(self.engine.prepare, prompt, params)
        async with aclosing(self.run([reader], stream=True)) as parts:
            async for _, part in parts:
                yield part

    def require_room(self, requests: int) -> None:
        if not self.alive:
            raise UserError("The engine has stopped.")
        scheduler = self.engine.scheduler
        if self._outstanding + requests - len(scheduler.running) > self._max_waiting:
            raise OverloadError(
                f"The queue's limit of {self._max_waiting} is reached; retry later."
            )

    async def run(
        self, readers: Sequence[OutputReader], stream: bool
    ) -> AsyncGenerator[tuple[int, Completion]]:
        """Run prepared requests, and yield each part with the index of its request."""
        self.require_room(len(readers))
        channel, left = _Channel(asyncio.get_running_loop(), stream), len(readers)
        self._outstanding += left
        self._commands.put(lambda: self._add(readers, channel))
        try:
            while left:
                item = await channel.queue.get()
                if isinstance(item, Exception):
                    raise item
                channel.read_tokens += len(item[1].tokens)
                if item[1].finish_reason:
                    left -= 1
                    self._outstanding -= 1
                yield item
        finally:
            if left:
                self._outstanding -= left
                self._commands.put(lambda: self._drop(channel))

    async def reconfigure(self, config: EngineConfig) -> None:
        """Do as `Engine.reconfigure` does. A new draft downloads while requests are served."""
        if config.proposer.needs_kv:
            await asyncio.to_thread(self.engine.library.fetch, config.draft)
        done: Future[None] = Future()

        def apply() -> None:
            try:
                self.engine.reconfigure(config, keep_drafts=False)
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        self._commands.put(apply)
        await asyncio.wrap_future(done)

    def _start(self, engine: Engine | EngineConfig, loaded: Future[Engine]) -> None:
        try:
            self.engine = engine if isinstance(engine, Engine) else Engine(engine)
        except BaseException as error:
            loaded.set_exception(error)
            return
        self.engine.scheduler.on_finish.append(self._finished.append)
        loaded.set_result(self.engine)
        self._run()

    def _run(self) -> None:
        scheduler, closing = self.engine.scheduler, False
        while scheduler.busy or not closing:
            while not self._commands.empty() or not (scheduler.busy or closing):
                if self._commands.empty() and self.engine.use_idle_time():
                    continue
                command = self._commands.get()
                if command is None:
                    closing = True
                else:
                    command()
                self._deliver(streaming=())
            try:
                self.engine.step()
            except RankError:
                self.engine.abort_all()
            except Exception:
                _log.exception("A step failed, and its requests with it.")
            self._deliver(streaming=scheduler.running)

    def _add(self, readers: Sequence[OutputReader], channel: _Channel) -> None:
        try:
            for index, reader in enumerate(readers):
                self.engine.scheduler.add(reader.request)
                self._open[reader.request] = reader, index, channel
        except UserError as error:  # a reload shrank the pool since they were prepared
            channel.send(error)

    def _drop(self, channel: _Channel) -> None:
        for request in [request for request, item in self._open.items() if item[2] is channel]:
            del self._open[request]
            self.engine.scheduler.abort(request)

    def _deliver(self, streaming: Sequence[Request]) -> None:
        finished = self._finished[:]
        self._finished.clear()
        for request in (*streaming, *finished):
            if request not in self._open:
                continue
            reader, index, channel = self._open[request]
            if request.finish_reason:
                del self._open[request]
            elif not (channel.streams and reader.has_news):
                continue
            elif channel.sent_tokens - channel.read_tokens > self._max_unread_tokens:
                limit = self._max_unread_tokens
                channel.send(OverloadError(f"More than {limit} streamed tokens went unread."))
                self._drop(channel)
                continue
            part = reader.take()
            channel.sent_tokens += len(part.tokens)
            channel.send((index, part))
