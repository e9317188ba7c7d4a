"""Converted models, kept so that each is converted once, and other files made from a model."""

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

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.hub import store
from pipe.formats.sources import MAIN, HubRepo, list_folder

# Raise this whenever the converter would write another file from the same source.
CONVERT_VERSION = 1
DEFAULT_QUANT = "Q8_0"

_SOURCE_SUFFIXES = (".safetensors", ".json", ".model", ".jinja")


def cache_folder() -> Path:
    if chosen := os.environ.get("PIPE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "pipe"


def open_safetensors(source: Path | HubRepo, quant: str | None) -> Checkpoint:
    """An SDNQ checkpoint opens as it is, and any other as its conversion."""
    with suppress(InputError):
        return open_gguf(_conversion_path(source, quant or DEFAULT_QUANT))
    folder = source if isinstance(source, Path) else _hub_folder(source)
    # These are slow to import, and a converted model needs neither.
    from pipe.formats.sdnq.folder import refuse_unscaled
    from pipe.formats.sdnq.opening import open_sdnq, opens_directly

    if not opens_directly(folder):
        refuse_unscaled(folder)
        return cached_conversion(source, quant or DEFAULT_QUANT)
    if quant:
        raise InputError(f"{source}: this checkpoint opens as it is, and takes no :{quant}")
    return open_sdnq(folder, None if isinstance(source, Path) else source.name.partition("/")[2])


def cached_conversion(source: Path | HubRepo, quant: str) -> Checkpoint:
    """Open the conversion of `source`, making it first if the cache has no sound one."""
    path = _conversion_path(source, quant)
    with suppress(InputError):
        return open_gguf(path)
    with _locked(path.parent):
        with suppress(InputError):  # another process may have made it meanwhile
            return open_gguf(path)
        _convert(source, path, quant)
        return open_gguf(path)


def has_conversion(repo: HubRepo, quant: str) -> bool:
    """Whether there is one, even by another version of the converter."""
    return any(_conversion_path(repo, quant).parent.glob(f"{quant}-v*.gguf"))


def update_conversion(repo: HubRepo, quant: str | None) -> None:
    """Fetches the hub's newest safetensors, and converts again if the conversion is of another commit."""
    from pipe.formats.conversion.download import update_checkpoint  # slow to import

    path = _conversion_path(repo, quant := quant or DEFAULT_QUANT)
    commit = update_checkpoint(repo).name
    if path.exists():
        with _locked(path.parent):
            if converted_commit(repo, path) != commit:
                _convert(repo, path, quant)


def converted_commit(repo: HubRepo, conversion: Path) -> str | None:
    """The commit that it was made from: as noted beside it, or else the last one fetched before it."""
    with suppress(OSError, ValueError):
        return conversion.with_suffix(".commit").read_text()
    with suppress(OSError):
        fetched = {
            (each.folder / "config.json").lstat().st_mtime_ns: each.commit
            for each in store.all_snapshots(repo)
            if each.holds(store.SAFETENSORS)
        }
        if earlier := [time for time in fetched if time <= conversion.stat().st_mtime_ns]:
            return fetched[max(earlier)]
    return None


def cached_file(
    source: Path, label: str, identity: str, size: int, write: Callable[[Path, BinaryIO], None]
) -> Path:
    """A file of `size` bytes that is made from a folder once, and again if that or `identity` changes."""
    from pipe.formats.io.atomic import atomic_output

    entry = _entry_folder(source)
    path = entry / f"{label}-{digest(f'{CONVERT_VERSION} {identity}')}{_fingerprint(source)}.bin"

    def is_whole() -> bool:
        return os.access(path, os.R_OK) and path.stat().st_size == size

    if not is_whole():
        with _locked(entry):
            if not is_whole():
                for outdated in entry.glob(f"{label}-*.bin"):
                    outdated.unlink(missing_ok=True)
                with atomic_output(path, size) as file:
                    write(path, file)
    return path


def _convert(source: Path | HubRepo, path: Path, quant: str) -> None:
    from pipe.formats.conversion.convert import convert_source  # slow to import, and rarely needed

    entry = path.parent
    _create(entry)  # a process that failed meanwhile has removed it
    try:
        folder = convert_source(source, path, quant)
    except InputError:
        with suppress(OSError):
            entry.rmdir()  # only if empty: a mistyped name leaves no folder
        raise
    if isinstance(source, HubRepo):
        path.with_suffix(".commit").write_text(folder.name)
    for outdated in entry.glob(f"{quant}-v*.gguf"):
        if outdated != path:
            outdated.unlink(missing_ok=True)


def _hub_folder(repo: HubRepo) -> Path:
    if (copy := store.cached_copy(repo, store.SAFETENSORS)) and store.is_kept(copy, store.SAFETENSORS):
        return copy.folder
    from pipe.formats.conversion.download import fetch_checkpoint  # slow to import

    return fetch_checkpoint(repo)


def _conversion_path(source: Path | HubRepo, quant: str) -> Path:
    name = f"{quant}-v{CONVERT_VERSION}{_fingerprint(source)}.gguf"
    path = _entry_folder(source) / name
    if isinstance(source, HubRepo) and source.revision != MAIN and not path.exists():
        of_main = _entry_folder(HubRepo(source.name)) / name
        if of_main.exists() and store.is_commit(source.revision, converted_commit(source, of_main) or ""):
            return of_main
    return path


def _entry_folder(source: Path | HubRepo) -> Path:
    if isinstance(source, HubRepo):
        revision = "" if source.revision == MAIN else f"@{quote(source.revision, safe='')}"
        return cache_folder() / "hub" / (source.name.lower() + revision)  # the hub ignores a name's case
    folder = source.resolve()
    label = re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII)[:64]
    return cache_folder() / "folders" / f"{label}-{digest(str(folder))}"


def _fingerprint(source: Path | HubRepo) -> str:
    """Changes when any file that the converter might read does. A hub model changes only on request."""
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


def _create(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot create the cache: {error.strerror}; set PIPE_CACHE to a writable folder"
        ) from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock only saves double work: writes are atomic, so a file system without locks is still safe."""
    _create(folder)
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
