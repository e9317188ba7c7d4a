"""A safetensors checkpoint opens as its conversion to GGUF, which is made once and kept in the cache."""

from contextlib import suppress
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.cache import CONVERT_VERSION, entry_folder, locked, source_fingerprint
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.hub import store
from pipe.formats.io.atomic import write_atomically
from pipe.formats.io.files import create_folder
from pipe.formats.sources import MAIN, HubRepo

DEFAULT_QUANT = "Q8_0"


def open_safetensors(source: Path | HubRepo, quant: str | None) -> Checkpoint:
    """Opens an SDNQ checkpoint as it is, and any other as its conversion."""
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
    """Opens the conversion of `source`, making it first if the cache has no sound one."""
    path = _conversion_path(source, quant)
    with suppress(InputError):
        return open_gguf(path)
    with locked(path.parent):
        with suppress(InputError):  # another process may have made it meanwhile
            return open_gguf(path)
        _convert(source, path, quant)
        return open_gguf(path)


def has_conversion(repo: HubRepo, quant: str) -> bool:
    """Says whether the cache has a conversion, even by another version of the converter."""
    return any(_conversion_path(repo, quant).parent.glob(f"{quant}-v*.gguf"))


def has_sound_conversion(source: Path | HubRepo, quant: str) -> bool:
    with suppress(InputError):
        return bool(open_gguf(_conversion_path(source, quant)))
    return False


def update_conversion(repo: HubRepo, quant: str | None) -> None:
    """Fetches the hub's newest safetensors, and converts again if the conversion is of another commit."""
    from pipe.formats.conversion.download import update_checkpoint  # slow to import

    path = _conversion_path(repo, quant := quant or DEFAULT_QUANT)
    commit = update_checkpoint(repo).name
    if path.exists():
        with locked(path.parent):
            if converted_commit(repo, path) != commit:
                _convert(repo, path, quant)


def converted_commit(repo: HubRepo, conversion: Path) -> str | None:
    """Returns a conversion's source commit: as noted beside it, or else the last one fetched before it."""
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


def _convert(source: Path | HubRepo, path: Path, quant: str) -> None:
    from pipe.formats.conversion.convert import convert_source  # slow to import, and rarely needed

    entry = path.parent
    create_folder(entry)  # a process that failed meanwhile has removed it
    try:
        folder = convert_source(source, path, quant)
    except InputError:
        with suppress(OSError):
            entry.rmdir()  # only if empty: a mistyped name leaves no folder
        raise
    if isinstance(source, HubRepo):
        write_atomically(path.with_suffix(".commit"), folder.name.encode())
    for outdated in entry.glob(f"{quant}-v*.gguf"):
        if outdated != path:
            outdated.unlink(missing_ok=True)


def _hub_folder(repo: HubRepo) -> Path:
    if (copy := store.cached_copy(repo, store.SAFETENSORS)) and store.is_kept(copy, store.SAFETENSORS):
        return copy.folder
    from pipe.formats.conversion.download import fetch_checkpoint  # slow to import

    return fetch_checkpoint(repo)


def _conversion_path(source: Path | HubRepo, quant: str) -> Path:
    name = f"{quant}-v{CONVERT_VERSION}{source_fingerprint(source)}.gguf"
    path = entry_folder(source) / name
    if isinstance(source, HubRepo) and source.revision != MAIN and not path.exists():
        of_main = entry_folder(HubRepo(source.name)) / name
        if of_main.exists() and store.is_commit(source.revision, converted_commit(source, of_main) or ""):
            return of_main
    return path
