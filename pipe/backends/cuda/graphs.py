"""Captures graphs while the card has room. No plan knows their size, which depends on the driver."""

from collections.abc import Callable, Hashable
from contextlib import suppress

from pipe.backends.cuda.device.driver import Driver, Graph, Stream
from pipe.backends.cuda.device.pinning import Warn

LEAST_FREE_BYTES = 64 << 20  # for cuBLAS, which loads more kernels as it meets new shapes


class Graphs:
    def __init__(self, driver: Driver, warn: Warn) -> None:
        self._driver, self._warn = driver, warn
        self._graphs: dict[Hashable, Graph | None] = {}

    def prepare(self, stream: Stream, key: Hashable, enqueue: Callable[[], None], essential: bool) -> None:
        """An essential graph may take cuBLAS's room."""
        if key not in self._graphs:
            self._graphs[key] = self._capture(stream, enqueue, essential)

    def run(self, stream: Stream, key: Hashable, enqueue: Callable[[], None], essential: bool) -> None:
        """`enqueue` must queue the same for the same key."""
        self.prepare(stream, key, enqueue, essential)
        if (graph := self._graphs[key]) is None:
            enqueue()
        else:
            self._driver.replay(stream, graph)

    def _capture(self, stream: Stream, enqueue: Callable[[], None], essential: bool) -> Graph | None:
        if essential or self._driver.free_bytes() >= LEAST_FREE_BYTES:
            with suppress(MemoryError):
                return self._driver.capture(stream, enqueue)
        if None not in self._graphs.values():
            self._warn(
                "no room is left for more graphs, so some batches decode slower; a smaller -c leaves more"
            )
        return None
