"""The Ray actor that holds one stage.

This module travels to the worker by value and imports `pipe` late: Ray puts the working directory first
on a worker's search path, where some other `pipe` or `actors` may lie.
"""

import io
import os
import queue
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipe.planning.plan import Plan

CONCURRENT_CALLS = 2  # `run` lasts as long as the stage, and the others take turns beside it


class StageActor:
    def __init__(self, search_path: list[str], environment: dict[str, str | None]) -> None:
        sys.path[:0] = search_path
        for name, value in environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._news: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._downstream: queue.SimpleQueue[str] = queue.SimpleQueue()

    def run(self, plan: "Plan", index: int) -> None:
        """Load, wait for `connect`, then serve. Being one call, it fails whenever the actor dies."""
        from pipe.engine.stage import Stage

        log, sys.stderr = sys.stderr, _Forwarder(lambda text: self._news.put(("printed", text)))
        try:
            stage = Stage(plan, index)
        finally:
            sys.stderr = log
        self._news.put(("address", stage.address))
        stage.serve(self._downstream.get())

    def news(self) -> tuple[str, str]:
        """Waits for ("printed", text), or for the last news of loading, ("address", the stage's own)."""
        return self._news.get()

    def connect(self, downstream_address: str) -> None:
        self._downstream.put(downstream_address)


class _Forwarder(io.TextIOBase):
    def __init__(self, forward: Callable[[str], None]) -> None:
        self._forward = forward

    def write(self, text: str) -> int:
        if text:
            self._forward(text)
        return len(text)
