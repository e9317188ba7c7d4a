"""This module resolves JSON schemas into plain alternatives.

Grammars and the parser of tool calls read no other form.

`$ref`, `allOf`, `anyOf`, `oneOf`, lists of types, `enum` and `const` end here. Resolving is lazy, so a schema
may refer to itself.
"""

import json
import math
import operator
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations
from typing import Any
from urllib.parse import unquote

import regex

from pipe.errors import InputError
from pipe.units import format_size

Json = dict[str, Any]

MAX_SCHEMA_BYTES = 256 << 10
MAX_SCHEMA_ENTRIES = 8192  # objects and their keys
MAX_SCHEMA_KEYS = 1024  # in one object, or required of one
MAX_STEPS = 100_000  # unions within unions multiply
MAX_LENIENT_LENGTH = 1024  # each character that a string may have costs states of the lexer, and a new mask

_PATTERN_SECONDS = 0.02
_TYPES = ("null", "boolean", "number", "string", "array", "object")
_WORD = r"[\p{L}\p{N}_]"
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NUMBER = (int, float)
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
# For each type, the keywords that narrow it, and what their values must be.
_KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "number": {"multipleOf": _NUMBER, **dict.fromkeys(_BOUNDS, _NUMBER)},
    "string": {"minLength": (int,), "maxLength": (int,), "pattern": (str,), "format": (str,)},
    "array": {"minItems": (int,), "maxItems": (int,), "prefixItems": (list,), "items": (dict, bool)},
    "object": {
        "minProperties": (int,),
        "maxProperties": (int,),
        "required": (list,),
        "properties": (dict,),
        "patternProperties": (dict,),
        "additionalProperties": (dict, bool),
    },
}
# What no grammar here enforces, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
}


class Unenforceable(InputError):
    """A grammar cannot enforce this schema. The message says why."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the schema cannot be enforced: {cause}")


class Schema:
    """A schema is the values that fit all of its parts. `resolve` makes one."""

    def __init__(self, document: "_Document", parts: tuple[Any, ...]) -> None:
        self._document, self._parts = document, parts

    @property
    def alternatives(self) -> list["Alternative"]:
        """Returns the alternatives, of which a value must fit one."""
        return list(self._choices)

    @property
    def objects(self) -> list["Alternative"]:
        """Returns the alternatives that are objects, each stated by its keys."""
        objects = [each for each in self._choices if each.type == "object" and not each.is_empty]
        return [
            one for each in objects for one in ([each] if each.values is None else map(exactly, each.values))
        ]

    def accepts(self, value: Any) -> bool:
        return any(alternative.accepts(value) for alternative in self._choices)

    def check_one_of(self) -> None:
        """Checks that the branches of `oneOf` exclude each other.

        A grammar can enforce `oneOf` only where no value fits two of its branches.
        """
        if not self._document.strict:
            return
        branches = [(each, taken) for each, ways in self._choices.items() for taken in ways if taken]
        for (first, one), (second, other) in combinations(branches, 2):
            self._document.step()
            if any(other.get(union, at) != at for union, at in one.items()) and first.may_overlap(second):
                raise Unenforceable("a value may fit several branches of its oneOf")

    @property
    def strict(self) -> bool:
        return self._document.strict

    @property
    def is_false(self) -> bool:
        return any(part is False for part in self._parts)

    @property
    def has_skipped(self) -> bool:
        """Says whether anything has been left out so far, in this schema or in another of its document."""
        return self._document.has_skipped

    @property
    def omissible(self) -> set[str]:
        """Returns the keys for which a null means that they are left out.

        Models write that for optional ones.
        """
        if self.strict or len(objects := self.objects) != 1 or objects[0].least:
            return set()
        optional = set(objects[0].keys) - set(objects[0].required)
        return {key for key in optional if not objects[0].under(key).accepts(None)}

    def skip(self, cause: str) -> None:
        self._document.skip(cause)

    @cached_property
    def _choices(self) -> dict["Alternative", list[dict[int, int]]]:
        """Returns each alternative, with the branches of `oneOf` that lead to it."""
        choices: dict[Alternative, list[dict[int, int]]] = {}
        for parts, taken in self._document.flatten(self._parts):
            for alternative in self._document.alternatives(parts):
                choices.setdefault(alternative, []).append(taken)
        return choices


class Alternative:
    """An alternative is one type, with the keywords that narrow it.

    `values` lists all that fit, where the schema does.
    """

    def __init__(self, document: "_Document", kind: str, parts: list[Json], values: list[Any] | None) -> None:
        self.type, self.parts = kind, parts
        self._document, self._listed = document, values
        size = _SIZES.get(kind, "")
        self.least: int = max(self.all(f"min{size}"), default=0)  # characters, items or keys
        self.most: int | None = min(self.all(f"max{size}"), default=None)
        self.required = list(dict.fromkeys(str(key) for keys in self.all("required") for key in keys))
        listed = (key for keys in self.all("properties") for key in keys)
        self.keys = list(dict.fromkeys([*listed, *self.required]))
        self.key_patterns = list(dict.fromkeys(key for keys in self.all("patternProperties") for key in keys))

    @cached_property
    def values(self) -> list[Any] | None:
        return None if self._listed is None else [value for value in self._listed if self._fits(value)]

    @property
    def is_empty(self) -> bool:
        """Says whether its bounds contradict each other."""
        low = max([*self.all("minimum"), *self.all("exclusiveMinimum")], default=-math.inf)
        high = min([*self.all("maximum"), *self.all("exclusiveMaximum")], default=math.inf)
        return low > high or (self.most is not None and self.least > self.most) or self.values == []

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def under(self, key: str) -> Schema:
        """Returns the schema of an object's value."""
        return self._under(key, [pattern for pattern in self.key_patterns if _search(pattern, key)])

    def under_unlisted(self, pattern: str | None = None) -> Schema:
        """Returns the schema under a key outside `keys` that matches this one of `key_patterns`, or none."""
        return self._under(None, [] if pattern is None else [pattern])

    def item(self, index: int) -> Schema:
        return self._document.schema(
            first[index] if index < len(first := part.get("prefixItems", ())) else part.get("items", True)
            for part in self.parts
        )

    def accepts(self, value: Any) -> bool:
        """Says whether a value fits. Formats and multiples are not looked at."""
        if self._listed is not None and not _among(value, self._listed):
            return False
        return self._fits(value)

    def may_overlap(self, other: "Alternative", depth: int = 2) -> bool:
        """Says whether a value may fit both. It is False only where it is plain that no value fits both."""
        self._document.step()
        for one, another in (self, other), (other, self):
            if one.values is not None:
                return any(map(another.accepts, one.values))
        if self.type != other.type:
            return {self.type, other.type} == {"integer", "number"}
        return not depth or all(
            any(
                ours.may_overlap(theirs, depth - 1)
                for ours in self.under(key).alternatives
                for theirs in other.under(key).alternatives
            )
            for key in (*self.required, *other.required)
        )

    def _fits(self, value: Any) -> bool:
        if self.type not in _types_of(value):
            return False
        if self.type in _SIZES and not self.least <= len(value) <= (
            math.inf if self.most is None else self.most
        ):
            return False
        if self.type == "string":
            return all(_search(pattern, value) for pattern in self.all("pattern"))
        if self.type == "array":
            return all(self.item(index).accepts(item) for index, item in enumerate(value))
        if self.type == "object":
            complete = all(key in value for key in self.required)
            return complete and all(self.under(key).accepts(inner) for key, inner in value.items())
        return all(holds(value, bound) for name, holds in _BOUNDS.items() for bound in self.all(name))

    def _under(self, key: str | None, patterns: list[str]) -> Schema:
        found = []
        for part in self.parts:
            own = [
                inner for pattern, inner in part.get("patternProperties", {}).items() if pattern in patterns
            ]
            if key in part.get("properties", {}):
                own.append(part["properties"][key])
            found += own or [part.get("additionalProperties", True)]
        return self._document.schema(found)


class _Document:
    """A document is one whole schema.

    Equal parts resolve to the same object, which is what ends a recursion.
    """

    def __init__(self, root: Any, strict: bool) -> None:
        self.strict, self._root, self._steps = strict, root, 0
        self.has_skipped = False
        self._schemas: dict[frozenset[int], Schema] = {}
        self._alternatives: dict[tuple[str, frozenset[int]], Alternative] = {}

    def skip(self, cause: str) -> None:
        """Lets something go unenforced, unless the schema is strict."""
        if self.strict:
            raise Unenforceable(cause)
        self.has_skipped = True

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > MAX_STEPS:
            raise Unenforceable(f"resolving it takes more steps than the limit of {MAX_STEPS:,}")

    def schema(self, parts: Iterable[Any]) -> Schema:
        kept = {id(part): part for part in parts if part is not True and part != {}}
        return self._schemas.setdefault(frozenset(kept), Schema(self, tuple(kept.values())))

    def flatten(self, parts: tuple[Any, ...]) -> Iterator[tuple[list[Json], dict[int, int]]]:
        """Yields each way through the unions: the parts that apply, and the branches of `oneOf` taken."""
        ways: list[tuple[list[Any], dict[int, Json], dict[int, int]]] = [([*reversed(parts)], {}, {})]
        while ways:
            pending, seen, taken = ways.pop()
            while pending:
                self.step()
                part = pending.pop()
                if isinstance(part, tuple):
                    keyword, branches = part
                    self.step(len(branches) * (len(pending) + len(seen)) // 8)
                    for index in reversed(range(len(branches))):
                        choice = {id(branches): index} if keyword == "oneOf" else {}
                        ways.append(([*pending, branches[index]], dict(seen), taken | choice))
                if part is False or isinstance(part, tuple):
                    break
                if isinstance(part, dict) and id(part) not in seen:
                    seen[id(part)] = part
                    pending += reversed(self._nested(part))
                elif not isinstance(part, dict | bool):
                    self.skip(f"{json.dumps(part)[:40]} is not a schema")
            else:
                yield list(seen.values()), taken

    def alternatives(self, parts: list[Json]) -> Iterator[Alternative]:
        kinds, values = list(_TYPES), None
        for part in parts:
            if named := self._named_types(part):
                is_whole = "integer" in named and "number" not in named
                named |= {"integer"} if "number" in named else set()
                kinds = ["integer" if is_whole and kind == "number" else kind for kind in kinds]
                kinds = [kind for kind in kinds if kind in named]
            for listed in self._listed_values(part):
                self.step(len(listed) * len(values or ()))
                values = listed if values is None else [value for value in listed if _among(value, values)]
        for kind in kinds:
            self.step(len(parts) + 4)
            own = None if values is None else [value for value in values if kind in _types_of(value)]
            if own != []:
                narrowing = {id(part): keywords for part in parts if (keywords := self._keywords(part, kind))}
                listing = (id(part) for part in parts if "enum" in part or "const" in part)
                yield self._alternatives.setdefault(
                    (kind, frozenset([*narrowing, *listing])),
                    Alternative(self, kind, list(narrowing.values()), own),
                )

    def _nested(self, part: Json) -> list[Any]:
        """Returns the other schemas that apply with a part.

        A union is a pair of its keyword and its branches.
        """
        nested = []
        for keyword, value in part.items():
            if keyword == "$ref":
                nested.append(self._follow(part))
            elif keyword in ("allOf", "anyOf", "oneOf") and not isinstance(value, list):
                self.skip(f"{keyword} is not a list")
            elif keyword == "allOf":
                nested += value
            elif keyword in ("anyOf", "oneOf"):
                nested.append((keyword, value))
            elif keyword in _UNSUPPORTED and value not in _UNSUPPORTED[keyword]:
                self.skip(f"{keyword} is not supported")
        return nested

    def _follow(self, part: Json) -> Any:
        reference = str(part["$ref"])
        name, _, fragment = reference.partition("#")
        target = self._named.get(name) if name else self._root
        if fragment and not fragment.startswith("/"):
            target = self._named.get(f"#{fragment}")
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(_unescaped(step)) if isinstance(target, dict) else None
        if target is None or target is part:
            self.skip(f"the $ref {reference[:80]!r} leads to no other part of it")
            return True
        return target

    @cached_property
    def _named(self) -> dict[str, Json]:
        return {
            prefix + node[keyword]: node
            for node in _objects_in(self._root)
            for keyword, prefix in (("$id", ""), ("$anchor", "#"))
            if isinstance(node.get(keyword), str)
        }

    def _named_types(self, part: Json) -> set[str]:
        given = part.get("type", [])
        named = set(map(str, given if isinstance(given, list) else [given]))
        if unknown := named - {*_TYPES, "integer"}:
            self.skip(f"there is no type {min(unknown)[:40]!r}")
            return set()
        return named | {"null"} if named and part.get("nullable") is True and not self.strict else named

    def _listed_values(self, part: Json) -> Iterator[list[Any]]:
        if "const" in part:
            yield [part["const"]]
        if isinstance(part.get("enum"), list) and part["enum"]:
            yield [*part["enum"], None] if part.get("nullable") is True and not self.strict else part["enum"]
        elif "enum" in part:
            self.skip("an enum lists no values")

    def _keywords(self, part: Json, kind: str) -> Json:
        """Returns the keywords that narrow a type, as today's draft spells them."""
        part = dict(part)
        if isinstance(part.get("items"), list):
            part |= {"prefixItems": part["items"], "items": part.get("additionalItems", True)}
        for bound in ("minimum", "maximum"):
            if (
                isinstance(part.get(name := f"exclusive{bound.title()}"), bool)
                and part.pop(name)
                and bound in part
            ):
                part[name] = part.pop(bound)
        known = _KEYWORDS.get("number" if kind == "integer" else kind, {})
        kept = {}
        for name in known.keys() & part.keys():
            value = part[name]
            if known[name] == (int,) and "integer" in _types_of(value):
                value = max(int(value), 0)
            if type(value) in known[name]:
                kept[name] = value
            elif value is not None:
                self.skip(f"{name} cannot be {json.dumps(value)[:40]}")
        if kept.get("format") not in _FORMATS or not self.strict:  # by default, a format is only a hint
            kept.pop("format", None)
        if not self.strict and kept.get("maxLength", 0) > MAX_LENIENT_LENGTH:
            del kept["maxLength"]
        if not self.strict and "pattern" in kept:  # as Python reads it, lest a name lose its accents
            kept["pattern"] = regex.sub(
                r"\\.", lambda found: _WORD if found[0] == r"\w" else found[0], kept["pattern"]
            )
        return kept


def resolve(schema: Any, *, strict: bool) -> Schema:
    """Returns a JSON schema as a `Schema`.

    What cannot be enforced raises `Unenforceable` when it is reached if `strict`, or else is left out.
    """
    return _Document(schema, strict).schema([schema])


def exactly(value: Any) -> Alternative:
    """Returns a constant array or object, stated by its items, so that a grammar can lay it out freely."""
    if isinstance(value, list):
        shape = {"type": "array", "prefixItems": [{"const": item} for item in value], "items": False}
        return resolve(shape | {"minItems": len(value)}, strict=True).alternatives[0]
    shape = {"type": "object", "properties": {key: {"const": inner} for key, inner in value.items()}}
    return resolve(shape | {"required": [*value], "additionalProperties": False}, strict=True).alternatives[0]


def check_size(schemas: list[Any]) -> None:
    """Refuses, quickly, what would take too long to compile."""
    if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
        raise Unenforceable(f"it is larger than the limit of {format_size(MAX_SCHEMA_BYTES)}")
    entries = 0
    for node in _objects_in(schemas):
        required = len(node["required"]) if isinstance(node.get("required"), list) else 0
        entries += 1 + len(node) + required
        if max(len(node), required) > MAX_SCHEMA_KEYS:
            raise Unenforceable(f"an object in it has more keys than the limit of {MAX_SCHEMA_KEYS:,}")
    if entries > MAX_SCHEMA_ENTRIES:
        raise Unenforceable(f"it holds more objects and keys than the limit of {MAX_SCHEMA_ENTRIES:,}")


def _objects_in(root: Any) -> Iterator[Json]:
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _types_of(value: Any) -> tuple[str, ...]:
    if type(value) in _NUMBER:
        return ("number", "integer") if isinstance(value, int) or value.is_integer() else ("number",)
    return ({bool: "boolean", str: "string", list: "array", dict: "object"}.get(type(value), "null"),)


def _among(value: Any, values: list[Any]) -> bool:
    """Says whether the value is among these as JSON compares them, where true is not 1."""
    return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in values)


def _search(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text, regex.VERSION1, timeout=_PATTERN_SECONDS))
    except (regex.error, TimeoutError):
        return False


def _unescaped(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")
