"""Times work on a card."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from pipe.backends.cuda.device.driver import Buffer, Driver, Source

PROBES = Source("probe.cu", ("read_memory", "repeat_dot", "repeat_multiply_add"))

_BLOCK = (256, 1, 1)
_BLOCKS_PER_MULTIPROCESSOR = 12  # whole waves, whether one holds 1,024 or 1,536 threads
_NEVER = 0x1234567
_WORD_BYTES = 16
_CHAINS = 8  # CHAINS of kernels/probe.cu


class Probe:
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
        """The best try, since a card takes a while to leave its idle clocks."""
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
        """Gives the seconds that a kernel takes for a number of repeats."""
        kernel = (self._plain if source == PROBES else self.driver.load(source))[name]
        return lambda repeats: self.seconds(
            lambda: self.driver.launch(self.stream, kernel, self._grid, _BLOCK, (self._out, repeats, _NEVER)),
            1,
        )


@contextmanager
def probing(driver: Driver) -> Iterator[Probe]:
    with ExitStack() as held:
        yield Probe(driver, held)
