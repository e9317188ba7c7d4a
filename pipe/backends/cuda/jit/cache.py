"""This keeps compiled kernels and measurements of GPUs on disk.

A cache that cannot be used only costs time.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipe.formats.cache import cache_folder

_DIGEST_BYTES = 32


def remembered(
    kind: str, key: object, make: Callable[[], Any], keep: Callable[[Any], bool] = lambda made: True
) -> Any:
    """Returns what `make` returns, cached as JSON.

    `key` is plain data that holds all on which that depends.
    """
    stored = remembered_bytes(
        kind, key, lambda: json.dumps(make()).encode(), lambda made: keep(json.loads(made))
    )
    return json.loads(stored)


def remembered_bytes(
    kind: str, key: object, make: Callable[[], bytes], keep: Callable[[bytes], bool] = lambda made: True
) -> bytes:
    path = cache_folder() / "cuda" / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    content = make()
    if keep(content):
        with suppress(OSError):
            _write(path, hashlib.sha256(content).digest() + content)
    return content


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
