"""A stage keeps parked state in --cache-dir, as one file for each block. Threads of its own read and write.

A file is conversations/OWNER/LAYOUT-KEY, all in hexadecimal. It holds "pipe-kv", the format's version as one
byte, the layout's digest, the key, the CRC-32 of the state in little-endian, and then the state. Anything
else is a miss, so a write needs neither a rename nor a sync.
"""

import errno
import hashlib
import os
import re
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipe.errors import InputError
from pipe.formats.io.direct import Bytes
from pipe.formats.io.files import open_regular
from pipe.planning.plan import Plan
from pipe.planning.search.parking import LEAST_FILE_BYTES, WRITE_QUEUE_BYTES
from pipe.protocol.messages import fit_cause
from pipe.protocol.parking import MAX_LISTED, group_of, is_key, owner_of

FORMAT_VERSION = 2  # raise it if a back end lays a block out differently, or a model computes another state
RETRY_SECONDS = 60.0  # after a write has failed
LEAST_FREE_BYTES, _LEAST_FREE_SHARE = 1 << 30, 1 / 20  # the smaller is left to other programs

_MAGIC = b"pipe-kv" + bytes([FORMAT_VERSION])
_NAME = re.compile(r"([0-9a-f]{32})-((?:[0-9a-f]{2})+)")
_CRC_BYTES = 4
_READERS = 4
_SLACK = 1 / 8  # of the size limit: what a host's stages may write between two looks at the folder
_BYTES_PER_TOUCH = 4096  # of the queue


class _Found(NamedTuple):
    modified_ns: int
    size: int
    path: str


def prepare_folder(plan: Plan) -> None:
    """Makes the folder, which only its owner may enter. A full disk is no reason to refuse it."""
    if not (plan.parking and plan.parking.folder):
        return
    folder = _folder(plan)
    try:
        _make_private(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(f"--cache-dir: {folder} cannot be used: {error.strerror}") from None


def open_state_files(plan: Plan, index: int, block_bytes: Mapping[str, int]) -> "StateFiles | None":
    if not (plan.parking and plan.parking.folder):
        return None
    host = plan.stages[index].host
    writers = sum(stage.host == host for stage in plan.stages)
    layout, tight = _layout(plan, index, block_bytes), plan.hosts[host].reads.tight
    return StateFiles(_folder(plan), layout, block_bytes, plan.parking.folder_bytes, writers, tight)


class StateFiles:
    """These are one stage's files. The least recently used go first, whichever stage or model wrote them."""

    def __init__(
        self,
        folder: Path,
        layout: bytes,
        block_bytes: Mapping[str, int],
        most_bytes: int,
        writers: int = 1,
        spares_page_cache: bool = False,
    ) -> None:
        """Takes the `most_bytes` of the whole folder, which so many `writers` share."""
        self._folder, self._layout, self._block_bytes = folder, layout, block_bytes
        self._most_bytes, self._writers, self._spares_page_cache = most_bytes, writers, spares_page_cache
        self._writer = ThreadPoolExecutor(1, "pipe-state-writer")
        self._readers = ThreadPoolExecutor(_READERS, "pipe-state-reader")
        self._queue: deque[tuple[Future[None], bytes, Bytes | None]] = deque()  # None only renews a file
        self._queued_bytes = self._allowance = 0
        self._unwritten: dict[bytes, Bytes] = {}
        self._warning, self._has_failed, self._resumes_at = "", False, 0.0
        self._known: dict[bytes, None] = {}  # oldest first
        self._trim(list(_files_in(folder)), most_bytes)
        self._unlisted = deque(self._known)

    @property
    def writes(self) -> list[Future[None]]:
        """Returns the last write that is queued, if any."""
        self._retire_writes()
        return [self._queue[-1][0]] if self._queue else []

    def more_keys(self) -> list[bytes]:
        """Returns more of the keys that were found at load, oldest first, and at last none."""
        return [self._unlisted.popleft() for _ in range(min(MAX_LISTED, len(self._unlisted)))]

    def take_warning(self) -> str:
        warning, self._warning = self._warning, ""
        return warning

    def has_room(self, *, urgent: bool) -> bool:
        """Says whether the queue takes more. Half of it is kept for state that is about to be overwritten."""
        self._retire_writes()
        return self._queued_bytes * self._writers < WRITE_QUEUE_BYTES * (1 + urgent)

    def save(self, key: bytes, read: Callable[[], Bytes]) -> None:
        """Queues the state that `read` gives, or only counts its file as used if there is one."""
        if key in self._known or key in self._unwritten:
            self._queue.append((self._writer.submit(self._touch, key), key, None))
            self._queued_bytes += _BYTES_PER_TOUCH
        elif time.monotonic() >= self._resumes_at:
            content = self._unwritten[key] = read()
            self._queue.append((self._writer.submit(self._write, key, content), key, content))
            self._queued_bytes += _BYTES_PER_TOUCH + content.size

    def load(self, key: bytes) -> Future[Bytes | None] | None:
        """Starts to read a key's state, which comes as None if its file is wrong. It may have none."""
        if (content := self._unwritten.get(key)) is not None:
            return self._readers.submit(lambda: content)
        return self._readers.submit(self._read, key) if key in self._known else None

    def close(self) -> None:
        for threads in (self._writer, self._readers):
            threads.shutdown(wait=False, cancel_futures=True)

    def _retire_writes(self) -> None:
        while self._queue and self._queue[0][0].done():
            write, key, content = self._queue.popleft()
            write.result()
            self._queued_bytes -= _BYTES_PER_TOUCH
            if content is not None:
                self._queued_bytes -= self._unwritten.pop(key).size

    def _path(self, key: bytes) -> Path:
        return self._folder / owner_of(key).hex() / f"{self._layout.hex()}-{key.hex()}"

    def _header(self, key: bytes, content: Bytes) -> bytes:
        return _MAGIC + self._layout + key + zlib.crc32(content.data).to_bytes(_CRC_BYTES, "little")

    def _sizes(self, key: bytes) -> tuple[int, int]:
        """Returns the bytes of a file's header, and of its state."""
        return len(_MAGIC + self._layout + key) + _CRC_BYTES, self._block_bytes[group_of(key)]

    def _read(self, key: bytes) -> Bytes | None:
        header_bytes, size = self._sizes(key)
        header, content = bytearray(header_bytes), np.empty(size, np.uint8)
        with suppress(InputError), open_regular(self._path(key)) as descriptor:
            count = os.readv(descriptor, [header, content.data, bytearray(1)])
            if self._spares_page_cache:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            if count == header_bytes + size and header == self._header(key, content):
                return content
            self._warning = fit_cause(f"{self._path(key)} is damaged, so its tokens are computed again")
        self._remove(key)
        return None

    def _touch(self, key: bytes) -> None:
        try:
            os.utime(self._path(key), ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse
        except OSError as error:
            if key in self._known and error.errno == errno.ENOENT:  # others may have gone with it
                self._trim(list(_files_in(self._folder)), self._most_bytes)

    def _write(self, key: bytes, content: Bytes) -> None:
        size = max(sum(self._sizes(key)), LEAST_FILE_BYTES)
        if time.monotonic() < self._resumes_at or size * self._writers > (1 - _SLACK) * self._most_bytes:
            return
        try:
            _make_private(self._folder)  # it may be deleted at any time
            if size > self._allowance:
                self._make_room(size)
            self._create(key, content)
        except OSError as error:
            self._remove(key)
            if not self._has_failed:
                self._warning = fit_cause(
                    f"conversations are not saved while {self._folder} cannot be written: {error.strerror}"
                )
            self._has_failed, self._resumes_at, self._allowance = True, time.monotonic() + RETRY_SECONDS, 0
        else:
            self._known[key], self._has_failed = None, False
            self._allowance -= size
            self._touch(key)

    def _create(self, key: bytes, content: Bytes) -> None:
        path = self._path(key)
        path.parent.mkdir(0o700, exist_ok=True)
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines((self._header(key, content), content.data))
            if self._spares_page_cache:  # which drops only what has been written
                file.flush()
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _remove(self, key: bytes) -> None:
        self._known.pop(key, None)
        with suppress(OSError):
            self._path(key).unlink()

    def _make_room(self, size: int) -> None:
        """Makes room for one such file from each writer, within the limit and within what the disk has."""
        found, (total, _, free) = list(_files_in(self._folder)), shutil.disk_usage(self._folder)
        spare = free - int(min(LEAST_FREE_BYTES, _LEAST_FREE_SHARE * total))
        most = min(self._most_bytes, sum(each.size for each in found) + spare)
        if size * self._writers > (1 - _SLACK) * most:
            raise OSError(errno.ENOSPC, "its disk is full, or nearly")
        self._trim(found, int((1 - _SLACK) * most) - size * self._writers)
        self._allowance = size + int(_SLACK * most) // self._writers

    def _trim(self, found: list[_Found], most_bytes: int) -> None:
        """Removes the oldest files beyond `most_bytes`, and finds its own ones among the rest."""
        excess = sum(max(each.size, LEAST_FILE_BYTES) for each in found) - most_bytes
        known: dict[bytes, None] = {}
        for each in sorted(found):
            if excess > 0:
                excess -= max(each.size, LEAST_FILE_BYTES)
                with suppress(OSError):
                    Path(each.path).unlink()
            elif key := self._own_key(each):
                known[key] = None
        self._known = known

    def _own_key(self, found: _Found) -> bytes | None:
        layout, key = map(bytes.fromhex, found.path.rpartition("/")[2].split("-"))
        return key if layout == self._layout and is_key(key) and found.size == sum(self._sizes(key)) else None


def _folder(plan: Plan) -> Path:
    assert plan.parking and plan.parking.folder
    return Path(plan.parking.folder) / "conversations"


def _make_private(folder: Path) -> None:
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if (status := folder.stat()).st_uid != os.geteuid():
        raise OSError(errno.EPERM, "it belongs to another user")
    if status.st_mode & 0o777 != 0o700:
        folder.chmod(0o700)


def _layout(plan: Plan, index: int, block_bytes: Mapping[str, int]) -> bytes:
    """Returns a digest of all that a stage's state depends on, besides the tokens.

    Files count by their stamps, since reading them all would take as long as a prompt.
    """
    hosts = [plan.hosts[stage.host] for stage in plan.stages]
    stages = [
        (stage.backend, stage.layers, host.instruction_set, [stamp[1:] for stamp in host.reads.stamps])
        for stage, host in zip(plan.stages, hosts, strict=True)
    ]
    types = plan.capacity.key_type, plan.capacity.value_type
    mtp_file = plan.mtp.file if plan.mtp and index == len(stages) - 1 else None
    facts = (
        FORMAT_VERSION,
        index,
        stages,
        types,
        dict(block_bytes),
        plan.rope,
        sorted(plan.overrides),
        mtp_file,
    )
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest()


def _files_in(folder: Path) -> Iterator[_Found]:
    """Yields the files that have names like pipe's. No other is ever removed."""
    for parent, _, names in os.walk(folder):
        for name in filter(_NAME.fullmatch, names):
            with suppress(OSError):  # another stage has just removed it
                status = os.lstat(path := f"{parent}/{name}")
                yield _Found(status.st_mtime_ns, status.st_size, path)
