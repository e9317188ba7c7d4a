"""This lists the routes, and builds the ASGI app that serves them."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from launch.server import lookups
from launch.server.auth import Access, guarded
from launch.server.bodies import NativeBody, TextBody
from launch.server.chat_body import ChatBody
from launch.server.errors import error_response
from launch.server.handler import AnswerHandler, Doorbell
from launch.server.metrics import metrics_response
from launch.server.page.document import page_response
from launch.server.page.status import status
from launch.server.replies import ChatReply, NativeReply, TextReply
from launch.server.service import Service
from launch.server.wire import Json, json_response, parse_object, read_body
from pipe.errors import InputError, PipelineError

_PUBLIC = ("/", "/health", "/v1/health")

Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(service: Service, access: Access) -> ASGIApp:
    doorbell, shared = Doorbell(), len(set(access.keys)) > 1
    gets: dict[str, Callable[[], Response]] = {
        "/": page_response,
        "/health /v1/health": lambda: _health(service, discreet=bool(access.keys)),
        "/models /v1/models": lambda: json_response(
            {"object": "list", "data": [lookups.model_card(service)]}
        ),
        "/v1/models/{name:path}": lambda: json_response(lookups.model_card(service)),
        "/props": lambda: json_response(lookups.properties(service)),
        "/status": lambda: json_response(status(service.name, service.ready_coordinator(), shared=shared)),
        "/metrics": lambda: metrics_response(service.tally, service.coordinator),
    }
    posts: dict[str, AnswerHandler | Endpoint] = {
        "/chat/completions /v1/chat/completions": AnswerHandler(service, doorbell, ChatBody, ChatReply),
        "/v1/completions": AnswerHandler(service, doorbell, TextBody, TextReply),
        "/completion /completions": AnswerHandler(service, doorbell, NativeBody, NativeReply),
        "/tokenize": _lookup(service, lookups.tokenize),
        "/detokenize": _lookup(service, lookups.detokenize),
        "/apply-template": _lookup(service, lookups.apply_template),
    }
    routes = [
        *(Route(path, _get(respond)) for paths, respond in gets.items() for path in paths.split()),
        *(Route(path, post, methods=["POST"]) for paths, post in posts.items() for path in paths.split()),
    ]
    failures = (HTTPException, InputError, PipelineError, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _refuse))
    return _counted(guarded(app, access, _PUBLIC), service)


def _health(service: Service, *, discreet: bool) -> Response:
    coordinator = service.coordinator
    if coordinator and (cause := coordinator.failure or coordinator.outage):
        state = "the pipeline has failed" if coordinator.failure else "the pipeline is being rebuilt"
        raise HTTPException(503, state if discreet else f"{state}: {cause}")  # this route takes no key
    service.ready_coordinator()
    return json_response({"status": "ok"})


def _get(respond: Callable[[], Response]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return respond()

    return endpoint


def _lookup(service: Service, answer: Callable[[Service, Json], Json]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        with service.admitted():
            try:
                content = await read_body(request)
            except ClientDisconnect:
                raise InputError("the body was cut short") from None
            return await asyncio.to_thread(lambda: json_response(answer(service, parse_object(content))))

    return endpoint


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(error)


def _counted(app: ASGIApp, service: Service) -> ASGIApp:
    async def counting(scope: Scope, receive: Receive, send: Send) -> None:
        def note(message: Message) -> Awaitable[None]:
            if "status" in message:
                service.tally.statuses[message["status"]] += 1
            return send(message)

        await app(scope, receive, note)

    return counting
