"""The arena is the expert cache's memory. It is taken at once, in huge pages where the system has them.

A direct read into small pages reaches the disk in scattered segments, which can be several times slower.
"""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

from pipe.formats.io.direct import Bytes, aligned_bytes
from pipe.memfd import create_memfd
from pipe.progress import progress

_HUGE_PAGE = 2 << 20
_STEP_BYTES = 64 << 20
_MAP_FIXED, _MADV_POPULATE_READ, _MADV_COLLAPSE = 0x10, 22, 25
_LABEL = "taking memory for the expert cache"

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p


def private_arena(size: int) -> Bytes:
    arena = aligned_bytes(size)
    with progress(_LABEL, size) as advance:
        for start in range(0, size, _STEP_BYTES):
            step = arena[start : start + _STEP_BYTES]
            step[:: mmap.PAGESIZE] = 0
            advance(len(step))
    return arena


class SharedArena:
    """This arena is in shared memory. The user's other processes can map `address` while it lives."""

    def __init__(self, size: int) -> None:
        self._file = os.fdopen(create_memfd("pipe-experts"), "r+b")
        self._file.truncate(size)
        self.address = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        with progress(_LABEL, size) as advance:
            for start in range(0, size, _STEP_BYTES):
                length = min(_STEP_BYTES, size - start)
                _gather_huge_pages(self._file.fileno(), start, length - length % _HUGE_PAGE)
                os.posix_fallocate(self._file.fileno(), start, length)  # a shortage shows now, not as SIGBUS
                advance(length)


def map_arena(address: str) -> Bytes:
    with Path(address).open("r+b") as file:
        return _map_aligned(file.fileno(), 0, os.fstat(file.fileno()).st_size)


def prepare_to_compute(arena: Bytes) -> None:
    """Maps the whole arena into this process now, in huge pages if it has them, not a fault at a time."""
    _advise(arena[: len(arena) - len(arena) % _HUGE_PAGE], _MADV_COLLAPSE)
    _advise(arena, _MADV_POPULATE_READ)


def _gather_huge_pages(descriptor: int, start: int, length: int) -> None:
    """Requests huge pages, which shared memory gets only through an aligned mapping, from Linux 6.1 on."""
    for offset in range(start, start + length, _HUGE_PAGE):
        os.pwrite(descriptor, b"\0", offset)  # an empty range is not gathered
    if length:
        _advise(_map_aligned(descriptor, start, length), _MADV_COLLAPSE)


def _map_aligned(descriptor: int, start: int, length: int) -> Bytes:
    """Maps a range of a file at a huge page's edge. It lies within a reserved mapping, and goes with that."""
    reserved = np.frombuffer(mmap.mmap(-1, length + _HUGE_PAGE, mmap.MAP_PRIVATE), np.uint8)
    mapped = reserved[-reserved.ctypes.data % _HUGE_PAGE :][:length]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _LIBC.mmap(*_span(mapped), access, flags, descriptor, ctypes.c_int64(start)) != mapped.ctypes.data:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def _advise(memory: Bytes, advice: int) -> None:
    _LIBC.madvise(*_span(memory), advice)  # a refusal costs only speed


def _span(memory: Bytes) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
