"""Which way an op is computed for so many rows, and the temporaries that this takes."""

from typing import NamedTuple

from pipe.backends.cuda.fusion import codes_of, is_quantized
from pipe.formats.checkpoint import Tensor
from pipe.program import ops
from pipe.program.batch import Capacity

ALIGN = 256
DECODE_ROWS = 32  # up to here, products are taken on the blocks and replayed from graphs
TILE_VALUES = 1 << 24  # weights that are expanded to float16 at a time
_TILE_ROWS = 8192  # bounds the float32 products of a tile
_SMALL_MATRIX_ROWS = 512  # routers keep their float32, so that a prompt is routed as decoding would
VISITS_TO_EXPAND = 8  # an expert with fewer tokens, on average, is quicker to read once for each
_SPLIT_QUERIES = 8192  # (row, head, split) triples that fill the largest cards
_MOST_SPLITS = 256


def round_up(size: int, multiple: int = ALIGN) -> int:
    return -(-size // multiple) * multiple


def bucket(rows: int, most: int) -> int:
    """The rows that are computed: a small batch is padded, so that a few graphs serve all."""
    return rows if rows > DECODE_ROWS else min(1 << (rows - 1).bit_length(), most)


def expands(op: ops.Op, rows: int) -> bool:
    """Whether the weights are expanded for tensor cores."""
    if rows <= DECODE_ROWS:
        return False
    match op:
        case ops.Linear():
            return is_quantized(op.projection.weight) or op.out.width > _SMALL_MATRIX_ROWS
        case ops.Experts():
            return rows * op.used > VISITS_TO_EXPAND * op.mlp.gate.weight.shape[0]
    return isinstance(op, ops.FeedForward)


def multiplied(op: ops.Op) -> list[tuple[Tensor, ...]]:
    """The matrices of an op that expands, in the groups that are multiplied as one."""
    if isinstance(op, ops.Linear):
        return [(op.projection.weight,)]
    assert isinstance(op, ops.FeedForward | ops.Experts)
    gate, up, down = op.mlp.weights
    return [(gate, up), (down,)]


class Tiling(NamedTuple):
    rows: int  # of each matrix
    experts: int


def tiling(*matrices: Tensor, values: int = TILE_VALUES) -> Tiling:
    """For matrices of one shape, whose tiles lie one after another and are multiplied as one."""
    *stack, rows, width = matrices[0].shape
    fitting = min(values // width, _TILE_ROWS) // len(matrices)
    rows = min(rows, max(fitting // 8 * 8, 8))
    return Tiling(rows, max(min(values // (len(matrices) * rows * width), *stack or [1]), 1))


def splits(op: ops.Attention, rows: int, capacity: Capacity) -> int:
    """How many warps share the blocks of one context. It does not depend on the context's length."""
    heads = op.queries.width // op.cache.head_dim
    return max(min(_SPLIT_QUERIES // heads // rows, _MOST_SPLITS, capacity.blocks(op.cache.group)), 1)


def temporaries(op: ops.Op, rows: int, capacity: Capacity) -> dict[str, int]:
    """In bytes, by name."""
    match op:
        case ops.Attention():
            heads = op.queries.width // op.cache.head_dim
            # Not rows * splits, which may be smaller for more rows.
            partials = max(min(_SPLIT_QUERIES // heads, rows * splits(op, 1, capacity)), rows)
            return {"partials": 4 * partials * op.out.width, "softmaxes": 8 * partials * heads}
        case ops.Linear() if expands(op, rows):
            return _expanded(rows, *multiplied(op))
        case ops.FeedForward() | ops.Experts():
            visits = rows * (op.used if isinstance(op, ops.Experts) else 1)
            hidden = ops.Value(0, op.mlp.hidden_width)
            needs = {
                "hidden": 4 * visits * hidden.width,
                "hidden_codes": 4 * visits * codes_of(hidden).width,
            }
            if isinstance(op, ops.Experts):
                needs["table"] = 3 * 8 * op.mlp.gate.weight.shape[0]
                needs["x_codes"] = 4 * rows * codes_of(op.x).width  # no frame has them for streamed experts
            else:
                needs["gates"] = needs["hidden"]
            if expands(op, rows):
                needs |= _expanded(visits, *multiplied(op)) | {"groups": 4 * 3 * visits}
            return needs
    return {}


def _expanded(visits: int, *products: tuple[Tensor, ...]) -> dict[str, int]:
    tiles = [(tiling(*matrices), len(matrices), matrices[0].shape[-1]) for matrices in products]
    return {
        "tile": max(2 * tile.experts * count * tile.rows * width for tile, count, width in tiles),
        "halves": max(2 * visits * width for _, _, width in tiles),
        "scales": 4 * visits,
        "products": max(4 * visits * count * tile.rows for tile, count, _ in tiles),
    }
