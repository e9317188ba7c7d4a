"""This is the one way for a loader to read a range of a tensor's bytes, wherever they lie."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import DISK_BLOCK, Bytes, OpenFile, ReadPolicy, aligned_bytes, block_bytes

_GATHER_BYTES = 1 << 20


class TensorFiles:
    """These are the open files of some tensors.

    Reads raise OSError as `OpenFile`'s do. Threads may share one.
    """

    def __init__(self, tensors: Iterable[Tensor], policy: ReadPolicy) -> None:
        paths = {path for tensor in tensors for path in tensor.paths}
        self._files = {path: OpenFile(path, policy) for path in paths}

    def read(self, tensor: Tensor, start: int, size: int, blocks: Bytes) -> Bytes:
        """Returns the range as a view of the aligned `blocks`, of `block_bytes(tensor.offset + start, size)`.

        The view begins `(tensor.offset + start) % DISK_BLOCK` bytes into them.
        """
        return self._gather(OpenFile.read, tensor, start, size, blocks)

    def load(self, tensor: Tensor, start: int, size: int, blocks: Bytes) -> Bytes:
        """Does as `read`, but takes what the page cache already has from there, unless memory is tight."""
        return self._gather(OpenFile.load, tensor, start, size, blocks)

    def read_rows(self, table: Tensor, numbers: NDArray[np.int64], out: Bytes) -> None:
        """Fills `out` with these rows of a matrix, each of which is read once."""
        distinct, places = np.unique(numbers, return_inverse=True)
        if not 0 <= distinct[0] <= distinct[-1] < table.shape[0]:
            raise IndexError("a token id is outside the vocabulary")
        self._files[table.path].read_rows(table.offset + distinct * out.shape[1], out[: len(distinct)])
        out[...] = out[places]

    def _gather(
        self,
        read: Callable[[OpenFile, int, int, Bytes], Bytes],
        tensor: Tensor,
        start: int,
        size: int,
        blocks: Bytes,
    ) -> Bytes:
        if not tensor.apart:
            return read(self._files[tensor.path], tensor.offset + start, size, blocks)
        # Each matrix has its own place within its disk blocks, so a direct read cannot land in the result.
        landing = aligned_bytes(block_bytes(DISK_BLOCK - 1, min(size, _GATHER_BYTES)))
        gathered, filled = blocks[(tensor.offset + start) % DISK_BLOCK :][:size], 0
        for path, offset, length in tensor.extents(start, size):
            for done in range(0, length, _GATHER_BYTES):
                piece = read(self._files[path], offset + done, min(_GATHER_BYTES, length - done), landing)
                gathered[filled : filled + len(piece)] = piece
                filled += len(piece)
        return gathered
