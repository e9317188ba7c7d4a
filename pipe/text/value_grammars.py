"""The grammar of the values that fit a schema: in JSON, in Gemma's notation, or as tagged arguments.

llguidance can compile a schema itself, but only to JSON, and only with its keys in one order. It is left the
numbers and strings that have bounds.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

from pipe.text.answer_patterns import BARE_KEY, TAGGED_KEY, Tags, matches_whole
from pipe.text.lark import GAP, Lark, either, expression, fault_in, literal, searching
from pipe.text.schemas import Alternative, Schema, Unenforceable, exactly, resolve

MAX_DEPTH = 64
MAX_RULES = 4096

_PARAMETER_BITS = 64
_PLAIN_CHARACTER = r'[^"\\\x00-\x1f]'
_KEY_CHARACTER = rf'(?:{_PLAIN_CHARACTER}|\\["\\bfnrt])'  # one spelling each, so none hides a listed key
_ESCAPE = r"\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
_PLAIN = {
    "string": rf'/"(?:{_KEY_CHARACTER}|\\\/|{_ESCAPE})*"/',
    "integer": "/-?(?:0|[1-9][0-9]{0,399})/",
    "number": r"/-?(?:0|[1-9][0-9]{0,399})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?/",
}
_CONSTANTS: dict[str, list[object]] = {"null": [None], "boolean": [True, False]}


class _Member(NamedTuple):
    """A key and its value, and the rest of them up to the next key, or else up to the end of the object."""

    start: str
    more: str
    last: str


class JsonValues:
    """Each method returns an expression, or None where no value fits."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._written: dict[Alternative, str | None] = {}
        self._depth = 0

    def value(self, schema: Schema) -> str | None:
        schema.check_one_of()
        return self._any_of([self._alternative(schema, each) for each in schema.alternatives])

    def arguments(self, schema: Schema) -> str | None:
        """A tool takes the parameters that it lists, although JSON Schema would allow any others."""
        schema.check_one_of()
        choices = []
        for each in schema.objects:
            is_open = each.all("additionalProperties") or each.key_patterns or not each.all("properties")
            choices.append(self._object(schema, each, closed=not is_open))
        return self._any_of(choices)

    def _any_of(self, choices: list[str | None]) -> str | None:
        possible = list(dict.fromkeys(filter(None, choices)))
        return self._lark.rule(possible) if len(possible) > 1 else possible[0] if possible else None

    def _alternative(self, schema: Schema, alternative: Alternative) -> str | None:
        if alternative.is_empty:
            return None
        values = _CONSTANTS.get(alternative.type) if alternative.values is None else alternative.values
        if alternative.type not in ("array", "object"):
            return self._scalar(schema, alternative) if values is None else self._constants(values)
        if values is not None:
            return self._any_of([self._alternative(schema, exactly(value)) for value in values])
        if alternative not in self._written:
            if self._depth >= MAX_DEPTH:
                raise Unenforceable(f"it is nested deeper than the limit of {MAX_DEPTH}")
            if len(self._written) >= MAX_RULES:
                raise Unenforceable(f"it has more arrays and objects than the limit of {MAX_RULES:,}")
            name = self._written[alternative] = self._lark.reserve()
            self._depth += 1
            body = (
                self._array(alternative) if alternative.type == "array" else self._object(schema, alternative)
            )
            self._depth -= 1
            if body:
                self._lark.define(name, [body])
            else:
                self._written[alternative] = None
        return self._written[alternative]

    def _constants(self, values: list[object]) -> str:
        return self._lark.lexeme(either(literal(text) for value in values for text in self._spellings(value)))

    def _spellings(self, value: object) -> list[str]:
        return [json.dumps(value, ensure_ascii=False), json.dumps(value)]

    def _scalar(self, schema: Schema, alternative: Alternative) -> str:
        def bounded(keywords: list[dict[str, object]]) -> str:
            options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
            return "%json " + json.dumps({"type": alternative.type, "allOf": keywords, "x-guidance": options})

        kept: list[dict[str, object]] = []
        for part in alternative.parts:
            for name in sorted(part):
                if fault := fault_in(bounded([*kept, {name: part[name]}])):
                    schema.skip(f"{name} {json.dumps(part[name])[:80]}: {fault}")
                else:
                    kept.append({name: part[name]})
        return self._lark.rule([bounded(kept)]) if kept else self._lark.lexeme(_PLAIN[alternative.type])

    def _text(self, schema: Schema, alternative: Alternative, *banned: str) -> str:
        """A string without escapes, which holds none of `banned`."""
        bounds = [self._lark.without(*banned)]
        if alternative.least or alternative.most is not None:
            most = "" if alternative.most is None else alternative.most
            bounds.append(f"/(?s:.{{{alternative.least},{most}}})/")
        for pattern in alternative.all("pattern"):
            if fault := fault_in(searching(pattern)):
                schema.skip(f"pattern {json.dumps(pattern)[:80]}: {fault}")
            else:
                bounds.append(searching(pattern))
        return self._lark.lexeme(" & ".join(bounds))

    def _array(self, alternative: Alternative) -> str | None:
        least, most = alternative.least, alternative.most
        listed = max([1, *map(len, alternative.all("prefixItems"))])
        items = []
        for index in range(listed + 1 if most is None else min(listed + 1, most)):
            if not (item := self.value(alternative.item(index))):
                most = index
                break
            items.append(f'{GAP} "," {GAP} {item}' if index else f"{GAP} {item}")
        if most is not None and most < least:
            return None
        rest = ""
        if len(items) > listed:
            rest = f"({items.pop()}){{{max(least - listed, 0)},{'' if most is None else most - listed}}}"
        for index in reversed(range(len(items))):
            rest = self._lark.rule([f"{items[index]} {rest}"]) + "?" * (index >= least)
        return f'"[" {rest} {GAP} "]"'

    def _object(self, schema: Schema, alternative: Alternative, *, closed: bool = False) -> str | None:
        members = self._members(schema, alternative, closed)
        return self._any_of(
            [members and f'"{{" {GAP} {members}', f'"{{" {GAP} "}}"' * alternative.accepts({})]
        )

    def _under(self, schema: Schema, alternative: Alternative, key: str) -> Schema:
        return alternative.under(key)

    def _key(self, key: str) -> str | None:
        return self._lark.lexeme(either(map(literal, JsonValues._spellings(self, key))))

    def _unlisted_key(self, listed: list[str], condition: str) -> str:
        """`condition` narrows the key's text further."""
        characters = _PLAIN_CHARACTER if condition else _KEY_CHARACTER
        taken = "".join(f" & ~{literal(json.dumps(key, ensure_ascii=False)[1:-1])}" for key in listed)
        return self._lark.lexeme(f'"\\"" (/{characters}*/{taken}{condition}) "\\""')

    def _member(self, key: str, schema: Schema) -> list[_Member]:
        value = self.value(schema)
        return [_Member(f'{key} {GAP} ":" {GAP} {value}', f'{GAP} "," {GAP}', f'{GAP} "}}"')] if value else []

    def _members(self, schema: Schema, alternative: Alternative, closed: bool) -> str | None:
        """One or more, in any order, and then the end."""
        listed = {}
        for key in alternative.keys:
            if (written := self._key(key)) and (
                members := self._member(written, self._under(schema, alternative, key))
            ):
                listed[key] = members
        if not all(key in listed for key in alternative.required):
            return None
        required = [listed.pop(key) for key in alternative.required]
        unlisted = [] if closed else list(self._unlisted_members(schema, alternative))
        least, most = alternative.least - len(required), alternative.most
        most = None if most is None else most - len(required)
        if (most is not None and most < 0) or (not unlisted and least > len(listed)):
            return None
        return _any_order(self._lark, required, list(listed.values()), unlisted, least, most)

    def _unlisted_members(self, schema: Schema, alternative: Alternative) -> Iterator[_Member]:
        patterns = {}
        for pattern in alternative.key_patterns:
            if fault := fault_in(searching(pattern)):
                schema.skip(f"patternProperties {json.dumps(pattern)[:80]}: {fault}")
                yield from self._member(self._unlisted_key(alternative.keys, ""), resolve(True, strict=False))
                return
            patterns[pattern] = searching(pattern)
        for own in (None, *patterns):
            condition = "".join(f" & {'~' * (other != own)}{patterns[other]}" for other in patterns)
            if (under := alternative.under_unlisted(own)).alternatives:
                yield from self._member(self._unlisted_key(alternative.keys, condition), under)


class QuotedValues(JsonValues):
    """Gemma's notation: keys may be bare, and a string may stand unescaped between two special tokens."""

    def __init__(self, lark: Lark, quote: str) -> None:
        super().__init__(lark)
        self._quote = quote

    def _spellings(self, value: object) -> list[str]:
        if isinstance(value, str) and self._quote not in value:
            return [self._quote + value + self._quote, *super()._spellings(value)]
        return [*super()._spellings(value), *["None"] * (value is None)]

    def _scalar(self, schema: Schema, alternative: Alternative) -> str:
        as_json = super()._scalar(schema, alternative)
        if alternative.type != "string" or (schema.strict and alternative.all("format")):
            return as_json
        quote = literal(self._quote)
        quoted = self._lark.lexeme(f"{quote} {self._text(schema, alternative, quote)} {quote}")
        return self._lark.rule([quoted, as_json])

    def _key(self, key: str) -> str | None:
        return self._lark.lexeme(
            either(map(literal, self._spellings(key) + [key] * matches_whole(BARE_KEY, key)))
        )

    def _unlisted_key(self, listed: list[str], condition: str) -> str:
        bare = self._lark.lexeme(_other_key(BARE_KEY, listed, condition))
        return self._lark.rule([bare, super()._unlisted_key(listed, condition)])


class _TaggedConstants(JsonValues):
    def _spellings(self, value: object) -> list[str]:
        """Qwen's templates write these as Python does."""
        return [*super()._spellings(value), *[str(value)] * (value is None or isinstance(value, bool))]


class TaggedArguments(JsonValues):
    """Each argument stands in tags of its own: a string as it is, and anything else as JSON.

    The expressions include what ends the call, since only that shows where the last string ends.
    """

    def __init__(self, lark: Lark, tags: Tags) -> None:
        super().__init__(lark)
        self._tags, self._json, self._outermost = tags, JsonValues(lark), _TaggedConstants(lark)

    def _under(self, schema: Schema, alternative: Alternative, key: str) -> Schema:
        """While a value may be a string of another branch of a union, the lexer never ends it as JSON.

        So it is left free, or else, in a strict tool, the key that decides the branch has to come before it.
        """
        own = alternative.under(key)
        if (
            schema.strict
            or self._tags.names_strings
            or all(each.type == "string" for each in own.alternatives)
        ):
            return own
        others = (
            each for other in schema.objects if key in other.keys for each in other.under(key).alternatives
        )
        rivals = [each for each in others if each.type == "string" and each.values is None]
        return own if all(each in own.alternatives for each in rivals) else resolve(True, strict=False)

    def _object(self, schema: Schema, alternative: Alternative, *, closed: bool = False) -> str | None:
        members, tags = self._members(schema, alternative, closed), self._tags
        opening, end = (self._lark.lexeme(f"{GAP} {literal(text)}") for text in (tags.opening, tags.end))
        return self._any_of([members and f"{opening} {members}", end * alternative.accepts({})])

    def _key(self, key: str) -> str | None:
        return literal(key) if matches_whole(TAGGED_KEY, key) else None

    def _unlisted_key(self, listed: list[str], condition: str) -> str:
        return self._lark.lexeme(_other_key(TAGGED_KEY, listed, condition))

    def _member(self, key: str, schema: Schema) -> list[_Member]:
        schema.check_one_of()
        possible = [each for each in schema.alternatives if not each.is_empty]
        strings = [each for each in possible if each.type == "string"]
        members = [self._string_member(key, schema, each) for each in strings]
        is_any_text = any(not each.parts and each.values is None for each in strings)
        if is_any_text and not self._tags.names_strings:
            return members
        values = [
            (self._outermost if each.type in _CONSTANTS else self._json)._alternative(schema, each)
            for each in possible
            if each.type != "string"
        ]
        if value := self._any_of(values):
            start = f"{key} {literal(self._tags.after_key(is_string=False))} {value}"
            members.append(_Member(start, *map(self._lark.lexeme, self._endings(exact=False))))
        return members

    def _string_member(self, key: str, schema: Schema, alternative: Alternative) -> _Member:
        tags, lark = self._tags, self._lark
        if alternative.all("format") and alternative.values is None:
            schema.skip("format is not supported in the way that this model writes its calls")
        # Once a value is plainly closed, only the right tags may follow: others would pass for its text.
        ends = [expression(tags.end_of_value), literal(tags.padded_closing + tags.between + "<")]
        early_end = f'{literal(tags.closing)} "\\n"? "</"'
        if alternative.values is None:
            texts = [self._text(schema, alternative, *ends, *more) for more in ([early_end], [])]
        else:
            texts = [f"({either(map(literal, alternative.values))} & {lark.without(*ends)})"] * 2
        endings = self._endings(exact=bool(alternative.parts) or alternative.values is not None)
        more, last = (lark.lexeme(f"{text} {ending}") for text, ending in zip(texts, endings, strict=True))
        return _Member(f"{key} {literal(tags.after_key(is_string=True))}", more, last)

    def _endings(self, *, exact: bool) -> list[str]:
        """From a value's end to the next key, and to the end of the call. Unless `exact`, as models stray."""
        tags = self._tags
        closing = (
            literal(tags.padded_closing)
            if exact
            else either(map(literal, (tags.padded_closing, tags.closing)))
        )
        return [
            either(
                [f"{closing} {GAP} {literal(following)}"]
                + [literal(f"\n{following}")] * (not exact and following in tags.unclosed)
            )
            for following in (tags.opening, tags.end)
        ]


def _other_key(pattern: str, listed: list[str], condition: str) -> str:
    return expression(pattern) + "".join(f" & ~{literal(key)}" for key in listed) + condition


def _any_order(
    lark: Lark,
    required: list[list[_Member]],
    optional: list[list[_Member]],
    unlisted: list[_Member],
    least: int,
    most: int | None,
) -> str | None:
    """`least` and `most` count the members that are not required.

    The rule's parameter has a bit for each key that has come. Keys that get no bit come in the schema's order
    if they are required, and may repeat if they are not.
    """
    if most == 0:
        optional, unlisted = [], []
    if not (required or optional or unlisted):
        return None
    if not (required or optional or least > 1 or most):  # a long map is cheaper without the recursion below
        more = lark.rule(f"{member.start} {member.more}" for member in unlisted)
        return f"{more}* {lark.rule(f'{member.start} {member.last}' for member in unlisted)}"
    count_bits = min(max(least, most or 0, 0).bit_length(), _PARAMETER_BITS // 2)
    free = _PARAMETER_BITS - count_bits
    flags = free if len(required) <= free else free - len(required).bit_length()
    count, order = f"[{free}:{_PARAMETER_BITS}]", f"[{flags}:{free}]"
    unlisted = unlisted + [
        member for members in optional[max(flags - len(required), 0) :] for member in members
    ]
    flagged = (required + optional)[:flags]

    has_required = [f"is_ones([0:{min(len(required), flags)}])"] * bool(required)
    has_required += [f"eq({order}, {len(required) - flags})"] * (len(required) > flags)
    below_most = [f"lt({count}, {most})"] if most and most < 1 << count_bits else []
    takes_optional = _all_of([*below_most, *[f"not(is_ones([0:{len(flagged)}]))"] * (not unlisted)])
    has_room = f"or(not({_all_of(has_required)}), {takes_optional})"
    is_complete = _all_of([*has_required, *[f"ge({count}, {least})"] * (least > 0)])

    name = lark.reserve()

    def choice(member: _Member, change: str, conditions: list[str], counts: bool) -> str:
        ends = [f"{member.more} {name}::_ %if {has_room}", f"{member.last} %if {is_complete}"]
        rest = lark.rule(ends, parametric=True)
        if counts and count_bits:
            # llguidance inlines a rule that has one choice, and then loses its change to the parameter.
            steps = [f"{rest}::incr({count}) %if not(is_ones({count}))", f"{rest}::_ %if is_ones({count})"]
            rest = lark.rule(steps, parametric=True)
        return f"{member.start} {rest}::{change} %if {_all_of(conditions + below_most * counts)}"

    choices = [choice(member, "_", [], True) for member in unlisted]
    for bit, members in enumerate(flagged):
        choices += [
            choice(each, f"set_bit({bit})", [f"bit_clear({bit})"], bit >= len(required)) for each in members
        ]
    for place, members in enumerate(required[flags:]):
        choices += [choice(each, f"incr({order})", [f"eq({order}, {place})"], False) for each in members]
    lark.define(f"{name}::_", choices)
    return f"{name}::0"


def _all_of(conditions: list[str]) -> str:
    first, *rest = conditions or ["true"]
    return f"and({first}, {_all_of(rest)})" if rest else first
