"""The shapes of OpenAI's replies."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from launch.generation import Generation

Json = dict[str, Any]


def error_reply(status: int, message: str) -> Json:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class CompletionReply:
    _ID_PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, generation: Generation) -> None:
        identity = f"{self._ID_PREFIX}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._generation = generation

    def whole(self) -> Json:
        choice = _choice(self._content(self._generation.text), self._generation.finish_reason)
        return self._head | {"object": self._WHOLE, "choices": [choice], "usage": self._usage()}

    async def events(self, pieces: AsyncIterator[str], include_usage: bool) -> AsyncIterator[str]:
        """Server-sent events."""
        head = self._head | {"object": self._CHUNK} | ({"usage": None} if include_usage else {})
        for opening in self._openings():
            yield _event(head | {"choices": [_choice(opening)]})
        async for piece in pieces:
            yield _event(head | {"choices": [_choice(self._delta(piece))]})
        if self._generation.error:
            yield _event(error_reply(500, str(self._generation.error)))
            return
        yield _event(head | {"choices": [_choice(self._delta(""), self._generation.finish_reason)]})
        if include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        prompt, new = len(self._generation.prompt), len(self._generation.tokens)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _openings(self) -> list[Json]:
        return []

    def _delta(self, piece: str) -> Json:
        return {"text": piece}


class ChatReply(CompletionReply):
    _ID_PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _openings(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _delta(self, piece: str) -> Json:
        return {"delta": {"content": piece} if piece else {}}


def _choice(content: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _event(payload: Json) -> str:
    # As ASCII, since some clients split lines at U+2028 and its kind.
    return f"data: {json.dumps(payload)}\n\n"
