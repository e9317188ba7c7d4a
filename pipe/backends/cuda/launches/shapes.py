"""These say which kernels a micro-batch takes, and how they divide their work.

The launches, the sizes of buffers and the planner all follow them, so they need no GPU.
"""

from typing import NamedTuple

from pipe.backends.cuda.fusion import is_quantized, stays_in_float32
from pipe.formats.checkpoint import Tensor
from pipe.formats.quants import QuantType
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.units import ceil_div, round_up

DECODE_ROWS = 32  # up to here, a micro-batch is padded, and is one graph that asks the pool itself
MATMUL_ROWS = 9  # from here on, matmuls run on tensor cores
TILE_ROWS, TILE_TOKENS, MMA_TOKENS, _STEP_BYTES = 128, 64, 16, 128  # as in kernels/matmul_tiles.cuh
MOST_SPLIT_BLOCKS = 512  # in a matmul whose width is split
_MOST_WIDTH_SPLITS, _LEAST_SPLIT_WIDTH = 8, 512
FLASH_WARPS = 4  # as in kernels/flash_attention.cu
TILE_VALUES = 1 << 24  # weights that are expanded for cuBLAS at a time
_MOST_EXPANDED_ROWS = 8192  # bounds their float32 results
SPLIT_QUERIES = 8192  # (row, head, split) triples that fill the largest GPUs
FLASH_BLOCKS = 256  # of attention on tensor cores, which do the same
_MOST_SPLITS, _MOST_LIST_SPLITS = 256, 32  # a list of rows is short, and the merge reads every split
SCORED_ROWS = 128  # for which an indexer holds scores at once
_CACHE_DIM_MULTIPLE = 32


def bucket(rows: int, most: int) -> int:
    """Returns the rows that are computed: a small batch is padded, so that a few graphs serve all."""
    return rows if rows > DECODE_ROWS else min(1 << (rows - 1).bit_length(), round_up(rows, 8), most)


def long_bucket(rows: int, most: int) -> int:
    """Returns the rows that are computed in a long micro-batch's graph: 48, 64, ... 128, 160, 192, ..."""
    return min(round_up(rows, max((1 << (rows - 1).bit_length()) // 8, 16)), most)


def on_tensor_cores(op: ops.Op, rows: int) -> bool:
    """Tells whether an op takes the grouped matmul, on a GPU that has it."""
    if rows < MATMUL_ROWS:
        return False
    if isinstance(op, ops.Linear):
        return not stays_in_float32(op)
    return isinstance(op, ops.HeadLinear | ops.FeedForward | ops.Experts)


def suits_cublas(op: ops.Op, rows: int) -> bool:
    if rows <= DECODE_ROWS or not isinstance(op, ops.Linear | ops.FeedForward):
        return False
    return on_tensor_cores(op, rows) and all(
        fits_float16(matrix.type) for group in multiplied(op) for matrix in group
    )


def fits_float16(kind: QuantType) -> bool:
    """Tells whether weights of a type can be expanded to float16 without a scale."""
    return kind.name not in ("F32", "BF16")


def multiplied(op: ops.Op) -> list[tuple[Tensor, ...]]:
    """Returns an op's matrices, in the groups that are multiplied as one."""
    if isinstance(op, ops.Linear | ops.HeadLinear):
        return [(op.projection.weight if isinstance(op, ops.Linear) else op.stack,)]
    assert isinstance(op, ops.FeedForward | ops.Experts)
    gate, up, down = op.mlp.weights
    return [(gate, up), (down,)]


def padded_width(matrix: Tensor) -> int:
    """Returns the width of the rounded rows that the grouped matmul takes for a matrix."""
    return round_up(matrix.shape[-1], _STEP_BYTES if is_quantized(matrix) else _STEP_BYTES // 2)


def most_width_splits(width: int) -> int:
    return min(width // _LEAST_SPLIT_WIDTH, _MOST_WIDTH_SPLITS)


def pair_tiles(op: ops.Experts, rows: int) -> int:
    """Returns the most tiles that the (token, expert) pairs of any route fill."""
    pairs = rows * op.used
    return min(op.count, pairs) + max(pairs - op.count, 0) // TILE_TOKENS


def expanded_rows(*matrices: Tensor, values: int = TILE_VALUES) -> int:
    """Returns how many rows of each matrix are expanded at a time, for cuBLAS to multiply as one."""
    rows, width = matrices[0].shape
    fitting = min(values // width, _MOST_EXPANDED_ROWS) // len(matrices)
    return min(rows, max(fitting // 8 * 8, 8))


def cache_dim(cache: ops.KvCache) -> int:
    return round_up(cache.head_dim, _CACHE_DIM_MULTIPLE)


def query_group(op: ops.AnyAttention) -> int:
    """Returns how many query heads share a KV head."""
    return op.queries.width // op.cache.head_dim // op.cache.heads


def splits(op: ops.AnyAttention, rows: int, capacity: Capacity) -> int:
    """Returns how many warps share the blocks of one context. It does not depend on the context's length."""
    heads = op.queries.width // op.cache.head_dim
    most = _MOST_LIST_SPLITS if isinstance(op, ops.SparseAttention) else _MOST_SPLITS
    return max(min(SPLIT_QUERIES // heads // rows, most, capacity.blocks(op.cache.group)), 1)


def most_groups(op: ops.Indexer, capacity: Capacity) -> int:
    return max(capacity.kv_blocks * BLOCK_TOKENS // op.cache.ratio, 1)


def suits_flash(op: ops.AnyAttention, rows: int) -> bool:
    """Tells whether a span of rows attends on tensor cores. One row's latent heads fill their tiles."""
    return isinstance(op, ops.Attention) and (rows > DECODE_ROWS or bool(op.cache.latent_dim))


class FlashShape(NamedTuple):
    """This is how a block of kernels/flash_attention.cu divides its work."""

    tiles: int  # of 16 slots, in a warp
    slices: int  # warps that share a slot's dimensions
    tokens: int  # in a step
    parked: int  # passes whose queries lie in shared memory

    @property
    def slots(self) -> int:
        return FLASH_WARPS // self.slices * self.tiles * 16


def flash_shape(cache: ops.KvCache) -> FlashShape:
    """Returns the shape that fills a thread's registers, but does not spill them."""
    dims = cache_dim(cache)
    if dims <= 128:
        return FlashShape(2, 1, 32, 3 if dims == 128 else 0)
    if dims <= 256:
        return FlashShape(2, 2, 16, 1 if dims == 256 else 0)
    return FlashShape(2 if dims <= 576 else 1, 4, 16, 0)


def flash_grid(op: ops.Attention, rows: int, capacity: Capacity) -> tuple[int, int, int]:
    """Returns the slots of a row, the blocks of one split, and the splits."""
    group, slots = query_group(op), flash_shape(op.cache).slots
    # A block serves one chunk, and any row of a short span may begin another.
    row_slots = group if rows > DECODE_ROWS else round_up(group, slots)
    blocks = op.cache.heads * ceil_div(rows * row_slots, slots)
    return row_slots, blocks, max(min(FLASH_BLOCKS // blocks, splits(op, 1, capacity)), 1)
