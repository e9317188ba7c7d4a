"""This times work on a GPU, and finds how fast it reads its VRAM and takes uploads."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda.device.driver import Buffer, Driver, DriverError, PinError, Source
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.sources import source_files
from pipe.backends.cuda.sizes import UPLOAD_BUFFERS
from pipe.backends.cuda.upload import StagingBuffers
from pipe.formats.io.direct import aligned_bytes

PROBES = Source("probe.cu", ("read_memory", "repeat_dot", "repeat_multiply_add", "copy_word"))

_BLOCK = (256, 1, 1)
_BLOCKS_PER_MULTIPROCESSOR = 12  # whole waves, whether one holds 1,024 or 1,536 threads
_NEVER = 0x1234567
_WORD_BYTES = 16
_CHAINS = 8  # CHAINS of kernels/probe.cu

READ_BYTES = 1 << 30  # far more than any GPU's cache; less if the GPU is nearly full
UPLOAD_BYTES = 64 << 20
_STAGED_PIECES = 64  # each about as large as a matrix of a small expert
_TRIES = 8
_CALLS = 4  # in a try, so that the wait for the last counts for little


class Probe:
    """A probe times work on a stream of its own. Its buffers are freed when `probing` ends."""

    def __init__(self, driver: Driver, held: ExitStack) -> None:
        self.driver, self._held = driver, held
        self.stream = driver.new_stream()
        self._out = self.allocate(4)
        self._grid = (driver.identity.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, 1, 1)
        self.steps_per_repeat = self._grid[0] * _BLOCK[0] * _CHAINS
        self._plain = driver.load(PROBES)

    def allocate(self, size: int) -> Buffer:
        buffer = self.driver.allocate(size)
        self._held.callback(self.driver.free, buffer)
        return buffer

    def seconds(self, enqueue: Callable[[], object], tries: int) -> float:
        """Returns the time of the best try, since a GPU takes a while to leave its idle clocks."""
        times = []
        for _ in range(tries):
            start = time.perf_counter()
            enqueue()
            self.driver.await_stream(self.stream)
            times.append(time.perf_counter() - start)
        return min(times)

    def read(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            words = buffer.part(min(-buffer.address % _WORD_BYTES, buffer.size))
            arguments = (self._out, words, np.int64(words.size // _WORD_BYTES), _NEVER)
            self.driver.launch(self.stream, self._plain["read_memory"], self._grid, _BLOCK, arguments)

    def repeater(self, source: Source, name: str) -> Callable[[int], float]:
        """Returns a function that gives the seconds that a kernel takes for a number of repeats."""
        kernel = (self._plain if source == PROBES else self.driver.load(source))[name]
        return lambda repeats: self.seconds(
            lambda: self.driver.launch(self.stream, kernel, self._grid, _BLOCK, (self._out, repeats, _NEVER)),
            1,
        )


@contextmanager
def probing(driver: Driver) -> Iterator[Probe]:
    with ExitStack() as held:
        yield Probe(driver, held)


def cublas_obstacle(driver: Driver) -> str:
    """Returns why cuBLAS cannot be called, or "" if it can."""
    with probing(driver) as probe:
        out, zeros = probe.allocate(4 * 8 * 8), probe.allocate(2 * 8 * 8)
        driver.zero(probe.stream, zeros)
        try:
            driver.matmul(probe.stream, out, zeros, zeros, (8, 8, 8))
        except DriverError as error:
            return str(error)
    return ""


class Rates(NamedTuple):
    """These are a GPU's bandwidths: of its VRAM, and of uploads."""

    memory_bytes_per_second: float
    pcie_bytes_per_second: float  # from the host, out of pinned memory if that is allowed
    staged_bytes_per_second: float  # out of other memory, through staging buffers


ASSUMED_RATES = Rates(300e9, 6e9, 3e9)  # a modest GPU, for one whose timing fails


def measure_rates(driver: Driver) -> Rates:
    """Returns the GPU's bandwidths, which are measured once for each GPU and driver."""
    key = driver.identity, source_files("probe.cu"), Rates._fields
    return Rates(*remembered("rates", key, lambda: _measure(driver)))


def _measure(driver: Driver) -> Rates:
    if driver.free_bytes() < READ_BYTES // 2:  # a wrong figure would be kept
        raise DriverError("too little of its memory is free to time it")
    pinned, unpinned = aligned_bytes(UPLOAD_BYTES), np.ones(UPLOAD_BYTES, np.uint8)
    pinned.fill(1)
    buffers = pinned[: UPLOAD_BUFFERS * UPLOAD_BYTES // _STAGED_PIECES]
    with probing(driver) as probe, closing(StagingBuffers(driver, probe.stream, buffers)) as staging:
        target = probe.allocate(UPLOAD_BYTES)

        def rate(amount: int, enqueue: Callable[[], object]) -> float:
            return _CALLS * amount / probe.seconds(lambda: [enqueue() for _ in range(_CALLS)], _TRIES)

        def stage() -> None:
            staging.upload(target, unpinned)
            staging.flush()

        with suppress(PinError):
            driver.pin(pinned)
        try:
            pcie = rate(UPLOAD_BYTES, lambda: driver.upload(probe.stream, target, pinned))
            staged = rate(UPLOAD_BYTES, stage)
        finally:
            driver.unpin(pinned)
        memory = probe.allocate(min(READ_BYTES, driver.free_bytes() // 2))
        return Rates(rate(memory.size, lambda: probe.read(memory)), pcie, min(staged, pcie))
