"""Checksums tell a model file that was only touched or copied from one whose content has changed.

They are recorded once for each file, in the cache. Nothing reads them while the file keeps its stamp.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.io.direct import FileStamp, OpenFile, ReadPolicy, aligned_bytes
from pipe.native.loader import load_kernels

SECONDS_AT_LOAD = 2.0  # the rest is recorded while the model serves
_SHARE_WHILE_BUSY = 1 / 20  # of the time
_PIECE_BYTES = 1 << 20
_SUM_BYTES = 8
_MOST_TABLES = 1024


def record_at_load(policy: ReadPolicy) -> None:
    deadline = time.monotonic() + SECONDS_AT_LOAD
    try:
        with closing(_record(policy)) as pieces:
            any(time.monotonic() > deadline for _ in pieces)
    except (OSError, InputError) as error:
        logging.getLogger("pipe").warning(
            "the model's checksums cannot be recorded, so touching its file will count as changing it: %s",
            error,
        )


@contextmanager
def recording(policy: ReadPolicy, is_busy: Callable[[], bool]) -> Iterator[None]:
    """Records the missing checksums on a thread, which takes little of the disk while the model is busy."""
    stopped = threading.Event()

    def work() -> None:
        with suppress(OSError, InputError), closing(_record(policy)) as pieces:
            for seconds in pieces:
                if stopped.wait(seconds / _SHARE_WHILE_BUSY if is_busy() else 0):
                    return

    (thread := threading.Thread(target=work, name="pipe-checksums", daemon=True)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def require_same_start(stamp: FileStamp, size: int, policy: ReadPolicy) -> FileStamp:
    """Returns a file's present stamp. Raises OSError unless its first `size` bytes are as under `stamp`."""
    now = FileStamp.of(path := Path(stamp.path))
    if now == stamp:
        return now
    if now.size != stamp.size:
        raise OSError(f"{path} has changed since it was opened; is it still being written?")
    file, blocks = (
        OpenFile(path, ReadPolicy(policy.direct, policy.tight, (stamp,))),
        aligned_bytes(_PIECE_BYTES),
    )
    for start in range(0, size, _PIECE_BYTES):
        file.read(start, min(_PIECE_BYTES, size - start), blocks)
    if size == stamp.size:
        with suppress(OSError):
            os.link(stamp.checksums, now.checksums)
    return now


def _record(policy: ReadPolicy) -> Generator[float, None, None]:
    """Yields the seconds that each piece took."""
    for stamp in policy.stamps:
        yield from _record_file(stamp, policy)


def _record_file(stamp: FileStamp, policy: ReadPolicy) -> Iterator[float]:
    kernels, file = load_kernels(), OpenFile(Path(stamp.path), policy)
    if not stamp.checksums.exists():
        _make_room(stamp.checksums.parent)
    stamp.checksums.touch()
    with stamp.checksums.open("r+b", buffering=0) as table:  # any other writer writes the same
        known = table.seek(0, os.SEEK_END) // _SUM_BYTES
        table.seek(known * _SUM_BYTES)
        blocks = aligned_bytes(_PIECE_BYTES)
        for start in range(known * kernels.CHECKSUM_BYTES, stamp.size, _PIECE_BYTES):
            began = time.monotonic()
            table.write(kernels.checksums(file.load(start, min(_PIECE_BYTES, stamp.size - start), blocks)))
            yield time.monotonic() - began


def _make_room(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if len(tables := list(folder.iterdir())) >= _MOST_TABLES:
        with suppress(FileNotFoundError):  # another process is at it too
            for unused in sorted(tables, key=lambda table: table.stat().st_mtime)[: _MOST_TABLES // 4]:
                unused.unlink()
