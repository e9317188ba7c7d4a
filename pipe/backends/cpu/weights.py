"""This module reads a stage's tensors into memory, as the bytes of the file."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pipe.backends.backend import OnLoaded
from pipe.backends.cpu import sizes
from pipe.backends.cpu.arena import Arena
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import DISK_BLOCK, Bytes, ReadPolicy, block_bytes
from pipe.formats.io.tensor_files import TensorFiles

_PIECE_BYTES = 8 << 20
_READERS = 8


def load_weights(
    tensors: Sequence[Tensor], arena: Arena, policy: ReadPolicy, on_loaded: OnLoaded
) -> dict[Tensor, Bytes]:
    """Reads tensors. Each keeps its place within its disk blocks, so that direct reads need no copy."""
    files = TensorFiles(tensors, policy)
    blocks = {tensor: arena.take(sizes.weight_bytes(tensor)) for tensor in tensors}

    def read(piece: tuple[Tensor, int]) -> int:
        tensor, start = piece  # within its blocks
        origin = start - tensor.offset % DISK_BLOCK  # within the tensor
        first, end = max(origin, 0), min(origin + _PIECE_BYTES, tensor.nbytes)
        files.load(tensor, first, end - first, blocks[tensor][start:])
        return end - first

    pieces = [(tensor, start) for tensor in tensors for start in range(0, len(blocks[tensor]), _PIECE_BYTES)]
    readers = ThreadPoolExecutor(_READERS)
    try:
        for size in readers.map(read, pieces):
            on_loaded(size)
    finally:
        readers.shutdown(cancel_futures=True)
    return {tensor: own[tensor.offset % DISK_BLOCK :][: tensor.nbytes] for tensor, own in blocks.items()}


class EmbeddingRows:
    """This holds one micro-batch's rows of an embedding table that stays in the file."""

    def __init__(self, table: Tensor, rows: int, arena: Arena, policy: ReadPolicy) -> None:
        self.table, self._files = table, TensorFiles([table], policy)
        self._row_bytes = table.nbytes // table.shape[0]
        self._blocks = arena.take_zeros(block_bytes(DISK_BLOCK - 1, self._row_bytes))
        self.rows = arena.take_zeros(rows * self._row_bytes).reshape(rows, -1)

    def fetch(self, tokens: Sequence[int]) -> dict[int, int]:
        """Returns the row that each token is now in."""
        places = {token: row for row, token in enumerate(dict.fromkeys(tokens))}
        for token, row in places.items():
            if not 0 <= token < self.table.shape[0]:
                raise IndexError("a token id is outside the vocabulary")
            self.rows[row] = self._files.read(
                self.table, token * self._row_bytes, self._row_bytes, self._blocks
            )
        return places
