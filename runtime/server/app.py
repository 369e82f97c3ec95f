"""These are the server's routes."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import from_json
from starlette.exceptions import HTTPException as RoutingError
from starlette.requests import ClientDisconnect

from runtime.async_engine import AsyncEngine
from runtime.completion import Completion, OutputReader
from runtime.errors import OverloadError, RequestError, UserError
from runtime.openai_api import Call, read_call
from runtime.server.guard import require_access
from runtime.server.replies import ReplyBuilder

MAX_BODY_BYTES = 4 * 2**20

Parts = AsyncGenerator[tuple[int, Completion]]


def _error(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, RoutingError):
        status, message = error.status_code, error.detail
    else:
        status, message = {RequestError: 400, OverloadError: 429}.get(type(error), 503), str(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    param = getattr(error, "param", None)
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


async def _read_json(request: Request) -> Any:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from error


async def _choices(reply: ReplyBuilder, parts: Parts) -> AsyncGenerator[dict[str, Any]]:
    async with aclosing(parts):
        async for index, part in parts:
            if part.finish_reason == "error":
                raise HTTPException(500, "The model failed on this request; see the server's log.")
            yield reply.choice(index, part)


async def _events(call: Call, reply: ReplyBuilder, parts: Parts) -> AsyncGenerator[str]:
    try:
        async with aclosing(_choices(reply, parts)) as choices:
            async for choice in choices:
                yield f"data: {json.dumps(reply.body([choice], call.running_usage))}\n\n"
        if call.final_usage:
            yield f"data: {json.dumps(reply.body([], usage=True))}\n\n"
    except (UserError, HTTPException) as error:
        yield f"data: {json.dumps(_error(error)[1])}\n\n"
    yield "data: [DONE]\n\n"


async def _whole(reply: ReplyBuilder, parts: Parts) -> Response:
    choices = [choice async for choice in _choices(reply, parts)]
    return JSONResponse(reply.body(sorted(choices, key=lambda c: c["index"]), usage=True))


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Do `work` unless the client disconnects, which is the only message left to receive."""
    answer, gone = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else Response(status_code=499)
    finally:
        answer.cancel()
        gone.cancel()


class _EventStream(StreamingResponse):
    """This closes its generator however the response ends, which frees the request's blocks."""

    def __init__(self, events: AsyncGenerator[str]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._events = events

    async def __call__(self, *connection: Any) -> None:
        async with aclosing(self._events):
            await super().__call__(*connection)


def create_app(served: AsyncEngine, api_key: str | None = None, name: str | None = None) -> FastAPI:
    engine, started = served.engine, int(time.time())
    model = name or engine.config.target
    app = FastAPI(openapi_url=None)

    async def guard(request: Request) -> None:
        require_access(request, api_key)

    guarded = APIRouter(dependencies=[Depends(guard)])

    def prepare(call: Call) -> list[OutputReader]:
        return [
            engine.prepare(tokens, call.choice_params(choice), call.cache_salt)
            for tokens in map(engine.encode, call.prompts)
            for choice in range(call.n)
        ]

    async def complete(request: Request, chat: bool) -> Response:
        call = read_call(await _read_json(request), chat)
        if call.model and call.model != model:
            raise HTTPException(404, f"This server has only the model `{model}`.")
        readers = await asyncio.to_thread(prepare, call)
        reply, parts = ReplyBuilder(call, model, engine.tokenizer), served.run(readers, call.stream)
        if call.stream:
            served.require_room(len(readers))  # while a status can still be sent
            return _EventStream(_events(call, reply, parts))
        return await _while_connected(request, _whole(reply, parts))

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, chat=False)

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, chat=True)

    @guarded.get("/v1/models")
    async def models() -> Response:
        card = {"id": model, "object": "model", "created": started, "owned_by": "specdec-tuner"}
        card["max_model_len"] = engine.scheduler.capacity.context
        return JSONResponse({"object": "list", "data": [card]})

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        status, code = ("ok", 200) if served.alive else ("stopped", 503)
        return JSONResponse({"status": status}, code)

    async def refuse(request: Request, error: Exception) -> Response:
        status, body = _error(error)
        return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else None)

    for kind in (UserError, RoutingError, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.include_router(guarded)
    return app
