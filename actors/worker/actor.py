"""These are the Ray actors. They differ only in their names, which `ps` and Ray's dashboard show.

This module travels to the worker by value and imports `pipe` late: Ray puts the working directory first
on a worker's search path, where some other `pipe` may lie, and another node may have another version.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from actors.protocol import Heartbeat


def installation() -> str:
    """Returns pipe's version with a digest of its source, since two checkouts may state the same version."""
    digest = hashlib.sha256()
    for package in ("pipe", "actors"):
        if not ((found := importlib.util.find_spec(package)) and found.origin):
            return "no pipe"
        for path in sorted(Path(found.origin).parent.rglob("[!.]*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    with suppress(importlib.metadata.PackageNotFoundError):
        return f"pipe {importlib.metadata.version('pipe-llm')} (source {digest.hexdigest()[:10]})"
    return f"pipe (source {digest.hexdigest()[:10]})"


class Worker:
    """This is the body of every actor. It passes the supervisor's calls on to a `Runner`."""

    def __init__(self, search_path: list[str], environment: dict[str, str]) -> None:
        sys.path[:0] = search_path
        os.environ.update(environment)

    def load(self, expected: str | None, pickled_loader: bytes) -> "Heartbeat":
        # Only the digests count: a wheel on the search path may not be the one that is installed.
        if expected and (own := installation()).rpartition(" ")[2] != expected.rpartition(" ")[2]:
            raise ImportError(f"it has {own}, but this program is {expected}")
        from actors.worker.runner import Runner

        self._runner = Runner(pickle.loads(pickled_loader))
        return self._runner.heartbeat()

    def serve(self, *addresses: str | None) -> "Heartbeat":
        self._runner.serve(*addresses)
        return self._runner.heartbeat()

    def heartbeat(self) -> "Heartbeat":
        return self._runner.heartbeat()


class StageActor(Worker):
    """This actor runs one stage."""


class PoolActor(Worker):
    """This actor runs a host's expert pool."""


class CacheActor(Worker):
    """This actor owns a host's expert cache."""


class SurveyActor(Worker):
    """This actor surveys a node before planning."""
