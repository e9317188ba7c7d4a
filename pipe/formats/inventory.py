"""This module lists the models that are downloaded or converted, and removes those that pipe has fetched."""

import fcntl
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from pipe.errors import InputError
from pipe.formats.cache import entry_folder
from pipe.formats.gguf.choice import Candidate, gguf_candidates, listing
from pipe.formats.hub import store
from pipe.formats.hub.fetched import content_of, fetched_files
from pipe.formats.hub.store import SAFETENSORS, HubSnapshot
from pipe.formats.io.files import cache_folder
from pipe.formats.locate import known_model
from pipe.formats.sources import CONVERTIBLE, HUB_SCHEME, MAIN, HubRepo, names_a_file, parse_source

_CONVERSION = re.compile(rf"(?P<quant>{'|'.join(CONVERTIBLE)})-v[0-9]+(?P<source>-[0-9a-f]+)?\.gguf")
_WEIGHTS = (".gguf", ".safetensors")
_SHORT_COMMIT = 10


@dataclass(frozen=True)
class StoredModel:
    """This is one model on the disk. Its name works as MODEL."""

    name: str
    kind: str  # "GGUF", "safetensors", "converted" or "unfinished"
    files: tuple[Path, ...]
    remove: Callable[[], None] | None = field(repr=False)  # None if pipe has not fetched it
    repo: HubRepo | None = None

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files if path.exists())

    @property
    def modified(self) -> float:
        return max((path.stat().st_mtime for path in self.files if path.exists()), default=0)


def stored_models() -> list[StoredModel]:
    """Returns them by name. Of other programs' models, it has the GGUF files and what pipe has used."""
    folders = store.cache_root().glob("models--*--*/")
    repos = [HubRepo(folder.name.removeprefix("models--").replace("--", "/", 1)) for folder in folders]
    found = [*(model for repo in repos for model in _downloads(repo)), *_conversions(repos)]
    return sorted(found, key=lambda model: (model.repo is None, model.name.lower()))


def find_stored(name: str, models: Sequence[StoredModel]) -> StoredModel:
    """Returns the one model that a name means. The name may leave out the organization, or the type."""
    spelt = name.removeprefix(HUB_SCHEME)
    with suppress(InputError):
        repo, choice = parse_source(HUB_SCHEME + spelt)
        spelt = f"{repo}:{choice}" if choice else str(repo)
    found = [each for each in models if each.name == spelt and each.remove]
    found = found or [each for each in models if each.name.lower() == spelt.lower()]
    found = found or [each for each in models if spelt.lower() in _short_names(each)]
    if not found:
        raise InputError(f"{name}: no such model is downloaded or converted; `pipe list` shows their names")
    if found[1:]:
        raise InputError(f"{name}: matches several models; name one of {listing([m.name for m in found])}")
    return found[0]


def _short_names(model: StoredModel) -> set[str]:
    if not model.repo:
        return set()
    repo, _, choice = model.name.partition(":")
    names = {model.name, repo, model.repo.name}
    if model.kind == "unfinished" and choice:
        names.add(f"{repo}:{Candidate.of(choice).quant}")
    return {each.lower() for name in names for each in (name, name.partition("/")[2])}


def _downloads(repo: HubRepo) -> Iterator[StoredModel]:
    fetched, snapshots = fetched_files(repo), store.all_snapshots(repo)
    # Commits that left a model's weights as they were share one copy of them.
    copies: dict[tuple[str, frozenset[Path]], list[HubSnapshot]] = defaultdict(list)
    for snapshot in snapshots:
        for model in snapshot.models:
            weights = (path for path in _files([snapshot], model) if path.suffix.lower() in _WEIGHTS)
            copies[model, frozenset(map(content_of, weights))].append(snapshot)
    in_use = {content_of(path) for (model, _), own in copies.items() for path in _files(own, model)}
    unfinished = defaultdict(list)
    for path in fetched.keys() - in_use:
        unfinished[_model_of(fetched[path])].append(path)

    for (model, contents), own in copies.items():
        is_own = contents <= fetched.keys()
        if is_own or gguf_candidates([model]) or any(store.is_kept(each, model) for each in own):
            at = store.revision_of(own, model) or HubRepo(repo.name, own[0].commit[:_SHORT_COMMIT])
            files = set(map(content_of, _files(own, model)))
            files.update(unfinished.pop(model, ()) if is_own and at == repo else ())  # of an update
            remove = partial(_remove_download, repo, model, own, files) if is_own else None
            kind = "safetensors" if model == SAFETENSORS else "GGUF"
            yield StoredModel(_name(at, model), kind, (*files, *_paged_experts(own, model)), remove, at)
    for model, paths in unfinished.items():
        remove = partial(_remove_download, repo, model, [s for s in snapshots if not s.holds(model)], paths)
        name = str(repo) if model == SAFETENSORS else f"{repo}:{model}"
        yield StoredModel(name, "unfinished", tuple(paths), remove, repo)


def _model_of(name: str) -> str:
    """Returns the first file of the model that a file belongs to."""
    return Candidate.of(name).files[0] if names_a_file(name) else SAFETENSORS


def _files(snapshots: Iterable[HubSnapshot], model: str) -> list[Path]:
    return [each.folder / name for each in snapshots for name in each.names if _model_of(name) == model]


def _paged_experts(snapshots: Iterable[HubSnapshot], model: str) -> list[Path]:
    """Returns the files in pipe's own cache from which an SDNQ checkpoint's experts are paged."""
    folders = [entry_folder(each.folder) for each in snapshots if model == SAFETENSORS]
    return [path for folder in folders for path in folder.glob("*.bin")]


def _name(repo: HubRepo, model: str) -> str:
    """Returns the shortest name that opens this model without asking the hub."""
    if model != SAFETENSORS:
        quant = Candidate.of(model).quant
        return f"{repo}:{quant if quant and known_model(repo, quant) == model else model}"
    copy = store.cached_copy(repo, model)
    return str(copy.folder) if copy and known_model(repo, None) not in (None, model) else str(repo)


def _conversions(downloaded: Iterable[HubRepo]) -> Iterator[StoredModel]:
    spellings = {repo.name.lower(): repo.name for repo in downloaded}
    for path in (*cache_folder().glob("hub/*/*/*.gguf"), *cache_folder().glob("folders/*/*.gguf")):
        if not (found := _CONVERSION.fullmatch(path.name)):
            continue
        name, repo = str(path), None
        if not found["source"]:  # a folder's own path is not kept, and may be gone
            lower, _, revision = f"{path.parent.parent.name}/{path.parent.name}".partition("@")
            repo = HubRepo(spellings.get(lower, lower), unquote(revision) or MAIN)
            name = f"{repo}:{found['quant']}" if known_model(repo, found["quant"]) == SAFETENSORS else name
        yield StoredModel(name, "converted", (path,), partial(_remove_conversion, path), repo)


def _remove_conversion(path: Path) -> None:
    path.unlink()
    path.with_suffix(".commit").unlink(missing_ok=True)
    store.remove_empty_folders(path.parent)


def _remove_download(
    repo: HubRepo, model: str, snapshots: Sequence[HubSnapshot], contents: Collection[Path]
) -> None:
    """Removes a model from these snapshots, and the `contents` that pipe fetched and nothing links to."""
    own = fetched_files(repo).keys() & contents
    for path in own:
        _refuse_busy(repo, path)
    for link in _files(snapshots, model):
        if content_of(link) in own:
            link.unlink()
    linked = {content_of(each.folder / name) for each in store.all_snapshots(repo) for name in each.names}
    for path in (*own - linked, *_paged_experts(snapshots, model)):
        path.unlink(missing_ok=True)
    store.forget(repo, model, {each.commit for each in snapshots})


def _refuse_busy(repo: HubRepo, path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{repo}: another process is downloading it; stop that first") from None
