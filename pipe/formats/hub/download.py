"""This module downloads weights so that a later run can resume.

The hub's client drops a partial file when it fails.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import huggingface_hub

from pipe.errors import InputError
from pipe.formats.hub import store
from pipe.formats.hub.failures import TIMEOUT_SECONDS, is_refusal, with_retries
from pipe.formats.hub.fetched import content_of, fetched_files, note_fetched
from pipe.formats.hub.ranges import RemoteFile
from pipe.formats.hub.store import HubSnapshot
from pipe.formats.sources import HubRepo
from pipe.progress import progress
from pipe.units import format_size

_SHA256 = re.compile(r"[0-9a-f]{64}")
log = logging.getLogger("pipe")


@dataclass(frozen=True)
class Blob:
    """A blob is a file on the hub, and its place in the cache."""

    name: str
    url: str
    size: int
    path: Path  # in the hub's cache, where a large file is named by its SHA-256

    def remote(self) -> RemoteFile:
        return RemoteFile(self.name, self.url, self.size)

    @property
    def partial(self) -> Path:
        return self.path.with_name(f"{self.path.name}.pipe.incomplete")

    @property
    def missing_bytes(self) -> int:
        with suppress(FileNotFoundError):
            return max(self.size - self.partial.stat().st_size, 0)
        return self.size


def download_weights(snapshot: HubSnapshot, blobs: Sequence[Blob]) -> None:
    """Puts the blobs in the snapshot's folder, if the disk has room for all."""
    if absent := [blob for blob in blobs if not blob.path.is_file()]:
        folder, needed = absent[0].path.parent, sum(blob.missing_bytes for blob in absent)
        folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{snapshot.repo}: the download needs {format_size(needed)} in {folder}, which has "
                f"{format_size(free)} free; make room, or set HF_HUB_CACHE to a folder on another disk"
            )
        store.start_records(snapshot.repo)
        more = f" and {len(absent) - 1} more" if absent[1:] else ""
        log.info("downloading %s of %s: %s%s", format_size(needed), snapshot.repo, absent[0].name, more)
        with progress(f"downloading {snapshot.repo}", sum(blob.size for blob in absent)) as advance:
            for blob in absent:
                _complete(snapshot.repo, blob, advance)
    for blob in blobs:
        _link(snapshot, blob)


def locate(snapshot: HubSnapshot, name: str) -> Blob:
    url = huggingface_hub.hf_hub_url(snapshot.repo.name, name, revision=snapshot.commit)
    found = with_retries(partial(huggingface_hub.get_hf_file_metadata, url, timeout=TIMEOUT_SECONDS))
    if found.size is None or not found.etag or not re.fullmatch(r"[\w-]{1,128}", found.etag, re.ASCII):
        raise InputError(f"{snapshot.repo}: the hub gives no size or checksum for {name}; check HF_ENDPOINT")
    return Blob(name, url, found.size, store.storage_folder(snapshot.repo) / "blobs" / found.etag)


def publish(snapshot: HubSnapshot, model: str) -> None:
    """Keeps a model that has just been fetched, and moves the revision's ref to it, as the client would."""
    before = store.client_snapshot(snapshot.repo)
    store.keep(snapshot, model)
    if before and before.commit != snapshot.commit:
        # Offline, the client looks in one snapshot, so that one gets the cached files that have not changed.
        with suppress(Exception):  # the model is whole without them
            for name in sorted(before.names & snapshot.names):
                if not (snapshot.folder / name).exists() and (blob := locate(snapshot, name)).path.is_file():
                    _link(snapshot, blob)
        store.point_client_to(snapshot)
        store.repair(snapshot.repo)


def _link(snapshot: HubSnapshot, blob: Blob) -> None:
    """Has the hub's client find the blob, and link it as this file system allows."""
    file = Path(huggingface_hub.hf_hub_download(snapshot.repo.name, blob.name, revision=snapshot.commit))
    if not file.is_symlink() and blob.path in fetched_files(snapshot.repo):
        note_fetched(snapshot.repo, blob.name, file)


def download_small(snapshot: HubSnapshot, name: str) -> None:
    """Puts a file that needs no resuming, such as a config, in the snapshot's folder."""
    if not (file := snapshot.folder / name).exists():
        blobs = set(store.storage_folder(snapshot.repo).glob("blobs/*"))
        huggingface_hub.hf_hub_download(snapshot.repo.name, name, revision=snapshot.commit)
        if content_of(file) not in blobs:
            note_fetched(snapshot.repo, name, content_of(file))


def _complete(repo: HubRepo, blob: Blob, advance: Callable[[int], None]) -> None:
    try:
        with blob.partial.open("a+b") as file:
            _lock(file)
            if blob.path.is_file():  # another process has finished it meanwhile
                blob.partial.unlink(missing_ok=True)
                advance(blob.size)
                return
            note_fetched(repo, blob.name, blob.partial, finished=False)
            file.seek(0)
            digest = hashlib.sha256()
            for chunk in iter(lambda: file.read(1 << 20), b""):
                digest.update(chunk)
                advance(len(chunk))
            with closing(blob.remote().chunks_from(file.tell())) as chunks:
                for chunk in chunks:
                    file.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
            checksum = blob.path.name if _SHA256.fullmatch(blob.path.name) else digest.hexdigest()
            if (file.tell(), digest.hexdigest()) != (blob.size, checksum):
                file.truncate(0)
                raise InputError(f"{blob.name}: the download is damaged and was discarded; run this again")
            file.flush()
            os.fsync(file.fileno())
            blob.partial.replace(blob.path)
            note_fetched(repo, blob.name, blob.path)
    except OSError as error:
        if is_refusal(error):  # the client's errors are OSErrors too
            raise
        raise InputError(f"{blob.partial}: {error.strerror}; the next run resumes the download") from None


def _lock(file: BinaryIO) -> None:
    """Locks a partial download. Where the file system has no locks, the checksum catches two writers."""
    with suppress(OSError):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("waiting for another process that is downloading this model")
            fcntl.flock(file, fcntl.LOCK_EX)
