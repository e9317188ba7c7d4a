"""N-gram drafts come from the context: they are what followed when the latest tokens last stood together."""

import sys

from pipe.engine.speculation.policy import Odds

_LONGEST_SEARCH = 16  # tokens; a longer match is hardly more telling
_LONGEST_CATCH_UP = 64  # after more new tokens than this, it searches anew and learns nothing from them
# An edit replaces a few tokens, and then the copy goes on nearby.
_COPY_TOKENS, _EDIT_TOKENS = 6, 16
# How often the next token follows, by the octave of the match's length. Each answer soon learns its own.
_PRIORS = (0.15, 0.4, 0.7, 0.85, 0.93)
_PRIOR_AFTER_EDIT = 0.75


class NgramMatcher:
    """This finds matches in one request's tokens. It keeps them as a string, which Python searches in C."""

    def __init__(self) -> None:
        self._text = ""
        self._source = 0  # where the match goes on; 0 without a match
        self._length = 0
        self._left_at: tuple[int, int] | None = None  # the source and position where a copy last broke off
        self._resumed = False
        self._odds, self._odds_after_edit = [Odds(prior) for prior in _PRIORS], Odds(_PRIOR_AFTER_EDIT)

    @property
    def chance(self) -> float:
        """Returns the chance that the first draft is right."""
        return self._current_odds().chance if self._source else 0.0

    def follow(self, tokens: list[int]) -> None:
        """Takes in the new tokens. Each tells how good its draft was, whether or not that was sent."""
        new = tokens[len(self._text) :]
        if len(new) > _LONGEST_CATCH_UP or not self._text:
            self._text += "".join(map(_character, new))
            self._search()
            return
        for token in new:
            self._text += _character(token)
            right = bool(self._source) and tokens[self._source] == token
            if self._source:
                self._current_odds().count(right)
            if right:
                self._source, self._length = self._source + 1, self._length + 1
                continue
            if self._length >= _COPY_TOKENS or self._resumed:
                self._left_at = self._source, len(self._text)
            self._search()

    def drafts(self, tokens: list[int], count: int) -> list[int]:
        """Returns the tokens after the match. A match that runs into the end of the tokens repeats."""
        period = tokens[self._source : self._source + count] if self._source else []
        return (period * count)[:count] if len(period) < count else period

    def _current_odds(self) -> Odds:
        if self._resumed and self._length < _COPY_TOKENS:
            return self._odds_after_edit
        return self._odds[min(self._length, _LONGEST_SEARCH).bit_length() - 1]

    def _search(self) -> None:
        """Finds the latest of the longest matches, unless an interrupted copy has one as long."""
        text, source, length = self._text, 0, 0
        stop = len(text) - 1
        while length < _LONGEST_SEARCH and (found := text.rfind(text[-length - 1 :], 0, stop)) >= 0:
            length += 1
            source = stop = found + length
        self._source, self._length, self._resumed = source, length, False
        if length and self._left_at and len(text) - self._left_at[1] <= _EDIT_TOKENS:
            near = self._left_at[0]
            found = text.find(text[-length:], near, min(near + _EDIT_TOKENS + length, len(text) - 1))
            if found >= 0:
                self._source, self._resumed = found + length, True


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
