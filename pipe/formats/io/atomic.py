"""These write an output file or folder so that it appears whole or not at all."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipe.errors import InputError
from pipe.formats.io.files import open_regular

_PARTIAL = ".pipe-{}.partial"


_PARTIAL_FOLDER = ".pipe-{}.partial-folder"
_NAMELESS_FILES = 512  # each holds a descriptor, and a process may have as few as 1,024


@contextmanager
def atomic_output(output: Path, size: int) -> Iterator[BinaryIO]:
    """Yield a file that becomes `output` if the body succeeds.

    It has no name until then, so even kill -9 leaves nothing. Where the file system cannot do that, it has a
    hidden name, and the next conversion into that folder removes it.
    """
    output = Path(os.path.realpath(output))  # write through a symbolic link
    partial = output.with_name(_PARTIAL.format(secrets.token_hex(8)))
    try:
        _remove_abandoned(output.parent)
        if (free := shutil.disk_usage(output.parent).free) < size:
            raise InputError(
                f"{output}: not enough disk space: {size:,} bytes are needed and {free:,} are free"
            )
        unnamed = _open_unnamed(output.parent)
        with unnamed or partial.open("xb") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                # A link cannot replace a file, hence the detour. The dir_fd, unused for an absolute path,
                # makes Python call linkat, which alone follows the link in /proc.
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
            partial.replace(output)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _open_unnamed(folder: Path) -> BinaryIO | None:
    if not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def _remove_abandoned(folder: Path) -> None:
    """A living writer holds the lock on its file."""
    for partial in folder.glob(_PARTIAL.format("*")):
        with suppress(OSError, InputError), open_regular(partial) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()


def check_vacant(output: Path) -> None:
    """Only an empty folder may be replaced, which rules out every input."""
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
def atomic_folder(output: Path, size: int) -> Iterator[Callable[[str], BinaryIO]]:
    """Yields a function that creates the folder's next file.

    The files get their names last, so kill -9 leaves an empty hidden folder, which the next run removes.
    """
    target = Path(os.path.realpath(output))  # write through a symbolic link
    partial = target.with_name(_PARTIAL_FOLDER.format(secrets.token_hex(8)))
    try:
        _remove_abandoned_folders(target.parent)
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise InputError(
                f"{output}: not enough disk space: {size:,} bytes are needed and {free:,} are free"
            )
        partial.mkdir()
        with _opened(partial) as descriptor:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            with ExitStack() as unnamed:
                files: list[BinaryIO] = []

                def create(name: str) -> BinaryIO:
                    if len(files) % _NAMELESS_FILES == 0:
                        unnamed.close()
                    files.append(unnamed.enter_context(atomic_output(partial / name, 0)))
                    return files[-1]

                yield create
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None
    except InputError as error:
        raise InputError(str(error).replace(str(partial), str(output))) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_abandoned_folders(parent: Path) -> None:
    """A living writer holds the lock on its folder."""
    for partial in parent.glob(_PARTIAL_FOLDER.format("*")):
        with suppress(OSError), _opened(partial) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            shutil.rmtree(partial)
