"""This module translates GBNF into the same language in llguidance's dialect of Lark."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import pairwise, starmap
from typing import TYPE_CHECKING

from pipe.errors import InputError
from pipe.text.grammar.gbnf_lexemes import choose_lexemes, tokens_compete_with_text
from pipe.text.grammar.gbnf_parser import (
    EMPTY,
    NOTHING,
    Alternation,
    Characters,
    Concatenation,
    Expression,
    Range,
    Reference,
    Repeat,
    Tokens,
    characters,
    choice,
    complement,
    parse_gbnf,
    references,
    repeat,
    sequence,
    walk,
)
from pipe.text.grammar.lark import MAX_CHAIN, OPTIONS, depth_first

if TYPE_CHECKING:
    from pipe.text.tokenizer.tokenizer import Tokenizer

MAX_LARK_RULES = 4096
MAX_TOKEN_RANGES = 256

_MAX_INLINED_DEPTH = 48
_MAX_TAIL_CALLS = 1500  # that are rewritten: each takes a rule or two
_MAX_WORD = 64  # ranges of characters that are written out at each use, and need no rule
_MAX_JOINED = 400  # expressions joined to what precedes them: each adds items to the parser's rows
_LARK_NAME = re.compile(r"\b[rR][0-9]+")
_ENDLESS = "(endless)"


def lark_from_gbnf(gbnf: str, tokenizer: Tokenizer) -> str:
    """Returns Lark for the language that llama.cpp reads in `gbnf`.

    InputError names the line and cause of a fault.
    """
    rules = _inline(_without_tail_recursion(parse_gbnf(gbnf, tokenizer)))
    if rules["root"] is NOTHING:
        raise InputError(
            "no answer can match the grammar: it needs an empty character class, "
            "a token that this model lacks, or an end token"
        )
    return _Writer(_with_tokens_apart_from_text(rules, tokenizer)).write()


def _without_tail_recursion(rules: Mapping[str, Expression]) -> dict[str, Expression]:
    """Returns the rules that root needs. An Earley parser's rows grow with each turn of a right recursion."""
    endings = {name: _endings(body) for name, body in rules.items()}
    calls = {name: found.keys() - {""} for name, found in endings.items()}
    reach = cache(lambda name: _reachable(name, calls.__getitem__))
    changed = {_ENDLESS: sequence([Reference(_ENDLESS), characters([(0, 0)])]), **rules}
    room = _MAX_TAIL_CALLS

    def rewrite(name: str) -> set[str]:
        nonlocal room
        if name in rules and name in reach(name):
            cycle = {other: endings[other] for other in sorted(reach(name)) if name in reach(other)}
            if (size := sum(map(len, cycle.values()))) <= room:
                room -= size
                changed.update(_left_recursive(name, cycle))
        return set(references(changed[name]))

    return {name: changed[name] for name in ["root", *sorted(_reachable("root", rewrite))]}


def _endings(node: Expression) -> dict[str, Expression]:
    """Returns what comes before each rule that the expression can end in. The key "" holds the rest."""
    if isinstance(node, Reference):
        return {node.name: EMPTY}
    if isinstance(node, Concatenation) and node.parts:
        before = sequence(node.parts[:-1])
        return {name: sequence([before, last]) for name, last in _endings(node.parts[-1]).items()}
    if isinstance(node, Alternation) or (isinstance(node, Repeat) and node.high == 1):
        found = defaultdict(list)
        for part in node.parts if isinstance(node, Alternation) else (*node.parts, EMPTY):
            for name, before in _endings(part).items():
                found[name].append(before)
        return {name: choice(options) for name, options in found.items()}
    return {"": node}


def _left_recursive(entry: str, cycle: Mapping[str, Mapping[str, Expression]]) -> dict[str, Expression]:
    """Returns a cycle of rules, rewritten with left recursion.

    Rules that end in each other are an automaton. Each state gets a rule for the texts that reach it.
    """
    arrivals: dict[str, list[Expression]] = {name: [EMPTY] if name == entry else [] for name in cycle}
    exits = []
    for state, endings in cycle.items():
        reached = Reference(f"{entry} to {state}") if len(cycle) > 1 else repeat(endings[state], 0, None)
        leaving = []
        for name, before in endings.items():
            if name in cycle:
                arrivals[name].append(sequence([reached, before]))
            else:
                leaving.append(sequence([before, Reference(name) if name else EMPTY]))
        # With no way out, llama.cpp still follows the rule until the answer is cut off.
        exits.append(sequence([reached, choice(leaving) if leaving else Reference(_ENDLESS)]))
    states = {f"{entry} to {state}": choice(ways) for state, ways in arrivals.items() if len(cycle) > 1}
    return {entry: choice(exits), **states}


def _reachable(start: str, successors: Callable[[str], set[str]]) -> set[str]:
    """Returns the names that `start` leads to.

    It has `start` itself only if a cycle leads back to it. Each name is asked about once.
    """
    found: set[str] = set()
    waiting = [start]
    while waiting:
        new = successors(waiting.pop()) - found
        found |= new
        waiting += sorted(new - {start})
    return found


def _inline(rules: Mapping[str, Expression]) -> dict[str, Expression]:
    """Inlines rules. It leaves references only where they close a cycle, or keep a tree shallow."""
    done: dict[str, Expression] = {}
    built: dict[Expression, Expression] = {}

    def replace(node: Expression) -> Expression:
        if isinstance(node, Concatenation) and len(node.parts) > 2 and node.parts[-1].parts:
            # If trailing blanks have to be split from a lexeme, the rest can stay whole.
            return Concatenation([Concatenation(node.parts[:-1]), node.parts[-1]])
        body = done.get(node.name) if isinstance(node, Reference) else None
        return body if body and body.depth <= _MAX_INLINED_DEPTH else node

    for name, _ in depth_first("root", lambda name: references(rules[name])):
        done[name] = _rebuild(rules[name], replace, built)
    return {name: done[name] for name in ["root", *references(*done.values())]}


def _rebuild(
    node: Expression, replace: Callable[[Expression], Expression], built: dict[Expression, Expression]
) -> Expression:
    """Passes every node through `replace`, from the leaves up."""
    if node not in built:
        parts = [_rebuild(part, replace, built) for part in node.parts]
        if isinstance(node, Repeat):
            built[node] = replace(repeat(parts[0], node.low, node.high))
        else:
            built[node] = replace(
                (choice if isinstance(node, Alternation) else sequence)(parts) if parts else node
            )
    return built[node]


def _with_tokens_apart_from_text(rules: dict[str, Expression], tokenizer: Tokenizer) -> dict[str, Expression]:
    """Returns rules in which no negated token competes with text.

    llguidance never also reads as text a token that it can take by id, but `!<...>` needs both readings.

    Where that matters, a run of any tokens is written as what it spells: any text, and control tokens.
    """
    if not tokens_compete_with_text(rules):
        return rules
    last = tokenizer.size - 1
    spelled = complement([(token, token) for token in tokenizer.control], last)

    def replace(node: Expression) -> Expression:
        if not (isinstance(node, Repeat) and node.low <= 1 and node.high is None):
            return node
        if not (isinstance(tokens := node.parts[0], Tokens) and tokens.negated):
            return node
        control = complement(spelled + complement(tokens.ranges, last), last)
        anything = choice([characters([], negated=True), Tokens(control, False) if control else NOTHING])
        return repeat(anything, node.low, None)

    built: dict[Expression, Expression] = {}
    rules = {name: _rebuild(body, replace, built) for name, body in rules.items()}
    if tokens_compete_with_text(rules):
        raise InputError(
            "the grammar cannot be enforced: where text may come instead, !<...> must be followed by * or +"
        )
    return rules


class _Writer:
    """This writes expression trees as Lark.

    Each method returns Lark that can stand in a sequence, and adds the rules that it needs.
    """

    def __init__(self, rules: Mapping[str, Expression]) -> None:
        self._rules = rules
        nodes = walk(rules.values())
        self._lexemes = choose_lexemes(rules)
        self._bodies: dict[str, str] = {}
        self._count = 0
        self._joined = 0
        self._names: dict[tuple[Expression, bool], str] = {}
        self._waiting: list[tuple[Expression, bool]] = []
        self._loops: set[Expression] = set()
        cuts: set[int] = set()
        for node in nodes:
            is_loop = isinstance(node, Repeat) and node.high is None
            if node not in self._lexemes and (is_loop or not self._loops.isdisjoint(node.parts)):
                self._loops.add(node)
            if isinstance(node, Tokens):
                cuts.update(cut for low, high in node.ranges for cut in (low, high + 1))
        if len(cuts) > MAX_TOKEN_RANGES + 1:
            raise InputError(f"the grammar names more ranges of tokens than the limit of {MAX_TOKEN_RANGES}")
        self._cuts = sorted(cuts)

    def write(self) -> str:
        self._add("start", [self._symbol(self._rules["root"])])
        for node, lexical in self._waiting:
            joins = not lexical and self._joins(node)
            self._add(
                self._names[node, lexical], [self._after("", node)] if joins else self._options(node, lexical)
            )
        for _, depth in depth_first("start", lambda name: _LARK_NAME.findall(self._bodies[name])):
            if depth > MAX_CHAIN:
                raise InputError(
                    f"the grammar's rules and groups nest deeper than the limit of {MAX_CHAIN:,}"
                )
        return "\n".join([OPTIONS, *(f"{name}: {body}" for name, body in self._bodies.items())])

    def _symbol(self, node: Expression, lexical: bool = False) -> str:
        """Returns the Lark that stands for a node. `lexical` says that the node is part of a lexeme."""
        lexical = lexical or node in self._lexemes or isinstance(node, Characters)
        if node is EMPTY:
            return '""'
        parts = node.parts[: _MAX_WORD + 1] if isinstance(node, Concatenation) else [node]
        word = [part for part in parts if isinstance(part, Characters)]
        if lexical and len(word) == len(parts) and sum(len(part.ranges) for part in word) <= _MAX_WORD:
            return _regex(word)
        if (node, lexical) not in self._names:
            self._names[node, lexical] = self._new_name().upper() if lexical else self._new_name()
            self._waiting.append((node, lexical))
        return self._names[node, lexical]

    def _options(self, node: Expression, lexical: bool) -> list[str]:
        if isinstance(node, Reference):
            return [self._symbol(self._rules[node.name])]
        if isinstance(node, Characters):
            return [_regex([node])]
        if isinstance(node, Tokens):
            return [f"<[{low}-{high}]>" for span in node.ranges for low, high in self._cut(*span)]
        if node is NOTHING:
            return [f'{self._symbol(node)} "x"']
        parts = [self._symbol(part, lexical) for part in node.parts]
        if not lexical and isinstance(node, Concatenation):
            # Optional parts all go into one row of the parser.
            self._spend(sum(not isinstance(part, Characters) for part in node.parts) // 2)
        if isinstance(node, Repeat):
            return [self._counted(parts[0], node.low, node.high, lexical)]
        return parts if isinstance(node, Alternation) else [" ".join(parts)]

    def _counted(self, symbol: str, low: int, high: int | None, lexical: bool) -> str:
        if not lexical:  # llguidance writes a count out as rules, several for each binary digit
            self._spend(8 * ((high or low) // 2).bit_length())
        return f"{symbol}{{{low},{high or ''}}}"

    def _cut(self, low: int, high: int) -> list[Range]:
        """Returns a range of tokens in pieces.

        Of token sets that overlap, llguidance follows only the first. These pieces never overlap.
        """
        cuts = self._cuts[bisect_left(self._cuts, low) : bisect_left(self._cuts, high + 1) + 1]
        return [(start, end - 1) for start, end in pairwise(cuts)]

    def _joins(self, node: Expression) -> bool:
        is_counted = isinstance(node, Repeat) and node.high not in (1, None)
        return node in self._loops and not is_counted and self._joined < _MAX_JOINED

    def _after(self, before: str, node: Expression) -> str:
        """Returns `before` and then the node, with each loop left-recursive on all that precedes it.

        A loop with a rule of its own, as in `([a-z]+ " "?)*`, would add an item for each place where it
        may have begun, until the parser's rows are full.
        """
        if not self._joins(node):
            return f"{before} {self._symbol(node)}"
        self._joined += 1
        if isinstance(node, Concatenation):
            for part in node.parts:
                before = self._after(before, part)
            return before
        name = self._new_name()
        if isinstance(node, Repeat) and node.high is None:
            part = node.parts[0]
            if node.low == 0:
                return self._add(name, [before, self._after(name, part)])
            least = (
                self._counted(self._symbol(part), node.low - 1, node.low - 1, False) if node.low > 1 else ""
            )
            again = self._add(self._new_name(), [f"{before} {least}", name])
            return self._add(name, [self._after(again, part)])
        before = self._add(self._new_name(), [before]) if " " in before else before
        parts = node.parts if isinstance(node, Alternation) else (*node.parts, EMPTY)
        return self._add(name, [self._after(before, part) for part in parts])

    def _new_name(self) -> str:
        self._spend(1)
        return f"r{self._count}"

    def _spend(self, rules: int) -> None:
        self._count += rules
        if self._count > MAX_LARK_RULES:
            raise InputError(
                f"the grammar has more rules, groups and repetitions than the limit of {MAX_LARK_RULES:,}"
            )

    def _add(self, name: str, options: Iterable[str]) -> str:
        self._bodies[name] = " | ".join(option.strip() or '""' for option in options)
        return name


def _regex(word: Iterable[Characters]) -> str:
    def span(low: int, high: int) -> str:
        return f"\\x{{{low:x}}}" + f"-\\x{{{high:x}}}" * (high > low)

    return "/" + "".join(f"[{''.join(starmap(span, one.ranges))}]" for one in word) + "/"
