"""This module reads ranges of a file on the hub, over several connections at once."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from queue import SimpleQueue
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from pipe.errors import InputError
from pipe.formats.hub.failures import TIMEOUT_SECONDS, Attempts, cause, is_refusal

CONNECTIONS = 8
PIECE_BYTES = 8 << 20  # a piece waits in RAM until those before it are written

_Piece = SimpleQueue[bytes | Exception | None]  # its chunks, and then its failure or its end


class RemoteFile:
    """A remote file gives its bytes in order, and takes up a broken connection where it broke."""

    def __init__(self, name: str, url: str, size: int) -> None:
        self._name, self._url, self._size = name, url, size
        self._storage_url: str | None = None  # where the hub redirects to; the hub limits its own requests
        self._takes_ranges = True
        self._abandoned = threading.Event()

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self._chunks(start, min(end, self._size)))

    def chunks_from(self, start: int) -> Generator[bytes, None, None]:
        """Yields the rest of the file. The first piece comes alone, and shows what the server can do."""
        yield from self._chunks(start, rest := min(start + PIECE_BYTES, self._size))
        if not self._takes_ranges:
            yield from self._chunks(rest, self._size)
            return
        pieces: deque[_Piece] = deque()
        try:
            for first in range(rest, self._size, PIECE_BYTES):
                pieces.append(self._start_piece(first))
                if len(pieces) == CONNECTIONS:
                    yield from _drained(pieces.popleft())
            while pieces:
                yield from _drained(pieces.popleft())
        finally:
            self._abandoned.set()

    def _start_piece(self, start: int) -> _Piece:
        piece: _Piece = SimpleQueue()

        def fetch() -> None:
            try:
                for chunk in self._chunks(start, min(start + PIECE_BYTES, self._size)):
                    piece.put(chunk)
                piece.put(None)
            except Exception as error:
                piece.put(error)

        threading.Thread(target=fetch, name="pipe-download", daemon=True).start()  # Ctrl-C need not wait
        return piece

    def _chunks(self, position: int, end: int) -> Iterator[bytes]:
        attempts = Attempts()
        while position < end and not self._abandoned.is_set():
            start, storage_url = position, self._storage_url
            failure: Exception = EOFError("the answer was empty")
            try:
                for chunk in self._request(storage_url, start, end):
                    position += len(chunk)
                    yield chunk
            except Exception as error:
                if is_refusal(error):
                    if not storage_url:
                        raise
                    self._storage_url = None  # its signature has expired, and the hub gives a new one
                    continue
                failure = error
            if position > start:
                attempts = Attempts()
            elif not (self._abandoned.is_set() or attempts.wait_after(failure)):
                raise InputError(
                    f"{self._name}: the download broke off at {position / self._size:.0%} "
                    f"({cause(failure)}); run this again to resume it"
                )

    def _request(self, storage_url: str | None, start: int, end: int) -> Iterator[bytes]:
        """Yields a range from one connection. The token goes to the hub alone, also after a redirect."""
        headers = build_hf_headers(token=False if storage_url else None)
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with huggingface_hub.get_session().stream(
            "GET", storage_url or self._url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            if not storage_url and urlsplit(str(response.url)).netloc != urlsplit(self._url).netloc:
                self._storage_url = str(response.url)
            self._takes_ranges = is_range = response.status_code == 206
            position = start if is_range else 0
            for chunk in response.iter_bytes():
                yield chunk[max(start - position, 0) : end - position]
                if (position := position + len(chunk)) >= end or self._abandoned.is_set():
                    return


def _drained(piece: _Piece) -> Iterator[bytes]:
    while (chunk := piece.get()) is not None:
        if isinstance(chunk, Exception):
            raise chunk
        yield chunk
