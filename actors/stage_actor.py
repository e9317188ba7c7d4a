"""The Ray actor that holds one stage.

This module travels to the worker by value and imports `pipe` late: Ray puts the working directory first
on a worker's search path, where some other `pipe` or `actors` may lie.
"""

import io
import os
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipe.planning.plan import Plan

_POLL_SECONDS = 0.1


class StageActor:
    def __init__(self, search_path: list[str], environment: dict[str, str | None]) -> None:
        sys.path[:0] = search_path
        for name, value in environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def load(self, plan: "Plan", index: int) -> None:
        """Returns at once. `poll` tells how it goes."""
        from pipe.engine.stage import Stage

        self._log = sys.stderr
        self._printed = sys.stderr = _Printed()
        self._stage = ThreadPoolExecutor(1).submit(Stage, plan, index)

    def poll(self) -> tuple[str, str | None]:
        """What loading has newly printed, and the stage's address once it has one. Raises if it failed."""
        if self._stage.done():
            time.sleep(_POLL_SECONDS)
        loaded = wait([self._stage], _POLL_SECONDS).done
        return self._printed.take(), self._stage.result().address if loaded else None

    def serve(self, downstream_address: str) -> None:
        """Holds the worker's main thread, on which Ray would otherwise take the GIL every 10 ms."""
        sys.stderr = self._log
        self._stage.result().serve(downstream_address)


class _Printed(io.TextIOBase):
    def __init__(self) -> None:
        self._pieces: queue.SimpleQueue[str] = queue.SimpleQueue()

    def write(self, text: str) -> int:
        self._pieces.put(text)
        return len(text)

    def take(self) -> str:
        return "".join(self._pieces.get() for _ in range(self._pieces.qsize()))
