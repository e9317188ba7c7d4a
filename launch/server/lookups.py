"""These routes need no pipeline: they tell what the server is, and turn text into tokens and back."""

from typing import Annotated

from pydantic import AliasChoices, Field

from launch.server.api.bodies import Strict
from launch.server.api.chat_body import ChatBody
from launch.server.api.messages import CountedBody
from launch.server.api.replies import generation_settings
from launch.server.service import Service
from launch.server.wire import Json
from pipe.errors import InputError
from pipe.units import format_size

MAX_TEXT_BYTES = 1 << 20  # not tokens, which would take encoding to count
MAX_TOKENS = 1 << 18


class _Text(Strict):
    # The second names are vLLM's, which lm-eval sends.
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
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
    text = service.model.tokenizer.decode(_Tokens.parse(given).tokens, special=True)
    return {"content": text, "prompt": text}


def apply_template(service: Service, given: Json) -> Json:
    body = ChatBody.parse(given)
    service.unknown_fields.note(body.unknown_fields)
    return {"prompt": body.rendered(service.model, service.defaults).text}


def count_tokens(service: Service, given: Json) -> Json:
    body, model = CountedBody.parse(given), service.model
    service.unknown_fields.note(body.unknown_fields)
    most = max(MAX_TOKENS, model.plan.context)
    return {"input_tokens": len(model.template.encode(body.rendered(model, service.defaults), at_most=most))}


def tokenizer_info(service: Service) -> Json:
    """Returns what lm-eval asks of a remote tokenizer."""
    return _ends(service, absent=None) | {
        "pad_token": None,
        "chat_template": service.model.template.source or None,
    }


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
    return {
        "default_generation_settings": {"n_ctx": model.plan.context, "params": settings},
        "total_slots": model.plan.parallel,
        "model_alias": service.name,
        "model_path": service.name,  # clients learn no path
        "chat_template": model.template.source,
        "tool_format": model.template.tool_format.name,
        "modalities": {"vision": False, "audio": False},
        **_ends(service, absent=""),
    }


def _ends(service: Service, absent: str | None) -> Json:
    ends = {"bos_token": service.model.tokenizer.bos, "eos_token": service.model.tokenizer.eos}
    return {name: absent if token is None else service.spell([token]) for name, token in ends.items()}


def _piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
