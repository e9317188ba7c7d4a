"""The null driver is the real driver's Python, through cuda-bindings, on a libcuda that does nothing.

Opening one changes the process for good: from then on it cannot reach a real GPU.
"""

import ctypes
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from bench.support.random_routes import RandomRoutes
from pipe.backends.cuda.device.driver import (
    Argument,
    Buffer,
    Extent,
    HostMemory,
    Identity,
    Kernel,
    Source,
    Stream,
)
from pipe.backends.cuda.device.nvidia import cublas
from pipe.backends.cuda.device.nvidia.driver import NvidiaDriver
from tests.support.emulator.build import cached_library, run_compiler

_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")


class NullDriver(NvidiaDriver):
    """This driver compiles nothing, and answers the download of a route with a random one."""

    def __init__(self) -> None:
        path = cached_library(
            "null", (_SOURCE.read_text(), _FLAGS), lambda path: run_compiler(*_FLAGS, _SOURCE, "-o", path)
        )
        self._library = ctypes.CDLL(str(path))  # from now on, the system's answer to libcuda.so.1
        self._library.take_calls.restype = ctypes.c_char_p
        cublas.load_library = lambda name: self._library
        self._routes, self._kernels = RandomRoutes(), dict[str, Kernel]()
        super().__init__(0, Identity("Null driver", "", (8, 6), 82, 1 << 40, 13000))

    def take_calls(self) -> Counter[str]:
        """Returns how often each function was called since the last time."""
        found, calls = Counter[str](), ctypes.c_uint64()
        for number in count():
            if not (name := self._library.take_calls(ctypes.c_size_t(number), ctypes.byref(calls))):
                break
            found[name.decode()] += calls.value
        return +found

    def load(self, source: Source) -> Mapping[str, Kernel]:
        return {
            name: self._kernels.setdefault(name, Kernel(1 + len(self._kernels))) for name in source.kernels
        }

    def launch(
        self,
        stream: Stream,
        kernel: Kernel,
        grid: Extent,
        block: Extent,
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
    ) -> None:
        super().launch(stream, kernel, grid, block, arguments, shared_bytes)
        if kernel == self._kernels.get("route"):
            self._routes.note_launch(arguments)

    def download(self, stream: Stream, target: HostMemory, source: Buffer) -> None:
        super().download(stream, target, source)
        self._routes.fill(target, source)
