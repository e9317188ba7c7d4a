"""Small uploads bring the kernels of a long micro-batch the pointer table of each slab of streamed experts.

A kernel fetches each from mapped memory. A copy would queue behind the experts that are on their way, or from
unpinned memory wait for its whole stream, and either way PCIe would idle afterwards.
"""

from contextlib import suppress
from itertools import cycle

import numpy as np

from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.driver import Buffer, Driver, HostMemory, Kernel, PinError, Stream
from pipe.units import ceil_div

_THREADS = 256


class SmallUploads:
    """These take a few pinned buffers in turn, so the host may be as many uploads ahead of the GPU."""

    def __init__(self, driver: Driver, size: int) -> None:
        self._driver, self._memory = driver, np.zeros(size, np.uint8)
        self._buffers = None
        with suppress(PinError):  # the stage's larger buffers come next, and their refusal is reported
            if size:
                driver.pin(self._memory)
                buffers = self._memory.reshape(sizes.SMALL_UPLOADS, -1)
                self._buffers = cycle([(own, driver.map(own), driver.new_event()) for own in buffers])

    def send(self, stream: Stream, fetch_words: Kernel, target: Buffer, source: HostMemory) -> None:
        """Queues a copy of whole words. `source` is not read after this call."""
        if not self._buffers:
            self._driver.upload(stream, target, source)
            return
        (buffer, mapped, fetched), words = next(self._buffers), source.nbytes // 4
        self._driver.await_event(fetched)
        buffer[: source.nbytes] = source.reshape(-1).view(np.uint8)
        grid = ceil_div(words, _THREADS), 1, 1
        self._driver.launch(stream, fetch_words, grid, (_THREADS, 1, 1), (target, mapped, words))
        self._driver.record(stream, fetched)

    def close(self) -> None:
        self._driver.unpin(self._memory)
