"""Weights reach the GPU through a few small pinned buffers, so RAM need neither hold nor pin them all."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np

from pipe.backends.backend import OnLoaded
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.driver import Buffer, Driver, Event, Stream
from pipe.backends.cuda.device.pinning import Pins
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import DISK_BLOCK, Bytes, ReadPolicy
from pipe.formats.io.tensor_files import TensorFiles

_FILLS_AT_ONCE = sizes.UPLOAD_BUFFERS - 2  # the other buffers are being copied meanwhile


class StagingBuffers:
    """Threads fill these buffers in turn, and each is uploaded once it is full."""

    def __init__(self, driver: Driver, stream: Stream, pinned: Bytes) -> None:
        self._driver, self._stream = driver, stream
        self._size = len(pinned) // sizes.UPLOAD_BUFFERS
        self._buffers = cycle([(own, driver.new_event()) for own in pinned.reshape(-1, self._size)])
        self._filling: deque[tuple[Buffer, Future[Bytes], Event]] = deque()
        self._threads = ThreadPoolExecutor(_FILLS_AT_ONCE, "pipe-staging")

    def send(self, target: Buffer, fill: Callable[[Bytes], Bytes]) -> None:
        """Queues one piece. `fill` gets a buffer, and returns the part of it that goes to `target`."""
        if len(self._filling) == _FILLS_AT_ONCE:
            self._upload_oldest()
        buffer, copied = next(self._buffers)
        self._driver.await_event(copied)
        self._filling.append((target, self._threads.submit(fill, buffer), copied))

    def upload(self, target: Buffer, source: Bytes) -> None:
        """Queues a copy. `source` is read until the next `flush`."""
        for start in range(0, len(source), self._size):
            self.send(target.part(start), partial(_copy, source[start : start + self._size]))

    def flush(self) -> None:
        """Queues on the stream all that was sent."""
        while self._filling:
            self._upload_oldest()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _upload_oldest(self) -> None:
        target, filled, copied = self._filling.popleft()
        self._driver.upload(self._stream, target, filled.result())
        self._driver.record(self._stream, copied)


def _copy(source: Bytes, buffer: Bytes) -> Bytes:
    np.copyto(filled := buffer[: len(source)], source)
    return filled


class _Piece(NamedTuple):
    tensor: Tensor
    start: int  # within the tensor
    size: int


def upload_weights(
    driver: Driver, pins: Pins, tensors: Sequence[Tensor], policy: ReadPolicy, on_loaded: OnLoaded
) -> dict[Tensor, Buffer]:
    """Returns once they are all there."""
    weights = allocate_weights(driver, tensors)
    files = TensorFiles(tensors, policy)
    size, stream = sizes.piece_bytes(tensors), driver.new_stream()
    with (
        pins.borrow(sizes.UPLOAD_BUFFERS * size) as memory,
        closing(StagingBuffers(driver, stream, memory)) as staging,
    ):
        try:
            for piece in _pieces(tensors, size):
                staging.send(weights[piece.tensor].part(piece.start), partial(files.load, *piece))
                on_loaded(piece.size)
            staging.flush()
        finally:
            driver.await_stream(stream)
    return weights


def allocate_weights(driver: Driver, tensors: Sequence[Tensor]) -> dict[Tensor, Buffer]:
    """Takes the weights' VRAM in one piece, since the driver rounds each large allocation up to 2 MiB."""
    rooms = [sizes.weight_bytes(tensor) for tensor in tensors]
    whole = driver.allocate(sum(rooms))
    return dict(zip(tensors, map(whole.part, accumulate(rooms, initial=0), rooms), strict=True))


def _pieces(tensors: Sequence[Tensor], size: int) -> Iterator[_Piece]:
    """Cuts tensors at disk blocks, so that the blocks around each piece take at most `size` bytes."""
    for tensor in tensors:
        for start in range(-(tensor.offset % DISK_BLOCK), tensor.nbytes, size):
            yield _Piece(tensor, max(start, 0), min(start + size, tensor.nbytes) - max(start, 0))
