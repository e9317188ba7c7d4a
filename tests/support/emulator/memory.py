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
        self.mapped = set()  # the buffers of host memory that kernels may touch
        self._ranges = None

    def allocate(self, size):
        if size > self.free_bytes:
            raise MemoryError(f"{size} bytes do not fit on the GPU, which has {self.free_bytes} free")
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

    def unmap(self, address, size):
        self.mapped = {each for each in self.mapped if not 0 <= each.address - address < size}

    def require(self, buffer):
        """Returns the allocation or the mapped memory that holds it."""
        before = bisect_right(self.starts, buffer.address)
        nearest = [Buffer(start, self.allocations[start].size) for start in self.starts[before - 1 : before]]
        for whole in (*nearest, *self.mapped):
            if 0 <= buffer.address - whole.address <= whole.size - buffer.size:
                return whole
        raise DriverError(f"{buffer} is not memory of this GPU")

    def rest_of_allocation(self, address):
        whole = self.require(Buffer(address, 0))
        return whole.part(address - whole.address)

    def flag(self, buffer):
        if buffer.address % 4 or self.require(word := buffer.part(0, 4)) not in self.mapped:
            raise DriverError(f"{buffer} is not an aligned word of mapped memory")
        return self.view(word, np.int32)  # CUDA's comparison is signed

    def view(self, buffer, dtype=np.uint8):
        self.require(buffer)
        return np.frombuffer((ctypes.c_char * buffer.size).from_address(buffer.address), dtype)

    def ranges(self):
        if self._ranges is None:
            self._ranges = Ranges((address, memory.size) for address, memory in self.allocations.items())
        return self._ranges
