"""A mask says which tokens a request's constraint allows next, or after some drafts."""

import time
from contextlib import suppress

from pipe.protocol.request import Constraint, is_allowed
from pipe.protocol.sizes import mask_bytes

# The coordinator waits for the masks of drafts, so they get little time, and a slow constraint none.
_SECONDS_FOR_DRAFTS = 0.005
_SLOW_SECONDS = 0.1


class Masks:
    """This keeps one request's masks. Its methods are called one at a time."""

    def __init__(self, constraint: Constraint, vocab_size: int) -> None:
        self._constraint, self._size = constraint, mask_bytes(vocab_size)
        self._next = b""
        self._drafts: list[int] = []
        self._masks: list[bytes] = []  # after each of those
        self._ahead: Constraint | None = None  # a copy that has taken them
        self._is_slow = False

    def first(self) -> bytes:
        self._next = self._mask(self._constraint)
        return self._next

    def advance(self, token: int) -> bytes | None:
        """Returns the mask after this token, or None if nothing may follow."""
        self._constraint.advance(token)
        if self._drafts[:1] == [token]:
            del self._drafts[0]
            self._next = self._masks.pop(0)
            return self._next
        self._drafts, self._masks, self._ahead = [], [], None
        return None if self._constraint.finished else self.first()

    def after(self, drafts: int) -> bytes:
        """Returns the mask after so many of the drafts that `foresee` has taken."""
        return self._masks[drafts - 1]

    def foresee(self, sent: list[int], drafts: list[int]) -> list[int]:
        """Returns the `drafts` that follow those `sent`, up to one that is banned or would end the answer."""
        wanted, deadline = sent + drafts, time.thread_time() + _SECONDS_FOR_DRAFTS
        if self._drafts[: len(wanted)] != wanted[: len(self._drafts)]:
            del self._drafts[len(sent) :], self._masks[len(sent) :]
            self._ahead = None
        with suppress(Exception):  # it is the request's only if the draft turns out right
            for token in wanted[len(self._drafts) :]:
                if self._is_slow or time.thread_time() > deadline or not self._take(token):
                    break
        return self._drafts[len(sent) : len(wanted)]

    def _take(self, draft: int) -> bool:
        if not is_allowed(self._masks[-1] if self._masks else self._next, draft):
            return False
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            ahead = self._constraint.copy()
            for token in self._drafts:
                ahead.advance(token)
        ahead.advance(draft)
        if ahead.finished:
            return False
        self._masks.append(self._mask(ahead))
        self._drafts.append(draft)
        self._ahead = ahead
        return True

    def _mask(self, constraint: Constraint) -> bytes:
        began = time.thread_time()
        mask = bytes(constraint.mask())[: self._size]
        self._is_slow |= time.thread_time() - began > _SLOW_SECONDS
        return mask
