"""These are the sizes of the cpu back end's memory. The planner and the allocator both use them."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import prod

from pipe.backends.backend import Footprint
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import DISK_BLOCK, block_bytes
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.program.kv_types import GROUP_DIMS, row_bytes, sparse_row_bytes, stored_types
from pipe.program.program import Program
from pipe.units import ceil_div, round_up

ALIGN = 64
# As in pipe/native/matmul/activations.h. The kernels refuse buffers that are too small.
_SPAN_VALUES, _SPAN_BYTES = 256, 352
# As in pipe/native/ops/attention.cpp and attention_tile.h.
_SPLITS, _MOST_SPLIT_ROWS, _PART_BYTES = 16, 8, 16
_SCORED_ROWS, _STRIDE = 48, 256  # as in pipe/native/ops/sparse_attention.cpp
_READS_AT_ONCE = 64  # as in pipe/native/paging/model_file.cpp


def aligned(size: int) -> int:
    return round_up(size, ALIGN)


def weight_bytes(tensor: Tensor) -> int:
    return block_bytes(tensor.offset, tensor.nbytes)


def kv_bytes(cache: ops.KvCache, capacity: Capacity) -> int:
    """Returns the size of one layer's KV cache, as in pipe/native/ops/kv_cache.h."""
    if isinstance(cache, ops.SparseCache):
        return (
            cache.heads * sparse_row_bytes(cache, capacity) * cache.block_rows * capacity.blocks(cache.group)
        )
    key_type, value_type = stored_types(cache, capacity)
    key = 0 if cache.latent_dim else row_bytes(key_type, cache.head_dim)
    value = row_bytes(value_type, round_up(cache.head_dim, GROUP_DIMS))
    return cache.heads * (key + value) * BLOCK_TOKENS * capacity.blocks(cache.group)


def state_bytes(state: ops.RecurrentState, capacity: Capacity) -> int:
    return aligned(4 * state.block_floats(capacity.rollback_rows) * capacity.blocks(state.group))


def lookup_bytes(op: ops.Embed, tokens: int) -> int:
    """Returns the size of the rows that so many tokens take from a table, as the file has them."""
    return tokens * op.table.type.nbytes(op.out.width)


def frame_bytes(program: Program, capacity: Capacity) -> tuple[int, int]:
    """Returns the size of the body's frame, in either of its forms, and of the head's."""
    body = max(segment.layout.width for segment in (program.body, program.body_with_prefetch) if segment)
    return 4 * capacity.micro_batch_tokens * body, 4 * capacity.head_rows * (
        program.head.layout.width if program.head else 0
    )


def jobs(steps: Iterable[ops.Op]) -> list[list[ops.Op]]:
    """Returns the ops in groups that run as one: neighbouring matmuls of one input, or else a single op."""
    return [list(job) for _, job in groupby(steps, lambda op: op.x if isinstance(op, ops.Linear) else id(op))]


def workspace_bytes(program: Program, capacity: Capacity) -> int:
    """Returns room for the temporaries of whichever op needs most."""
    bodies = [(body, capacity.micro_batch_tokens) for body in (program.body, program.body_with_prefetch)]
    segments = (*bodies, (program.head, capacity.head_rows))
    return max(
        _temporaries(job, rows, capacity)
        for segment, rows in segments
        if segment
        for job in jobs(segment.ops)
    )


def footprint(program: Program, capacity: Capacity) -> Footprint:
    body, head = frame_bytes(program, capacity)
    frames = capacity.frames * body + head
    for op in program.lookups_on_demand:  # repeated rows reach their places through a copy
        reads = min(capacity.micro_batch_tokens * op.rows_per_token, _READS_AT_ONCE)
        frames += 2 * aligned(lookup_bytes(op, capacity.micro_batch_tokens))
        frames += reads * (op.table.nbytes // op.table.shape[0] // DISK_BLOCK + 2) * DISK_BLOCK
    biases = (op.bias for op in program.body.ops if isinstance(op, ops.Compress) and op.bias)
    frames += sum(4 * prod(bias.shape) for bias in biases if bias.type.name != "F32")  # they are widened
    return Footprint(
        weights=sum(map(weight_bytes, program.tensors)),
        kv=sum(aligned(kv_bytes(cache, capacity)) for cache in program.caches)
        + sum(state_bytes(state, capacity) for state in program.states),
        buffers=frames + workspace_bytes(program, capacity),
    )


def _temporaries(job: Sequence[ops.Op], rows: int, capacity: Capacity) -> int:
    match op := job[0]:
        case ops.Linear():
            weights = (each.projection.weight for each in job if isinstance(each, ops.Linear))
            return _quantized(rows, op.x.width, *weights)
        case ops.HeadLinear():
            return _quantized(rows * op.stack.shape[0], op.stack.shape[2], op.stack)
        case ops.Attention():
            parts = min(rows, _MOST_SPLIT_ROWS) * op.queries.width // op.cache.head_dim * _SPLITS
            return aligned(parts * _PART_BYTES) + aligned(4 * parts * op.cache.value_dim)
        case ops.Indexer():
            groups = round_up(capacity.kv_blocks * BLOCK_TOKENS // op.cache.ratio, _STRIDE)
            return 4 * min(rows, _SCORED_ROWS) * groups
        case ops.FeedForward():
            return _in_mlp(rows, rows, op.x.width, op.mlp)
        case ops.Experts():
            pairs = rows * op.used
            return _in_mlp(rows, pairs, op.x.width, op.mlp) + aligned(4 * pairs * op.out.width)
    return 0


def _quantized(rows: int, width: int, *weights: Tensor) -> int:
    """Returns room for the int8 forms of an input. Each quantized type may want its own."""
    forms = len({weight.type for weight in weights if weight.type.block_size > 1})
    return forms * aligned(rows * ceil_div(width, _SPAN_VALUES) * _SPAN_BYTES)


def _in_mlp(rows: int, pairs: int, width: int, mlp: ops.Mlp) -> int:
    hidden = aligned(4 * pairs * mlp.hidden_width) + _quantized(pairs, mlp.hidden_width, mlp.down.weight)
    return _quantized(rows, width, mlp.gate.weight, mlp.up.weight) + hidden
