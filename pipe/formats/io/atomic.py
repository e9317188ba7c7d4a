"""An output file that appears whole or not at all."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipe.errors import InputError
from pipe.formats.gguf.header import MAGIC
from pipe.formats.io.files import open_regular

_PARTIAL = ".pipe-{}.partial"


def check_replaceable(output: Path) -> None:
    """Only a GGUF or empty file may be replaced, which rules out every input of a conversion."""
    if not os.path.isdir(output.parent):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        raise InputError(f"{output}: cannot be written: {output.parent} is not a folder")
    if os.access(output, os.F_OK):
        with open_regular(output) as descriptor:
            if os.pread(descriptor, len(MAGIC), 0) not in (MAGIC, b""):
                raise InputError(f"{output}: exists and is not a GGUF file, so it will not be overwritten")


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
