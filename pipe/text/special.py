"""Finding control and user-defined tokens in text, before anything else is encoded."""

import re
from collections.abc import Collection, Iterator

from pipe.text.vocabulary import Kind, Vocabulary

_ASCII_SPACES = " \t\n\v\f\r"


class SpecialTokens:
    def __init__(
        self, vocabulary: Vocabulary, kinds: Collection[Kind], space_eaters: Collection[int]
    ) -> None:
        """Look for tokens of the given kinds. Those in `space_eaters` take the white space after them."""
        tokens = [match.start() for match in re.finditer(b"[%b]" % bytes(kinds), vocabulary.kinds)]
        found = [(vocabulary.texts[token], token) for token in tokens]
        self._longest_first = sorted(found, key=lambda entry: -len(entry[0].encode()))
        self._space_eaters = space_eaters

    def split(self, text: str) -> Iterator[str | int]:
        """Yield the special tokens' ids and the non-empty stretches of text between them."""
        position = 0
        for start, end, token in sorted(self._find(text)):
            if position < start:
                yield text[position:start]
            yield token
            position = end
        if position < len(text):
            yield text[position:]

    def _find(self, text: str) -> Iterator[tuple[int, int, int]]:
        # Where two overlap the longer wins, even if it starts later, so one left-to-right pass will not do.
        taken = bytearray(len(text))
        present = set(text)
        for spelling, token in self._longest_first:
            start = text.find(spelling) if spelling[0] in present else -1
            while start >= 0:
                end = start + len(spelling)
                if (last_taken := taken.rfind(1, start, end)) >= 0:
                    end = taken.find(0, last_taken)
                    if end < 0:
                        break
                else:
                    if token in self._space_eaters:
                        while end < len(text) and text[end] in _ASCII_SPACES and not taken[end]:
                            end += 1
                    taken[start:end] = b"\1" * (end - start)
                    yield start, end, token
                start = text.find(spelling, end)
