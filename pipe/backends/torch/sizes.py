"""These are the sizes of the torch back end's memory. They import no torch, so planning stays quick."""

from pipe.backends.backend import Footprint
from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.program.kv_types import row_bytes, stored_types
from pipe.program.ops import KvCache
from pipe.program.program import Program

SLAB_VALUES = 1 << 20  # weights are expanded to float32 this many at a time
_SLAB_COPIES = 6  # temporaries alive while one slab is unpacked


def kv_bytes(cache: KvCache, capacity: Capacity) -> int:
    key, value = (row_bytes(kind, cache.head_dim) for kind in stored_types(cache, capacity))
    return (
        capacity.blocks(cache.group)
        * cache.block_rows
        * cache.heads
        * (key if cache.latent_dim else key + value)
    )


def footprint(program: Program, capacity: Capacity) -> Footprint:
    """Returns a program's memory. Torch allocates temporaries as it goes, so `buffers` is an estimate."""
    floats = (
        _SLAB_COPIES * SLAB_VALUES
        + (1 + capacity.frames) * capacity.micro_batch_tokens * program.body.layout.width
    )
    floats += 2 * capacity.micro_batch_tokens * capacity.kv_blocks * BLOCK_TOKENS  # one head's scores
    if program.head:
        floats += 2 * capacity.head_rows * program.head.layout.width
    return Footprint(
        weights=sum(tensor.nbytes for tensor in program.tensors),
        kv=sum(kv_bytes(cache, capacity) for cache in program.caches)
        + sum(
            4 * capacity.blocks(state.group) * state.block_floats(capacity.rollback_rows)
            for state in program.states
        ),
        buffers=4 * floats,
    )
