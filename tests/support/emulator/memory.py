"""An emulated GPU's memory. Its addresses are the host's own."""

import ctypes
import mmap
from bisect import bisect_right, insort

import numpy as np

from pipe.backends.cuda.device.driver import Buffer, DriverError
from tests.support.emulator.modules import Ranges

POISON = 0xFF  # NaN as any float, -1 as any integer
ALIGNMENT = 256  # all that a GPU promises, so allocations get no more


class GpuMemory:
    def __init__(self, capacity):
        self.free_bytes = capacity
        self.allocations = {}  # by address
        self.starts = []
        self._ranges = None

    def allocate(self, size):
        if size > self.free_bytes:
            raise MemoryError(f"{size} bytes do not fit on the card, which has {self.free_bytes} free")
        mapping = mmap.mmap(-1, ALIGNMENT + size + 1, mmap.MAP_PRIVATE)
        memory = np.frombuffer(mapping, np.uint8, size + 1, ALIGNMENT)
        memory[:] = POISON
        address = memory.ctypes.data
        self.allocations[address] = memory[:size]
        insort(self.starts, address)
        self.free_bytes -= size
        self._ranges = None
        return Buffer(address, size)

    def free(self, buffer):
        if buffer.address not in self.allocations:
            raise DriverError(f"{buffer} was not allocated, or is already free")
        self.free_bytes += self.allocations.pop(buffer.address).size
        self.starts.remove(buffer.address)
        self._ranges = None

    def require(self, buffer):
        start = self.starts[bisect_right(self.starts, buffer.address) - 1] if self.starts else None
        if start is None or not 0 <= buffer.address - start <= self.allocations[start].size - buffer.size:
            raise DriverError(f"{buffer} is not memory of this card")

    def rest_of_allocation(self, address):
        self.require(Buffer(address, 0))
        start = self.starts[bisect_right(self.starts, address) - 1]
        return Buffer(start, self.allocations[start].size).part(address - start)

    def view(self, buffer, dtype=np.uint8):
        self.require(buffer)
        return np.frombuffer((ctypes.c_char * buffer.size).from_address(buffer.address), dtype)

    def ranges(self):
        if self._ranges is None:
            self._ranges = Ranges((address, memory.size) for address, memory in self.allocations.items())
        return self._ranges
