"""Counts bank conflicts and sectors for each line of the kernels: `print(driver.traffic)` after any launches
on a `CountingDriver`.
"""

import ctypes
import subprocess
from collections import defaultdict
from ctypes import Structure, c_uint64
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.support.emulator.build import HERE, kernel_library
from tests.support.emulator.driver import EmulatedDriver
from tests.support.emulator.modules import HostKernel, open_module, runtime

KINDS = ("global load", "shared load", "shared store", "ldmatrix")


class Tally(Structure):
    _fields_ = (
        ("kind", c_uint64),
        ("bytes", c_uint64),
        ("calls", c_uint64 * 8),
        ("requests", c_uint64),
        ("cost", c_uint64),
        ("least", c_uint64),
        ("fetched", c_uint64),
        ("needed", c_uint64),
    )


class Line(NamedTuple):
    """The accesses of one kind that a line makes. They cost sectors if global, and otherwise wavefronts."""

    kernel: str
    places: tuple[str, ...]  # "file:line" of the access, then of its callers
    kind: str
    bytes: int  # for each lane
    requests: int  # by a warp
    cost: int
    least: int  # without conflicts, or the request's distinct bytes in whole sectors
    fetched: int  # bytes, in the sectors that this line is the first to load since the block's last barrier
    needed: int  # those of them that any line loads before the next

    def __str__(self):
        counts = f"{self.cost / self.least:5.2f}x {self.cost:8} / {self.least:<8} {self.requests:8} requests"
        step = f"{self.fetched / self.needed:5.2f}x a step" if self.needed else ""
        return f"{counts} {step:13} {self.kind:12} {self.bytes:2} B  {' < '.join(self.places)}"


class Excess(NamedTuple):
    """These are the costs of some lines, each as a multiple of its least."""

    wavefronts: float
    sectors: float  # of each request
    step_sectors: float  # of a block between two barriers, which its L1 cache can merge

    @classmethod
    def of(cls, lines):
        shared, loads = (
            [line for line in lines if (line.kind == KINDS[0]) == side] for side in (False, True)
        )
        return cls(
            sum(line.cost for line in shared) / sum(line.least for line in shared),
            sum(line.cost for line in loads) / sum(line.least for line in loads),
            sum(line.fetched for line in loads) / sum(line.needed for line in loads),
        )

    def __str__(self):
        return "wavefronts {:.2f}x, sectors {:.2f}x for a request and {:.2f}x for a step".format(*self)


class Traffic:
    def __init__(self):
        self._counts = defaultdict(lambda: (0,) * 5)

    def add(self, key, *counts):
        self._counts[key] = tuple(map(sum, zip(self._counts[key], counts, strict=True)))

    def lines(self, kernel=""):
        """Those of the kernels whose names start so, the dearest first."""
        lines = (Line(*key, *counts) for key, counts in self._counts.items() if key[0].startswith(kernel))
        return sorted(lines, key=lambda line: -line.cost)

    def beyond(self, shorter):
        """Keeps the lines that ran more often than in `shorter`, which leaves a loop that ran longer."""
        loop = Traffic()
        for key, counts in self._counts.items():
            if key not in shorter._counts or counts[0] > shorter._counts[key][0]:
                loop.add(key, *counts)
        return loop

    def __str__(self):
        text = []
        for kernel in dict.fromkeys(key[0] for key in self._counts):
            lines = [line for line in self.lines() if line.kernel == kernel]
            text += [f"{kernel}: {Excess.of(lines)}", *(f"  {line}" for line in lines)]
        return "\n".join(text)


@cache
def places_of(library, calls):
    addresses = [hex(address - 1) for address in calls if address]  # the call ends where it returns to
    found = subprocess.run(
        ["addr2line", "-e", library, *addresses], capture_output=True, text=True, check=True
    )
    places = (Path(line.split()[0]).name for line in found.stdout.splitlines())
    return tuple(place for place in places if not (HERE / place.partition(":")[0]).exists())


class CountedKernel(HostKernel):
    counts_traffic = True

    def __init__(self, traffic, *arguments):
        super().__init__(*arguments)
        self.traffic = traffic

    def finish(self):
        tally = Tally()
        runtime().take_tally.restype = ctypes.c_bool
        while runtime().take_tally(ctypes.byref(tally)):
            key = self.name, places_of(self.module.path, tuple(tally.calls)), KINDS[tally.kind], tally.bytes
            self.traffic.add(key, tally.requests, tally.cost, tally.least, tally.fetched, tally.needed)


class CountingDriver(EmulatedDriver):
    """It counts in the kernels of `files`, or in all. Those are built unoptimized, and run slowly."""

    def __init__(self, *files, **options):
        super().__init__(**options)
        self.files, self.traffic = files, Traffic()

    def host_kernels(self, source):
        if self.files and Path(source.file).name not in self.files:
            return super().host_kernels(source)
        module = open_module(kernel_library(source, self.edit, is_counted=True), len(source.kernels))
        return [CountedKernel(self.traffic, name, module, index) for index, name in enumerate(source.kernels)]
