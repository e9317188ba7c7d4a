"""These are the sizes of the cpu back end's memory. The planner and the allocator both use them."""

from pipe.backends.backend import Footprint
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import DISK_BLOCK, block_bytes
from pipe.formats.quants import IntegerType
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.program.kv_types import GROUP_DIMS, row_bytes, stored_types
from pipe.program.program import Program
from pipe.units import round_up

ALIGN = 64
# As in pipe/native/matmul/activations.h. The kernels refuse buffers that are too small.
_SPAN_VALUES, _SPAN_BYTES = 256, 768
# As in pipe/native/ops/attention.cpp.
_SPLITS, _MOST_SPLIT_ROWS, _PART_BYTES = 16, 8, 16


def aligned(size: int) -> int:
    return round_up(size, ALIGN)


def weight_bytes(tensor: Tensor) -> int:
    return block_bytes(tensor.offset, tensor.nbytes)


def kv_bytes(cache: ops.KvCache, capacity: Capacity) -> int:
    """Returns the size of one layer's KV cache, as in pipe/native/ops/kv_cache.h."""
    key_type, value_type = stored_types(cache, capacity)
    key = 0 if cache.latent_dim else row_bytes(key_type, cache.head_dim)
    value = row_bytes(value_type, round_up(cache.head_dim, GROUP_DIMS))
    return cache.heads * (key + value) * BLOCK_TOKENS * capacity.blocks(cache.group)


def state_bytes(state: ops.RecurrentState, capacity: Capacity) -> int:
    return aligned(4 * state.floats * capacity.blocks(state.group))


def frame_bytes(program: Program, capacity: Capacity) -> tuple[int, int]:
    """Returns the size of the body's frame, in either of its forms, and of the head's."""
    body = max(segment.layout.width for segment in (program.body, program.body_with_prefetch) if segment)
    return 4 * capacity.micro_batch_tokens * body, 4 * capacity.head_rows * (
        program.head.layout.width if program.head else 0
    )


def workspace_bytes(program: Program, capacity: Capacity) -> int:
    """Returns room for the temporaries of whichever op needs most."""
    segments = ((program.body, capacity.micro_batch_tokens), (program.head, capacity.head_rows))
    return max(_temporaries(op, rows) for segment, rows in segments if segment for op in segment.ops)


def footprint(program: Program, capacity: Capacity) -> Footprint:
    body, head = frame_bytes(program, capacity)
    frames = capacity.frames * body + head
    if table := program.table_on_demand:
        row = table.nbytes // table.shape[0]
        frames += block_bytes(DISK_BLOCK - 1, row) + aligned(capacity.micro_batch_tokens * row)
    return Footprint(
        weights=sum(map(weight_bytes, program.tensors)),
        kv=sum(kv_bytes(cache, capacity) for cache in program.caches)
        + sum(state_bytes(state, capacity) for state in program.states),
        buffers=frames + workspace_bytes(program, capacity),
    )


def _temporaries(op: ops.Op, rows: int) -> int:
    match op:
        case ops.Linear():
            return _quantized(rows, op.x.width)
        case ops.HeadLinear():
            return _quantized(rows * op.stack.shape[0], op.stack.shape[2])
        case ops.Attention():
            parts = min(rows, _MOST_SPLIT_ROWS) * op.queries.width // op.cache.head_dim * _SPLITS
            return aligned(parts * _PART_BYTES) + aligned(4 * parts * op.cache.value_dim)
        case ops.FeedForward():
            return _quantized(rows, op.x.width) + _hidden(rows, op.mlp)
        case ops.Experts():
            pairs = rows * op.used
            return _quantized(rows, op.x.width) + _hidden(pairs, op.mlp) + aligned(4 * pairs * op.out.width)
    return 0


def _quantized(rows: int, width: int) -> int:
    return rows * round_up(width, _SPAN_VALUES) // _SPAN_VALUES * _SPAN_BYTES


def _hidden(rows: int, mlp: ops.Mlp) -> int:
    kind, floats = mlp.down.weight.type, aligned(4 * rows * mlp.hidden_width)
    if kind.block_size == 1:
        return floats
    return _quantized(rows, mlp.hidden_width) + floats * (isinstance(kind, IntegerType) and kind.per_token)
