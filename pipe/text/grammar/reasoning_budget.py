"""This module ends reasoning after so many tokens, by leaving the model no choice but the closing marker."""

import copy
from typing import TYPE_CHECKING

from pipe.text.parsing.answer_formats import ReasoningFormat, ToolFormat
from pipe.text.parsing.answer_patterns import any_of, breaks
from pipe.text.tokenizer.tokenizer import Tokenizer
from pipe.units import ceil_div

if TYPE_CHECKING:
    from pipe.text.grammar.matcher import Matcher

_RECENT_BYTES = 512  # more than any marker, or the head of a call


class ReasoningBudget:
    """This is a `Constraint` for the engine, on top of the answer's grammar if it has one."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        reasoning: ReasoningFormat,
        calls: ToolFormat | None,
        matcher: "Matcher | None",
        begun: str,
        tokens: int,
        message: str,
    ) -> None:
        """Allows the reasoning so many `tokens`.

        `begun` is the start of the answer that the prompt holds. `message` goes before the marker.
        """
        self._tokenizer, self._matcher, self._left = tokenizer, matcher, tokens
        self._opening, self._end = any_of(reasoning.opening), breaks(reasoning, calls, reasoning.closing)
        self._closing = [
            *tokenizer.encode(message, continues=True),
            *tokenizer.encode(reasoning.closing, parse_special=True, continues=True),
        ]
        self._reopens = bool(reasoning.framing)
        self._everything = ((1 << tokenizer.size) - 1).to_bytes(ceil_div(tokenizer.size, 8), "little")
        self._forced: list[int] = []
        self._recent, self._is_open, self._may_open = b"", False, True
        self._read(begun.encode())

    def copy(self) -> "ReasoningBudget":
        twin = copy.copy(self)
        twin._matcher = self._matcher and self._matcher.copy()
        return twin

    def mask(self) -> bytes:
        if self._forced:
            return (1 << self._forced[0]).to_bytes(len(self._everything), "little")
        return self._matcher.mask() if self._matcher else self._everything

    def advance(self, token: int) -> None:
        if self._matcher:
            self._matcher.advance(token)
        self._forced = self._forced[1:]
        self._left -= self._is_open
        self._read(self._tokenizer.piece(token, special=True))

    @property
    def finished(self) -> bool:
        return bool(self._matcher and self._matcher.finished)

    def _read(self, piece: bytes) -> None:
        if not (self._is_open or self._may_open):
            return
        recent = self._recent + piece
        text = recent.decode(errors="surrogateescape")
        if not self._is_open:
            find = self._opening.search if self._reopens else self._opening.match
            if opening := find(text):
                text, self._is_open = text[opening.end() :], True
            self._may_open = self._reopens or (not opening and bool(find(text, partial=True)))
        if self._is_open and (end := self._end.search(text)):
            text, self._is_open = text[end.end() :], False
        self._recent = text.encode(errors="surrogateescape")[-_RECENT_BYTES:]
        # Not within a character, nor within the start of a call.
        is_due = (
            self._is_open and self._left <= 0 and not self._forced and not "\udc80" <= text[-1:] <= "\udcff"
        )
        if is_due and (not self._matcher or self._matcher.allows(self._closing)):
            self._forced = self._closing
