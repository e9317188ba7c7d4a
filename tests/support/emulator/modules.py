"""Loads compiled kernels, and runs one grid at a time."""

import ctypes
import subprocess
import threading
from array import array
from ctypes import POINTER, Structure, c_char_p, c_uint, c_uint64, c_void_p
from functools import cache
from itertools import chain

from pipe.backends.cuda.device.driver import DriverError
from tests.support.emulator.build import runtime_library

Extent = c_uint * 3
Range = c_uint64 * 2  # also a list of ranges: its address and length
ONE_GRID = threading.Lock()


class Entry(Structure):
    _fields_ = (("kernel", c_void_p), ("invoke", c_void_p), ("signature", c_char_p))


class Launch(Structure):
    _fields_ = (
        ("entry", Entry),
        ("arguments", c_char_p),
        ("grid", Extent),
        ("block", Extent),
        ("dynamic_shared_bytes", c_uint64),
        ("seed", c_uint64),
        ("buffers", Range),
        ("allocations", Range),
        ("image", Range),
        ("static_shared", Range),
        ("shared_variables", Range),
        ("counts_traffic", c_uint64),
    )


class Ranges:
    def __init__(self, pairs):
        self.words = array("Q", chain.from_iterable(pairs))
        self.native = self.words.buffer_info()[0], len(self.words) // 2


@cache
def runtime():
    library = ctypes.CDLL(str(runtime_library()))
    library.run_grid.argtypes, library.run_grid.restype = [POINTER(Launch)], c_char_p
    return library


def thread_local_symbols(path):
    """Name, offset and size of each."""
    table = subprocess.run(["readelf", "-sW", path], capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in table.splitlines() if " TLS " in line)
    return [(row[-1], int(row[1], 16), int(row[2], 0)) for row in rows]


class Module:
    def __init__(self, path, count):
        runtime()  # which the library needs
        self.path = path
        self.library = library = ctypes.CDLL(str(path))
        for function in (library.locate_shared_anchor, library.image_start, library.image_end):
            function.restype = c_void_p
        self.entries = (Entry * count)()
        library.list_entries(self.entries)
        self.image = library.image_start(), library.image_end() - library.image_start()
        symbols = thread_local_symbols(path)
        self.anchor = next(offset for name, offset, _ in symbols if "shared_anchor" in name)
        self.shared_bytes = max(offset + size for _, offset, size in symbols)
        self.variables = Ranges((at, size) for name, at, size in symbols if "shared_anchor" not in name)


open_module = cache(Module)


class HostKernel:
    counts_traffic = False

    def __init__(self, name, module, index):
        self.name, self.module, self.entry = name, module, module.entries[index]
        self.signature = self.entry.signature.decode()

    def run(self, grid, block, slots, shared_bytes, seed, buffers, allocations):
        module = self.module
        shared = module.library.locate_shared_anchor() - module.anchor, module.shared_bytes  # this thread's
        memory = buffers.native, allocations.native, module.image, shared, module.variables.native
        launch = Launch(self.entry, slots, grid, block, shared_bytes, seed, *memory, self.counts_traffic)
        with ONE_GRID:
            fault = runtime().run_grid(launch)
            self.finish()
            if fault:
                where = tuple(Extent.in_dll(runtime(), "blockIdx"))
                raise DriverError(f"{self.name}, block {where}: {fault.decode()}")

    def finish(self):
        """Called after a launch, before any other thread's."""
