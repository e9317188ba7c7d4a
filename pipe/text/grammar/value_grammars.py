"""This module writes the grammar of a schema's values: as JSON, in Gemma's notation, or as tagged arguments.

llguidance can compile a schema itself, but only to JSON, and only with its keys in one order.
"""

import json
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pipe.text.grammar.lark import ANYTHING, GAP, Lark, either, expression, fault_in, literal, searching
from pipe.text.grammar.scalar_grammars import KEY_CHARACTER, PLAIN_CHARACTER, json_scalar, unescaped_text
from pipe.text.parsing.answer_patterns import BARE_KEY, TAGGED_KEY, Tags, matches_whole
from pipe.text.parsing.schemas import Alternative, Schema, Unenforceable, exactly, resolve

MAX_DEPTH = 64
MAX_RULES = 4096

_PARAMETER_BITS = 64
_CONSTANTS: dict[str, list[object]] = {"null": [None], "boolean": [True, False]}
_NULL = resolve({"type": "null"}, strict=False)


class _Member(NamedTuple):
    """A member is a key and its value, with all up to the next key or the end of the object."""

    start: str
    more: str
    last: str


class JsonValues:
    """This writes the grammar of a schema's values as JSON.

    Each method returns an expression, or None where no value fits.
    """

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._written: dict[Alternative, str | None] = {}
        self._depth = 0

    def value(self, schema: Schema) -> str | None:
        schema.check_one_of()
        return self._any_of([self._alternative(schema, each) for each in schema.alternatives])

    def arguments(self, schema: Schema, *, forced: bool) -> str | None:
        """Returns the grammar of a tool's arguments.

        A tool takes the parameters that it lists, although JSON Schema would allow any others.

        One that lists none may describe them in words, so it takes any unless the call is `forced`.
        """
        schema.check_one_of()
        choices = []
        for each in schema.objects:
            lists = each.keys if not (forced or schema.strict) else each.all("properties")
            is_open = each.all("additionalProperties") or each.key_patterns or schema.has_skipped or not lists
            choices.append(self._object(schema, each, closed=not is_open, nulls=schema.omissible))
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
        return json_scalar(self._lark, schema, alternative)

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

    def _object(
        self, schema: Schema, alternative: Alternative, *, closed: bool = False, nulls: Collection[str] = ()
    ) -> str | None:
        members = self._members(schema, alternative, closed, nulls)
        return self._any_of(
            [members and f'"{{" {GAP} {members}', f'"{{" {GAP} "}}"' * alternative.accepts({})]
        )

    def _under(self, schema: Schema, alternative: Alternative, key: str) -> Schema:
        return alternative.under(key)

    def _key(self, key: str) -> str | None:
        return self._lark.lexeme(either(map(literal, JsonValues._spellings(self, key))))

    def _unlisted_key(self, listed: list[str], condition: str) -> str:
        """Returns the grammar of a key that is not `listed`. `condition` narrows the key's text further."""
        characters = PLAIN_CHARACTER if condition else KEY_CHARACTER
        taken = "".join(f" & ~{literal(json.dumps(key, ensure_ascii=False)[1:-1])}" for key in listed)
        return self._lark.lexeme(f'"\\"" (/{characters}*/{taken}{condition}) "\\""')

    def _member(self, key: str, schema: Schema) -> list[_Member]:
        value = self.value(schema)
        return [_Member(f'{key} {GAP} ":" {GAP} {value}', f'{GAP} "," {GAP}', f'{GAP} "}}"')] if value else []

    def _null_member(self, key: str, schema: Schema) -> list[_Member]:
        return self._member(key, _NULL)

    def _members(
        self, schema: Schema, alternative: Alternative, closed: bool, nulls: Collection[str]
    ) -> str | None:
        """Returns the grammar of one or more members in any order, and then the end.

        The keys in `nulls` may also be null.
        """
        listed = {}
        for key in alternative.keys:
            if not (written := self._key(key)):
                continue
            under = self._under(schema, alternative, key)
            members = self._member(written, under)
            if not (members or schema.strict or under.is_false):  # it contradicts itself, by mistake
                members = self._member(written, resolve(True, strict=False))
            elif members and key in nulls:
                members += self._null_member(written, under)
            if members:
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
    """This writes values in Gemma's notation.

    Keys may be bare, and a string may stand unescaped between two special tokens.
    """

    def __init__(self, lark: Lark, quote: str) -> None:
        super().__init__(lark)
        self._quote = quote

    def _spellings(self, value: object) -> list[str]:
        if isinstance(value, str) and self._quote not in value:
            return [self._quote + value + self._quote, *super()._spellings(value)]
        return [*super()._spellings(value), *["None"] * (value is None)]

    def _scalar(self, schema: Schema, alternative: Alternative) -> str:
        as_json = super()._scalar(schema, alternative)
        if alternative.type != "string" or "ipv6" in alternative.all("format"):
            return as_json
        quote = literal(self._quote)
        text = unescaped_text(self._lark, schema, alternative, self._lark.without(quote))
        return self._lark.rule([self._lark.lexeme(f"{quote} {text} {quote}"), as_json])

    def _key(self, key: str) -> str | None:
        return self._lark.lexeme(
            either(map(literal, self._spellings(key) + [key] * matches_whole(BARE_KEY, key)))
        )

    def _unlisted_key(self, listed: list[str], condition: str) -> str:
        bare = self._lark.lexeme(_other_key(BARE_KEY, listed, condition))
        quote = literal(self._quote)
        quoted = self._lark.lexeme(f"{quote} ({_other_key(TAGGED_KEY, listed, condition)}) {quote}")
        return self._lark.rule([bare, quoted, super()._unlisted_key(listed, condition)])


class _TaggedConstants(JsonValues):
    def _spellings(self, value: object) -> list[str]:
        """Returns the spellings of a constant, which Qwen's templates write as Python does."""
        return [*super()._spellings(value), *[str(value)] * (value is None or isinstance(value, bool))]


class TaggedArguments(JsonValues):
    """This writes the grammar of tagged arguments.

    Each argument stands in tags of its own: a string as it is, and anything else as JSON.

    The expressions include what ends the call, since only that shows where the last string ends.
    """

    def __init__(self, lark: Lark, tags: Tags) -> None:
        super().__init__(lark)
        self._tags, self._json, self._outermost = tags, JsonValues(lark), _TaggedConstants(lark)

    def _under(self, schema: Schema, alternative: Alternative, key: str) -> Schema:
        """Returns the schema of a key's value.

        Where branches of a union share a key, one's string hides the other's JSON from the lexer.

        The value is then left free. In a strict tool, the key that picks the branch has to come before it.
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

    def _object(
        self, schema: Schema, alternative: Alternative, *, closed: bool = False, nulls: Collection[str] = ()
    ) -> str | None:
        members, tags = self._members(schema, alternative, closed, nulls), self._tags
        opening, end = (self._lark.lexeme(f"{GAP} {literal(text)}") for text in (tags.opening, tags.end))
        return self._any_of([members and f"{opening} {members}", end * alternative.accepts({})])

    def _key(self, key: str) -> str | None:
        return literal(key) if matches_whole(TAGGED_KEY, key) else None

    def _unlisted_key(self, listed: list[str], condition: str) -> str:
        return self._lark.lexeme(_other_key(TAGGED_KEY, listed, condition))

    def _null_member(self, key: str, schema: Schema) -> list[_Member]:
        """Returns the member that sets a key to null, if it needs one.

        Where a string may stand, null is one.
        """
        is_text = not self._tags.names_strings and any(each.type == "string" for each in schema.alternatives)
        return [] if is_text else self._member(key, _NULL)

    def _member(self, key: str, schema: Schema) -> list[_Member]:
        schema.check_one_of()
        lark, tags = self._lark, self._tags
        possible = [each for each in schema.alternatives if not each.is_empty]
        strings = [each for each in possible if each.type == "string"]
        if any(not each.parts and each.values is None for each in strings) and not tags.names_strings:
            return [self._string_member(key, None)]
        texts = [
            either(map(literal, each.values)) if each.values else unescaped_text(lark, schema, each, ANYTHING)
            for each in strings
        ]
        values = [
            (self._outermost if each.type in _CONSTANTS else self._json)._alternative(schema, each)
            for each in possible
            if each.type != "string"
        ]
        if any(each.values is None for each in strings) and not tags.names_strings:
            # The lexer ends no JSON value while a string could go on, so they must be one lexeme.
            if all(lark.is_lexeme(value) for value in values if value):
                return [self._string_member(key, either([*texts, *filter(None, values)]))]
            schema.skip("this model's calls cannot tell a string with bounds from the rest of its union")
            return [self._string_member(key, None)]
        members = [self._string_member(key, either(texts))] if texts else []
        if value := self._any_of(values):
            more, last = map(self._after_json, (tags.opening, tags.end))
            members.append(_Member(f"{key} {literal(tags.after_key(is_string=False))} {value}", more, last))
        return members

    def _string_member(self, key: str, bounds: str | None) -> _Member:
        tags, lark = self._tags, self._lark
        if bounds:  # with the finer rules below, these would take the lexer ten times as long
            ends = (tags.closing, *(f"\n{tag}" for tag in tags.unclosed))
            more = last = lark.lexeme(f"{lark.without(*map(literal, ends))} & {bounds}")
        else:
            # Once a value is plainly closed, only the right tags may follow: others would pass for its text.
            # It is not plainly closed if it has opened a tag of that name itself, as XML may.
            unopened = lark.without(literal(tags.closing.replace("</", "<")[:-1]))
            closed = literal(f"{tags.padded_closing}{tags.between}<")
            early = f'{literal(tags.closing)} "\\n"? "</"'
            more, last = (
                lark.lexeme(
                    f"{lark.without(expression(tags.end_of_value))} & ~({unopened} {sign} {ANYTHING})"
                )
                for sign in (either([closed, early]), closed)
            )
        start = f"{key} {literal(tags.after_key(is_string=True))}"
        return _Member(
            start,
            self._through(more, tags.opening, bool(bounds)),
            self._through(last, tags.end, bool(bounds)),
        )

    def _through(self, text: str, following: str, is_bounded: bool) -> str:
        """Returns the grammar of a string, and all up to the end of the tag that follows it."""
        tags = self._tags
        choices = [f"{text} {literal(tags.padded_closing)} {GAP}"]
        if tags.padded_closing != tags.closing:  # the parser would take a last line end for the padding
            unpadded = f'({text} & ~({ANYTHING} "\\n"))' if is_bounded else text
            choices.append(f"{unpadded} {literal(tags.closing)} {GAP}")
        if following in tags.unclosed:
            choices.append(f'{text} "\\n"')
        return self._lark.lexeme(f"{either(choices)} {literal(following)}")

    def _after_json(self, following: str) -> str:
        """Returns the grammar from the end of a value through the tag that follows it."""
        tags = self._tags
        choices = [f"{literal(closing)} {GAP}" for closing in (tags.padded_closing, tags.closing)]
        if following in tags.unclosed:
            choices.append('"\\n"')
        return self._lark.lexeme(f"{either(choices)} {literal(following)}")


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
    """Returns the grammar of members in any order.

    `least` and `most` count the members that are not required.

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
