"""This detects spilled VRAM: under WSL2, an allocation that does not fit succeeds all the same, in RAM."""

import platform
from collections.abc import Iterable, Iterator
from functools import partial

from pipe.backends.cuda.device.discovery import machine
from pipe.backends.cuda.device.driver import Buffer, Driver, DriverError
from pipe.backends.cuda.device.measure import ASSUMED_RATES, probing
from pipe.units import format_size

BATCH_BYTES = 256 << 20  # more than any GPU's cache
SLOW_SHARE = 0.2  # of the GPU's own rate. PCIe reaches a tenth at best.


def under_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def spill_warning(driver: Driver, buffers: Iterable[Buffer]) -> str:
    """Returns a warning if this is WSL2 and some buffers are slow to read, or else "".

    The GPU must be idle.
    """
    if not under_wsl():
        return ""
    try:
        usual = machine().rates(driver).memory_bytes_per_second
    except DriverError:  # not timed before loading, and too full now
        usual = ASSUMED_RATES.memory_bytes_per_second
    slow_bytes, slowest = 0, usual
    with probing(driver) as probe:
        for batch in _batches(buffers):
            size = sum(piece.size for piece in batch)
            rate = size / probe.seconds(partial(probe.read, *batch), tries=3)
            if rate < SLOW_SHARE * usual:
                slow_bytes, slowest = slow_bytes + size, min(slowest, rate)
    if not slow_bytes:
        return ""
    return (
        f"{format_size(slow_bytes)} on the {driver.identity.name} read at as little as "
        f"{slowest / 1e9:.0f} GB/s instead of {usual / 1e9:.0f}: "
        "Windows has probably moved them to the host's memory. In the NVIDIA "
        'Control Panel, under Manage 3D Settings, set "CUDA - Sysmem Fallback Policy" to "Prefer No Sysmem '
        'Fallback". Or leave more room, with a cap as in --devices cuda:0=10GiB'
    )


def _batches(buffers: Iterable[Buffer]) -> Iterator[list[Buffer]]:
    """Yields groups of pieces that are large enough to time.

    Small buffers are left out, since launching would take most of the time.
    """
    batch: list[Buffer] = []
    for buffer in buffers:
        for offset in range(0, buffer.size, BATCH_BYTES):
            if (size := min(BATCH_BYTES, buffer.size - offset)) >= BATCH_BYTES // 32:
                batch.append(buffer.part(offset, size))
            if sum(piece.size for piece in batch) >= BATCH_BYTES:
                yield batch
                batch = []
    if sum(piece.size for piece in batch) >= BATCH_BYTES // 4:
        yield batch
