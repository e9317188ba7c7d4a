"""This module records which files in the hub's cache pipe has downloaded, since other programs share it.

Each line of a repository's `pipe/.fetched-v1` is a JSON list: a file's path within the repository's folder,
its name on the hub, and the time of its last change. That time tells it from a later download of the same
file by another program. It is null for an unfinished download, which only pipe names so.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from pipe.formats.hub.store import storage_folder
from pipe.formats.sources import HubRepo


def note_fetched(repo: HubRepo, name: str, path: Path, *, finished: bool = True) -> None:
    with suppress(OSError, ValueError):  # without the record, `pipe rm` leaves the file alone
        changed = path.lstat().st_mtime_ns if finished else None
        line = json.dumps([str(path.relative_to(storage_folder(repo))), name, changed])
        _record(repo).parent.mkdir(exist_ok=True)
        with _record(repo).open("a") as record:
            record.write(f"\n{line}")  # so that a line that was cut short spoils no other


def fetched_files(repo: HubRepo) -> dict[Path, str]:
    """Returns the files that are still as pipe has downloaded them, each with its name on the hub."""
    found, folder = {}, storage_folder(repo)
    with suppress(OSError):
        for line in _record(repo).read_bytes().splitlines():
            with suppress(OSError, ValueError, TypeError):
                within, name, changed = json.loads(line)
                path = Path(os.path.normpath(folder / within))
                if path.is_relative_to(folder) and changed in (None, path.lstat().st_mtime_ns):
                    found[path] = str(name)
    return found


def content_of(file: Path) -> Path:
    """Returns the blob that a snapshot's file links to, or the file itself where there are no links."""
    return Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else file


def _record(repo: HubRepo) -> Path:
    return storage_folder(repo) / "pipe" / ".fetched-v1"
