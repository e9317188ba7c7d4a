"""This module writes an output file or folder so that it appears whole or not at all."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipe.errors import InputError

_PARTIAL = ".pipe-{}.partial"
_MOST_UNNAMED_FILES = 512  # each holds a descriptor, and a process may have as few as 1,024


def write_atomically(output: Path, content: bytes) -> None:
    """Replaces `output` with the content. Readers see the old file or the new."""
    with atomic_output(output, len(content)) as file:
        file.write(content)


@contextmanager
def atomic_output(output: Path, size: int) -> Iterator[BinaryIO]:
    """Yields a file that becomes `output` if the body succeeds.

    It has no name until then, so even kill -9 leaves nothing. Where the file system cannot do that, it has a
    hidden name, and the next write into that folder removes it.
    """
    with _replacing(output, size) as (partial, held):
        unnamed = _open_unnamed(partial.parent)
        file = held.enter_context(unnamed or partial.open("xb"))
        _lock(file.fileno())
        yield file
        file.flush()
        os.fsync(file.fileno())
        if unnamed:
            # A link cannot replace a file, hence the detour. The dir_fd, unused for an absolute path,
            # makes Python call linkat, which alone follows the link in /proc.
            os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())


@contextmanager
def atomic_folder(output: Path, size: int) -> Iterator[Callable[[str], BinaryIO]]:
    """Yields a function that creates the next file of a folder, which becomes `output` if the body succeeds.

    The files get their names last, so kill -9 leaves an empty hidden folder, which the next run removes.
    """
    with _replacing(output, size) as (partial, held), ExitStack() as unnamed:
        partial.mkdir()
        _lock(held.enter_context(_opened(partial)))
        files: list[BinaryIO] = []

        def create(name: str) -> BinaryIO:
            if len(files) % _MOST_UNNAMED_FILES == 0:
                unnamed.close()
            files.append(unnamed.enter_context(atomic_output(partial / name, 0)))
            return files[-1]

        yield create


def check_vacant(output: Path) -> None:
    """Refuses an output folder that is not new or empty, which rules out every input."""
    try:
        if not output.parent.is_dir():
            raise InputError(f"{output}: cannot be written: {output.parent} is not a folder")
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise InputError(f"{output}: exists and is not an empty folder, so it will not be overwritten")
        # The first would fail after all the work, and the second leave the shell in a deleted folder.
        if output.exists() and (output.resolve().is_mount() or output.samefile(".")):
            raise InputError(
                f"{output}: is a mount point or the current folder, which cannot be replaced; "
                "name a new folder inside it"
            )
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None


@contextmanager
def _replacing(output: Path, size: int) -> Iterator[tuple[Path, ExitStack]]:
    """Yields a hidden path that replaces `output` if the body succeeds, and a stack that closes later."""
    target = Path(os.path.realpath(output))  # write through a symbolic link
    partial = target.with_name(_PARTIAL.format(secrets.token_hex(8)))
    try:
        _remove_abandoned(target.parent)
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise InputError(
                f"{output}: not enough disk space: {size:,} bytes are needed and {free:,} are free"
            )
        with ExitStack() as held:
            yield partial, held
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None
    except InputError as error:  # a folder's files are named by where they were to go
        raise InputError(str(error).replace(str(partial), str(output))) from None
    finally:
        with suppress(OSError):
            _remove(partial)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    if not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _remove_abandoned(folder: Path) -> None:
    """Removes what killed writers left. A living writer holds the lock on its file or folder."""
    for partial in folder.glob(_PARTIAL.format("*")):
        with suppress(OSError), _opened(partial) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            _remove(partial)


def _remove(partial: Path) -> None:
    if partial.is_dir():
        shutil.rmtree(partial)
    else:
        partial.unlink()
