"""This lists the routes, and builds the ASGI app that serves them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from launch.server import lookups
from launch.server.api.bodies import InfillBody, NativeBody, TextBody
from launch.server.api.chat_body import ChatBody
from launch.server.api.messages import MessagesBody, MessagesReply
from launch.server.api.replies import ChatReply, NativeReply, TextReply
from launch.server.api.responses_body import ResponsesBody
from launch.server.api.responses_reply import ResponsesReply
from launch.server.auth import Access, guarded, is_trusted, owner
from launch.server.errors import error_response
from launch.server.handler import AnswerHandler, Doorbell
from launch.server.metrics import metrics_response
from launch.server.page.document import page_response
from launch.server.page.status import status
from launch.server.request_log import entry_of, logged
from launch.server.service import Service
from launch.server.wire import Json, json_response, most_items, parse_object, read_body, send_whole
from pipe.errors import InputError, PipelineError

_PUBLIC = ("/", "/health", "/v1/health")
# The routes of other servers that pipe lacks. Each stands for the paths below it too.
_LACKING = {
    "/v1/embeddings /embeddings /embedding": "pipe generates text, and has no embeddings",
    "/v1/rerank /v1/reranking /rerank /reranking /v1/moderations": "pipe generates text, and scores none",
    "/v1/audio /v1/images /v1/realtime": "pipe reads and writes text alone",
    "/v1/files /v1/batches /v1/messages/batches /v1/conversations": "pipe hosts no files, batches or threads",
    "/v1/responses/compact /v1/responses/{id}/cancel /v1/responses/{id}/input_items": (
        "pipe makes, returns and deletes responses, and does no more with them"
    ),
    "/v1/responses/input_tokens /v1/chat/completions/input_tokens": "use /v1/messages/count_tokens",
    "/v1/complete": "use /v1/messages, or /v1/completions",
    "/slots": "pipe keeps conversations by itself; see --cache-ram and --cache-dir",
    "/lora-adapters": "pipe applies no adapters; merge them into the model",
    "/api": "pipe lacks Ollama's API; use OpenAI's, under /v1",
}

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
        "/tokenizer_info": lambda: json_response(lookups.tokenizer_info(service)),
        "/status": lambda: json_response(status(service.name, service.ready_coordinator(), shared=shared)),
        "/metrics": lambda: metrics_response(service.stats, service.coordinator),
    }
    posts: dict[str, AnswerHandler | _Lookup] = {
        "/chat/completions /v1/chat/completions": AnswerHandler(service, doorbell, ChatBody, ChatReply),
        "/v1/completions": AnswerHandler(service, doorbell, TextBody, TextReply),
        "/completion /completions": AnswerHandler(service, doorbell, NativeBody, NativeReply),
        "/infill": AnswerHandler(service, doorbell, InfillBody, NativeReply),
        "/responses /v1/responses": AnswerHandler(service, doorbell, ResponsesBody, ResponsesReply),
        "/v1/messages": AnswerHandler(service, doorbell, MessagesBody, MessagesReply),
        "/v1/messages/count_tokens": _Lookup(service, lookups.count_tokens),
        "/tokenize": _Lookup(service, lookups.tokenize),
        "/detokenize": _Lookup(service, lookups.detokenize),
        "/apply-template": _Lookup(service, lookups.apply_template),
    }

    async def health(request: Request) -> Response:
        return _health(service, discreet=not is_trusted(access, request.headers))

    async def stored(request: Request) -> Response:
        store, name = service.responses[owner(request.scope)], request.path_params["name"]
        if request.method != "DELETE":
            return json_response(store.response(name))
        store.delete(name)
        return json_response({"id": name, "object": "response", "deleted": True})

    routes = [
        *(Route(path, health) for path in ("/health", "/v1/health")),
        *(Route(path, _get(respond)) for paths, respond in gets.items() for path in paths.split()),
        *(Route(path, post, methods=["POST"]) for paths, post in posts.items() for path in paths.split()),
        *(
            Route(path + below, _Lacking(why))
            for paths, why in _LACKING.items()
            for path in paths.split()
            for below in ("", "/{rest:path}")
        ),
        *(Route(f"{base}/responses/{{name}}", stored, methods=["GET", "DELETE"]) for base in ("", "/v1")),
    ]
    failures = (HTTPException, InputError, PipelineError, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _refuse))
    return logged(guarded(app, access, _PUBLIC), service.stats.statuses)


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


@dataclass
class _Lacking:
    """This refuses a route that other servers have."""

    why: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise HTTPException(501, self.why, {"x-should-retry": "false"})  # clients retry other 5xx


async def _refuse(request: Request, error: Exception) -> Response:
    entry_of(request.scope).refusal = error
    return error_response(error, request.scope["path"])
