"""This keeps compiled kernels and measurements of GPUs on disk.

A cache that cannot be used only costs time.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pipe.errors import InputError
from pipe.formats.io.atomic import write_atomically
from pipe.formats.io.files import cache_folder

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
        with suppress(OSError, InputError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(content).digest() + content)
    return content
