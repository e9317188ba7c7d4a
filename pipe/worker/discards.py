"""How a stage learns that a micro-batch of drafts is void. It then marks the header as "skipped".

The coordinator puts two keys into headers:
  "follows": this micro-batch and the one before it each hold one chunk, and this goes on from that.
  "voids": so many micro-batches just before this one are void.
"""

from collections import deque
from collections.abc import Sequence

from pipe.transport.link import Header
from pipe.worker.sampler import NO_TOKEN, Pick


class Discards:
    def __init__(self, slots: int) -> None:
        self._recent: deque[Header] = deque(maxlen=slots)
        self._next_token: int | None = None  # that the newest of them has led to, once the last stage knows

    def admit(self, header: Header) -> None:
        for back in range(header.get("voids", 0)):
            self._recent[-1 - back]["skipped"] = True
        if "follows" in header and ("skipped" in self._recent[-1] or _starts_wrong(header, self._next_token)):
            header["skipped"] = True
        self._recent.append(header)
        self._next_token = None

    def judge(self, header: Header, picks: Sequence[Pick | None]) -> None:
        """The last stage knows of a wrong draft before the coordinator does."""
        if len(header["chunks"]) != 1 or not picks:
            return
        *checked, token = (picked.token if picked else NO_TOKEN for picked in picks)
        if checked and checked != header["chunks"][0][0][-len(checked) :]:
            token = NO_TOKEN
        later: list[Header] = []
        for each in reversed(self._recent):
            if each is header:
                break
            later.insert(0, each)
        if not later:
            self._next_token = token
        elif "follows" in later[0] and _starts_wrong(later[0], token):
            for each in later:
                if "follows" not in each:
                    break
                each["skipped"] = True


def _starts_wrong(header: Header, token: int | None) -> bool:
    return token is not None and header["chunks"][0][0][0] != token
