"""This module reads JSON files: those of a Hugging Face checkpoint, and those that users write."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipe.errors import InputError
from pipe.formats.checkpoint import REQUIRED, CheckedKeys
from pipe.formats.io.files import SNIFF_BYTES, decode_text, failed_download, read_small_file

MAX_JSON_BYTES = 128 << 20
MAX_JSON_VALUES = 1 << 24  # a small value takes twenty times its bytes once it is parsed
MAX_COUNT = (1 << 31) - 1

# What the parser stopped at, and the mistake that this shows.
_MISTAKES = (
    (r"//|/\*|#", "a comment, which JSON does not allow"),
    (r",\s*[]}]", "a comma before a closing bracket"),
    (r"['\u2018\u2019\u201c\u201d]", 'quotes other than the straight double ones (")'),
    (r"True|False|None", "Python's spelling of true, false or null"),
)


@dataclass(frozen=True)
class JsonSettings(CheckedKeys):
    """This is a JSON object and the file it came from."""

    path: Path
    metadata: Mapping[str, Any]

    def count(self, key: str, default: int = REQUIRED, limit: int = MAX_COUNT) -> int:
        value = self.integer(key, default)
        if not 1 <= value <= limit:
            raise InputError(f"{self.path}: {key} should be from 1 to {limit:,}, but is {value}")
        return value

    def positive(self, key: str, default: float = REQUIRED) -> float:
        """Returns a number above zero that float32 can hold."""
        value = self.real(key, default)
        if not 1e-37 < value < 1e38:
            raise InputError(f"{self.path}: {key} should be above zero and fit float32, but is {value}")
        return value

    def items(self, key: str) -> list[Any]:
        found: list[Any] = self._checked(key, [], (list,), "a list")
        return found

    def section(self, key: str) -> "JsonSettings":
        """Returns a nested object; a missing one is empty."""
        return _settings(self.path, self._checked(key, {}, (dict,), "an object"))


def read_settings(path: Path, optional: bool = False) -> JsonSettings:
    """Reads a JSON object. A null counts as a missing key, and 8192.0 as an integer."""
    if optional and not (path.exists() or path.is_symlink()):
        return JsonSettings(path, {})
    return _settings(path, read_json(path))


def parse_settings(path: Path, content: bytes) -> JsonSettings:
    return _settings(path, parse_json(path, content))


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, read_small_file(path, MAX_JSON_BYTES), downloaded=True)


def parse_json(path: Path, content: bytes, downloaded: bool = False) -> dict[str, Any]:
    """Returns the object in a file that the user has made, or else has `downloaded`."""
    if (values := sum(map(content.count, (b",", b"[", b"{")))) > MAX_JSON_VALUES:
        raise InputError(f"{path}: too large: about {values:,} values, and the limit is {MAX_JSON_VALUES:,}")
    if (content or downloaded) and (mistake := failed_download(content[:SNIFF_BYTES])):
        raise InputError(f"{path}: not valid JSON: {mistake}")
    return parse_json_text(path, decode_text(path, content))


def parse_json_text(source: str | Path, text: str, example: str | None = None) -> dict[str, Any]:
    """Returns the object in the text of a file or a flag. An error names the `source` and the mistake."""
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise InputError(f"{source}: not valid JSON: nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{source}: not valid JSON: {_cause(error)}") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{source}: should hold a JSON object" + (f", such as {example}" if example else ""))
    return parsed


def _cause(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    text, at = error.doc, error.pos
    if not text.strip():
        return "it is empty"
    if re.search(r"^[ \t]*(```|~~~)", text, re.MULTILINE):
        return "it is inside a Markdown fence (```); keep only what is between the fences"
    if text[at : at + 1] in ("]", "}") and (before := text[:at].rstrip()).endswith(","):
        at = len(before) - 1  # where Python 3.13 stops
    for pattern, mistake in _MISTAKES:
        if re.compile(pattern).match(text, at):
            line = text.count("\n", 0, at) + 1
            return f"line {line} has {mistake}"
    return str(error)


def _settings(path: Path, values: dict[str, Any]) -> JsonSettings:
    whole = {key: int(value) for key, value in values.items() if type(value) is float and value.is_integer()}
    return JsonSettings(path, {key: value for key, value in values.items() if value is not None} | whole)
