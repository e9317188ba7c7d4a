"""This module describes tools, and writes their calls as a model does."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipe.text.parsing.answer_formats import ToolFormat
from pipe.text.parsing.schemas import Json as Json


@dataclass(frozen=True)
class Tool:
    """A tool is a function that the model may call."""

    name: str
    parameters: Json  # a JSON schema
    strict: bool = False

    @classmethod
    def from_openai(cls, tool: Mapping[str, Any]) -> "Tool":
        function = tool["function"]
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        return cls(function["name"], parameters, bool(function.get("strict")))


def write_calls(form: ToolFormat, calls: Sequence[Json]) -> str:
    """Returns the calls as the model would have written them."""
    texts = [
        fill(
            form.calls[0],
            NAME=call["function"]["name"],
            ID=call["id"],
            INDEX=call["id"].rpartition(":")[2] if ":" in call["id"] else str(index),
            ARGUMENTS=_write_arguments(form, call["function"]["arguments"]),
        )
        for index, call in enumerate(calls)
    ]
    separator = "\n" if form.separator is None else form.separator
    return form.openings[0] + separator.join(texts) + form.closing


def split_slots(example: str) -> list[str]:
    """Returns an example's text and slots, in turns."""
    return re.split(r"(NAME|ARGUMENTS|KEY|VALUE|IS_STRING|INDEX|HEADER|\bID\b)", example)


def fill(example: str, **slots: str) -> str:
    return "".join(slots[bit] if index % 2 else bit for index, bit in enumerate(split_slots(example)))


def _write_arguments(form: ToolFormat, arguments: Json) -> str:
    if form.quote:
        return _write_quoted(arguments, form.quote)
    if form.argument is None:
        return to_json(arguments)
    return "".join(
        fill(
            form.argument,
            KEY=key,
            VALUE=value if isinstance(value, str) else to_json(value),
            IS_STRING=to_json(isinstance(value, str)),
        )
        for key, value in arguments.items()
    )


def _write_quoted(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_write_quoted(value[key], quote)}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
