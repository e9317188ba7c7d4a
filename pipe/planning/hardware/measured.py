"""This measures the speeds of this machine's RAM, cores and disks once, and keeps them in the cache."""

import json
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from pipe.backends.cpu.rates import READ_BYTES, memory_bandwidth, multiply_adds_per_second
from pipe.errors import InputError
from pipe.formats.cache import digest
from pipe.formats.io.atomic import write_atomically
from pipe.formats.io.direct import aligned_bytes
from pipe.formats.io.files import cache_folder
from pipe.native.loader import instruction_set
from pipe.planning.cost.time import CpuRates
from pipe.planning.hardware.disk import mount_of, read_speed

SWITCH = "PIPE_MEASURE"  # 0 leaves all speeds assumed
_LEAST_RAM_BYTES = 128 << 20  # less would lie in a large L3 cache
_SCRATCH_BYTES = 64 << 20
_BUSY_PERCENT, _WATCHED_SECONDS = 25, 0.2

_while_busy: dict[Path, list[float]] = {}  # so that all plans of one command agree

log = logging.getLogger("pipe")


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unknown CPU"
    )


def forget_speeds() -> None:
    _while_busy.clear()
    for path in _folder().glob("*"):
        path.unlink(missing_ok=True)


def cpu_rates(cores: int, total_bytes: int, room_bytes: int) -> CpuRates | None:
    """Returns the rates that are kept. Without any, it measures them if it may take enough RAM."""

    def matmuls() -> list[float]:
        return [multiply_adds_per_second(each, cores) for each in ("Q4_K", "F16")]

    def measure() -> list[float]:
        # A virtual machine's host may halve the cores' speed for a second, unseen, and the rates are kept.
        earlier = matmuls()
        reads = [memory_bandwidth(threads, min(READ_BYTES, room_bytes)) for threads in (1, cores)]
        return [*reads, *map(max, earlier, matmuls())]

    key = cpu_name(), cores, total_bytes >> 30, instruction_set()
    found = _once("RAM and the CPU", key, len(CpuRates._fields), room_bytes >= _LEAST_RAM_BYTES and measure)
    return CpuRates(*found) if found else None


def disk_speed(path: Path, may_measure: bool) -> float | None:
    """Returns the bytes per second of the disk that a model lies on, or that a folder for one does."""

    def measure() -> list[float]:
        if path.is_file() and _is_solid(path.stat()):
            return [read_speed(path)]
        if mount_of(_folder()) != mount_of(path):  # nothing is written beside a user's files
            return []
        _folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=_folder()) as scratch:
            block = aligned_bytes(_SCRATCH_BYTES // 16)
            block.data[:] = os.urandom(len(block))  # some file systems compress
            scratch.writelines([block.data] * 16)
            scratch.flush()
            os.fsync(scratch.fileno())
            return [read_speed(Path(scratch.name))]

    found = _once("the disk", mount_of(path), 1, may_measure and measure)
    return found[0] if found else None


def _is_solid(status: os.stat_result) -> bool:
    """Says whether a file is large, and has no holes, which would read at any speed."""
    return 512 * status.st_blocks >= max(_SCRATCH_BYTES, 0.9 * status.st_size)


def _once(what: str, key: object, count: int, measure: Callable[[], list[float]] | bool) -> list[float]:
    """Returns `count` figures, or none. Those of a busy machine end with the process."""
    if os.environ.get(SWITCH) == "0":
        return []
    path = _folder() / digest(ascii(key))
    with suppress(OSError, ValueError, TypeError):
        kept = [float(each) for each in json.loads(path.read_bytes())]
        if len(kept) == count and all(1 < each < 1e16 for each in kept):
            return kept
    figures = _while_busy.get(path, [])
    if callable(measure) and not figures:
        is_busy = psutil.cpu_percent(_WATCHED_SECONDS) > _BUSY_PERCENT
        with suppress(OSError, InputError):  # a file system may refuse direct reads, and a cache any write
            if figures := measure():
                log.info("measured %s%s", what, ", but only for now: the machine is busy" * is_busy)
            if is_busy:
                _while_busy[path] = figures
            elif figures:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, json.dumps(figures).encode())
    return figures


def _folder() -> Path:
    return cache_folder() / "speeds-v1"
