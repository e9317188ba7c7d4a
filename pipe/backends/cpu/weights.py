"""This module reads a stage's tensors into memory, as the bytes of the file."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pipe.backends.backend import OnLoaded
from pipe.backends.cpu import sizes
from pipe.backends.cpu.arena import Arena
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import DISK_BLOCK, Bytes, ReadPolicy
from pipe.formats.io.tensor_files import TensorFiles
from pipe.native.loader import load_kernels
from pipe.program.batch import Chunk
from pipe.program.ops import Embed

_PIECE_BYTES = 8 << 20
_READERS = 8
_NO_QUEUE = (
    "WARNING: Linux refuses asynchronous reads (io_setup), so n-grams are read one by one, and prompts are "
    "slower. Raise fs.aio-max-nr, or use --no-direct-io"
)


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

    def __init__(self, op: Embed, tokens: int, arena: Arena, policy: ReadPolicy) -> None:
        self._op, self._files = op, TensorFiles([op.table], policy)
        self.rows = arena.take_zeros(sizes.lookup_bytes(op, tokens)).reshape(tokens * op.rows_per_token, -1)
        if op.ngrams and policy.direct and not load_kernels().can_queue_reads():
            print(_NO_QUEUE, file=sys.stderr, flush=True)  # only what an actor prints reaches the user

    def fetch(self, chunks: Sequence[Chunk]) -> None:
        numbers = self._op.rows(chunks)
        self._files.read_rows(self._op.table, numbers, self.rows[: len(numbers)])
