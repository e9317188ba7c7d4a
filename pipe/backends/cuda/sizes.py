"""These are the sizes of all that a stage holds in VRAM, and of the buffers that move data to and from it.

The planner and the allocator both use them; neither needs a GPU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from pipe.backends.backend import Footprint
from pipe.backends.cuda import embedding
from pipe.backends.cuda.device.driver import DRIVER_BYTES
from pipe.backends.cuda.fusion import RUN, codes_of, is_quantized, schedule
from pipe.backends.cuda.launches.shapes import (
    DECODE_ROWS,
    FLASH_BLOCKS,
    MOST_SPLIT_BLOCKS,
    SCORED_ROWS,
    SPLIT_QUERIES,
    TILE_ROWS,
    TILE_TOKENS,
    cache_dim,
    expanded_rows,
    flash_shape,
    most_groups,
    most_width_splits,
    multiplied,
    on_tensor_cores,
    padded_width,
    pair_tiles,
    splits,
    suits_cublas,
    suits_flash,
)
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import DISK_BLOCK, block_bytes
from pipe.formats.quants import quant_type
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.program.kv_types import sparse_row_bytes
from pipe.program.ops import Experts
from pipe.program.program import Program, Segment
from pipe.units import ceil_div, round_up

ALIGN = 256
_GRAPH_HEAD_ROWS = 8  # up to here, such a graph includes the head. Each frame has room for their logits

ROW_INTS = 8  # struct Row of kernels/batch.cuh
_ENTRY_BYTES = 3 * 8  # struct Expert of kernels/routes.cuh
_PAIR_TILE_BYTES = 16  # and its struct PairTile
_SLACK = 16  # blocks that are not aligned are read in whole words


Constant = Tensor | tuple[float, ...] | ops.Mlp

UPLOAD_BUFFERS = 8
MOST_PIECE_BYTES = 4 << 20
SLABS = 2  # one fills while the other is computed on
MOST_SLAB_BYTES = 128 << 20
SMALL_UPLOADS = 8
# With so many uses of an average expert, even one that is four times rarer is needed six times in seven.
USES_TO_COPY_AHEAD = 8
_PINNED_BYTES_PER_TABLE_BYTE = 512  # if the GPU maps pinned memory in pages of 4 KiB


def aligned(size: int) -> int:
    return round_up(size, ALIGN)


def for_graphs(capacity: Capacity) -> Capacity:
    """Returns the part of a capacity that runs as one graph."""
    rows = min(capacity.micro_batch_tokens, DECODE_ROWS)
    return replace(capacity, micro_batch_tokens=rows, head_rows=min(capacity.head_rows, _GRAPH_HEAD_ROWS))


def temporaries(op: ops.Op, rows: int, capacity: Capacity) -> dict[str, int]:
    """Returns the bytes of an op's temporaries, by name. For a matmul, they are the plain kernels'."""
    match op:
        case ops.Indexer():
            return {"scores": 4 * min(rows, SCORED_ROWS) * most_groups(op, capacity)}
        case ops.Attention() | ops.SparseAttention():
            heads = op.queries.width // op.cache.head_dim
            flash = FLASH_BLOCKS * flash_shape(op.cache).slots if suits_flash(op, rows) else 0
            # Not rows * splits, which may be smaller for more rows.
            partials = max(min(max(SPLIT_QUERIES, flash) // heads, rows * splits(op, 1, capacity)), rows)
            return {"partials": 4 * partials * op.out.width, "softmaxes": 8 * partials * heads}
        case ops.FeedForward() | ops.Experts():
            pairs = rows * (op.used if isinstance(op, ops.Experts) else 1)
            hidden = ops.Value(0, op.mlp.hidden_width)
            needs = {
                "hidden": 4 * pairs * hidden.width,
                "hidden_codes": 4 * pairs * codes_of(hidden).width,
            }
            if isinstance(op, ops.Experts):
                needs["table"] = _ENTRY_BYTES * op.count
                needs["x_codes"] = 4 * rows * codes_of(op.x).width  # no frame has them for streamed experts
            if isinstance(op, ops.FeedForward) or op.mlp.gate.weight.type != op.mlp.up.weight.type:
                needs["gates"] = needs["hidden"]
            return needs
    return {}


def matmul_temporaries(op: ops.Op, rows: int) -> dict[str, int]:
    """Returns the bytes of those that an op has instead, if it takes the grouped matmul."""
    if not on_tensor_cores(op, rows):
        return {}
    matrices = [matrix for group in multiplied(op) for matrix in group]
    inputs = [rows * (op.stack.shape[0] if isinstance(op, ops.HeadLinear) else 1)] * len(matrices)
    needs = {"arrivals": 4 * MOST_SPLIT_BLOCKS, "partials": 0}
    if isinstance(op, ops.Experts):
        inputs[-1] = pairs = rows * op.used
        needs["table"] = _ENTRY_BYTES * op.count
        needs["order"], needs["tiles"] = 4 * pairs, _PAIR_TILE_BYTES * pair_tiles(op, rows)
        needs["products"] = 4 * pairs * op.out.width
    elif any(most_width_splits(matrix.shape[-1]) > 1 for matrix in matrices):
        needs["partials"] = 4 * MOST_SPLIT_BLOCKS * TILE_ROWS * min(round_up(rows, 8), TILE_TOKENS)
    if isinstance(op, ops.FeedForward | ops.Experts):
        needs["hidden"] = 4 * inputs[-1] * op.mlp.hidden_width
        if op.mlp.gate.weight.type != op.mlp.up.weight.type:
            needs["gates"] = needs["hidden"]
    rounded = max(
        count * padded_width(matrix) * (1 if is_quantized(matrix) else 2)
        for count, matrix in zip(inputs, matrices, strict=True)
    )
    return needs | {"rounded": rounded, "scales": 8 * rounded // RUN}


def cublas_temporaries(op: ops.Op, rows: int) -> dict[str, int]:
    """Returns the bytes of those that an op has instead, if it takes cuBLAS."""
    if not suits_cublas(op, rows):
        return {}
    tiles = [(len(group) * expanded_rows(*group), group[0].shape[-1]) for group in multiplied(op)]
    return {
        "hidden": 4 * rows * op.mlp.hidden_width if isinstance(op, ops.FeedForward) else 0,
        "tile": max(2 * height * width for height, width in tiles),
        "halves": max(2 * rows * width for _, width in tiles),
        "scales": 4 * rows,
        "products": max(4 * rows * height for height, _ in tiles),
    }


def padded(nbytes: int) -> int:
    """Returns the room for a matrix."""
    return aligned(nbytes + _SLACK)


def weight_bytes(tensor: Tensor) -> int:
    return padded(tensor.nbytes)


def device_tensors(program: Program) -> list[Tensor]:
    """Returns the tensors in VRAM.

    Embeddings are looked up on the host, so their table is here only if the head needs it. Kernels find a
    bias or scale by its expert's number, so a shared layer has all of them.
    """
    body = replace(program.body, ops=tuple(op for op in program.body.ops if not isinstance(op, ops.Embed)))
    shared = program.shared_layers.values()
    whole = dict(pair for op in shared for pair in zip(op.loaded.vectors, op.mlp.vectors, strict=True))
    return [whole.get(tensor, tensor) for tensor in Program(body, program.head).tensors]


class Pool(NamedTuple):
    """A pool is the blocks of one layer's keys, values or recurrent state."""

    block_bytes: int
    blocks: int

    @property
    def nbytes(self) -> int:
        return aligned(self.block_bytes * self.blocks)


def pools(state: ops.KvCache | ops.RecurrentState, capacity: Capacity) -> list[Pool]:
    blocks = capacity.blocks(state.group)
    if isinstance(state, ops.RecurrentState):
        return [Pool(4 * state.block_floats(capacity.rollback_rows), blocks)]
    if isinstance(state, ops.SparseCache):
        return [Pool(state.heads * state.block_rows * sparse_row_bytes(state, capacity), blocks)]
    kinds = [capacity.key_type] if state.latent_dim else [capacity.key_type, capacity.value_type]
    return [
        Pool(quant_type(kind).nbytes(state.heads * BLOCK_TOKENS * cache_dim(state)), blocks) for kind in kinds
    ]


def kv_bytes(program: Program, capacity: Capacity) -> int:
    return sum(pool.nbytes for state in program.caches + program.states for pool in pools(state, capacity))


def frame_bytes(segment: Segment | None, rows: int) -> int:
    return aligned(4 * rows * schedule(segment).layout.width) if segment else 0


def batch_bytes(capacity: Capacity) -> int:
    """Returns room for the rows' positions, then the block tables.

    Sequences that share blocks each list them.
    """
    tables = min(capacity.sequences, capacity.micro_batch_tokens) * (
        capacity.kv_blocks + capacity.window_blocks
    )
    return aligned(4 * (ROW_INTS * capacity.micro_batch_tokens + tables))


def workspace_bytes(program: Program, capacity: Capacity, streamed: Sequence[ops.Experts] = ()) -> int:
    """Returns room for the temporaries of whichever op needs most."""
    work = [(op, capacity.micro_batch_tokens) for op in (*program.body.ops, *streamed)]
    work += [(op, capacity.head_rows) for op in (program.head.ops if program.head else ())]
    return max(
        sum(map(aligned, needs.values()))
        for op, rows in work
        for needs in (
            temporaries(op, rows, capacity),
            matmul_temporaries(op, rows),
            cublas_temporaries(op, rows),
        )
    )


def all_ops(program: Program, streamed: Sequence[ops.Experts] = ()) -> list[ops.Op]:
    return [*program.body.ops, *(program.head.ops if program.head else ()), *streamed]


def vectors(op: ops.Op) -> Iterator[Tensor]:
    """Yields the tensors that kernels read as float32: all but the matrices."""
    matrices = {projection.weight for projection in ops.parts(op, ops.Projection)}
    if not isinstance(op, ops.Embed | ops.HeadLinear):
        yield from (tensor for tensor in ops.parts(op, Tensor) if tensor not in matrices)


def constants(program: Program, streamed: Sequence[ops.Experts] = ()) -> dict[Constant, int]:
    """Returns the bytes of vectors widened to float32, of RoPE's frequencies, and of whole layers' tables."""
    found: dict[Constant, int] = {}
    for op in all_ops(program, streamed):
        found |= {tensor: 4 * prod(tensor.shape) for tensor in vectors(op) if tensor.type.name != "F32"}
    for op in all_ops(program):
        if isinstance(op, ops.Angles):
            found[op.frequencies] = 4 * len(op.frequencies)
        elif isinstance(op, ops.Experts) and not op.resident:
            found[op.mlp] = _ENTRY_BYTES * op.count
    return found


def counted_layers(program: Program) -> list[Experts]:
    """Returns the layers of which the GPU computes any experts, the shared ones first."""
    layers = [op for op in program.body.ops if isinstance(op, Experts)]
    return sorted(layers, key=lambda op: not op.resident)


def expert_table_bytes(program: Program) -> int:
    """Returns the size of one frame's pointer tables and use counts, in VRAM and again on the host."""
    layers = counted_layers(program)
    experts = max((op.count for op in layers), default=0)
    return aligned(experts * (_ENTRY_BYTES * len(program.shared_layers) + 4 * len(layers)))


def own_stream_bytes(program: Program, capacity: Capacity) -> list[int]:
    """Returns what each frame needs to run beside the others, if its graphs wait for the pool.

    That is a workspace, the head's values, and a note of the rows that missed.
    """
    if len(program.body.subgraphs) == 1:
        return []
    own = for_graphs(capacity)
    return [workspace_bytes(program, own), frame_bytes(program.head, own.head_rows), aligned(4 * DECODE_ROWS)]


def buffer_bytes(program: Program, capacity: Capacity, streamed: Sequence[ops.Experts] = ()) -> int:
    """Returns all that the executor takes on the GPU, but for `kv_bytes`."""
    return (
        capacity.frames * frame_bytes(program.body, capacity.micro_batch_tokens)
        + capacity.frames * sum(own_stream_bytes(program, capacity))
        + host_bytes(program, capacity)
        + frame_bytes(program.head, capacity.head_rows)
        + workspace_bytes(program, capacity, streamed)
        + _constant_bytes(program, tuple(streamed))
    )


@lru_cache(maxsize=64)  # the planner asks again for each size that it tries
def _constant_bytes(program: Program, streamed: tuple[ops.Experts, ...]) -> int:
    return sum(map(aligned, constants(program, streamed).values()))


def host_bytes(program: Program, capacity: Capacity) -> int:
    """Returns the size of what the frames hold both in VRAM and in pinned memory."""
    return capacity.frames * (batch_bytes(capacity) + expert_table_bytes(program))


def small_upload_bytes(streamed: Sequence[Experts]) -> int:
    """Returns the size of the pinned buffers for the slabs' pointer tables."""
    return SMALL_UPLOADS * aligned(_ENTRY_BYTES * max((op.count for op in streamed), default=0))


def gpu_tensors(program: Program, streamed: Sequence[Experts]) -> list[Tensor]:
    of_streamed = [vector for op in streamed for vector in op.mlp.vectors]
    return list(dict.fromkeys([*device_tensors(program), *of_streamed]))


def piece_bytes(tensors: Sequence[Tensor]) -> int:
    """Returns the size of one of the buffers that weights pass through on their way to the GPU."""
    return min(MOST_PIECE_BYTES, max(block_bytes(tensor.offset, tensor.nbytes) for tensor in tensors))


def part_rooms(op: Experts) -> list[int]:
    """Returns what the gate, up and down matrices of one expert take in a slab."""
    return [padded(stack.nbytes // stack.shape[0]) for stack in op.mlp.weights]


def slab_bytes(streamed: Sequence[Experts]) -> int:
    """Returns room for at least one expert of any layer, and for no more than its share of a whole layer."""

    def wanted(op: Experts) -> int:
        room, share = sum(part_rooms(op)), ceil_div(op.count, SLABS)
        return room * max(min(MOST_SLAB_BYTES // room, share), 1)

    return max(map(wanted, streamed))


def staging_bytes(streamed: Sequence[Experts]) -> int:
    """Returns the size of the buffers that unpinned experts pass through."""
    return UPLOAD_BUFFERS * min(MOST_PIECE_BYTES, max(max(part_rooms(op)) for op in streamed))


def driver_bytes(streamed: Sequence[Experts]) -> int:
    """Returns the allowance for what the driver takes by itself, with page tables for the pinned experts."""
    pinned = sum(stack.nbytes for op in streamed for stack in op.mlp.weights)
    return DRIVER_BYTES + pinned // _PINNED_BYTES_PER_TABLE_BYTE


def sums_bytes(streamed: Sequence[Experts], capacity: Capacity) -> int:
    return 4 * capacity.micro_batch_tokens * max(op.out.width for op in streamed)


def landing_floats(program: Program, capacity: Capacity) -> int:
    """Returns the size of one frame's place on the host for the rows to sample."""
    width = sum(value.width for value in program.body.outputs) if program.head else 0
    return capacity.micro_batch_tokens * width


def head_input_floats(program: Program, capacity: Capacity) -> int:
    return capacity.head_rows * sum(value.width for value in program.head.inputs) if program.head else 0


def logit_floats(program: Program, capacity: Capacity) -> int:
    return capacity.head_rows * program.head.outputs[0].width if program.head else 0


@lru_cache(maxsize=64)  # the planner asks again for each size that it tries
def _weight_and_piece_bytes(program: Program, streamed: tuple[Experts, ...]) -> tuple[int, int]:
    tensors = gpu_tensors(program, streamed)
    return sum(map(weight_bytes, tensors)), piece_bytes(tensors)


def footprint(program: Program, capacity: Capacity, streamed: Sequence[Experts] = ()) -> Footprint:
    """Returns a stage's memory, without the context, which a process takes once for each GPU."""
    weights, piece = _weight_and_piece_bytes(program, tuple(streamed))
    streaming = SLABS * slab_bytes(streamed) + sums_bytes(streamed, capacity) if streamed else 0
    frame_floats = landing_floats(program, capacity) + logit_floats(program, for_graphs(capacity))
    head_floats = head_input_floats(program, capacity) + logit_floats(program, capacity)
    return Footprint(
        weights=weights,
        kv=kv_bytes(program, capacity),
        buffers=buffer_bytes(program, capacity, streamed) + streaming + driver_bytes(streamed),
        on_host=host_bytes(program, capacity)
        + small_upload_bytes(streamed)
        + embedding.host_bytes(program, capacity)
        + (piece + DISK_BLOCK if program.shared_layers else 0)  # the VRAM cache's staging buffer
        + max(UPLOAD_BUFFERS * piece, staging_bytes(streamed) if streamed else 0)
        + 4 * (capacity.frames * frame_floats + head_floats),
    )
