"""This module tells copies of a model apart without reading all of them."""

import hashlib
import os

from pipe.formats.checkpoint import Checkpoint
from pipe.formats.io.files import open_regular

_SAMPLE_BYTES = 4096
_STEP_BYTES = 1 << 20


def sampled_digest(checkpoint: Checkpoint) -> str:
    """Returns a hash of each shard's size and whole header, and the start, middle and end of each tensor."""
    digest = hashlib.sha256()
    for shard in checkpoint.shards:
        tensors = [tensor for tensor in checkpoint.stored.values() if tensor.path == shard]
        with open_regular(shard) as descriptor:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            size = os.fstat(descriptor).st_size
            digest.update(size.to_bytes(8))
            header_bytes = min((tensor.offset for tensor in tensors), default=size)
            for start in range(0, header_bytes, _STEP_BYTES):
                digest.update(os.pread(descriptor, min(_STEP_BYTES, header_bytes - start), start))
            for tensor in tensors:
                length = min(tensor.nbytes, _SAMPLE_BYTES)
                for start in (0, (tensor.nbytes - length) // 2, tensor.nbytes - length):
                    digest.update(os.pread(descriptor, length, tensor.offset + start))
    return digest.hexdigest()
