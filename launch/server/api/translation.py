"""These helpers serve the APIs whose requests are translated into a chat's."""

from collections.abc import Collection, Iterable
from typing import Any

from pydantic import BeforeValidator

from launch.server.api.bodies import Strict
from launch.server.wire import Json
from pipe.errors import InputError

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
            why = (
                "runs no tools itself, and takes only functions that the request describes"
                if what == "tool"
                else ""
            )
            raise ValueError(
                f"{what} of type {str(kind)[:80]!r} is not supported: pipe {why or 'reads text alone'}"
            )
        return given | {"type": kind}

    return BeforeValidator(check)


def text_parts(kind: str) -> BeforeValidator:
    """Returns the step that takes a string for a list with one part of text."""
    return BeforeValidator(lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given)


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def untranslated(given: Json, request: Strict, *, hints: Collection[str], hosted: Collection[str]) -> Json:
    """Returns the fields that mean what they do in a chat, such as `stream` and those for sampling."""
    for name in hosted:
        if given.get(name):
            raise InputError(f"{name} is not supported: it needs a service that pipe does not host")
    for name in _ONLY_FOR_CHATS:
        if given.get(name) and not (name in ("n", "n_cmpl") and given[name] == 1):
            raise InputError(f"{name} is not supported on this route; /v1/chat/completions has it")
    known = {*type(request).model_fields, *hints, *hosted, *_ONLY_FOR_CHATS}
    return {name: value for name, value in given.items() if name not in known and value is not None}
