"""This module fetches a safetensors checkpoint from the Hugging Face hub into the hub's own cache."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import errors

from pipe.errors import InputError
from pipe.formats.conversion.config import read_config
from pipe.formats.conversion.describe import folder_metadata
from pipe.formats.hub import store
from pipe.formats.hub.download import download_small, download_weights, locate, publish
from pipe.formats.hub.failures import explained_failures
from pipe.formats.hub.listing import latest_snapshot
from pipe.formats.hub.ranges import CONNECTIONS
from pipe.formats.hub.store import SAFETENSORS, HubSnapshot
from pipe.formats.io.json_files import MAX_JSON_BYTES
from pipe.formats.safetensors import INDEX_FILE, SINGLE_FILE, indexed_shards
from pipe.formats.sources import HubRepo

_FIRST_RANGE_BYTES = 64 << 10
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model")
_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "quantization_config.json",
)


def fetch_checkpoint(repo: HubRepo, any_architecture: bool = False) -> Path:
    """Returns the folder of the cached copy.

    If there is none, it downloads what converting reads, weights last.
    """
    store.repair(repo)
    copy = store.cached_copy(repo, SAFETENSORS)
    if copy is None:
        with explained_failures(repo, "no such file or folder, no whole copy of it is cached"):
            latest = latest_snapshot(repo, retry=True)
        return _fetch_newest(latest, any_architecture)
    usable = any_architecture or not copy.names.isdisjoint(_VOCABULARIES)
    if not (usable and store.is_kept(copy, SAFETENSORS)):
        # Another program fetched it, and may have left out a file that changes the model, like its template.
        try:
            with explained_failures(repo, f"its {' or '.join(_VOCABULARIES)} is not cached"):
                whole = latest_snapshot(repo, retry=not usable, commit=copy.commit)
        except InputError:
            if not usable:
                raise
        else:
            _fetch(whole, any_architecture)
            copy = whole
    store.keep(copy, SAFETENSORS)
    return copy.folder


def update_checkpoint(repo: HubRepo) -> Path:
    """Returns the folder of the hub's newest copy."""
    with explained_failures(repo, "it cannot be updated"):
        latest = latest_snapshot(repo, retry=True)
    return _fetch_newest(latest, any_architecture=False)


def _fetch_newest(latest: HubSnapshot, any_architecture: bool) -> Path:
    _fetch(latest, any_architecture)
    publish(latest, SAFETENSORS)
    return latest.folder


@contextmanager
def headers_of(snapshot: HubSnapshot) -> Iterator[Path]:
    """Yields a temporary folder with a checkpoint's small files, and its weights as headers before a hole."""

    def read_small(name: str) -> None:
        if (blob := locate(snapshot, name)).size > MAX_JSON_BYTES:
            raise InputError(f"{snapshot.repo}: {name} is over the limit of {MAX_JSON_BYTES:,} bytes")
        (folder / name).write_bytes(blob.remote().read(0, blob.size))

    def read_header(name: str) -> None:
        remote = (blob := locate(snapshot, name)).remote()
        start = remote.read(0, _FIRST_RANGE_BYTES)
        end = 8 + int.from_bytes(start[:8], "little")
        with (folder / name).open("wb") as file:
            file.write(start + (remote.read(len(start), end) if end <= MAX_JSON_BYTES else b""))
            file.truncate(blob.size)

    with tempfile.TemporaryDirectory(prefix="pipe-") as temporary:
        folder = Path(temporary)
        try:
            weights = _fetch_small_files(snapshot, folder, read_small, any_architecture=False)
            with explained_failures(snapshot.repo), ThreadPoolExecutor(CONNECTIONS) as threads:
                list(threads.map(read_header, weights))
            yield folder
        except InputError as error:
            raise InputError(str(error).replace(temporary, str(snapshot.repo))) from None


def _fetch(snapshot: HubSnapshot, any_architecture: bool) -> None:
    folder = snapshot.folder
    weights = _fetch_small_files(snapshot, folder, partial(download_small, snapshot), any_architecture)
    absent = [name for name in weights if not (folder / name).is_file()]
    if absent and not any_architecture:
        folder_metadata(folder)  # refuses an unsupported tokenizer before gigabytes arrive
    with explained_failures(snapshot.repo):
        download_weights(snapshot, [locate(snapshot, name) for name in absent])


def _fetch_small_files(
    snapshot: HubSnapshot, folder: Path, fetch: Callable[[str], None], any_architecture: bool
) -> list[str]:
    """Puts all but the weights in the folder with `fetch`, and returns the names of the weights' files."""
    repo, names = snapshot.repo, set(snapshot.names)
    if not names & {SINGLE_FILE, INDEX_FILE}:
        if any(name.endswith(".gguf") for name in names):
            raise InputError(f"{repo}: this repository holds GGUF files, which run as they are")
        raise InputError(f"{repo}: this repository has no {SINGLE_FILE} (pickled weights are never loaded)")

    def download(*wanted: str) -> None:
        for name in names.intersection(wanted):
            with explained_failures(repo):
                try:
                    fetch(name)
                except errors.RemoteEntryNotFoundError:  # a mirror may list more than it has
                    names.remove(name)

    def require(*choices: str) -> None:
        if not names.intersection(choices):
            raise InputError(f"{repo}: the hub has no {' or '.join(choices)} for this model")

    download("config.json")
    require("config.json")
    if not any_architecture:
        read_config(folder)  # refuses an unsupported model at once
    download(*_SETTINGS, *_VOCABULARIES)
    if not any_architecture:
        require(*_VOCABULARIES)
    weights = [SINGLE_FILE]
    if SINGLE_FILE not in names:
        download(INDEX_FILE)
        weights = indexed_shards(folder / INDEX_FILE)
    for name in weights:
        require(name)
    return weights
