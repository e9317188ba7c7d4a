"""A stage skips the micro-batches that it knows to hold only rejected drafts."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pipe.protocol.messages import NO_TOKEN, BatchFailed, MicroBatch, Sample


@dataclass(eq=False, slots=True)
class DiscardMark:
    """A mark says whether a stage skips a micro-batch, which it may learn while that is queued."""

    skipped: bool = False
    first_token: int | None = None  # only if the micro-batch goes on from the one before it

    def starts_wrong(self, token: int | None) -> bool:
        return token is not None and self.first_token is not None and self.first_token != token


class Discards:
    """This keeps the marks of a stage's latest micro-batches, and sets them from hints and from samples."""

    def __init__(self, slots: int) -> None:
        self._recent: deque[DiscardMark] = deque(maxlen=slots)
        self._next_token: int | None = None  # that the newest of them has led to, once the last stage knows

    def admit(self, batch: MicroBatch | BatchFailed) -> DiscardMark:
        """Returns the mark of a micro-batch that has just arrived. A failed one keeps its place."""
        mark = DiscardMark()
        if isinstance(batch, MicroBatch):
            for back in range(batch.rejected_before):
                self._recent[-1 - back].skipped = True
            mark.skipped = batch.skipped
            if batch.follows:
                (chunk,) = batch.chunks
                mark.first_token = chunk.tokens[0]
                mark.skipped |= self._recent[-1].skipped or mark.starts_wrong(self._next_token)
        self._recent.append(mark)
        self._next_token = None
        return mark

    def check_drafts(self, batch: MicroBatch, mark: DiscardMark, samples: Sequence[Sample | None]) -> None:
        """Marks what follows a wrong draft, of which the last stage knows before the coordinator does."""
        if len(batch.chunks) != 1 or not samples:
            return
        (chunk,) = batch.chunks
        *checked, token = (sample.token if sample else NO_TOKEN for sample in samples)
        if checked and checked != chunk.tokens[-len(checked) :]:
            token = NO_TOKEN
        later: list[DiscardMark] = []
        for each in reversed(self._recent):
            if each is mark:
                break
            later.insert(0, each)
        if not later:
            self._next_token = token
        elif later[0].starts_wrong(token):
            for each in later:
                if each.first_token is None:
                    break
                each.skipped = True
