"""This lists the routes, and builds the ASGI app that serves them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from launch.server import lookups
from launch.server.auth import Access, guarded, is_trusted
from launch.server.bodies import NativeBody, TextBody
from launch.server.chat_body import ChatBody
from launch.server.errors import error_response
from launch.server.handler import AnswerHandler, Doorbell
from launch.server.metrics import metrics_response
from launch.server.page.document import page_response
from launch.server.page.status import status
from launch.server.replies import ChatReply, NativeReply, TextReply
from launch.server.service import Service
from launch.server.wire import Json, json_response, most_items, parse_object, read_body, send_whole
from pipe.errors import InputError, PipelineError

_PUBLIC = ("/", "/health", "/v1/health")

Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(service: Service, access: Access) -> ASGIApp:
    doorbell, shared = Doorbell(), len(set(access.keys)) > 1
    gets: dict[str, Callable[[], Response]] = {
        "/": page_response,
        "/models /v1/models": lambda: json_response(
            {"object": "list", "data": [lookups.model_card(service)]}
        ),
        "/v1/models/{name:path}": lambda: json_response(lookups.model_card(service)),
        "/props": lambda: json_response(lookups.properties(service)),
        "/status": lambda: json_response(status(service.name, service.ready_coordinator(), shared=shared)),
        "/metrics": lambda: metrics_response(service.tally, service.coordinator),
    }
    posts: dict[str, AnswerHandler | _Lookup] = {
        "/chat/completions /v1/chat/completions": AnswerHandler(service, doorbell, ChatBody, ChatReply),
        "/v1/completions": AnswerHandler(service, doorbell, TextBody, TextReply),
        "/completion /completions": AnswerHandler(service, doorbell, NativeBody, NativeReply),
        "/tokenize": _Lookup(service, lookups.tokenize),
        "/detokenize": _Lookup(service, lookups.detokenize),
        "/apply-template": _Lookup(service, lookups.apply_template),
    }

    async def health(request: Request) -> Response:
        return _health(service, discreet=not is_trusted(access, request.headers))

    routes = [
        *(Route(path, health) for path in ("/health", "/v1/health")),
        *(Route(path, _get(respond)) for paths, respond in gets.items() for path in paths.split()),
        *(Route(path, post, methods=["POST"]) for paths, post in posts.items() for path in paths.split()),
    ]
    failures = (HTTPException, InputError, PipelineError, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _refuse))
    return _counted(guarded(app, access, _PUBLIC), service)


def _health(service: Service, *, discreet: bool) -> Response:
    """Says whether requests are served. This route takes no key, so only a caller with one learns why not."""
    if coordinator := service.coordinator:
        for state, cause in (
            ("the pipeline has failed", coordinator.failure),
            ("the pipeline is being rebuilt", coordinator.outage),
            ("requests are failing", service.health and service.health.trouble),
        ):
            if cause:
                raise HTTPException(503, state if discreet else f"{state}: {cause}")
    service.ready_coordinator()
    return json_response({"status": "ok"})


def _get(respond: Callable[[], Response]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return respond()

    return endpoint


@dataclass
class _Lookup:
    """This serves a route that reads a body, and needs no pipeline."""

    service: Service
    answer: Callable[[Service, Json], Json]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.admitted() as share:
            try:
                content = await read_body(Request(scope, receive), share)
            except ClientDisconnect:
                raise InputError("the body was cut short") from None
            response = await share.look_up(
                len(content),
                most_items(content),
                lambda: json_response(self.answer(self.service, parse_object(content))),
            )
            share.hold(len(response.body))
            await send_whole(response, send)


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
