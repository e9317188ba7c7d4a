"""This writes the prompt for fill-in-the-middle, and ends such an answer where an editor wants it to."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pipe.errors import InputError
from pipe.text.parsing.answers import Part
from pipe.text.tokenizer.tokenizer import Tokenizer


class InfillInput(NamedTuple):
    """This is the text around the place in a file that is to be filled."""

    prefix: str
    suffix: str
    begun: str = ""  # the start of what fills it
    others: Sequence[tuple[str, str]] = ()  # the names and texts of other files


def infill_prompt(
    tokenizer: Tokenizer, given: InfillInput, encode: Callable[[str, int], list[int]]
) -> list[int]:
    """Returns the ids. `encode` takes a text, in which no token is special, and how many go before it."""
    marks = tokenizer.infill
    if lacking := [name for name in ("fim_pre", "fim_suf", "fim_mid") if name not in marks]:
        raise InputError(f"this model cannot fill in the middle: its vocabulary has no {lacking[0]} token")
    pieces: list[int | str] = [tokenizer.bos] if tokenizer.adds_bos and tokenizer.bos is not None else []
    if given.others and "fim_sep" in marks:
        pieces += [marks["fim_rep"], "project\n"] if "fim_rep" in marks else []
        for name, text in (*given.others, ("file", "")):
            pieces += [marks["fim_sep"], f"{name}\n{text}"]
    else:
        pieces += [f"{text}\n\n" for _, text in given.others]
    pieces += [marks["fim_pre"], given.prefix, marks["fim_suf"], given.suffix, marks["fim_mid"], given.begun]
    tokens: list[int] = []
    for piece in pieces:
        tokens += [piece] if isinstance(piece, int) else encode(piece, len(tokens))
    return tokens


class LineLimits:
    """This ends an answer before a later line that is indented too little, or that begins too late."""

    stop_string, made_calls = "", False

    def __init__(self, indent: int, seconds: float) -> None:
        self.finished = False
        self._indent, self._seconds = indent, seconds
        self._deadline: float | None = None
        self._margin: str | None = None  # the white space of a later line that has no text yet

    def push(self, text: str, *, last: bool = False) -> list[Part]:
        self._deadline = self._deadline or time.monotonic() + self._seconds
        kept = ""
        for character in text:
            if self._margin is not None and character in " \t\r":
                self._margin += character
                continue
            if self._margin is not None and character != "\n" and len(self._margin) < self._indent:
                self.finished = True
                break
            kept += (self._margin or "") + character
            self._margin = "" if character == "\n" else None
            if character == "\n" and self._seconds and time.monotonic() > self._deadline:
                self.finished = True
                break
        kept += self._margin if last and self._margin and not self.finished else ""
        return [Part("content", kept)] if kept else []
