"""This gives the memory of a burst of requests back to the system."""

import asyncio
import ctypes
import gc
from collections.abc import Callable

IDLE_SECONDS = 1.0

_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """Limits glibc to one malloc arena. Call it before threads start.

    glibc would give each thread an arena that keeps its own high-water mark. Python's threads take turns
    anyway.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


class Trimmer:
    """This trims the heap once the server is idle. glibc keeps freed memory, of which grammars and large
    bodies leave megabytes.
    """

    def __init__(self, is_idle: Callable[[], bool]) -> None:
        self._is_idle = is_idle
        self._timer: asyncio.TimerHandle | None = None

    def trim_later(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._trim)

    def _trim(self) -> None:
        if self._is_idle() and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # musl has none
            gc.collect()  # asyncio leaves each closed connection in a cycle
            trim(0)
