"""This keeps recent responses in RAM, so that a request can name one in place of sending its history."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from starlette.exceptions import HTTPException

from launch.server.errors import PreviousResponseNotFound
from launch.server.wire import Json

MOST_BYTES, MOST_OF_THE_BUDGET = 64 << 20, 1 / 8  # for all keys together
_BYTES_PER_RESPONSE = 512


class _Stored(NamedTuple):
    inputs: bytes  # all items before it, in JSON, which takes far less RAM than objects
    response: bytes

    @property
    def size(self) -> int:
        return len(self.inputs) + len(self.response) + _BYTES_PER_RESPONSE


class ResponseStore:
    """A store holds one API key's responses, and drops the least recently used. Threads may share one."""

    def __init__(self, most_bytes: int) -> None:
        self.bytes, self._most_bytes = 0, most_bytes
        self._responses: OrderedDict[str, _Stored] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, inputs: list[Json], response: Json) -> bool:
        """Stores a response, unless it is larger than the whole store."""
        stored = _Stored(
            *(
                json.dumps(each, ensure_ascii=False).encode(errors="surrogatepass")
                for each in (inputs, response)
            )
        )
        if stored.size > self._most_bytes:
            return False
        with self._lock:
            self._responses[response["id"]] = stored
            self.bytes += stored.size
            while self.bytes > self._most_bytes:
                self.bytes -= self._responses.popitem(last=False)[1].size
        return True

    def response(self, name: str) -> Json:
        return json.loads(self._find(name).response)

    def history(self, name: str) -> tuple[list[Json], int]:
        """Returns all items up to a response's last, and about how many bytes they are in a body."""
        try:
            stored = self._find(name)
        except HTTPException as error:
            raise PreviousResponseNotFound(f"previous_response_id: {error.detail}") from None
        return json.loads(stored.inputs) + json.loads(stored.response)["output"], stored.size

    def output_of(self, name: str) -> tuple[list[Json], int]:
        """Returns a response's items and about their bytes, or none if it is not stored."""
        stored = self._responses.get(name)
        return (json.loads(stored.response)["output"], len(stored.response)) if stored else ([], 0)

    def drop_oldest(self) -> None:
        with self._lock:
            self.bytes -= self._responses.popitem(last=False)[1].size if self._responses else 0

    def delete(self, name: str) -> None:
        with self._lock:
            if name not in self._responses:
                raise not_stored(name)
            self.bytes -= self._responses.pop(name).size

    def _find(self, name: str) -> _Stored:
        with self._lock:
            if name not in self._responses:
                raise not_stored(name)
            self._responses.move_to_end(name)
            return self._responses[name]


def not_stored(name: str) -> HTTPException:
    return HTTPException(
        404,
        f"{name[:80]!r} was not found: only recent responses are stored, and none across a restart. "
        "Send the whole conversation as input",
    )
