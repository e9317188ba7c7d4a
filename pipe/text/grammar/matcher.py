"""This module holds an answer to a grammar, with llguidance. Import this late: the library is large."""

import logging
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import NamedTuple

import llguidance

from pipe.errors import InputError
from pipe.text.grammar.lark import cause_in
from pipe.text.parsing.answer_formats import REASONING_FORMATS, TOOL_FORMATS
from pipe.text.parsing.answer_patterns import text_of
from pipe.text.tokenizer.special import SpecialTokens
from pipe.text.tokenizer.tokenizer import Tokenizer
from pipe.units import ceil_div

# These bound a matcher's memory, its compilation, and the work of one step. A row has items for each tool.
_LIMITS = llguidance.LLParserLimits(
    max_lexer_states=50_000,
    step_lexer_fuel=5_000_000,
    max_grammar_size=200_000,
    max_items_in_row=10_000,
    verbose_errors=False,
)
_USUAL_GROWTH_BYTES = 2 << 20  # of a matcher, over a long answer
_NEARLY_FULL_BYTES = 16 << 20

MeasureMemory = Callable[[], tuple[int, int]]  # the process's free bytes, and its allocated ones


class _Start(NamedTuple):
    """This is a compiled grammar, which all its matchers share."""

    matcher: llguidance.LLMatcher
    mask: bytes
    silent: int  # has a bit for each token that may pass unseen wherever the answer could end
    unconstrained: bytes  # if not empty, the mask once the library has reached one of its limits
    measure: MeasureMemory


class Matcher:
    """A matcher is one answer's place in its grammar: a `Constraint` for the engine.

    Until it takes a token, it shares the compiled grammar, so a request in the queue costs nothing.
    """

    def __init__(self, start: "_Start", matcher: llguidance.LLMatcher | None = None) -> None:
        self._start, self._own = start, matcher
        self._silent, self._unconstrained = start.silent, start.unconstrained
        self._touched = self._allocated = 0  # bytes, during its masks
        self._is_abandoned = False

    @property
    def grammar(self) -> int:
        """Returns a number that is the same for all living matchers of one compilation."""
        return id(self._start)

    def copy(self) -> "Matcher":
        copy = Matcher(self._start, self._own and self._own.deep_copy())
        copy._touched, copy._allocated = self._touched, self._allocated
        copy._is_abandoned = self._is_abandoned
        return copy

    def shared(self) -> "Matcher":
        """Returns a matcher at the same place, whose copies cost nothing until they take a token."""
        return Matcher(self._start._replace(mask=self.mask(), matcher=self._matcher))

    def mask(self) -> bytes:
        if self._own is None:
            return self._unconstrained if self._is_abandoned else self._start.mask
        before = self._start.measure()
        mask = self._own.compute_bitmask()
        self._watch_growth(*before)
        if self._has_given_up():
            return self._unconstrained
        if self._silent and self._own.is_accepting():
            return (int.from_bytes(mask, "little") | self._silent).to_bytes(len(mask), "little")
        return mask

    def advance(self, token: int) -> None:
        if not (self._is_abandoned or self._silent >> token & 1):
            self._matcher.consume_token(token)
            self._has_given_up()

    def allows(self, tokens: list[int]) -> bool:
        return self._has_given_up() or self._matcher.validate_tokens(tokens) == len(tokens)

    def take(self, tokens: list[int]) -> bool:
        """Advances over as many tokens as it allows, and says whether that was all."""
        return self._matcher.try_consume_tokens(tokens) == len(tokens) or self._has_given_up()

    @property
    def finished(self) -> bool:
        return not self._is_abandoned and self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def _matcher(self) -> llguidance.LLMatcher:
        self._own = self._own or self._start.matcher.deep_copy()
        return self._own

    def _watch_growth(self, free_before: int, allocated_before: int) -> None:
        """Gives up once it could not double, as a table or a copy would make it. A lexer never shrinks."""
        free, allocated = self._start.measure()
        self._touched += max(free_before - free, 0)
        self._allocated += max(allocated - allocated_before, 0)
        # Other threads mostly move only one of these: a stage touches its KV, or a new stack is allocated.
        # But filling the heap's holes allocates nothing either, so near the limit touching is enough.
        grown = self._touched if free < _NEARLY_FULL_BYTES else min(self._touched, self._allocated)
        if grown > max(free, _USUAL_GROWTH_BYTES):
            self._own, self._is_abandoned = None, True
            if not self._unconstrained:
                raise InputError("the schema or grammar needs more RAM than --ram leaves")
            logging.getLogger("pipe").warning("an answer's tool calls go unchecked, since RAM has run out")

    def _has_given_up(self) -> bool:
        if self._is_abandoned:
            return True
        if self._matcher.is_error() and not self._unconstrained:
            cause = cause_in(self._matcher.get_error())
            raise InputError(f"the schema or grammar cannot be enforced: {cause}")
        return self._matcher.is_error()


class GrammarCompiler:
    """This compiles grammars for one vocabulary, which it indexes once. Threads may share one.

    A grammar sees the control tokens in `markers` as their text, just as the parser does. So it makes no
    difference whether a model writes a tag as one token, or spells it out.
    """

    def __init__(self, tokenizer: Tokenizer, measure: MeasureMemory = lambda: (sys.maxsize, 0)) -> None:
        self._measure = measure
        if not tokenizer.stop_tokens:
            raise InputError("this model has no token that ends an answer, so it cannot follow a grammar")
        control = {
            token: text for token, text in tokenizer.control.items() if token not in tokenizer.stop_tokens
        }
        used = SpecialTokens(control).split(text_of(*TOOL_FORMATS, *REASONING_FORMATS))
        self.markers = {part: control[part] for part in used if isinstance(part, int)}
        self._tokenizer, self._split = tokenizer, SpecialTokens(self.markers).split
        self._silent = sum(1 << token for token in control.keys() - self.markers.keys())
        stops = sorted(tokenizer.stop_tokens)
        pieces = _Pieces(tokenizer, self.markers)
        adapter = _TokenizerAdapter(
            eos_token_id=stops[0], bos_token_id=None, tokens=pieces, encode=self.encode
        )
        # Slices would speed some masks up, but triple the memory.
        self._vocabulary = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(adapter), eos_token=stops, slices=[]
        )

    def compile(self, lark: str, *, free_text: bool = False, lenient: bool = False) -> Matcher:
        """Returns a matcher at the start of a grammar.

        With `free_text`, the control tokens that spell nothing are allowed outside of calls.

        A `lenient` matcher lets the answer go on where another would fail it.
        """
        matcher = llguidance.LLMatcher(self._vocabulary, lark, log_level=0, limits=_LIMITS)
        start = _Start(matcher, b"", self._silent * free_text, b"", self._measure)
        return Matcher(
            start._replace(
                mask=Matcher(start, matcher).mask(),  # a fault that shows now is still the request's
                unconstrained=b"\xff" * ceil_div(self._tokenizer.size, 8) * lenient,
            )
        )

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a part of an answer."""
        tokens: list[int] = []
        for part in self._split(text):
            tokens += [part] if isinstance(part, int) else self._tokenizer.encode(part, continues=True)
        return tokens


class _Pieces:
    """These are the tokens' bytes, spelled one at a time, since the library makes its own copy."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[int]) -> None:
        self._tokenizer, self._markers = tokenizer, set(markers)

    def __len__(self) -> int:
        return self._tokenizer.size

    def __getitem__(self, token: int) -> bytes:
        if token >= len(self):
            raise IndexError(token)
        # A leading 0xFF keeps a token out of all text, so that only its id in the grammar allows it.
        is_text = token not in self._tokenizer.stop_tokens
        return (
            is_text and self._tokenizer.piece(token, special=token in self._markers)
        ) or b"\xff<%d>" % token


class _TokenizerAdapter(SimpleNamespace):
    """This is a tokenizer in the form that llguidance's wrapper takes."""

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())
