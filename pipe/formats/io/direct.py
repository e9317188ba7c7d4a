"""This module reads files around the page cache, straight into the memory that will hold them."""

import ctypes
import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipe.errors import InputError
from pipe.formats.io.files import cache_folder, open_regular
from pipe.formats.io.virtual import virtual_file
from pipe.native.loader import load_kernels
from pipe.units import ceil_div, round_up

Bytes = NDArray[np.uint8]

DISK_BLOCK = 4096
# Simulates a slow and uneven disk: each read first waits a random time, up to this many microseconds.
READ_DELAY = "PIPE_READ_DELAY_US"
_MOST_DELAY = 10_000_000
_CACHED_SHARE = 0.9


class FileStamp(NamedTuple):
    """A stamp tells a file from one that may have been changed or replaced."""

    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        with open_regular(path) as descriptor:
            now = os.fstat(descriptor)
        return cls(str(path.absolute()), now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)

    @property
    def checksums(self) -> Path:
        """Returns where this host keeps the checksums of the content that had this stamp."""
        return cache_folder() / "checksums-v1" / hashlib.sha256(ascii(tuple(self)).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ReadPolicy:
    """A policy says how a model's files are read."""

    direct: bool = True
    tight: bool = False  # memory is short, so the page cache is neither used nor left filled
    stamps: tuple[FileStamp, ...] = ()  # the files as they were planned


def block_bytes(offset: int, size: int) -> int:
    """Returns the size of the whole disk blocks around a range."""
    return round_up(offset % DISK_BLOCK + size, DISK_BLOCK)


def aligned_bytes(size: int) -> Bytes:
    """Returns new page-aligned memory.

    It is in huge pages where the system has them: they spare TLB misses, and the disk gets fewer segments.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def direct_refusal(paths: Iterable[Path]) -> str | None:
    """Returns why some file cannot be read directly.

    Some file systems accept the flag, and refuse only the read.
    """
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            try:
                os.preadv(descriptor, [aligned_bytes(DISK_BLOCK).data], 0)
            finally:
                os.close(descriptor)
        except OSError as error:
            return error.strerror or str(error)
    return None


def cached_bytes(path: Path, offset: int = 0, size: int = 0) -> int:
    """Returns how much of a range, or of the whole file, is in the page cache. It reads nothing."""
    start = offset - offset % mmap.PAGESIZE
    with open_regular(path) as descriptor:
        view = mmap.mmap(descriptor, size and offset + size - start, prot=mmap.PROT_READ, offset=start)
    pages = np.zeros(ceil_div(len(view), mmap.PAGESIZE), np.uint8)
    address = ctypes.c_void_p(np.frombuffer(view, np.uint8).ctypes.data)
    ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), ctypes.c_void_p(pages.ctypes.data))
    return int((pages & 1).sum()) * mmap.PAGESIZE


def forget(path: Path, size: int = 0) -> None:
    """Drops the start of a file, or all of it, from the page cache."""
    with open_regular(path) as descriptor:
        os.posix_fadvise(descriptor, 0, size, os.POSIX_FADV_DONTNEED)


class OpenFile:
    """This is a model file that is open for direct reads.

    Reads raise OSError, also for bytes that differ from the planned ones. Threads may share one.
    """

    def __init__(self, path: Path, policy: ReadPolicy) -> None:
        self._path, self._policy, self._virtual = path, policy, virtual_file(path)
        if self._virtual:
            return
        planned = {Path(stamp.path): stamp for stamp in policy.stamps}
        self._stamp = planned.get(path.absolute()) or FileStamp.of(path)
        # mincore() calls every page cached unless this user owns the file or may write to it.
        can_ask = path.stat().st_uid == os.geteuid() or os.access(path, os.W_OK)
        self._asks_page_cache = policy.direct and not policy.tight and can_ask
        self._buffered = self._open(direct=False)
        self._preferred = self._open(direct=True) if policy.direct else self._buffered

    @property
    def native(self) -> Any:
        """Returns the file as the expert cache's native readers take it."""
        return self._experts.native if self._virtual else self._preferred

    def read(self, offset: int, size: int, blocks: Bytes) -> Bytes:
        """Fills the aligned `blocks`, of `block_bytes(offset, size)`. Returns the part that was asked for."""
        wanted = blocks[offset % DISK_BLOCK :][:size]
        if self._virtual:
            self._virtual.fill(offset, wanted, self._policy.tight)
        else:
            self._preferred.read(offset, size, blocks)
        return wanted

    def load(self, offset: int, size: int, blocks: Bytes) -> Bytes:
        """Does as `read`, but takes what the page cache already has from there, unless memory is tight."""
        if self._virtual:
            return self.read(offset, size, blocks)
        cached = False
        if self._asks_page_cache:
            with suppress(ValueError):  # past the end of the file, or its name is gone
                cached = cached_bytes(self._path, offset, size) >= _CACHED_SHARE * size
        (self._buffered if cached else self._preferred).read(offset, size, blocks)
        return blocks[offset % DISK_BLOCK :][:size]

    def read_rows(self, offsets: NDArray[np.int64], out: Bytes) -> None:
        """Fills each row of `out` from its own offset. The disk gets many of the reads at once."""
        if self._virtual:
            for offset, row in zip(offsets.tolist(), out, strict=True):
                self._virtual.fill(offset, row, self._policy.tight)
        else:
            self._preferred.read_rows(offsets, out.shape[1], out)

    @cached_property
    def _experts(self) -> "OpenFile":
        assert self._virtual
        path = self._virtual.experts_file()  # perhaps on another file system than the model
        return OpenFile(
            path, replace(self._policy, direct=self._policy.direct and not direct_refusal([path]))
        )

    def _open(self, direct: bool) -> Any:
        descriptor = os.open(self._path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
        weakref.finalize(self, os.close, descriptor).atexit = False
        if self._policy.tight and not direct:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # what is read ahead would stay behind
        path, *identity = self._stamp
        options = (direct, self._policy.tight, _read_delay())
        checksums = os.fsencode(self._stamp.checksums)
        return load_kernels().ModelFile(descriptor, os.fsencode(path), *identity, checksums, *options)


def _read_delay() -> int:
    text = os.environ.get(READ_DELAY, "").strip() or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= _MOST_DELAY):
        raise InputError(f"{READ_DELAY} must be a whole number from 0 to {_MOST_DELAY}, not {text[:40]!r}")
    return int(text)
