"""This module picks a GGUF model from a hub repository, checks its header, and fetches its shards."""

from collections.abc import Sequence
from pathlib import Path

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.choice import Candidate, listing
from pipe.formats.gguf.header import parse_header
from pipe.formats.gguf.reader import from_shards, one_shard, open_gguf
from pipe.formats.hub import store
from pipe.formats.hub.choice import Check, best_of, cached_models, choose
from pipe.formats.hub.download import Blob, chunks, download_weights, locate, publish
from pipe.formats.hub.failures import explained_failures
from pipe.formats.hub.headers import keep_headers
from pipe.formats.hub.listing import latest_snapshot
from pipe.formats.hub.store import SAFETENSORS, HubSnapshot
from pipe.formats.sources import HubRepo

FIRST_RANGE_BYTES = 64 << 10  # of a header; each further request doubles what has been read


def fetch_model(
    repo: HubRepo, choice: str | None, known: str | None, check: Check | None, whole: bool
) -> str:
    """Returns the model that the name stands for. Unless it is SAFETENSORS, it is now cached: `whole`, or
    else at least its headers.

    `known` is what it stood for before. No other cached model takes the place of that one.
    """
    cached = cached_models(repo)
    stand_in = None if known else best_of(repo, cached, choice)
    lacking = "no such file or folder, no whole copy of it is cached"
    if cached:
        lacking = f"{known or choice or 'its default model'} is not cached (only {listing(sorted(cached))})"
    try:
        with explained_failures(repo, lacking):
            latest = latest_snapshot(repo, patient=not stand_in)
        model = known if known and known in latest.names else choose(repo, latest.names, choice)
    except InputError:
        if not stand_in:
            raise
        return stand_in
    if model != SAFETENSORS and model not in cached:
        _fetch(latest, model, check, whole)
    return model


def update_gguf(repo: HubRepo, choice: str | None, known: str | None, check: Check | None) -> str:
    """Does as `fetch_model`, but fetches the hub's newest copy.

    The older copy stays in use if anything fails.
    """
    with explained_failures(repo, "it cannot be updated"):
        latest = latest_snapshot(repo, patient=True)
    model = known if known and known in latest.names else choose(repo, latest.names, choice)
    if model != SAFETENSORS:
        _fetch(latest, model, check)
    return model


def fetch_shards(snapshot: HubSnapshot, names: Sequence[str]) -> None:
    with explained_failures(snapshot.repo):
        download_weights(snapshot, [locate(snapshot, name) for name in names])


def _fetch(snapshot: HubSnapshot, model: str, check: Check | None, whole: bool = True) -> None:
    files = Candidate.of(model).files
    if missing := [name for name in files if name not in snapshot.names]:
        raise InputError(f"{snapshot.repo}: the repository lacks the shard {missing[0]}")
    if all((snapshot.folder / name).is_file() for name in files):
        if check:
            check(open_gguf(snapshot.folder / model))
    else:
        with explained_failures(snapshot.repo):
            blobs = [locate(snapshot, name) for name in files]
            headers, contents = _open_headers(snapshot.repo, blobs)
        if check:
            check(headers)
        if not whole:
            store.start_records(snapshot.repo)
            keep_headers(snapshot.folder, {blob.name: (blob.size, contents[blob]) for blob in blobs})
            store.keep(snapshot, model)
            return
        with explained_failures(snapshot.repo):
            download_weights(snapshot, blobs)
    publish(snapshot, model)


def _open_headers(repo: HubRepo, blobs: Sequence[Blob]) -> tuple[Checkpoint, dict[Blob, bytes]]:
    """Returns the model, from range requests, and the bytes that those brought.

    Its paths only name the files, so no tensor can be read.
    """
    contents = dict.fromkeys(blobs, b"")
    by_path = {Path(repo.name, blob.name): blob for blob in blobs}

    def open_file(path: Path) -> Checkpoint:
        blob = by_path[path]

        def read_from(start: int) -> bytes:
            more = b"".join(chunks(blob, start, min(max(2 * start, FIRST_RANGE_BYTES), blob.size)))
            contents[blob] = contents[blob][:start] + more
            return more

        return one_shard(path, parse_header(path, blob.size, read_from), blob.size)

    return from_shards(next(iter(by_path)), open_file, by_path.__contains__), contents
