"""Inside an actor: one thread loads and then serves, while the main thread answers for it."""

import io
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from actors.procfs import Process, oom_kills
from pipe.backends.watchdog import Watchdog

PULSE_SECONDS = 1.0
_STARTING_SECONDS = 0.1


class Progress(NamedTuple):
    turns: int
    computing: bool  # within a turn
    bytes_read: int  # by the host's expert cache


class Role(NamedTuple):
    """What loading gives."""

    result: Any  # for the supervisor: where to reach the worker, or what it found
    serve: Callable[..., object] = lambda: None
    progress: Callable[[], Progress | None] = lambda: None  # None until it is linked


class Pulse(NamedTuple):
    process: Process
    printed: str  # since the last pulse
    result: Any  # None until it has loaded, and again once it serves
    progress: Progress | None
    cpu_seconds: float  # of the working thread alone, so it stands still while that sleeps
    oom_kills: int
    ended: str | None  # why it no longer serves; empty if its links closed
    gpu_trouble: str | None = None  # a thread that waits for a GPU spins, so its CPU time says nothing


class Duty:
    def __init__(self, load: Callable[[], Role]) -> None:
        self._process = Process.of(os.getpid())
        self._thread = ThreadPoolExecutor(1, "pipe-worker")
        thread = self._thread.submit(threading.get_ident).result()
        self._clock, self._watchdog = time.pthread_getcpuclockid(thread), Watchdog(thread)
        self._printed = sys.stderr = _Printed()
        self._loading = self._thread.submit(load)
        self._serving: Future[object] | None = None
        self._linked = False

    def serve(self, *addresses: str | None) -> None:
        self._serving = self._thread.submit(self._loading.result().serve, *addresses)

    def pulse(self) -> Pulse:
        """Raises if loading failed, once all that it printed has been given.

        It waits first. That holds the main thread, on which Ray would otherwise take the GIL every 10 ms.
        """
        work: Future[Any] = self._serving or self._loading
        if work.done():
            time.sleep(_STARTING_SECONDS)
        wait([work], PULSE_SECONDS if self._linked else _STARTING_SECONDS)
        loaded, ended = self._loading.done(), self._why_it_ended()
        printed = self._printed.take()  # after those, so that last words come no later than the end
        failed = loaded and self._loading.exception()
        role = self._loading.result() if loaded and not (failed and printed) else Role(None)
        progress = role.progress() if self._serving else None
        self._linked = progress is not None
        return Pulse(
            self._process,
            printed,
            None if self._serving else role.result,
            progress,
            time.clock_gettime(self._clock),
            oom_kills(),
            ended,
            self._watchdog.trouble(),
        )

    def _why_it_ended(self) -> str | None:
        if not (self._serving and self._serving.done()):
            return None
        error = self._serving.exception()
        return "" if error is None else str(error) or type(error).__name__


class _Printed(io.TextIOBase):
    def __init__(self) -> None:
        self._pieces: queue.SimpleQueue[str] = queue.SimpleQueue()

    def write(self, text: str) -> int:
        self._pieces.put(text)
        return len(text)

    def take(self) -> str:
        return "".join(self._pieces.get() for _ in range(self._pieces.qsize()))
