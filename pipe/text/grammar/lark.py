"""This module builds grammars in llguidance's dialect of Lark. Import this late: the library is large.

llguidance cuts text into lexemes greedily, and never goes back. So a lexeme must end where nothing else that
may stand in its place can go on.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import llguidance

from pipe.text.parsing.schemas import Unenforceable

MAX_CHAIN = 1024  # llguidance compiles rules by recursion, and overflows 8 MiB of stack before 3,000
# Forcing allows one spelling in tokens of fixed text, which may be endless, or only the start of a tag.
OPTIONS = '%llguidance {"no_forcing": true}'

ANYTHING = "/(?s:.*)/"
# Unbounded white space would let a weak model pad until the context is full.
SPACE = r"/ |\n\n?[ \t]{0,40}/"
GAP = f"{SPACE}?"

_MAX_ERROR_CHARACTERS = 300
_RULE = re.compile(r'"(?:[^"\\]|\\.)*"|/(?:[^/\\]|\\.)*/|(rule\d+)')
_PATTERN_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class Lark:
    """This is a grammar under construction.

    Each method adds a definition, unless an equal one is there, and returns its name.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = 0

    def rule(self, choices: Iterable[str], *, parametric: bool = False) -> str:
        """Adds a rule with these choices.

        A `parametric` rule has a number of 64 bits, which its uses set and its choices test.
        """
        body = "\n  | ".join(dict.fromkeys(choices))
        if body not in self._names:
            self._names[body] = self.reserve()
            self.define(self._names[body] + "::_" * parametric, [body])
        return self._names[body]

    def lexeme(self, body: str) -> str:
        if (key := f"lexeme {body}") not in self._names:
            self._names[key] = self.reserve().upper()
            self.define(self._names[key], [body])
        return self._names[key]

    def is_lexeme(self, name: str) -> bool:
        return name.isupper()

    def without(self, *lexemes: str) -> str:
        """Adds a lexeme for any text that holds none of these."""
        banned = f" & ~({ANYTHING} {either(lexemes)} {ANYTHING})" if lexemes else ""
        return self.lexeme(ANYTHING + banned)

    def reserve(self) -> str:
        """Returns a name for a rule that refers to itself."""
        self._count += 1
        return f"rule{self._count}"

    def define(self, name: str, choices: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(choices))

    def text(self, start: str) -> str:
        self._check_depth(start)
        return "\n".join([OPTIONS, f"start: {start}", *self._lines])

    def _check_depth(self, start: str) -> None:
        """Follows the rules as llguidance does: from left to right, and each of them once."""
        lines = {_RULE.findall(line[:16])[0]: line for line in self._lines if line.startswith("rule")}
        lines["start"] = start
        walked = depth_first("start", lambda name: filter(lines.__contains__, _RULE.findall(lines[name])))
        if any(depth >= MAX_CHAIN for _, depth in walked):
            raise Unenforceable(f"its grammar has a longer chain of rules than the limit of {MAX_CHAIN:,}")


def depth_first(start: str, successors: Callable[[str], Iterable[str]]) -> Iterator[tuple[str, int]]:
    """Yields each name with its depth, after the names that it leads to."""
    path, seen = [(start, iter(successors(start)))], {start}
    while path:
        if following := next((name for name in path[-1][1] if name not in seen), None):
            seen.add(following)
            path.append((following, iter(successors(following))))
        else:
            yield path.pop()[0], len(path)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def expression(pattern: str) -> str:
    """Returns Lark for a regular expression that must match the whole text."""
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def searching(pattern: str) -> str:
    """Returns Lark for a schema's pattern, which may match anywhere unless it is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PARTS.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return either(
        " ".join(
            [
                *[ANYTHING] * (parts[:1] != ["^"]),
                expression(f"(?:{''.join(parts[parts[:1] == ['^'] : len(parts) - (parts[-1:] == ['$'])])})"),
                *[ANYTHING] * (parts[-1:] != ["$"]),
            ]
        )
        for parts in branches
    )


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


@lru_cache(maxsize=256)
def fault_in(definition: str) -> str:
    """Returns why llguidance refuses the body of a rule, or else nothing."""
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {definition}")
    return cause_in(messages[0]) if failed else ""


def cause_in(error: str) -> str:
    """Returns the library's message, without its places in a grammar that the user never saw."""
    lines = [line.strip() for line in re.sub(r"at \d+\(\d+\): ", "", error).strip().splitlines()]
    details = [line.removeprefix("error: ") for line in lines[1:] if line.startswith("error: ")]
    return " ".join([*lines[:1], *details])[:_MAX_ERROR_CHARACTERS]
