"""A block pool tracks the blocks of one state group, such as those of the paged KV cache."""

from collections import OrderedDict
from collections.abc import Iterable

from pipe.program.batch import DROPPED


class BlockPool:
    """Each block is free, held by sequences, or idle, which means kept only for prefix caching."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.free = list(reversed(range(count)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * count
        self._kept: set[int] = set()

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def has_room(self, lacking: int, shared: Iterable[int]) -> bool:
        """Says whether so many blocks can be taken, once these are shared and so no longer idle."""
        return lacking + sum(block in self.idle for block in shared) <= self.available

    def take_free(self) -> int:
        block = self.free.pop()
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._holders[block] += 1
        self.idle.pop(block, None)

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._kept:
            self.idle[block] = None
        else:
            self.free.append(block)

    def release_table(self, table: Iterable[int]) -> None:
        for block in table:
            if block != DROPPED:
                self.release(block)

    def touch(self, block: int) -> None:
        if block in self.idle:
            self.idle.move_to_end(block)

    def keep(self, block: int) -> None:
        """Marks a held block to turn idle rather than free once it is released."""
        self._kept.add(block)

    def forget(self, block: int) -> None:
        self._kept.remove(block)
        if block in self.idle:
            del self.idle[block]
            self.free.append(block)
