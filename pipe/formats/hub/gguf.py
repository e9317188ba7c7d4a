"""This module picks a GGUF model from a hub repository, checks its header, and fetches its shards."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.choice import Candidate, listing
from pipe.formats.gguf.header import parse_header
from pipe.formats.gguf.reader import from_shards, one_shard, open_gguf
from pipe.formats.hub import store
from pipe.formats.hub.choice import Check, best_of, cached_models, choose
from pipe.formats.hub.download import Blob, download_weights, locate, publish
from pipe.formats.hub.failures import explained_failures
from pipe.formats.hub.headers import keep_headers
from pipe.formats.hub.listing import latest_snapshot
from pipe.formats.hub.store import SAFETENSORS, HubSnapshot
from pipe.formats.sources import HubRepo

FIRST_RANGE_BYTES = 64 << 10  # of a header; each further request doubles what has been read


class RemoteModel(NamedTuple):
    """This is what range requests have brought of a model on the hub."""

    header: Checkpoint  # its paths only name the files, so no tensor can be read
    starts: dict[Blob, bytes]  # of each shard


def fetch_model(
    repo: HubRepo, choice: str | None, known: str | None, check: Check | None, whole: bool
) -> str:
    """Returns the model that the name stands for.

    Unless it is SAFETENSORS, it is now cached: `whole`, or else at least its headers.
    `known` is what it stood for before. No other cached model takes the place of that one.
    """
    latest, model = resolve(repo, choice, known)
    if latest and model != SAFETENSORS and model not in cached_models(repo):
        _fetch(latest, model, check, whole)
    return model


def resolve(repo: HubRepo, choice: str | None, known: str | None) -> tuple[HubSnapshot | None, str]:
    """Returns the hub's files, and the model that the name stands for. Without the hub, a cached one may."""
    cached = cached_models(repo)
    fallback = None if known else best_of(repo, cached, choice)
    lacking = "no such file or folder, no whole copy of it is cached"
    if cached:
        lacking = f"{known or choice or 'its default model'} is not cached (only {listing(sorted(cached))})"
    try:
        with explained_failures(repo, lacking):
            latest = latest_snapshot(repo, retry=not fallback)
        return latest, _model_in(latest, choice, known)
    except InputError:
        if not fallback:
            raise
        return None, fallback


def update_gguf(repo: HubRepo, choice: str | None, known: str | None, check: Check | None) -> str:
    """Does as `fetch_model`, but fetches the hub's newest copy.

    The older copy stays in use if anything fails.
    """
    with explained_failures(repo, "it cannot be updated"):
        latest = latest_snapshot(repo, retry=True)
    model = _model_in(latest, choice, known)
    if model != SAFETENSORS:
        _fetch(latest, model, check)
    return model


def fetch_shards(snapshot: HubSnapshot, names: Sequence[str]) -> None:
    with explained_failures(snapshot.repo):
        download_weights(snapshot, [locate(snapshot, name) for name in names])


def _model_in(latest: HubSnapshot, choice: str | None, known: str | None) -> str:
    return known if known and known in latest.names else choose(latest.repo, latest.names, choice)


def _fetch(snapshot: HubSnapshot, model: str, check: Check | None, whole: bool = True) -> None:
    if store.has_all_shards(snapshot.folder / model):
        if check:
            check(open_gguf(snapshot.folder / model))
    else:
        header, starts = open_remote(snapshot, model)
        if check:
            check(header)
        if not whole:
            store.start_records(snapshot.repo)
            keep_headers(snapshot.folder, {blob.name: (blob.size, start) for blob, start in starts.items()})
            store.keep(snapshot, model)
            return
        with explained_failures(snapshot.repo):
            download_weights(snapshot, list(starts))
    publish(snapshot, model)


def open_remote(snapshot: HubSnapshot, model: str) -> RemoteModel:
    """Reads the headers of a model's shards, by range requests."""
    files = Candidate.of(model).files
    if missing := [name for name in files if name not in snapshot.names]:
        raise InputError(f"{snapshot.repo}: the repository lacks the shard {missing[0]}")

    def open_file(path: Path) -> Checkpoint:
        blob = by_path[path]
        remote = blob.remote()

        def read_from(start: int) -> bytes:
            more = remote.read(start, max(2 * start, FIRST_RANGE_BYTES))
            starts[blob] = starts[blob][:start] + more
            return more

        return one_shard(path, parse_header(path, blob.size, read_from), blob.size)

    with explained_failures(snapshot.repo):
        starts = {locate(snapshot, name): b"" for name in files}
        by_path = {Path(snapshot.repo.name, blob.name): blob for blob in starts}
        return RemoteModel(from_shards(next(iter(by_path)), open_file, by_path.__contains__), starts)
