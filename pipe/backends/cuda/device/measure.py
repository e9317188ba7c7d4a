"""These rates say how fast a GPU reads its VRAM and takes uploads."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda.device.driver import Driver, DriverError, PinError
from pipe.backends.cuda.device.probe import probing
from pipe.backends.cuda.footprint import UPLOAD_BUFFERS
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.sources import source_files
from pipe.backends.cuda.upload import StagingBuffers
from pipe.formats.io.direct import aligned_bytes

READ_BYTES = 1 << 30  # far more than any GPU's cache; less if the GPU is nearly full
UPLOAD_BYTES = 64 << 20
_STAGED_PIECES = 64  # each about as large as a matrix of a small expert
_TRIES = 8
_CALLS = 4  # in a try, so that the wait for the last counts for little


class Rates(NamedTuple):
    memory_bytes_per_second: float
    pcie_bytes_per_second: float  # from the host, out of pinned memory if that is allowed
    staged_bytes_per_second: float  # out of other memory, through staging buffers


ASSUMED_RATES = Rates(300e9, 6e9, 3e9)  # a modest GPU, for one whose timing fails


def measure_rates(driver: Driver) -> Rates:
    """Once for each GPU and driver."""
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
