"""This handles a request for answers, from its admission to the last byte of its reply."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from launch.frontend.generation import Generation
from launch.frontend.options import PreparedRequest
from launch.server.api.bodies import Body
from launch.server.api.choices import Choice, ChoiceDelta
from launch.server.api.replies import Reply
from launch.server.auth import owner
from launch.server.memory import GROWTH_TOKENS, Share
from launch.server.request_log import entry_of
from launch.server.service import Service
from launch.server.wire import json_response, most_items, parse_object, read_body, send_whole
from pipe.errors import PipelineError

PING_SECONDS = 15.0  # proxies drop a stream that stays silent, as it does during a long prompt

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Doorbell:
    """A doorbell sets events from the engine's threads. A micro-batch's tokens wake the loop about once."""

    def __init__(self) -> None:
        self._pending: deque[asyncio.Event] = deque()
        self._rung = False

    def ring(self, loop: asyncio.AbstractEventLoop, news: asyncio.Event) -> None:
        self._pending.append(news)
        if not self._rung:
            self._rung = True
            _call_soon(loop, self._open)

    def _open(self) -> None:
        self._rung = False
        while self._pending:
            self._pending.popleft().set()


@dataclass
class AnswerHandler:
    """This serves one route that generates text. It is plain ASGI, so one scope spans the whole request.

    The engine never waits for a client: its tokens pile up in the Generation, and each write takes them all.
    """

    service: Service
    doorbell: Doorbell
    body_type: type[Body]
    reply_type: type[Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, loop, news = self.service, asyncio.get_running_loop(), asyncio.Event()
        coordinator = service.ready_coordinator()
        with service.admitted() as share, suppress(ClientDisconnect), ExitStack() as cleanup:
            body, requests = await self._prepare(Request(scope, receive), share)
            cleanup.enter_context(service.counted(len(requests) - 1))
            share.hold_requests(requests)
            entry = entry_of(scope)

            def changed(generation: Generation) -> None:
                if not (generation.prefill or generation.ended):
                    _call_soon(loop, entry.note_progress, generation)
                if body.stream or generation.ended:
                    self.doorbell.ring(loop, news)
                if not (generation.ended or len(generation.tokens) % GROWTH_TOKENS):
                    _call_soon(loop, share.count_tokens, generation)

            choices = []
            for index, prepared in enumerate(requests):
                choices.append(Choice(index, Generation(coordinator, prepared, changed)))
                cleanup.callback(self._retire, choices[-1].generation)
            entry.generations, entry.prompts = [each.generation for each in choices], len(choices) // body.n
            watcher = asyncio.create_task(_cancel_on_disconnect(receive, choices))
            cleanup.callback(watcher.cancel)
            reply = self.reply_type(service, body, choices)
            if body.stream:
                await _stream(reply, choices, news, send, tells_progress=body.return_progress)
                return
            steps = await _gather(choices, news)
            if not watcher.done():
                response = await asyncio.to_thread(lambda: json_response(reply.whole(steps)))
                await send_whole(response, send)

    async def _prepare(self, request: Request, share: Share) -> tuple[Body, list[PreparedRequest]]:
        service, content = self.service, await read_body(request, share)
        model, size, items = service.model, len(content), most_items(content)
        defaults = replace(service.defaults, cache_scope=owner(request.scope))
        store = service.responses[owner(request.scope)]

        def parse() -> tuple[Body, int]:
            body = self.body_type.read(parse_object(content), store)
            service.unknown_fields.note(body.unknown_fields)
            grammar = body.grammar_bytes(defaults)
            return body, grammar if grammar <= model.budget.most_for_a_grammar else 0  # then none is compiled

        body, grammar = await share.parse(size, items, parse)
        content, size = b"", size + body.recalled_bytes
        share.hold_recalled(body.recalled_bytes)
        return body, await share.prepare(size, items, grammar, lambda: body.prepare(model, defaults))

    def _retire(self, generation: Generation) -> None:
        generation.cancel()
        self.service.stats.record(generation)
        if self.service.health:
            self.service.health.after(generation)


def _call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: object) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(function, *arguments)


async def _gather(choices: Sequence[Choice], news: asyncio.Event) -> list[ChoiceDelta]:
    """Waits for all choices to end, and returns each one's steps joined into one."""
    joined = [ChoiceDelta(True, [], [], None) for _ in choices]
    while not all(choice.finished for choice in choices):
        await news.wait()
        news.clear()
        for choice in choices:
            if step := choice.step():
                whole = joined[choice.index]
                whole.parts.extend(step.parts)
                whole.tokens.extend(step.tokens)
                joined[choice.index] = whole._replace(finish=step.finish)
    return joined


async def _stream(
    reply: Reply, choices: Sequence[Choice], news: asyncio.Event, send: Send, *, tells_progress: bool
) -> None:
    """Sends the choices as server-sent events, with a ping during a long silence."""
    loop = asyncio.get_running_loop()
    pending = [reply.opening()]
    written = loop.time()

    async def ping() -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            if loop.time() - written >= PING_SECONDS and not any(pending):
                pending.append(reply.ping())
                news.set()

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    pinger = asyncio.create_task(ping())
    try:
        while not all(choice.finished for choice in choices):
            if text := "".join(pending):
                pending.clear()
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                written = loop.time()
            await news.wait()
            news.clear()
            for choice in choices:
                if tells_progress and (progress := choice.new_progress()):
                    pending.append(reply.progress(choice, progress))
                if step := choice.step():
                    pending += reply.events(choice, step)
        pending.append(reply.closing())
    except PipelineError as error:
        pending.append(reply.failure(error))
    finally:
        pinger.cancel()
    await send({"type": "http.response.body", "body": "".join(pending).encode()})


async def _cancel_on_disconnect(receive: Receive, choices: Sequence[Choice]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    for choice in reversed(choices):  # the waiting ones first, or each would start as another ends
        choice.generation.cancel()
