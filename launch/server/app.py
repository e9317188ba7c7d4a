"""The routes, and the life of a request."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from launch.generation import Generation
from launch.model import Options, PlannedModel
from launch.server.bodies import Body, ChatBody, CompletionBody
from launch.server.replies import ChatReply, CompletionReply, Json, error_reply
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError, PipelineError

MAX_BODY_BYTES = 4 << 20
MAX_BODY_SECONDS = 30
MAX_WAITING = 256  # requests beyond those that the plan runs at once


class Service:
    """What the routes share. `coordinator` is set once the model is loaded."""

    def __init__(self, model: PlannedModel, name: str, defaults: Options) -> None:
        self.model, self.name, self.defaults = model, name, defaults
        self.coordinator: Coordinator | None = None
        self._open_requests = 0

    def ready_coordinator(self) -> Coordinator:
        if self.coordinator is None:
            raise HTTPException(503, "the model is still loading")
        if self.coordinator.failure:
            raise HTTPException(503, str(self.coordinator.failure))
        return self.coordinator

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if self._open_requests >= self.model.plan.parallel + MAX_WAITING:
            raise HTTPException(429, f"{MAX_WAITING} requests are already waiting", {"Retry-After": "1"})
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "pipe"}

    @app.get("/health")
    async def health() -> Response:
        service.ready_coordinator()
        return _json({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    for path, endpoint in (
        ("/v1/completions", _Endpoint(service, CompletionBody, CompletionReply)),
        ("/v1/chat/completions", _Endpoint(service, ChatBody, ChatReply)),
    ):
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    for kind in (HTTPException, InputError, PipelineError, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


@dataclass
class _Endpoint:
    """Plain ASGI, so that one scope spans a request from its admission to the last byte of its stream."""

    service: Service
    body_type: type[Body]
    reply_type: type[CompletionReply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, loop = self.service, asyncio.get_running_loop()
        coordinator = service.ready_coordinator()
        with service.admitted(), suppress(ClientDisconnect):
            body = await asyncio.to_thread(self.body_type.parse, await _read_body(Request(scope, receive)))
            task = await asyncio.to_thread(body.task, service.model, service.defaults)
            inbox: asyncio.Queue[str | None] = asyncio.Queue()

            def deliver(piece: str | None) -> None:
                if body.stream or piece is None:
                    loop.call_soon_threadsafe(inbox.put_nowait, piece)

            generation = Generation(coordinator, task, deliver)
            watcher = asyncio.create_task(_cancel_on_disconnect(receive, generation))
            try:
                response = await self._respond(body, generation, inbox)
                await response(scope, receive, send)
            finally:
                watcher.cancel()
                generation.cancel()

    async def _respond(
        self, body: Body, generation: Generation, inbox: asyncio.Queue[str | None]
    ) -> Response:
        reply = self.reply_type(self.service.name, generation)
        if body.stream:
            events = reply.events(_pieces(inbox), bool(body.stream_options.include_usage))
            return StreamingResponse(
                events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
            )
        await inbox.get()
        if generation.error:
            raise generation.error
        return _json(reply.whole())


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the body took longer than {MAX_BODY_SECONDS} s to arrive") from None
    return bytes(content)


async def _pieces(inbox: asyncio.Queue[str | None]) -> AsyncIterator[str]:
    while (piece := await inbox.get()) is not None:
        yield piece


async def _cancel_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.cancel()


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json(error_reply(error.status_code, error.detail), error.status_code, error.headers)
    if isinstance(error, InputError):
        return _json(error_reply(400, str(error)), 400)
    if isinstance(error, PipelineError):
        logging.getLogger("pipe").error("%s", error)
        return _json(error_reply(500, str(error)), 500)
    return _json(error_reply(500, "the server failed; its log has the cause"), 500)


def _json(payload: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, since a file's name in a message need not be valid Unicode.
    return Response(json.dumps(payload), status, headers, "application/json")
