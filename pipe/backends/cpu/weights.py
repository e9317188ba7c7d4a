"""Reads a stage's tensors into memory, as the bytes of the file."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pipe.backends.backend import OnLoaded
from pipe.backends.cpu.arena import Arena, Bytes
from pipe.formats.checkpoint import Tensor
from pipe.formats.reads import read_into

_READ_BYTES = 32 << 20
_MOST_READERS = 8


def load_weights(
    tensors: Sequence[Tensor], arena: Arena, threads: int, on_loaded: OnLoaded
) -> dict[Tensor, Bytes]:
    weights = {tensor: arena.take(tensor.nbytes) for tensor in tensors}

    def read(part: tuple[Tensor, int]) -> int:
        tensor, start = part
        target = weights[tensor][start : start + _READ_BYTES]
        read_into(tensor, target, start)
        return len(target)

    parts = [(tensor, start) for tensor in tensors for start in range(0, tensor.nbytes, _READ_BYTES)]
    readers = ThreadPoolExecutor(min(threads, _MOST_READERS))
    try:
        for size in readers.map(read, parts):
            on_loaded(size)
    finally:
        readers.shutdown(cancel_futures=True)
    return weights
