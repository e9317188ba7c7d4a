"""This module finds control and user-defined tokens in text, before anything else is encoded."""

from collections.abc import Collection, Iterator, Mapping

_ASCII_SPACES = " \t\n\v\f\r"


class SpecialTokens:
    """This is a set of tokens that are found in text by their spellings."""

    def __init__(self, spellings: Mapping[int, str], rstrip_tokens: Collection[int] = ()) -> None:
        """Indexes the spellings. The `rstrip_tokens` take the white space after them."""
        self.spellings = spellings
        found = [(text, token) for token, text in sorted(spellings.items())]
        self._longest_first = sorted(found, key=lambda entry: -len(entry[0].encode()))
        self.initials = {text[0] for text in spellings.values()}
        self._rstrip_tokens = rstrip_tokens

    def split(self, text: str) -> Iterator[str | int]:
        """Yields the special tokens' ids and the non-empty runs of text between them."""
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
        if not (present := {initial for initial in self.initials if initial in text}):
            return
        taken = bytearray(len(text))
        for spelling, token in self._longest_first:
            start = text.find(spelling) if spelling[0] in present else -1
            while start >= 0:
                end = start + len(spelling)
                if (last_taken := taken.rfind(1, start, end)) >= 0:
                    end = taken.find(0, last_taken)
                    if end < 0:
                        break
                else:
                    if token in self._rstrip_tokens:
                        while end < len(text) and text[end] in _ASCII_SPACES and not taken[end]:
                            end += 1
                    taken[start:end] = b"\1" * (end - start)
                    yield start, end, token
                start = text.find(spelling, end)
