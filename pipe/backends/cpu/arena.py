"""One block of memory for all that a stage holds."""

import mmap
from contextlib import suppress

import numpy as np

from pipe.backends.cpu.sizes import round_up
from pipe.formats.direct import Bytes


class Arena:
    def __init__(self, size: int) -> None:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        # Decode streams through all of it for every token; small pages would cost a TLB miss every 4 KiB.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._free: Bytes = np.frombuffer(memory, np.uint8)

    def take(self, size: int) -> Bytes:
        """The system backs a page only once it is written to."""
        assert size <= len(self._free), "the back end takes more than its footprint says"
        taken, self._free = self._free[:size], self._free[round_up(size) :]
        return taken

    def take_zeros(self, size: int) -> Bytes:
        """Backed at once, so that a shortage of memory shows at load."""
        taken = self.take(size)
        taken[:: mmap.PAGESIZE] = 0
        return taken
