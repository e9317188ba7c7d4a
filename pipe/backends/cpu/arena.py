"""An arena is a block of memory that a stage divides among all that it holds."""

import mmap
from contextlib import suppress

import numpy as np

from pipe.backends.cpu.sizes import aligned
from pipe.formats.io.direct import Bytes, aligned_bytes


class Arena:
    """An arena hands out aligned parts of one allocation, and takes none back."""

    def __init__(self, size: int, huge_pages: bool = True) -> None:
        self._free = aligned_bytes(size) if huge_pages else _in_small_pages(size)

    def take(self, size: int) -> Bytes:
        """Returns the next part. The system backs a page only once it is written to."""
        assert size <= len(self._free), "the back end takes more than its footprint says"
        taken, self._free = self._free[:size], self._free[aligned(size) :]
        return taken

    def take_zeros(self, size: int) -> Bytes:
        """Returns a part that is backed at once, so that a shortage of memory shows at load."""
        taken = self.take(size)
        taken[:: mmap.PAGESIZE] = 0
        return taken


def _in_small_pages(size: int) -> Bytes:
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages does not know the advice
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)
