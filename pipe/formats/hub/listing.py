"""This module asks the hub what a repository holds."""

import re

import huggingface_hub

from pipe.errors import InputError
from pipe.formats.hub.failures import TIMEOUT_SECONDS, with_retries
from pipe.formats.hub.store import HubSnapshot
from pipe.formats.sources import MAIN, HubRepo


def latest_snapshot(repo: HubRepo, retry: bool, commit: str | None = None) -> HubSnapshot:
    """Returns the files that the revision has now, or those of `commit`.

    With `retry`, a busy hub is asked again.
    """
    revision = commit or (None if repo.revision == MAIN else repo.revision)

    def ask() -> huggingface_hub.ModelInfo:
        return huggingface_hub.model_info(repo.name, revision=revision, timeout=TIMEOUT_SECONDS)

    info = with_retries(ask, reachable=False) if retry else ask()
    if not re.fullmatch(r"[0-9a-f]{40,64}", info.sha or ""):
        raise InputError(f"{repo}: the hub names no valid commit; check HF_ENDPOINT")
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision) and revision != info.sha:
        raise InputError(f"{repo}: the hub answers with the commit {info.sha}; check HF_ENDPOINT")
    names = (sibling.rfilename for sibling in info.siblings or ())
    return HubSnapshot(repo, str(info.sha), frozenset(filter(_stays_inside, names)))


def _stays_inside(name: str) -> bool:
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/"))
