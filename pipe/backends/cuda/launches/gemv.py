"""These are the decode matmuls, which read quantized blocks directly. All can be captured in a graph."""

from collections.abc import Sequence
from typing import NamedTuple

from pipe.backends.cuda.device.driver import Argument, Buffer
from pipe.backends.cuda.fusion import RUN, SIBLINGS, is_quantized
from pipe.backends.cuda.jit.kernel_names import TOKEN_TILE, WARP, named
from pipe.backends.cuda.launches.launcher import Activations, Launcher, Result
from pipe.program import ops
from pipe.units import ceil_div

_MOST_WARPS = 8  # kWarps of kernels/gemv.cu
_WARP_ROWS = 4  # and its kRows
_BUSY_WARPS = 2048  # with fewer in a launch, a large GPU's memory idles
_MOST_BLOCKS = 65535  # along a grid's second axis
_PIECE_BYTES = 16


class Routed(NamedTuple):
    """These are the arguments that tell a kernel which experts each token uses, and where they lie."""

    route: Buffer | None = None
    used: int = 1
    table: Buffer | None = None
    experts: int = 1
    weighs_input: int = 0


def project(launcher: Launcher, x: Activations, matmuls: Sequence[tuple[ops.Projection, Result]]) -> None:
    """Multiplies `x` by matrices of one type, or by one stack with a matrix for each head.

    Only a lone matrix may have an addend.
    """
    first, result = matmuls[0]
    *stack, _, width = first.weight.shape
    heads, tile = stack[0] if stack else 1, 1 if launcher.rows == 1 else TOKEN_TILE
    groups = ceil_div(launcher.rows, tile)
    row_groups = sum(ceil_div(projection.weight.shape[-2], _WARP_ROWS) for projection, _ in matmuls)
    kind = first.weight.type
    pieces = width // (2 * RUN) if is_quantized(first.weight) else kind.nbytes(width) // _PIECE_BYTES
    parts = 1  # the warps of a row group, which share the width of its rows
    while (
        parts < _MOST_WARPS
        and row_groups * heads * groups * parts < _BUSY_WARPS
        and pieces >= 2 * parts * WARP
    ):
        parts *= 2
    together = max(_MOST_WARPS // 2 // parts, ceil_div(row_groups, _MOST_BLOCKS))
    matrices: list[Argument] = []
    for projection, (out, _, _) in matmuls:
        weight = projection.weight
        matrices += [
            launcher.memory.weights[weight],
            *launcher.memory.scale_and_bias(projection),
            out,
            weight.shape[-2],
        ]
    matrices += [None, None, None, None, 0] * (SIBLINGS - len(matmuls))
    launcher.launch(
        named("project", kind, tile),
        (groups, ceil_div(row_groups, together), heads),
        (WARP, parts, together),
        *(*x, width, launcher.rows, result.addend, result.factor, *matrices),
    )


def feed_forward(launcher: Launcher, op: ops.FeedForward, x: Activations, result: Result) -> None:
    mlp = op.mlp
    if launcher.rows == 1:
        hidden = _gate_and_up(launcher, op, x, Routed())
    else:  # several rows share each reading of the weights, at the price of one more launch
        hidden, gates = _hidden(launcher, op), launcher.temporaries(op)["gates"]
        both = [(mlp.gate, Result(gates)), (mlp.up, Result(hidden.floats))]
        for matmuls in [both] if mlp.gate.weight.type == mlp.up.weight.type else [both[:1], both[1:]]:
            project(launcher, x, matmuls)
        launcher.for_each_cell(
            *("gate", launcher.rows, mlp.hidden_width, *hidden, mlp.hidden_width, hidden.floats),
            *(gates, mlp.hidden_width, int(mlp.activation), float(mlp.limit)),
        )
    project(launcher, hidden, [(mlp.down, result)])


def experts(launcher: Launcher, op: ops.Experts, x: Activations, routed: Routed, result: Result) -> None:
    hidden = _gate_and_up(launcher, op, x, routed)
    ranks = min(op.used, _MOST_WARPS)
    together = _MOST_WARPS // ranks
    launcher.launch(
        named("mix_experts", op.mlp.down.weight.type),
        (launcher.rows, ceil_div(op.out.width, _WARP_ROWS * together), 1),
        (WARP, ranks, together),
        *(*hidden, op.mlp.hidden_width, result.addend, result.factor),
        *(*launcher.memory.scale_and_bias(op.mlp.down), result.out, op.out.width, *routed),
    )


def _gate_and_up(
    launcher: Launcher, op: ops.FeedForward | ops.Experts, x: Activations, routed: Routed
) -> Activations:
    mlp, hidden = op.mlp, _hidden(launcher, op)
    matrices: list[Argument] = []
    for part in (mlp.gate, mlp.up):
        matrices += [
            None if routed.route else launcher.memory.weights[part.weight],
            *launcher.memory.scale_and_bias(part),
        ]
    launcher.launch(
        named("gate_and_up", mlp.gate.weight.type, mlp.up.weight.type),
        (launcher.rows * routed.used, ceil_div(mlp.hidden_width, RUN), 1),
        (WARP, _MOST_WARPS, 1),
        *(
            *x,
            op.x.width,
            *hidden,
            mlp.hidden_width,
            int(mlp.activation),
            float(mlp.limit),
            *matrices,
            *routed,
        ),
    )
    return hidden


def _hidden(launcher: Launcher, op: ops.FeedForward | ops.Experts) -> Activations:
    room = launcher.temporaries(op)
    hidden = Activations(room["hidden"])
    return hidden.with_rounded(room["hidden_codes"]) if is_quantized(op.mlp.down.weight) else hidden
