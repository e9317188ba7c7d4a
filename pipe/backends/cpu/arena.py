"""One block of memory for all that a stage holds."""

import mmap

from pipe.backends.cpu.sizes import round_up
from pipe.formats.direct import Bytes, aligned_bytes


class Arena:
    def __init__(self, size: int) -> None:
        self._free = aligned_bytes(size)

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
