"""This module matches patterns on text that arrives bit by bit.

Each method is a generator that pauses until enough text has come, so a parser reads like one for whole text.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], None]

_JSON_MARKS = regex.compile(r'\\.|["{}\[\]]|\\$', regex.DOTALL)


class Reader:
    """A reader holds the text that has arrived and is not yet read."""

    def __init__(self) -> None:
        self.text = ""  # arrived, and not read yet
        self.ended = False

    @property
    def exhausted(self) -> bool:
        return self.ended and not self.text

    def take(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Reads the pattern if it comes next."""
        while (match := pattern.match(self.text, partial=not self.ended)) and match.partial:
            yield
        if match:
            self.text = self.text[match.end() :]
        return match

    def skip(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Does as `take`, but the text may also end inside it."""
        if not (match := (yield from self.take(pattern))) and pattern.match(self.text, partial=True):
            self.text = ""
        return match

    def skip_space(self) -> Reading[None]:
        while not self.text.strip() and not self.ended:
            self.text = ""
            yield
        self.text = self.text.lstrip()

    def until(
        self, pattern: regex.Pattern[str], last: regex.Pattern[str] | None = None, *, sink: Sink
    ) -> Reading[regex.Match[str] | None]:
        """Passes text on as soon as it cannot be part of the pattern, then reads the pattern.

        `last` is a start of the pattern that will do where the text ends.
        """
        while True:
            match = pattern.search(self.text, partial=not self.ended)
            if last and self.ended and not match:
                match = last.search(self.text)
            if match and not match.partial and not self.ended:
                # The library prefers any whole match, even to one that starts earlier and is still coming.
                coming = _unfinished(pattern).search(self.text, partial=True)
                match = coming if coming and coming.start() <= match.start() else match
            self.pass_on(match.start() if match else len(self.text), sink)
            if match and not match.partial:
                self.text = self.text[len(match[0]) :]
                return match
            if self.ended:
                return None
            yield

    def json_value(self, sink: Sink) -> Reading[None]:
        """Passes on one object, array or string, up to the mark that closes it."""
        depth, in_string = 0, False
        while True:
            end = len(self.text)
            for mark in _JSON_MARKS.finditer(self.text):
                if mark[0] == "\\" and not self.ended:
                    end = mark.start()
                elif mark[0] == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += (mark[0] in "{[") - (mark[0] in "}]")
                if not depth and not in_string:
                    self.pass_on(mark.end(), sink)
                    return
            self.pass_on(end, sink)
            if self.ended:
                return
            yield

    def pass_on(self, count: int, sink: Sink) -> None:
        if count:
            sink(self.text[:count])
            self.text = self.text[count:]


@cache
def _unfinished(pattern: regex.Pattern[str]) -> regex.Pattern[str]:
    """Returns a pattern that matches only in part: where the text ends inside the pattern."""
    return regex.compile(f"(?:{pattern.pattern})(*FAIL)")
