"""This module writes the grammar of a whole answer: its reasoning, and then text, JSON or calls.

The grammar sees the same text as the parser, and both follow from the format's examples. Free text is
whatever holds no start of a call, so each call that the parser finds has been through the grammar. The parser
takes more kinds of spacing than the grammar allows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple, TypeVar

import regex

from pipe.errors import InputError
from pipe.text.grammar.lark import ANYTHING, GAP, SPACE, Lark, either, expression, literal
from pipe.text.grammar.value_grammars import JsonValues, QuotedValues, TaggedArguments
from pipe.text.parsing.answer_formats import ReasoningFormat, ToolFormat
from pipe.text.parsing.answer_patterns import SLOTS, SPACING, loosely, starts_with_tag, tags_of, words_of
from pipe.text.parsing.schemas import Json, Unenforceable, check_size, resolve
from pipe.text.parsing.tools import Tool, split_slots

Compiled = TypeVar("Compiled")


@dataclass(frozen=True)
class AllowedCalls:
    """These are the calls that an answer may be. With `required` off, it may also be something else."""

    format: ToolFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool


def compile_answer(
    compile_lark: Callable[[str], Compiled],
    schema: Json | None,
    calls: AllowedCalls | None = None,
    reasoning: ReasoningFormat | None = None,
) -> Compiled:
    """Compiles the grammar of an answer.

    A tool that is not strict takes any arguments where its schema cannot be compiled.
    """
    try:
        return compile_lark(answer_grammar(schema, calls, reasoning))
    except InputError:
        if not calls:
            raise

    def checked(tool: Tool) -> Tool:
        try:
            compile_lark(answer_grammar(None, replace(calls, tools=[tool], required=True)))
        except InputError as error:
            if tool.strict:
                raise InputError(f"strict tool {tool.name}: {error}") from None
            return replace(tool, parameters={})
        return tool

    tools = [checked(tool) for tool in calls.tools]
    while True:
        try:
            return compile_lark(answer_grammar(schema, replace(calls, tools=tools), reasoning))
        except InputError:
            # Together they are too much, so the larger half goes.
            loose = [tool for tool in tools if tool.parameters and not tool.strict]
            if not loose:
                raise
            large = {tool.name for tool in sorted(loose, key=lambda tool: len(str(tool)))[len(loose) // 2 :]}
            tools = [replace(tool, parameters={}) if tool.name in large else tool for tool in tools]


def answer_grammar(
    schema: Json | None, calls: AllowedCalls | None = None, reasoning: ReasoningFormat | None = None
) -> str:
    """Returns the grammar of optional reasoning; then calls, or else JSON, or else any text.

    A call may end the reasoning.
    """
    check_size([schema, *(tool.parameters for tool in (calls.tools if calls else ()))])
    lark = Lark()
    writer = _CallWriter(lark, calls, reasoning) if calls else None
    if writer and calls and schema is None and not calls.required:
        return lark.text(writer.anywhere())
    choices = [writer.at_once()] if writer else []
    if schema is not None and not (calls and calls.required):
        if not (value := JsonValues(lark).value(resolve(schema, strict=True))):
            raise Unenforceable("no value fits it")
        opening = (
            literal(reasoning.answer_opening)
            if reasoning and reasoning.framing and reasoning.answer_opening
            else ""
        )
        choices.append(f"{opening} {value}")
    answer = lark.rule(choices)
    if not reasoning:
        return lark.text(answer)
    ends = [expression(loosely(marker)) for marker in (reasoning.closing, *reasoning.framing)]
    thought = (
        f"{GAP} {literal(reasoning.opening)} {lark.without(*ends, *(writer.triggers if writer else ()))}"
    )
    closed = lark.lexeme(f"{thought} {literal(reasoning.closing)}")
    return lark.text(
        " | ".join([answer, f"{closed} {GAP} {answer}", *([writer.ending(thought)] if writer else [])])
    )


class _Lead(NamedTuple):
    """A lead is the start of an example, which commits the text to a call."""

    example: str
    name: str = ""  # where only a tool's name makes it a call

    @property
    def is_plain(self) -> bool:
        """Says whether it could be prose, and so counts only at the start of a line."""
        return not self.name and not starts_with_tag(self.example)


class _CallWriter:
    """This writes the rules of tool calls.

    A call is cut in two: its lead, and the rest, which depends on the tool.
    """

    def __init__(self, lark: Lark, calls: AllowedCalls, reasoning: ReasoningFormat | None) -> None:
        form = calls.format
        self._lark, self._calls, self._form = lark, calls, form
        tags = tags_of(form)
        self._values = (
            TaggedArguments(lark, tags)
            if tags
            else QuotedValues(lark, form.quote)
            if form.quote
            else JsonValues(lark)
        )
        rests: dict[_Lead, list[str]] = defaultdict(list)
        for tool in calls.tools:
            for lead, rest in self._halves(tool):
                rests[lead].append(rest)
        self._rests = {lead: lark.rule(choices) for lead, choices in rests.items()}
        self._call = lark.rule(f"{self._spelled(*lead)} {rest}" for lead, rest in self._rests.items())
        separator = ";" if form.unmarked else form.separator
        more = (
            f"({self._joined(separator)} {GAP} {self._call})*"
            if calls.parallel and separator is not None
            else ""
        )
        late = f"({self._joined(reasoning.closing)})?" if reasoning and not reasoning.framing else ""
        self._closing = f"{more} {self._joined(form.closing)}"
        self._ending = f"{self._closing} {late} {GAP}"
        self._leads = {
            lead._replace(example=opening + lead.example): rest
            for opening in form.openings
            for lead, rest in self._rests.items()
        }
        self.triggers = [self._trigger(lead, '"\\n"' if lead.is_plain else "") for lead in self._leads]
        if tags or any(lead.is_plain for lead in self._leads):  # the parser finds these heads anywhere
            heads = [
                _Lead(opening + call.partition("ARGUMENTS")[0])
                for opening in form.openings
                for call in form.calls
            ]
            ahead = f"{expression(SPACING)} {either(map(literal, tags.following))}" if tags else ""
            self.triggers.append(f"{self._loose(heads)} {ahead}")

    def at_once(self) -> str:
        openings = self._lark.rule(self._opening(text) if text else '""' for text in self._form.openings)
        return f"{openings} {self._call} {self._ending}"

    def _opening(self, example: str) -> str:
        if not example[0].isspace():
            return f"{self._spelled(example)} {GAP}"
        # As a lexeme of its own, the gap would lose to the one that starts the reasoning.
        return f"{self._lark.lexeme(f'{GAP} {literal(example.strip())}')} {GAP}"

    def ending(self, thought: str) -> str:
        """Returns the rule of calls that end this reasoning."""
        return f"{self._first_call(thought)} {self._ending}"

    def anywhere(self) -> str:
        lark, form = self._lark, self._form
        space = expression(SPACING)
        at_start = (f" & ~({self._trigger(lead, space)} {ANYTHING})" for lead in self._leads if lead.is_plain)
        text = lark.lexeme(lark.without(*self.triggers) + "".join(at_start))
        call = self._first_call(text, space)
        if not self._calls.parallel or (form.openings[0] and not form.closing):
            return f"{text}? | {call} {self._ending}"
        # Without a closing, the next call is found in the text like the first.
        return f"({call} {self._closing if form.closing else ''})* {text}?"

    def _first_call(self, text: str, first: str = "") -> str:
        """Returns the rule of a call after this text. One that is plain starts a line, or follows `first`."""
        by_rest: dict[tuple[str, str], list[_Lead]] = defaultdict(list)
        for lead, rest in self._leads.items():
            before = either(filter(None, [f'{text} "\\n"', first])) if lead.is_plain else text
            by_rest[before, rest].append(lead)
        return self._lark.rule(
            f"{self._lark.lexeme(f'{before} {self._loose(leads)} {self._line_end}')} {rest}"
            for (before, rest), leads in by_rest.items()
        )

    def _trigger(self, lead: _Lead, before: str) -> str:
        """Returns the grammar that commits an answer to a call.

        Models speak of the tags that their prompt describes, so those count only if a name follows.

        The lexer then ends the lead at that character, since free text cannot take it.
        """
        name = f"{self._line_end} /[A-Za-z0-9_]/" if self._line_end else ""
        return f"{before} {self._loose([lead])} {name}"

    @property
    def _line_end(self) -> str:
        """Returns what may stand between a tag and a name that follows it directly."""
        return '"\\n"?' if self._form.argument and not self._form.openings[0] else ""

    def _halves(self, tool: Tool) -> Iterable[tuple[_Lead, str]]:
        schema = resolve(tool.parameters, strict=tool.strict)
        if not (arguments := self._values.arguments(schema, forced=self._calls.required)):
            raise Unenforceable("no object of arguments fits it, as this model writes them")
        arguments = self._lark.rule([arguments])
        middles: dict[tuple[_Lead, str, str | None], list[str]] = defaultdict(list)
        for example in self._form.calls:
            head, has_arguments, after = example.partition("ARGUMENTS")
            if not has_arguments and not schema.accepts({}):
                continue
            if self._form.unmarked:
                lead, name, middle = _Lead(head, tool.name), "", ""
            else:
                lead, name, middle = _cut(self._form, head)
            middles[lead, name, after if has_arguments else None].append(middle)
        for (lead, name, tail), choices in middles.items():
            ends_in_word = name.endswith("NAME")
            middle = self._lark.rule(self._spelled(text, after_word=ends_in_word) or '""' for text in choices)
            if tail is None:
                rest = ""
            elif self._form.argument:
                rest = arguments
            else:
                rest = f"{GAP} {arguments} {self._joined(tail, tool.name)}"
            yield lead, f"{self._spelled(name, tool.name)} {middle} {rest}"

    def _joined(self, example: str, name: str = "") -> str:
        return f"{GAP} {self._spelled(example.lstrip(), name)}" if example.strip() else ""

    def _spelled(self, example: str, name: str = "", *, after_word: bool = False) -> str:
        """Returns an example word by word, with a gap where the example has one, or where JSON may."""
        parts, previous = [], "a" * after_word
        for word in words_of(example):
            text = word.lstrip()
            if text != word and previous[-1:].isalnum() and text[0].isalnum():
                parts.append(SPACE)
            elif text != word or (previous and (previous in "{}," or text in "{},")):
                parts.append(GAP)
            bits = [
                literal(name) if bit == "NAME" else expression(SLOTS[bit]) if index % 2 else literal(bit)
                for index, bit in enumerate(split_slots(text))
                if bit
            ]
            parts.append(self._lark.lexeme(" ".join(bits)))
            previous = text
        return " ".join(parts)

    def _loose(self, leads: list[_Lead]) -> str:
        """Returns the leads with all the spacing that the parser takes."""
        return either(
            expression(loosely(example, SLOTS | {"NAME": regex.escape(name)} if name else SLOTS))
            for example, name in leads
        )


@cache
def _cut(form: ToolFormat, head: str) -> tuple[_Lead, str, str]:
    """Returns the lead, what follows it up to the name, and the rest of a call before its arguments."""

    def before_name(example: str) -> list[str]:
        return list(takewhile(lambda word: "NAME" not in word, words_of(example.partition("ARGUMENTS")[0])))

    # A lead that went on after another would never let the lexer end that one.
    words, named = words_of(head), len(before_name(head)) + 1
    cut = min(len(lead) for lead in map(before_name, form.calls) if lead and words[: len(lead)] == lead)
    return _Lead("".join(words[:cut])), "".join(words[cut:named]), "".join(words[named:])
