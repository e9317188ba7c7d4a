"""This module turns generated tokens into text that is safe to show at once."""

import codecs
from collections.abc import Collection, Sequence

from pipe.errors import InputError
from pipe.text.tokenizer.tokenizer import Tokenizer

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256


class StopStrings:
    """This cuts a text before its first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = ""
        self._stops = [text for text in stops if text]
        self._held = ""
        self._hidden: list[int] = []  # places in the held text

    def push(self, text: str, *, hidden: bool = False) -> str:
        """Takes more text, and returns what is safe to show.

        `hidden` text counts towards a stop string, but is never passed on.
        """
        if self.found:
            return ""
        if hidden:
            self._hidden += range(len(self._held), len(self._held) + len(text))
        self._held += text
        if matches := [(start, stop) for stop in self._stops if (start := self._held.find(stop)) >= 0]:
            # The one that is complete first, which does not depend on how the text came.
            start, self.found = min(matches, key=lambda match: (match[0] + len(match[1]), match[0]))
            self._held = self._held[:start]
            return self.flush()
        return self._release(
            min([len(self._held), *(_possible_start(stop, self._held) for stop in self._stops)])
        )

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if hidden := set(self._hidden):
            text = "".join(character for place, character in enumerate(text) if place not in hidden)
            self._hidden = [place - count for place in self._hidden if place >= count]
        return text


class TextStream:
    """This decodes one answer's text.

    What `push` and a last `flush` return adds up to it, cut before any stop string.

    `strip_space_prefix` is for chat answers. A SentencePiece model opens one with the space that its
    tokenizer puts before every text, which is no part of the answer. Other tokenizers are unaffected.
    Control tokens spell nothing, except those in `shown`, but a stop string may name any.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        strip_space_prefix: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        stop = checked_stops(stop)
        self._stops, self._named = StopStrings(stop), "\0".join(stop)
        self._shown = shown
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._expects_space = strip_space_prefix and tokenizer.adds_space_prefix

    @property
    def stopped(self) -> str:
        """Returns the stop string that ended the text."""
        return self._stops.found

    def push(self, token: int) -> str:
        spelling = self._tokenizer.control.get(token)
        if spelling and spelling in self._named and token not in self._shown:
            return self._stops.push(spelling, hidden=True)
        text = self._decoder.decode(self._tokenizer.piece(token, special=token in self._shown))
        if text and self._expects_space:
            text, self._expects_space = text.removeprefix(" "), False
        return self._stops.push(text)

    def flush(self) -> str:
        """Returns whatever is still held when generation ends. An unfinished character becomes U+FFFD."""
        return self._stops.push(self._decoder.decode(b"", final=True)) + self._stops.flush()


def checked_stops(stop: str | Sequence[str]) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(each, str) for each in stops):
        raise InputError("stop must be a string or a list of strings")
    if len(stops) > MAX_STOP_STRINGS:
        raise InputError(f"there are {len(stops):,} stop strings; the limit is {MAX_STOP_STRINGS}")
    if (longest := max(map(len, stops), default=0)) > MAX_STOP_LENGTH:
        raise InputError(f"a stop string has {longest:,} characters; the limit is {MAX_STOP_LENGTH}")
    return stops


def _possible_start(stop: str, text: str) -> int:
    """Returns the first position from which the rest of `text` begins `stop`, or the end of `text`."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
