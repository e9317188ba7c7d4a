"""The memory of the executor. The planner and the allocator both ask here; neither needs torch or a card."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pipe.backends.cuda.fusion import schedule
from pipe.backends.cuda.workspace import round_up, temporaries
from pipe.formats.checkpoint import Tensor
from pipe.formats.quants import quant_type
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.program.program import Program, Segment

ROW_INTS = 8  # struct Row of kernels/batch.cuh
_SLACK = 16  # blocks that are not aligned are read in whole words
_CACHE_DIM_MULTIPLE = 32


def padded(nbytes: int) -> int:
    """Room for a matrix."""
    return round_up(nbytes + _SLACK)


def weight_bytes(tensor: Tensor) -> int:
    return padded(tensor.nbytes)


def device_tensors(program: Program) -> list[Tensor]:
    """Embeddings are looked up on the host, so their table is here only if the head needs it."""
    body = replace(program.body, ops=tuple(op for op in program.body.ops if not isinstance(op, ops.Embed)))
    return Program(body, program.head).tensors


class Pool(NamedTuple):
    """The blocks of one layer's keys, values or recurrent state."""

    block_bytes: int
    blocks: int

    @property
    def nbytes(self) -> int:
        return round_up(self.block_bytes * self.blocks)


def cache_dim(cache: ops.KvCache) -> int:
    return round_up(cache.head_dim, _CACHE_DIM_MULTIPLE)


def pools(state: ops.KvCache | ops.RecurrentState, capacity: Capacity) -> list[Pool]:
    blocks = capacity.blocks(state.group)
    if isinstance(state, ops.RecurrentState):
        return [Pool(4 * state.floats, blocks)]
    kinds = [capacity.key_type] if state.latent_dim else [capacity.key_type, capacity.value_type]
    return [
        Pool(quant_type(kind).nbytes(state.heads * BLOCK_TOKENS * cache_dim(state)), blocks) for kind in kinds
    ]


def kv_bytes(program: Program, capacity: Capacity) -> int:
    return sum(pool.nbytes for state in program.caches + program.states for pool in pools(state, capacity))


def frame_bytes(segment: Segment | None, rows: int) -> int:
    return round_up(4 * rows * schedule(segment).layout.width) if segment else 0


def batch_bytes(capacity: Capacity) -> int:
    """The rows' positions, then the block tables. Sequences that share blocks each list them."""
    tables = min(capacity.sequences, capacity.tokens) * (capacity.kv_blocks + capacity.window_blocks)
    return round_up(4 * (ROW_INTS * capacity.tokens + tables))


def workspace_bytes(program: Program, capacity: Capacity, streamed: Sequence[ops.Experts] = ()) -> int:
    """Room for the temporaries of whichever op needs most."""
    work = [(op, capacity.tokens) for op in (*program.body.ops, *streamed)]
    work += [(op, capacity.head_rows) for op in (program.head.ops if program.head else ())]
    return max(sum(map(round_up, temporaries(op, rows, capacity).values())) for op, rows in work)


def all_ops(program: Program, streamed: Sequence[ops.Experts] = ()) -> list[ops.Op]:
    return [*program.body.ops, *(program.head.ops if program.head else ()), *streamed]


def vectors(op: ops.Op) -> Iterator[Tensor]:
    """The tensors that kernels read as float32: all but the matrices."""
    matrices = {projection.weight for projection in ops.parts(op, ops.Projection)}
    if not isinstance(op, ops.Embed | ops.HeadLinear):
        yield from (tensor for tensor in ops.parts(op, Tensor) if tensor not in matrices)


Constant = Tensor | tuple[float, ...] | ops.Mlp


def constants(program: Program, streamed: Sequence[ops.Experts] = ()) -> dict[Constant, int]:
    """The bytes of vectors widened to float32, of RoPE's frequencies, and of the experts' pointer tables."""
    found: dict[Constant, int] = {}
    for op in all_ops(program, streamed):
        found |= {tensor: 2 * tensor.nbytes for tensor in vectors(op) if tensor.type.name != "F32"}
    for op in program.body.ops:
        if isinstance(op, ops.Angles):
            found[op.frequencies] = 4 * len(op.frequencies)
        elif isinstance(op, ops.Experts):
            found[op.mlp] = 3 * 8 * op.mlp.gate.weight.shape[0]
    return found


def buffer_bytes(program: Program, capacity: Capacity, streamed: Sequence[ops.Experts] = ()) -> int:
    """All that the executor takes on the card, but for `kv_bytes`."""
    return (
        capacity.frames * (frame_bytes(program.body, capacity.tokens) + batch_bytes(capacity))
        + frame_bytes(program.head, capacity.head_rows)
        + workspace_bytes(program, capacity, streamed)
        + _constant_bytes(program, tuple(streamed))
    )


@lru_cache(maxsize=64)  # the planner asks again for each size that it tries
def _constant_bytes(program: Program, streamed: tuple[ops.Experts, ...]) -> int:
    return sum(map(round_up, constants(program, streamed).values()))


def host_bytes(program: Program, capacity: Capacity) -> int:
    return capacity.frames * batch_bytes(capacity)
