"""These helpers serve the APIs whose requests are translated into a chat's."""

import base64
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import pydantic_core
from pydantic import BeforeValidator

from launch.server.api.bodies import Strict
from launch.server.wire import Json
from pipe.errors import InputError

_WHY_NOT = {
    "tool": "pipe runs no tools itself, and takes only functions that the request describes. Turn that tool "
    "off in the client"
}
_REASONING_PREFIX = "pipe:"
# A chat has these, but a reply of blocks has no place for what they ask.
_ONLY_FOR_CHATS = ("n", "n_cmpl", "n_probs", "logprobs", "top_logprobs", "echo")


def only(*kinds: str, default: str | None = None, what: str = "content") -> BeforeValidator:
    """Returns a check of an object's `type`, which names one that pipe lacks: an image, or a hosted tool."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("should be an object")
        if (kind := given.get("type") or default) is None:
            raise ValueError("needs a type")
        if kind not in kinds:
            why = _WHY_NOT.get(what, "pipe reads text alone")
            raise ValueError(f"{what} of type {str(kind)[:80]!r} is not supported: {why}")
        return given | {"type": kind}

    return BeforeValidator(check)


def text_parts(kind: str) -> BeforeValidator:
    """Returns the step that takes a string for a list with one part of text."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def encode_reasoning(thought: str) -> str:
    """Returns reasoning as the opaque text that clients send back. It is encoded, not encrypted."""
    return _REASONING_PREFIX + base64.b64encode(thought.encode()).decode()


def decode_reasoning(text: str) -> str:
    """Returns the reasoning in what `encode_reasoning` gave. Another server's text has none."""
    with suppress(ValueError):
        return (
            base64.b64decode(text.removeprefix(_REASONING_PREFIX)).decode()
            if text.startswith(_REASONING_PREFIX)
            else ""
        )
    return ""


def arguments_so_far(text: str) -> Json:
    """Returns a call's arguments as an object, even if the answer was cut within them."""
    with suppress(ValueError):
        parsed = pydantic_core.from_json(
            text, allow_inf_nan=False, cache_strings=False, allow_partial="trailing-strings"
        )
        return parsed if isinstance(parsed, dict) else {}
    return {"invalid_json": text} if text else {}


def with_untranslated(
    chat: Json, given: Json, request: Strict, *, hints: Collection[str], hosted: Collection[str]
) -> Json:
    """Adds the fields that mean what they do in a chat, such as `stream` and those for sampling."""
    for name in hosted:
        if given.get(name):
            raise InputError(f"{name} is not supported: it needs a service that pipe does not host")
    for name in _ONLY_FOR_CHATS:
        if given.get(name) and not (name in ("n", "n_cmpl") and given[name] == 1):
            raise InputError(f"{name} is not supported on this route; /v1/chat/completions has it")
    known = {*type(request).model_fields, *hints, *hosted, *_ONLY_FOR_CHATS}
    rest = {name: value for name, value in given.items() if name not in known}
    return rest | {name: value for name, value in chat.items() if value not in (None, "")}
