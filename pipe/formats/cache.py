"""The cache is the folder that keeps converted models, and other files made from a model."""

import fcntl
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from pipe.formats.io.files import cache_folder, create_folder
from pipe.formats.sources import MAIN, HubRepo, list_folder

# Raise this whenever the converter would write another file from the same source.
CONVERT_VERSION = 1

_SOURCE_SUFFIXES = (".safetensors", ".json", ".model", ".jinja")


def cached_file(
    source: Path, label: str, identity: str, size: int, write: Callable[[Path, BinaryIO], None]
) -> Path:
    """Returns a file of `size` bytes made from a folder once, and again if that or `identity` changes."""
    from pipe.formats.io.atomic import atomic_output

    entry = entry_folder(source)
    path = entry / f"{label}-{digest(f'{CONVERT_VERSION} {identity}')}{source_fingerprint(source)}.bin"

    def is_whole() -> bool:
        return os.access(path, os.R_OK) and path.stat().st_size == size

    if not is_whole():
        with locked(entry):
            if not is_whole():
                for outdated in entry.glob(f"{label}-*.bin"):
                    outdated.unlink(missing_ok=True)
                with atomic_output(path, size) as file:
                    write(path, file)
    return path


def entry_folder(source: Path | HubRepo) -> Path:
    if isinstance(source, HubRepo):
        revision = "" if source.revision == MAIN else f"@{quote(source.revision, safe='')}"
        return cache_folder() / "hub" / (source.name.lower() + revision)  # the hub ignores a name's case
    folder = source.resolve()
    label = re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII)[:64]
    return cache_folder() / "folders" / f"{label}-{digest(str(folder))}"


def source_fingerprint(source: Path | HubRepo) -> str:
    """Returns a text that changes when any file that the converter might read does.

    A hub model changes only on request.
    """
    if isinstance(source, HubRepo):
        return ""
    stamps = []
    for name in list_folder(source):
        if name.endswith(_SOURCE_SUFFIXES):
            with suppress(OSError):  # the converter reports it, if it needs the file
                status = (source / name).stat()
                stamps.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return f"-{digest(ascii(stamps))}"


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the lock on a folder of the cache.

    The lock only saves double work: writes are atomic, so a file system without locks is still safe.
    """
    create_folder(folder)
    with ExitStack() as held:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("Waiting for another process that is converting this model", file=sys.stderr)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
