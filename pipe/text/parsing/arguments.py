"""This module reads a call's arguments in any format's notation, and passes them on as JSON as they come.

What is cut short, or cannot be read, is left open, so that nobody takes a part for the whole.
"""

import ast
import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import regex

from pipe.errors import InputError
from pipe.text.parsing.answer_formats import ToolFormat
from pipe.text.parsing.answer_patterns import BARE_KEY, SPACING, Tags, any_of, tags_of
from pipe.text.parsing.reader import Reader, Reading, Sink
from pipe.text.parsing.schemas import Alternative, Schema, resolve
from pipe.text.parsing.tools import to_json

_MAX_PYTHON_CHARACTERS = 1 << 16
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_CLOSER = regex.compile(r"\s*+,?\s*+[]}]")
_OBJECT = regex.compile(r"\s*+\{")
_MEMBER = regex.compile(
    r'(?P<comma>\s*+, ?)?\s*+(?P<key>"(?:[^"\\]|\\.)*+")\s*+:\s*+'
    r'(?:(?=["\[{])|(?P<plain>[\w.+-]++)(?=[\s,}]))'
)
_COMMA = regex.compile(r"\s*+,")
_NESTED = regex.compile(r"(?=[\[{])")


def read_arguments(reader: Reader, form: ToolFormat, parameters: Any, sink: Sink) -> Reading[None]:
    """Reads one call's arguments into `sink`. `parameters` is the tool's schema."""
    schema = _resolved(parameters)
    with suppress(InputError):
        if keys := schema.omissible:
            sink = _WithoutNulls(keys, sink).push
    if form.quote:
        yield from _read_quoted(reader, form.quote, sink)
    elif tags := tags_of(form):
        yield from _read_tagged(reader, tags, schema.objects, sink)
    elif reader.text.startswith("{"):
        yield from reader.json_value(sink)
    else:  # some models write them as OpenAI sends them: in a string
        held: list[str] = []
        yield from reader.json_value(held.append)
        with suppress(ValueError):
            sink(json.loads("".join(held)))


class _WithoutNulls:
    """This passes a JSON object on as it comes, but for some of its keys where they are null."""

    def __init__(self, keys: set[str], sink: Sink) -> None:
        self._keys, self._sink, self._reader = {to_json(key) for key in keys}, sink, Reader()
        self._reading = self._members()

    def push(self, text: str) -> None:
        self._reader.text += text
        next(self._reading, None)

    def _members(self) -> Reading[None]:
        reader, has_any = self._reader, False
        if opening := (yield from reader.take(_OBJECT)):
            self._sink(opening[0])
        while member := (yield from reader.take(_MEMBER)):
            if member["key"] in self._keys and member["plain"] == "null":
                continue
            self._sink(member[0] if has_any else member[0][len(member["comma"] or "") :])
            has_any = True
            if not member["plain"]:
                yield from reader.json_value(self._sink)
        yield from reader.until(any_of(), sink=self._sink)


def is_json_object(text: str) -> bool:
    with suppress(*_UNREADABLE):
        return isinstance(json.loads(text, parse_constant=int), dict)
    return False


def _read_tagged(reader: Reader, tags: Tags, objects: Sequence[Alternative], sink: Sink) -> Reading[None]:
    """Reads tagged arguments.

    Text, which may be a whole file, is passed on as it comes. Other values are read whole.

    So are all of them where the schema is a union, since a later key may decide what an earlier one holds.
    """
    opening, padding = any_of(f"{tags.opening}KEY{tags.middle}"), regex.compile(regex.escape(tags.padding))
    written: list[tuple[str, str, str | None]] = []
    lead, is_union = "{", len(objects) > 1
    while match := (yield from reader.take(opening)):
        yield from reader.take(padding)
        key, declared = match["key"], match.groupdict().get("is_string")
        types = {each.type for one in objects for each in _under(one, key).alternatives}
        if not is_union:
            sink(f"{lead}{to_json(key)}: ")
            lead = ", "
        if not is_union and (declared == "true" if declared else types == {"string"}):
            sink('"')
            if not (yield from _read_value(reader, tags, lambda text: sink(to_json(text)[1:-1]))):
                return
            sink('"')
            continue
        held: list[str] = []
        if (declared == "false" or "string" not in types) and (yield from reader.take(_NESTED)):
            yield from reader.json_value(held.append)  # its strings may hold any tags
        if not (yield from _read_value(reader, tags, held.append)):
            return
        if is_union:
            written.append((key, "".join(held), declared))
        else:
            sink(_typed("".join(held), declared, _under(objects[0], key)))
    sink(_best_reading(written, objects) if is_union else "{}" if lead == "{" else "}")


def _read_value(reader: Reader, tags: Tags, sink: Sink) -> Reading[bool]:
    end = yield from reader.until(*_value_ends(tags), sink=sink)
    if end:
        found = end.groupdict()
        reader.text = (found.get("following") or found.get("unclosed") or "") + reader.text
    return bool(end)


@cache
def _value_ends(tags: Tags) -> tuple[regex.Pattern[str], regex.Pattern[str]]:
    """Returns the patterns that end a value: within the text, and where the text ends."""
    starts = {tag[:count] for tag in tags.following for count in range(len(tag))}
    padded = f"{regex.escape(tags.padded_closing)}|{regex.escape(tags.closing)}"
    last = rf"(?:{padded}){SPACING}(?:{'|'.join(map(regex.escape, starts))})\Z"
    return regex.compile(tags.end_of_value), regex.compile(last)


def _best_reading(written: list[tuple[str, str, str | None]], objects: Sequence[Alternative]) -> str:
    readings = []
    for each in objects:
        pairs = (
            f"{to_json(key)}: {_typed(text, declared, _under(each, key))}" for key, text, declared in written
        )
        readings.append(f"{{{', '.join(pairs)}}}")
    fitting = (text for text, each in zip(readings, objects, strict=True) if _fits(each, text))
    return next(fitting, readings[0])


def _typed(text: str, declared: str | None, schema: Schema) -> str:
    """Returns a tagged value as JSON.

    Without quotes, only the schema tells a string from a number. Where it allows both, the number wins.
    """
    string, other = to_json(text), None if declared == "true" else _other_than_string(text)
    if other is None or declared == "false":
        return other or string
    if _fits(schema, other) and (text == text.strip() or not _fits(schema, string)):
        return other
    return string if any(each.type == "string" for each in schema.alternatives) else other


def _other_than_string(text: str) -> str | None:
    """Returns the text as JSON, if it spells a value that is no string.

    Some models and templates write values as Python does.
    """
    text = text.strip()
    with suppress(*_UNREADABLE):
        # As written, since a number may not fit a float. The int refuses NaN.
        return None if isinstance(json.loads(text, parse_constant=int), str) else text
    if text in ("True", "False", "None") or text.startswith(("[", "{")):
        with suppress(*_UNREADABLE):
            return json.dumps(_python_value(text), ensure_ascii=False, allow_nan=False).encode().decode()
    return None


def _python_value(text: str) -> Any:
    if len(text) > _MAX_PYTHON_CHARACTERS:
        raise ValueError("too long")
    with warnings.catch_warnings(action="ignore"):  # of odd escapes
        return ast.literal_eval(text)


def _resolved(parameters: Any) -> Schema:
    with suppress(InputError):
        if (schema := resolve(parameters, strict=False)).objects:
            return schema
    return resolve(True, strict=False)


def _under(alternative: Alternative, key: str) -> Schema:
    """Returns the schema of a key's value, or of any value where the schema is too large to resolve."""
    with suppress(InputError):
        if (schema := alternative.under(key)).alternatives:
            return schema
    return resolve(True, strict=False)


def _fits(schema: Schema | Alternative, text: str) -> bool:
    with suppress(InputError, *_UNREADABLE):
        return schema.accepts(json.loads(text))
    return False


def _read_quoted(reader: Reader, quote: str, sink: Sink) -> Reading[None]:
    keys, values, closing_quote = _quoted_patterns(quote)
    closers: list[str] = []
    lead = ""
    while True:
        if closers and (yield from reader.take(_CLOSER)):
            sink(closers.pop())
            if not closers:
                return
            lead = ", "
            continue
        yield from reader.take(_COMMA)
        if closers[-1:] == ["}"]:
            if not (key := (yield from reader.skip(keys))):
                return
            lead += f"{key['json'] or to_json(key['key'])}: "
        if not (value := (yield from reader.skip(values))):
            return
        sink(lead + (value["open"] or ""))
        lead = "" if value["open"] else ", "
        if value["open"]:
            closers.append("}" if value["open"] == "{" else "]")
        elif value["quote"]:
            sink('"')
            if not (yield from reader.until(closing_quote, sink=lambda text: sink(to_json(text)[1:-1]))):
                return
            sink('"')
        elif text := value["python"]:
            sink(
                to_json(
                    regex.sub(
                        r"\\(.)", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), text[1:-1]
                    )
                )
            )
        elif word := value["word"]:
            sink(_other_than_string(word) or to_json(word.strip()))
        else:
            yield from reader.json_value(sink)
        if not closers:
            return


@cache
def _quoted_patterns(quote: str) -> tuple[regex.Pattern[str], ...]:
    """Returns the patterns of a key, the start of a value, and the end of a string."""
    mark, ahead = regex.escape(quote), r"(?=\s*+[]},])"
    keys = (
        rf"""{mark}(?P<key>[^<]*+){mark}|'(?P<key>[^']*+)'|(?P<json>"(?:[^"\\]|\\.)*+")|(?P<key>{BARE_KEY})"""
    )
    values = (
        rf"""(?P<quote>{mark})|(?P<open>[\[{{])|(?=")|(?P<python>'(?:[^\\]|\\.)*?'){ahead}"""
        rf"|(?P<word>[^]}},<'][^]}},<]{{0,1023}}+){ahead}"
    )
    return (
        regex.compile(rf"\s*+(?:{keys})\s*+[:=]"),
        regex.compile(rf"(?s)\s*+(?:{values})"),
        regex.compile(mark),
    )
