"""These routes need no pipeline: they tell what the server is, and turn text into tokens and back."""

from typing import Annotated

from pydantic import Field

from launch.server.bodies import Strict
from launch.server.chat_body import ChatBody
from launch.server.replies import generation_settings
from launch.server.service import Service
from launch.server.wire import Json
from pipe.errors import InputError
from pipe.units import format_size

MAX_TEXT_BYTES = 1 << 20  # not tokens, which would take encoding to count
MAX_TOKENS = 1 << 18


class _Text(Strict):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Tokens(Strict):
    tokens: Annotated[list[int], Field(max_length=MAX_TOKENS, fail_fast=True)]


def tokenize(service: Service, given: Json) -> Json:
    body, tokenizer = _Text.parse(given), service.model.tokenizer
    if len(body.content.encode()) > MAX_TEXT_BYTES:
        raise InputError(f"content is longer than the limit of {format_size(MAX_TEXT_BYTES)}")
    tokens = tokenizer.encode(body.content, add_bos=body.add_special, parse_special=body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    described = {
        token: {"id": token, "piece": _piece(tokenizer.piece(token, special=True))} for token in set(tokens)
    }
    return {"tokens": [described[token] for token in tokens]}


def detokenize(service: Service, given: Json) -> Json:
    return {"content": service.model.tokenizer.decode(_Tokens.parse(given).tokens, special=True)}


def apply_template(service: Service, given: Json) -> Json:
    body = ChatBody.parse(given)
    service.unknown_fields.note(body.unknown_fields)
    return {"prompt": body.prompt_text(service.model, service.defaults)}


def model_card(service: Service) -> Json:
    plan = service.model.plan
    meta = {"n_ctx": plan.context, "n_vocab": plan.vocab_size}
    return {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "pipe",
        "meta": meta,
    }


def properties(service: Service) -> Json:
    model = service.model
    settings = generation_settings(model.completion([0], service.defaults).request)
    ends = {"bos_token": model.tokenizer.bos, "eos_token": model.tokenizer.eos}
    return {
        "default_generation_settings": {"n_ctx": model.plan.context, "params": settings},
        "total_slots": model.plan.parallel,
        "model_alias": service.name,
        "model_path": service.name,  # clients learn no path
        "chat_template": model.template.source,
        "tool_format": model.template.tool_format.name,
        "modalities": {"vision": False, "audio": False},
        **{name: "" if token is None else service.spell([token]) for name, token in ends.items()},
    }


def _piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
