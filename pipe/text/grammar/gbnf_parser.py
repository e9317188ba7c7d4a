"""This module reads GBNF, llama.cpp's grammar notation, into expression trees."""

from __future__ import annotations

import re
import sys
from collections.abc import Container, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from pipe.errors import InputError

if TYPE_CHECKING:
    from pipe.text.tokenizer.tokenizer import Tokenizer

MAX_CHARACTERS = 32 << 10
MAX_RULES = 1024
# These two are llama.cpp's. It reads a larger upper count as no bound.
MAX_NESTING = 256
MAX_COUNT = 2000

_MAX_DEPTH = 32  # a deeper expression becomes a rule of its own, so that trees can be walked by recursion
_MAX_MERGED_RANGES = 256  # merging copies them
_NAME = re.compile(r"[a-zA-Z0-9_-]+")  # llama.cpp refuses the underscore, which people write anyway
_NUMBER = re.compile(r"[0-9]{1,20}")
_BLANKS = re.compile(r"(?:[ \t]|#[^\r\n]*)*")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*")
_HEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_TOKEN = re.compile(r"<[^>]*>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {character: character for character in '\\"[]-'}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_NOT_UNICODE = [(0xD800, 0xDFFF)]

Range = tuple[int, int]  # inclusive


class Expression:
    """An expression is a node of a grammar's tree.

    Nodes are compared by identity, since a tree may share them many times over.
    """

    def __init__(self, parts: Iterable[Expression] = ()) -> None:
        self.parts = tuple(parts)
        self.depth: int = 1 + max((part.depth for part in self.parts), default=0)


class Concatenation(Expression):
    """This matches its parts, one after another."""


class Alternation(Expression):
    """This matches one of its parts."""


class Repeat(Expression):
    """This matches its part from `low` to `high` times."""

    def __init__(self, part: Expression, low: int, high: int | None) -> None:
        super().__init__([part])
        self.low, self.high = low, high


class Reference(Expression):
    """This matches the rule of that name."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


class Characters(Expression):
    """This matches one character out of a set."""

    def __init__(self, ranges: list[Range]) -> None:
        super().__init__()
        self.ranges = ranges


class Tokens(Expression):
    """This matches one whole token out of a set."""

    def __init__(self, ranges: list[Range], negated: bool) -> None:
        super().__init__()
        self.ranges, self.negated = ranges, negated


EMPTY = Concatenation()
NOTHING = Alternation()  # matches no text at all, where EMPTY matches the empty one


def sequence(parts: Iterable[Expression]) -> Expression:
    kept = [part for part in parts if part is not EMPTY]
    if NOTHING in kept:
        return NOTHING
    return Concatenation(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def choice(parts: Iterable[Expression]) -> Expression:
    kept = [part for part in dict.fromkeys(parts) if part is not NOTHING]
    sets = [part for part in kept if isinstance(part, Characters)]
    if len(sets) > 1 and sum(len(part.ranges) for part in sets) <= _MAX_MERGED_RANGES:
        kept = [part for part in kept if not isinstance(part, Characters)]
        kept.append(characters([span for part in sets for span in part.ranges]))
    return Alternation(kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeat(part: Expression, low: int, high: int | None) -> Expression:
    if part is EMPTY or high == 0 or (part is NOTHING and low == 0):
        return EMPTY
    return part if part is NOTHING or low == high == 1 else Repeat(part, low, high)


def characters(ranges: list[Range], negated: bool = False) -> Expression:
    if len(ranges) == 1 and not negated and ranges[0][0] <= ranges[0][1] < _NOT_UNICODE[0][0]:
        return Characters(ranges)
    # llama.cpp never lets a model write NUL.
    left_out = [(0, 0), *ranges] if negated else complement(ranges, sys.maxunicode)
    kept = complement(left_out + _NOT_UNICODE, sys.maxunicode)
    return Characters(kept) if kept else NOTHING


def complement(ranges: Iterable[Range], last: int) -> list[Range]:
    """Returns the numbers from 0 to `last` that are in none of the ranges. A backward range is empty."""
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low <= min(high, last):
            gaps.append((start, low - 1))
            start = max(start, high + 1)
    return [(low, high) for low, high in [*gaps, (start, last)] if low <= high]


def references(*roots: Expression) -> Iterator[str]:
    return (node.name for node in walk(roots) if isinstance(node, Reference))


def walk(roots: Iterable[Expression], stop_at: Container[Expression] = ()) -> list[Expression]:
    """Returns each node once, after its parts."""
    found: dict[Expression, None] = {}

    def visit(node: Expression) -> None:
        if node not in found:
            for part in () if node in stop_at else node.parts:
                visit(part)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def parse_gbnf(gbnf: str, tokenizer: Tokenizer) -> dict[str, Expression]:
    """Returns the rules by name. They include `root` and every rule that is referred to."""
    if len(gbnf) > MAX_CHARACTERS:
        raise InputError(f"the grammar is longer than the limit of {MAX_CHARACTERS:,} characters")
    return _Parser(gbnf.removeprefix("\ufeff"), tokenizer).parse()


class _Parser:
    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self._text = text
        self._tokenizer = tokenizer
        self._at = 0
        self._rules: dict[str, Expression] = {}
        self._defined_at: dict[str, int] = {}
        self._used_at: dict[str, int] = {}
        self._open: list[list[list[Expression]]] = []  # for each open group, the alternatives around it

    def parse(self) -> dict[str, Expression]:
        while self._skip(lines=True) < len(self._text):
            start, name = self._at, self._match(_NAME, "a rule name of letters, digits, - and _")
            self._skip()
            self._expect("::=")
            self._define(name, self._body(), start)  # a second definition replaces the first
        for name in references(*self._rules.values()):
            if name not in self._rules:
                raise self._error(f"the rule {name[:80]} is not defined", self._used_at[name])
        if "root" not in self._rules:
            raise InputError("the grammar has no rule named root")
        self._refuse_left_recursion()
        return self._rules

    def _define(self, name: str, body: Expression, at: int) -> None:
        self._rules[name], self._defined_at[name] = body, at
        if len(self._rules) > MAX_RULES:
            raise self._error(f"there are more rules than the limit of {MAX_RULES:,}", at)

    def _body(self) -> Expression:
        alternatives: list[list[Expression]] = [[]]
        self._skip(lines=True)
        while self._open or self._peek() not in ("", "\r", "\n"):
            if self._take("|"):
                alternatives.append([])
                self._skip(lines=True)
            elif self._take("("):
                if len(self._open) == MAX_NESTING:
                    raise self._error(f"groups are nested deeper than the limit of {MAX_NESTING}")
                self._open.append(alternatives)
                alternatives = [[]]
            elif self._open and self._take(")"):
                group, alternatives = choice(map(sequence, alternatives)), self._open.pop()
                alternatives[-1].append(self._shallow(group))
            elif alternatives[-1] and self._peek() in (*_OPERATORS, "{"):
                alternatives[-1].append(self._shallow(repeat(alternatives[-1].pop(), *self._counts())))
            else:
                alternatives[-1].append(self._item())
            self._skip()
        return choice(map(sequence, alternatives))

    def _shallow(self, node: Expression) -> Expression:
        if node.depth < _MAX_DEPTH:
            return node
        self._define(name := f"({self._at})", node, self._at)
        return Reference(name)

    def _item(self) -> Expression:
        start = self._at
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._character(start))
            return sequence(characters([(code, code)]) for code in codes)
        if self._take("["):
            negated, ranges = self._take("^"), []
            while not self._take("]"):
                low = self._character(start)
                is_range = not self._text.startswith("-]", self._at) and self._take("-")
                ranges.append((low, self._character(start) if is_range else low))
            return characters(ranges, negated) if ranges else EMPTY
        if self._take("."):
            return characters([], negated=True)
        if self._peek() in ("<", "!"):
            return self._tokens()
        name = self._match(_NAME, f"a string, class, token, rule name or {')' if self._open else 'line end'}")
        self._used_at.setdefault(name, start)
        return Reference(name)

    def _character(self, opening: int) -> int:
        if escape := _HEX_ESCAPE.match(self._text, self._at):
            self._at = escape.end()
            return int(escape[0][2:], 16)
        escaped = self._take("\\")
        if not (character := self._peek()):
            raise self._error(f"this {self._text[opening]} is never closed", opening)
        if escaped and character not in _ESCAPES:
            problem = "lacks hexadecimal digits" if character in "xuU" else "is unknown"
            raise self._error(f"the escape \\{ascii(character)[1:-1]} {problem}")
        self._at += 1
        return ord(_ESCAPES[character] if escaped else character)

    def _counts(self) -> tuple[int, int | None]:
        operator = self._peek()
        self._at += 1
        if operator in _OPERATORS:
            return _OPERATORS[operator]
        self._skip()
        low = high = int(self._match(_NUMBER, "a number"))
        self._skip()
        if self._take(","):
            self._skip()
            high = MAX_COUNT + 1 if self._peek() == "}" else int(self._match(_NUMBER, "a number or }"))
            self._skip()
        self._expect("}")
        if low > MAX_COUNT:
            raise self._error(f"a repetition's least count is above the limit of {MAX_COUNT:,}")
        if high < low:
            raise self._error(f"the counts of {{{low},{high}}} are in the wrong order")
        return low, None if high > MAX_COUNT else high

    def _tokens(self) -> Expression:
        negated = self._take("!")
        ranges: list[Range] = []
        if self._take("<["):
            while not ranges or self._take(","):
                low = int(self._match(_NUMBER, "a token id"))
                high = int(self._match(_NUMBER, "a token id")) if self._take("-") else low
                if high < low:
                    raise self._error(f"the token ids {low}-{high} are in the wrong order")
                ranges.append((low, high))
            self._expect("]>")
        else:
            text = self._match(_TOKEN, "a token, such as <think> or <[42]>")
            found = self._tokenizer.encode(text, parse_special=True, continues=True)
            if len(found) != 1:
                raise self._error(f"{text[:80]!r} is not a single token of this model")
            ranges.append((found[0], found[0]))
        # As in llama.cpp, an end token may come only where the grammar is complete.
        ends, last = [(token, token) for token in self._tokenizer.stop_tokens], self._tokenizer.size - 1
        kept = complement(ends + (ranges if negated else complement(ranges, last)), last)
        return Tokens(kept, negated) if kept else NOTHING

    def _refuse_left_recursion(self) -> None:
        optional = {name for name, body in self._rules.items() if EMPTY in (body, *body.parts)}
        leading = {name: set(_leading(body, optional)) for name, body in self._rules.items()}
        chain: dict[str, int] = {}
        try:
            for name in TopologicalSorter(leading).static_order():
                chain[name] = max((chain[first] + 1 for first in leading[name]), default=0)
                if chain[name] > MAX_NESTING:
                    problem = (
                        f"rules start with one another in a chain longer than the limit of {MAX_NESTING}"
                    )
                    raise self._error(problem, self._defined_at[name])
        except CycleError as error:
            name = min(error.args[1], key=self._defined_at.__getitem__)
            problem = f"the rule {name[:80]} can start with itself, and GBNF allows no left recursion"
            raise self._error(problem, self._defined_at[name]) from None

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _expect(self, text: str) -> None:
        self._match(re.compile(re.escape(text)), text)

    def _match(self, pattern: re.Pattern[str], expected: str) -> str:
        if not (found := pattern.match(self._text, self._at)):
            rest = self._text[self._at : self._at + 20]
            raise self._error(f"expected {expected}, but found {repr(rest) if rest else 'the end'}")
        self._at = found.end()
        return found[0]

    def _skip(self, lines: bool = False) -> int:
        """Passes blanks and comments. A line end is a blank inside a group."""
        self._match(_BLANK_LINES if lines or self._open else _BLANKS, "blanks")
        return self._at

    def _error(self, problem: str, at: int | None = None) -> InputError:
        line = 1 + len(re.findall(r"\r\n?|\n", self._text[: self._at if at is None else at]))
        return InputError(f"line {line} of the grammar: {problem}")


def _leading(node: Expression, optional: set[str]) -> Iterator[str]:
    """Yields the rules that can come first. Like llama.cpp, this looks only past what is plainly optional."""
    if isinstance(node, Reference):
        yield node.name
    for part in node.parts:
        yield from _leading(part, optional)
        is_optional = (
            EMPTY in part.parts
            or (isinstance(part, Repeat) and part.low == 0)
            or (isinstance(part, Reference) and part.name in optional)
        )
        if isinstance(node, Concatenation) and not is_optional:
            return
