"""This reads the values of --override-kv, which replace a model file's metadata key by key."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from pipe.errors import InputError

Scalar = bool | int | float | str
Overrides = tuple[tuple[str, Scalar], ...]  # keys and their values

MAX_CHARACTERS = 1 << 16  # of all overrides together
TYPE_NAMES = {int: "int", float: "float", bool: "bool", str: "str"}

# A row of CSV: an item with a comma stands in quotes, inside which a quote is doubled.
_ITEM = re.compile(r'(?:^|,)(?:"((?:[^"]|"")*+)"(?=,|\Z)|([^,]*))')
_OVERRIDE = re.compile(r"([^=]+)=(int|float|bool|str):(.*)", re.DOTALL)


def parse_overrides(rows: Iterable[str]) -> Overrides:
    """Reads rows of the form KEY=TYPE:VALUE[,...]. As in llama.cpp, a key's first value counts."""
    rows = list(rows)
    if sum(map(len, rows)) > MAX_CHARACTERS:
        raise InputError(f"--override-kv takes at most {MAX_CHARACTERS:,} characters in all")
    values: dict[str, Scalar] = {}
    for item in _items(rows):
        key, value = _parse(item)
        if values.setdefault(key, value) != value:
            logging.getLogger("pipe").warning("--override-kv sets %s twice; the first value counts", key)
    return tuple(values.items())


def _items(rows: Iterable[str]) -> Iterator[str]:
    for row in rows:
        yield from (quoted.replace('""', '"') or plain for quoted, plain in _ITEM.findall(row))


def _parse(item: str) -> tuple[str, Scalar]:
    shown = repr(item[:120])
    if not (parts := _OVERRIDE.fullmatch(item)):
        raise InputError(
            f"--override-kv takes KEY=TYPE:VALUE with the type int, float, bool or str, not {shown}. "
            'An override with a comma stands in quotes: "KEY=str:a,b"'
        )
    if re.search("[\0\ud800-\udfff]", item):
        raise InputError(f"--override-kv {shown} is not valid text")
    key, kind, text = parts[1].strip(), parts[2], parts[3]
    if kind == "str":
        return key, text
    if kind == "bool" and text in ("true", "false"):
        return key, text == "true"
    if kind == "int" and re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", text):
        return key, int(text)
    if kind == "float":
        with suppress(ValueError):
            if math.isfinite(value := float(text)):
                return key, value
    wanted = {"bool": "true or false", "int": "a whole number of up to 18 digits", "float": "a finite number"}
    raise InputError(f"--override-kv {shown}: the value must be {wanted[kind]}")
