"""A constraint for tests."""


class Spelling:
    """Allows exactly these tokens, in turn."""

    def __init__(self, tokens, on_advance=lambda: None):
        self.left, self._on_advance = list(tokens), on_advance

    def mask(self):
        return (1 << self.left[0]).to_bytes(128, "little")

    def advance(self, token):
        self._on_advance()
        assert token == self.left.pop(0)

    @property
    def finished(self):
        return not self.left

    def copy(self):
        return Spelling(self.left, self._on_advance)


class Fickle:
    """Bans one of the tokens 3, 4 and 5 at times, by all that came before, and ends after so many."""

    def __init__(self, length, taken=()):
        self._length, self._taken = length, list(taken)

    def mask(self):
        return (0b111000 & ~(8 << sum(self._taken) % 11)).to_bytes(128, "little")

    def advance(self, token):
        assert int.from_bytes(self.mask(), "little") >> token & 1
        self._taken.append(token)

    @property
    def finished(self):
        return len(self._taken) == self._length

    def copy(self):
        return Fickle(self._length, self._taken)
