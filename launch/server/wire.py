"""This reads JSON bodies within limits, and writes JSON responses and server-sent events."""

import asyncio
import codecs
import json
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from launch.frontend.budget import containers_in
from launch.server.memory import Share
from pipe.errors import InputError
from pipe.units import format_size

Json = dict[str, Any]

MAX_BODY_BYTES = 4 << 20
MAX_BODY_SECONDS = 30
MAX_JSON_DEPTH = 32
MAX_JSON_ITEMS = 100_000  # strings, keys, lists and objects; each costs microseconds at every later step
_PIECE_BYTES = 16 << 10

# Half of a UTF-16 pair is what JavaScript leaves where it cuts a text within an emoji.
_HIGH, _LOW = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_SURROGATES = re.compile(rb"%b%b|(%b|%b)" % (_HIGH, _LOW, _HIGH, _LOW), re.IGNORECASE)
# Or one that is encoded as if it were a character.
_RAW_HALF = re.compile(
    rb"(?<!\xed[\xa0-\xaf].)\xed[\xb0-\xbf][\x80-\xbf]|\xed[\xa0-\xaf][\x80-\xbf](?!\xed[\xb0-\xbf])"
)


def body_too_large() -> HTTPException:
    # Clients that can shorten a conversation look for the first words.
    return HTTPException(
        413, f"the prompt is too long: the body is larger than the limit of {format_size(MAX_BODY_BYTES)}"
    )


async def read_body(request: Request, share: Share) -> bytes:
    if (held := int(request.headers.get("content-length", 0))) > MAX_BODY_BYTES:
        raise body_too_large()
    share.hold_body(held)
    content = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MAX_BODY_BYTES:
                    raise body_too_large()
                if len(content) > held:  # it comes in chunks, with no length
                    share.hold_body(len(content) - held)
                    held = len(content)
    except TimeoutError:
        raise HTTPException(408, f"the body took longer than {MAX_BODY_SECONDS} s to arrive") from None
    return bytes(content)


def most_items(content: bytes) -> int:
    """Returns quickly no fewer than the strings, keys, lists and objects that `parse_object` would build."""
    quotes = content.count(b'"') - content.count(b'\\"') + content.count(b'\\\\"')
    return min(quotes // 2 + content.count(b"[") + content.count(b"{"), MAX_JSON_ITEMS)


def parse_object(content: bytes) -> Json:
    if _items(content) > MAX_JSON_ITEMS:
        raise InputError(
            f"the body has more strings, keys, lists and objects than the limit of {MAX_JSON_ITEMS:,}"
        )
    try:  # unlike the json module, this parser refuses runaway nesting at once
        unmarked = _without_half_pairs(content.removeprefix(codecs.BOM_UTF8))
        # Its cache would keep pieces of prompts for good.
        parsed = pydantic_core.from_json(unmarked, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError("the body must be a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_JSON_DEPTH):
        if not (level := containers_in(level)):
            return parsed
    raise InputError(f"the body is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def count_written_values(content: bytes) -> int:
    """Counts the values in JSON that is not parsed yet. An empty list or object counts twice."""
    return sum(map(_outside_strings(content)[0].count, b",[{"))


def _without_half_pairs(content: bytes) -> bytes:
    """Replaces each lone surrogate with U+FFFD.

    Otherwise one bad character in a conversation would refuse all its later turns.
    """
    mended = bytearray(content)
    for found in _SURROGATES.finditer(content.replace(b"\\\\", b"  ")):  # a second backslash starts no escape
        if found[1]:
            mended[found.start() : found.end()] = rb"\ufffd"
    return _RAW_HALF.sub("\ufffd".encode(), mended) if b"\xed" in mended else bytes(mended)


def _items(content: bytes) -> int:
    outside, strings = _outside_strings(content)
    return strings + outside.count(b"[") + outside.count(b"{")


def _outside_strings(content: bytes) -> tuple[bytes, int]:
    """Returns the JSON without its strings, and their number.

    They are counted without building them, and no further than the limit needs.
    """
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_JSON_ITEMS + 1)
    return b"".join(pieces[::2]), len(pieces) // 2


def json_response(payload: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, since a file's name in a message need not be valid Unicode.
    return Response(json.dumps(payload), status, headers, "application/json")


async def send_whole(response: Response, send: Send) -> None:
    """Sends a response in pieces, so that it counts against the request for as long as it takes memory."""
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    body = memoryview(response.body)
    for start in range(0, len(body), _PIECE_BYTES):
        is_last = start + _PIECE_BYTES >= len(body)
        piece = bytes(body[start : start + _PIECE_BYTES])
        await send({"type": "http.response.body", "body": piece, "more_body": not is_last})


def event(payload: Json, name: str = "") -> str:
    # As ASCII, since some clients split lines at U+2028 and its kind.
    data = f"data: {json.dumps(payload)}\n\n"
    return f"event: {name}\n{data}" if name else data
