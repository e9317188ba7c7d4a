"""This queues the grouped matmul on tensor cores (kernels/matmul.cu), which never waits for the host."""

from collections.abc import Sequence
from typing import NamedTuple

from pipe.backends.cuda.device.driver import Argument, Buffer
from pipe.backends.cuda.fusion import SIBLINGS, is_quantized
from pipe.backends.cuda.jit.kernel_names import WARP, named
from pipe.backends.cuda.launches import shapes
from pipe.backends.cuda.launches.gemv import Routed
from pipe.backends.cuda.launches.launcher import MOST_THREADS, THREADS, Launcher, Result
from pipe.backends.cuda.launches.shapes import MOST_SPLIT_BLOCKS, TILE_ROWS, TILE_TOKENS
from pipe.program import ops
from pipe.units import ceil_div, round_up

_TILE_THREADS = 4 * WARP
_BLOCKS_PER_MULTIPROCESSOR = 2  # that fit at once. With fewer in a launch, splitting the width pays
_OWN_COLUMNS = 4  # of a thread of round_rows or mix_pairs
_GATE, _UP, _DOWN = range(3)  # in struct Expert

_Room = dict[str, Buffer]
_Matmuls = Sequence[tuple[ops.Projection, Result]]


class _Pairs(NamedTuple):
    """These are the (token, expert) pairs that `sort_pairs` has listed, and the matrix that they meet."""

    routed: Routed
    tiles: int
    part: int = _GATE


def project(launcher: Launcher, op: ops.Linear | ops.HeadLinear, matmuls: _Matmuls) -> None:
    """Multiplies the op's input as `gemv.project` does."""
    _multiply(launcher, launcher.temporaries(op), launcher[op.x], matmuls)


def feed_forward(launcher: Launcher, op: ops.FeedForward, result: Result) -> None:
    room = launcher.temporaries(op)
    _gate_and_up(launcher, room, op, None)
    _multiply(launcher, room, room["hidden"], [(op.mlp.down, result)])


def experts(launcher: Launcher, op: ops.Experts, routed: Routed, result: Result) -> None:
    room, pairs = launcher.temporaries(op), _Pairs(routed, shapes.pair_tiles(op, launcher.rows))
    threads = min(round_up(launcher.rows * op.used, WARP), MOST_THREADS)
    launcher.launch(
        *("sort_pairs", (1, 1, 1), (threads, 1, 1), room["order"], room["tiles"], pairs.tiles, TILE_TOKENS),
        *(launcher.rows, routed.route, op.used, routed.table, op.count),
        shared=4 * op.count,
    )
    _gate_and_up(launcher, room, op, pairs)
    down = [(op.mlp.down, Result(room["products"]))]
    _multiply(launcher, room, room["hidden"], down, pairs._replace(part=_DOWN))
    launcher.for_each_cell(
        *("mix_pairs", launcher.rows, ceil_div(op.out.width, _OWN_COLUMNS), result.out, op.out.width),
        *(room["products"], result.addend, result.factor, *routed),
    )


def _gate_and_up(
    launcher: Launcher, room: _Room, op: ops.FeedForward | ops.Experts, pairs: _Pairs | None
) -> None:
    mlp, x, hidden = op.mlp, launcher[op.x], room["hidden"]
    if mlp.gate.weight.type == mlp.up.weight.type:
        _multiply(launcher, room, x, [(mlp.gate, Result(hidden)), (mlp.up, Result(hidden))], pairs, mlp)
        return
    _multiply(launcher, room, x, [(mlp.gate, Result(room["gates"]))], pairs)
    _multiply(launcher, room, x, [(mlp.up, Result(hidden))], pairs and pairs._replace(part=_UP))
    width = mlp.hidden_width
    launcher.for_each_cell(
        *("gate", hidden.size // (4 * width), width, hidden, None, None, width, hidden, room["gates"], width),
        *(int(mlp.activation), float(mlp.limit)),
    )


def _multiply(
    launcher: Launcher,
    room: _Room,
    x: Buffer,
    matmuls: _Matmuls,
    pairs: _Pairs | None = None,
    gated: ops.Mlp | None = None,
) -> None:
    """Rounds `x`, and multiplies it by matrices of one type. If `gated`, they are that MLP's gate and up."""
    first, result = matmuls[0]
    *stack, rows, width = first.weight.shape
    heads = stack[0] if stack and not pairs else 1
    heights = [2 * rows] if gated else [projection.weight.shape[-2] for projection, _ in matmuls]
    row_tiles = sum(ceil_div(height, TILE_ROWS) for height in heights)
    routing: tuple[Argument, ...]
    if pairs:
        routed, takes_tokens = pairs.routed, pairs.part != _DOWN
        grid, counters = (row_tiles, pairs.tiles, 1), 0
        routing = room["tiles"], room["order"], routed.used if takes_tokens else 1, routed.table, pairs.part
        routing += (routed.route if takes_tokens and routed.weighs_input else None,)
    else:
        token_tiles = ceil_div(launcher.rows, TILE_TOKENS)
        blocks = token_tiles * row_tiles * heads
        busy = _BLOCKS_PER_MULTIPROCESSOR * launcher.driver.identity.multiprocessors
        splits = max(min(min(busy, MOST_SPLIT_BLOCKS) // blocks, shapes.most_width_splits(width)), 1)
        grid, counters = (token_tiles, row_tiles, heads * splits), blocks if splits > 1 else 0
        routing = None, None, 1, None, 0, None

    inputs, padded = x.size // (4 * width), shapes.padded_width(first.weight)
    rounding = room["rounded"], room["scales"], x, width, padded, room["arrivals"], counters
    if is_quantized(first.weight):
        launcher.for_each_cell("round_rows", inputs, padded // _OWN_COLUMNS, *rounding)
    else:
        launcher.launch("narrow", (inputs, 1, 1), (min(padded, THREADS), 1, 1), *rounding)

    matrices: list[Argument] = []
    for each, (out, _, _) in matmuls:
        weights = None if pairs else launcher.memory.weights[each.weight]
        matrices += [weights, *launcher.memory.scale_and_bias(each), out, each.weight.shape[-2]]
    matrices += [None, None, None, None, 0] * (SIBLINGS - len(matmuls))
    launcher.launch(
        *(named("matmul", first.weight.type), grid, (_TILE_THREADS, 1, 1), room["rounded"], room["scales"]),
        *(width, launcher.rows, heads, room["partials"], room["arrivals"]),
        *((int(gated.activation), float(gated.limit)) if gated else (-1, 0.0)),
        *(result.addend, result.factor, *matrices, *routing),
    )
