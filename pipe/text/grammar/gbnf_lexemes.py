"""This module finds the parts of a GBNF grammar that llguidance's lexer may take in one piece.

That lexer goes on while any lexeme can, and never goes back. It loses no parse if, after any text, no
character could both continue a lexeme and begin the next. Lexemes are split until that holds, at worst into
single characters. The check follows an automaton that allows more than the grammar does (it ignores counts,
and returns from a rule to all its callers), so it may split too much but never too little.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

from pipe.text.grammar.gbnf_parser import (
    NOTHING,
    Alternation,
    Characters,
    Concatenation,
    Expression,
    Reference,
    Repeat,
    Tokens,
    walk,
)

_MAX_UNROLLED = 2500  # characters in a lexeme: each takes about ten of the lexer's states
_MAX_STEPS = 600_000  # of the check, after which each character is a lexeme
# The lexer decides at a character's first byte, so all that are not ASCII count as one.
_NOT_ASCII = 128
_ANY_TOKEN = 129

Point = tuple[Expression, bool]  # before a node, or after it
Edges = dict[Point, list[Point]]
Position = tuple[Expression, Expression]  # a lexeme, and a character in it


class _TooMuchWork(Exception):
    pass


def choose_lexemes(rules: Mapping[str, Expression]) -> set[Expression]:
    """Returns regular expressions that are lexemes wherever they are not part of a larger one."""
    unrolled: dict[Expression, float] = {}
    for node in walk(rules.values()):
        unrolled[node] = _unrolled(node, [unrolled[part] for part in node.parts])
    regular = {node for node, length in unrolled.items() if node.parts and length < math.inf}
    lexemes = {node for node in regular if unrolled[node] <= _MAX_UNROLLED}
    if rules["root"] in lexemes:
        return lexemes
    automaton, short = _Automaton(rules), set(lexemes)
    try:
        while overrunning := automaton.overrunning(lexemes):
            lexemes -= overrunning
    except _TooMuchWork:
        lexemes = set()
    # Counted prose overwhelms the parser at its first mask, but the lexer only late in a long answer.
    split = (node.parts[0] for node in short - lexemes if isinstance(node, Repeat))
    if rules["root"] in regular and any(_bits(part) >> _NOT_ASCII == 1 for part in split):
        return regular
    return lexemes


def tokens_compete_with_text(rules: Mapping[str, Expression]) -> bool:
    """Says whether some choice or repetition can go on with text as well as with a negated token."""
    nodes = walk(rules.values())
    earlier = defaultdict(list)
    for before, after in _edges(nodes, rules):
        earlier[after].append(before)
    text = [(node, False) for node in nodes if isinstance(node, Characters)]
    tokens = [(node, False) for node in nodes if isinstance(node, Tokens) and node.negated]
    return bool(_closure(tokens, earlier) & _closure(text, earlier))


def _unrolled(node: Expression, parts: list[float]) -> float:
    """Counts the characters on the longest way through a regular expression, with its counts written out."""
    if isinstance(node, Reference | Tokens) or node is NOTHING:
        return math.inf
    if isinstance(node, Repeat):
        length = parts[0] * (node.high or node.low or 1)
        return length if parts[0] == math.inf else min(length, _MAX_UNROLLED + 1)
    return max(parts) if isinstance(node, Alternation) else max(sum(parts), 1.0)


def _edges(nodes: Iterable[Expression], rules: Mapping[str, Expression]) -> Iterator[tuple[Point, Point]]:
    """Yields the moves that consume nothing."""
    for node in nodes:
        parts = [rules[node.name]] if isinstance(node, Reference) else node.parts
        for run in [parts] if isinstance(node, Concatenation) else [[part] for part in parts]:
            # EMPTY is shared by the whole grammar, so a way through it would lead everywhere.
            inside = [part for part in run if part.parts or not isinstance(part, Concatenation)]
            points = [
                (node, False),
                *((part, side) for part in inside for side in (False, True)),
                (node, True),
            ]
            yield from zip(points[::2], points[1::2], strict=True)
        if isinstance(node, Repeat) and node.low == 0:
            yield (node, False), (node, True)
        if isinstance(node, Repeat) and node.high != 1:
            yield (parts[0], True), (parts[0], False)


def _closure(starts: Iterable[Point], edges: Edges) -> set[Point]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        for point in edges.get(waiting.pop(), ()):
            if point not in found:
                found.add(point)
                waiting.append(point)
    return found


class _Automaton:
    def __init__(self, rules: Mapping[str, Expression]) -> None:
        self._rules = rules
        self._steps = 0
        self._inner_edges = cache(lambda lexeme: self._graph(walk([lexeme])))
        self._next_inside = cache(self._find_next_inside)
        self._bits = cache(_bits)

    def overrunning(self, lexemes: set[Expression]) -> set[Expression]:
        """Returns the lexemes that can continue with a character which could also begin the next one."""
        next_outside = cache(self._between(lexemes))
        found: set[Expression] = set()
        seen: set[frozenset[Position]] = set()
        waiting = list(self._by_character(next_outside((self._rules["root"], False))))
        while waiting:
            if (state := waiting.pop()) in seen:
                continue
            seen.add(state)
            continuing: set[Position] = set()
            beginning: set[Position] = set()
            for lexeme, character in state:
                positions, can_end = self._next_inside(lexeme, (character, True))
                following = next_outside((lexeme, True)) if can_end else set()
                continuing |= positions
                beginning |= following
                self._spend(1 + len(positions) + len(following))
            first = 0
            for _, character in beginning:
                first |= self._bits(character)
            found.update(lexeme for lexeme, character in continuing if self._bits(character) & first)
            waiting += self._by_character(continuing | beginning)
        return found

    def _between(self, lexemes: set[Expression]) -> Callable[[Point], set[Position]]:
        """Returns a function for the first positions of the lexemes that can come after a point."""
        nodes = walk(self._rules.values(), stop_at=lexemes)
        edges = self._graph([node for node in nodes if node not in lexemes])
        firsts = {}
        for node in nodes:
            if node in lexemes or isinstance(node, Characters | Tokens):
                firsts[node, False], can_be_empty = self._next_inside(node, (node, False))
                edges[node, False] += [(node, True)] * can_be_empty

        def following(point: Point) -> set[Position]:
            return set().union(*(firsts.get(other, ()) for other in self._closure(point, edges)))

        return following

    def _find_next_inside(self, lexeme: Expression, point: Point) -> tuple[set[Position], bool]:
        points = self._closure(point, self._inner_edges(lexeme))
        leaves = (node for node, after in points if not after and isinstance(node, Characters | Tokens))
        return {(lexeme, leaf) for leaf in leaves}, (lexeme, True) in points

    def _by_character(self, positions: set[Position]) -> Iterable[frozenset[Position]]:
        """Returns the sets of positions that one character can match together."""
        alike = defaultdict(list)
        for position in positions:
            alike[self._bits(position[1])].append(position)
        blocks = [(1 << _ANY_TOKEN + 1) - 1]
        for bits in alike:
            blocks = [part for block in blocks for part in (block & bits, block & ~bits) if part]
        states = [frozenset().union(*(alike[bits] for bits in alike if bits & block)) for block in blocks]
        self._spend(len(blocks) * len(alike) // 4 + sum(map(len, states)))
        return filter(None, states)

    def _graph(self, nodes: list[Expression]) -> Edges:
        self._spend(sum(1 + 2 * len(node.parts) for node in nodes))
        edges = defaultdict(list)
        for before, after in _edges(nodes, self._rules):
            edges[before].append(after)
        return edges

    def _closure(self, point: Point, edges: Edges) -> set[Point]:
        points = _closure([point], edges)
        self._spend(len(points))
        return points

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooMuchWork


def _bits(leaf: Expression) -> int:
    if not isinstance(leaf, Characters):
        return 1 << _ANY_TOKEN
    bits = 0
    for low, high in leaf.ranges:
        bits |= (2 << min(high, _NOT_ASCII)) - (1 << min(low, _NOT_ASCII))
    return bits
