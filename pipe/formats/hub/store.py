"""This module records which copy of a model in the hub's cache pipe runs, and the refs that keep it.

`hf cache prune` deletes each snapshot without a ref, and a branch's ref names only one. So pipe adds to a
repository's folder:

    refs/pipe/REVISION/FILE    the commit of the copy that runs, where FILE is a model's first file
    pipe/REVISION/QUANT        the FILE that this type stood for; QUANT is `default` if none was named
    pipe/.inherited            the FILEs that were there, with no ref at all, when pipe first looked
    pipe/headers/COMMIT/SHARD  a shard's size in 8 bytes and its header, where a node needs only some shards
    pipe/.fetched-v1           the files that pipe has downloaded itself; see fetched.py

A cache that cannot be written still serves.
"""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from pipe.errors import InputError
from pipe.formats.gguf.choice import Candidate
from pipe.formats.io.atomic import write_atomically
from pipe.formats.safetensors import INDEX_FILE, SINGLE_FILE, indexed_shards
from pipe.formats.sources import HUB_SCHEME, MAIN, HubRepo, names_a_file

SAFETENSORS = SINGLE_FILE  # as a FILE, it also stands for a sharded checkpoint


@dataclass(frozen=True)
class HubSnapshot:
    """A snapshot is the files of one commit: all that the hub lists, or those that are cached."""

    repo: HubRepo
    commit: str
    names: frozenset[str]

    @property
    def folder(self) -> Path:
        return storage_folder(self.repo) / "snapshots" / self.commit

    def holds(self, model: str) -> bool:
        """Says whether all the weights of the model with this first file are there."""
        if model != SAFETENSORS:
            return self.names.issuperset(Candidate.of(model).files)
        with suppress(InputError):
            weights = [SINGLE_FILE] if SINGLE_FILE in self.names else indexed_shards(self.folder / INDEX_FILE)
            return self.names.issuperset(["config.json", *weights])
        return False

    @property
    def models(self) -> set[str]:
        firsts = {Candidate.of(name).files[0] for name in self.names if names_a_file(name)}
        return set(filter(self.holds, {*firsts, SAFETENSORS}))


def cache_root() -> Path:
    from huggingface_hub import constants  # it reads the environment, which flags may yet change

    return Path(constants.HF_HUB_CACHE).absolute()


def storage_folder(repo: HubRepo) -> Path:
    return cache_root() / "--".join(["models", *repo.name.split("/")])


def header_file(shard: Path) -> Path | None:
    """Returns where a shard's header is kept for as long as the shard is not, if it lies in a snapshot."""
    found = re.fullmatch(r"(.*/models--[^/]+)/snapshots/(.+)", str(shard))
    return Path(found[1], "pipe/headers", found[2]) if found else None


def is_partial(first: Path) -> bool:
    """Says whether some shards of the model with this first file are there only as headers."""
    header = header_file(first)
    return bool(header and os.access(header, os.R_OK)) and not has_all_shards(first)


def has_all_shards(first: Path) -> bool:
    return all(first.with_name(name).is_file() for name in Candidate.of(first.name).files)


def partial_copy(repo: HubRepo, model: str) -> HubSnapshot | None:
    commit = _refs(repo).get(_own_ref(repo, model), repo.revision)
    copy = HubSnapshot(repo, commit, frozenset(Candidate.of(model).files))
    return copy if is_partial(copy.folder / model) else None


def cached_snapshots(repo: HubRepo) -> list[HubSnapshot]:
    """Returns the cached snapshots that are or were the repository's revision, newest first."""
    refs, own = _refs(repo), _own_ref(repo, "")
    commits = {commit for name, commit in refs.items() if name == repo.revision or name.startswith(own)}
    return [
        each
        for each in all_snapshots(repo)
        if each.commit in commits
        or is_commit(repo.revision, each.commit)
        or (repo.revision == MAIN and each.commit not in refs.values())
    ]


def all_snapshots(repo: HubRepo) -> list[HubSnapshot]:
    """Returns the cached snapshots of any revision, newest first."""
    folders = sorted(storage_folder(repo).glob("snapshots/*/"), key=lambda each: -each.stat().st_mtime_ns)
    return [
        HubSnapshot(
            repo,
            folder.name,
            frozenset(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()),
        )
        for folder in folders
    ]


def is_commit(revision: str, commit: str) -> bool:
    """Says whether the revision spells this commit, perhaps shortened."""
    return bool(re.fullmatch(r"[0-9a-f]{7,}", revision)) and commit.startswith(revision)


def cached_copy(repo: HubRepo, model: str) -> HubSnapshot | None:
    """Returns the copy that pipe last ran, or else the newest."""
    whole = [each for each in cached_snapshots(repo) if each.holds(model)]
    kept = _refs(repo).get(_own_ref(repo, model))
    return next((each for each in whole if each.commit == kept), whole[0] if whole else None)


def is_kept(snapshot: HubSnapshot, model: str) -> bool:
    """Says whether pipe has taken this copy before, under any revision."""
    return snapshot.commit in _kept_commits(_refs(snapshot.repo), model)


def keep(snapshot: HubSnapshot, model: str) -> None:
    """Makes this the copy that runs, which `hf cache prune` leaves and the hub's client finds."""
    _write(storage_folder(snapshot.repo) / "refs" / _own_ref(snapshot.repo, model), snapshot.commit)
    if not client_snapshot(snapshot.repo):
        point_client_to(snapshot)


def revision_of(snapshots: Sequence[HubSnapshot], model: str) -> HubRepo | None:
    """Returns the repository at a revision under which a model runs from one of these snapshots."""
    repo, commits = snapshots[0].repo, {each.commit for each in snapshots}
    kept = sorted(unquote(name.split("/")[1]) for name in _refs(repo) if name.startswith("pipe/"))
    for revision in dict.fromkeys([MAIN, *kept]):
        copy = cached_copy(at := HubRepo(repo.name, revision), model)
        if copy and copy.commit in commits:
            return at
    return None


def forget(repo: HubRepo, model: str, commits: Collection[str]) -> None:
    """Drops the records of a model that has been removed from these commits, and what that leaves empty."""
    folder = storage_folder(repo)
    for name, commit in _refs(repo).items():
        if commit in commits and name.split("/", 2)[::2] == ["pipe", model]:
            (folder / "refs" / name).unlink()
    if not any(each.holds(model) for each in all_snapshots(repo)):
        for record in folder.glob("pipe/*/*"):
            if _read(record) == model:
                record.unlink()
    refs = _refs(repo)
    for commit in set(commits) - {commit for name, commit in refs.items() if name.startswith("pipe/")}:
        remove_empty_folders(folder / "snapshots" / commit)
    for name, commit in refs.items():  # the hub's tools call a ref without its snapshot corrupt
        if commit in commits and not (folder / "snapshots" / commit).exists():
            (folder / "refs" / name).unlink()
    if not any(path for part in ("snapshots", "blobs") for path in folder.glob(f"{part}/*")):
        shutil.rmtree(folder)


def remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()


def pin(file: Path) -> str | None:
    """Keeps a GGUF model through updates, if this path to it lies in the cache. Returns its hub name."""
    found = re.fullmatch(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]+)/(.+)", str(file.absolute()))
    if found and names_a_file(found[4]) and (os.path.isfile(file) or is_partial(file)):  # noqa: PTH113
        snapshot = HubSnapshot(HubRepo(f"{found[1]}/{found[2]}", found[3]), found[3], frozenset())
        if file.absolute().is_relative_to(snapshot.folder):
            repair(snapshot.repo)  # first, since it passes over a snapshot that has a ref
            keep(snapshot, Candidate.of(found[4]).files[0])
            return f"{HUB_SCHEME}{snapshot.repo}:{found[4]}"
    return None


def client_snapshot(repo: HubRepo) -> HubSnapshot | None:
    """Returns the snapshot that the hub's client takes for this revision when it is offline."""
    commit = _refs(repo).get(repo.revision)
    return next((each for each in all_snapshots(repo) if each.commit == commit), None)


def point_client_to(snapshot: HubSnapshot) -> None:
    if snapshot.repo.revision != snapshot.commit:
        _write(storage_folder(snapshot.repo) / "refs" / snapshot.repo.revision, snapshot.commit)


def remembered(repo: HubRepo, choice: str | None) -> str | None:
    """Returns the model that this name has stood for."""
    if choice and names_a_file(choice):
        return Candidate.of(choice).files[0]
    return _read(_choice_file(repo, choice))


def remember(repo: HubRepo, choice: str | None, model: str) -> None:
    # The hub's tools call a repository's folder without snapshots corrupt.
    if not (choice and names_a_file(choice)) and (storage_folder(repo) / "snapshots").is_dir():
        _write(_choice_file(repo, choice), model)


def inherited(repo: HubRepo) -> set[str]:
    """Returns the models that were fetched before pipe kept records."""
    return set((_read(_inherited_file(repo)) or "").splitlines()) if repo.revision == MAIN else set()


def start_records(repo: HubRepo) -> None:
    """Notes which models are inherited.

    It comes before a download, so that one that is interrupted is not taken for inherited.
    """
    if _read(_inherited_file(repo)) is None:
        _write(_inherited_file(repo), "")


def repair(repo: HubRepo) -> None:
    """Keeps each model that has no ref and no newer copy."""
    repo = HubRepo(repo.name)
    refs, seen, found = _refs(repo), set[str](), []
    for snapshot in all_snapshots(repo):
        models = snapshot.models
        if snapshot.commit not in refs.values():
            found += [(snapshot, model) for model in sorted(models - seen) if not _kept_commits(refs, model)]
        seen |= models
    if found and not refs and _read(_inherited_file(repo)) is None:
        _write(_inherited_file(repo), "\n".join(model for _, model in found))
    for snapshot, model in found:
        keep(snapshot, model)


def _refs(repo: HubRepo) -> dict[str, str]:
    folder = storage_folder(repo) / "refs"
    return {str(path.relative_to(folder)): commit for path in folder.rglob("*") if (commit := _read(path))}


def _kept_commits(refs: dict[str, str], model: str) -> set[str]:
    return {commit for name, commit in refs.items() if name.split("/", 2)[::2] == ["pipe", model]}


def _own_ref(repo: HubRepo, model: str) -> str:
    return f"pipe/{quote(repo.revision, safe='')}/{model}"


def _choice_file(repo: HubRepo, choice: str | None) -> Path:
    return storage_folder(repo) / _own_ref(repo, quote(choice or "default", safe=""))


def _inherited_file(repo: HubRepo) -> Path:
    return storage_folder(repo) / "pipe" / ".inherited"


def _read(path: Path) -> str | None:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return None


def _write(path: Path, text: str) -> None:
    """Writes a ref or a record atomically, if the cache allows.

    The hub's client takes a ref with a newline for corrupt.
    """
    if _read(path) != text:
        with suppress(OSError, InputError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, os.fsencode(text))
