"""Queues the launches of one step."""

from collections.abc import Callable, Container
from functools import partial

import numpy as np

from pipe.backends.backend import Rows
from pipe.backends.cuda.device.driver import Buffer
from pipe.backends.cuda.fusion import Quantize, Step, is_quantized, rounds_its_output
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.backends.cuda.launches import attention, gemm, gemv
from pipe.backends.cuda.launches.launcher import THREADS, Activations, Launcher, Result, blocks
from pipe.backends.cuda.sizes import round_up
from pipe.program import ops

_DELTA_WARPS = 4  # in a block
_DELTA_COLUMNS = 4  # kColumns of kernels/recurrent.cu
_MOST_THREADS = 1024


def enqueue(go: Launcher, step: Step) -> None:
    op = step.op
    result = Result(go[op.out], go.optional(step.addend), float(step.factor))
    match op:
        case ops.Embed():
            pass  # its rows are uploaded
        case ops.Linear():
            _linear(go, [(op, result), *((sibling, Result(go[sibling.out])) for sibling in step.siblings)])
        case ops.HeadLinear():
            gemv.project(
                go, go.activations(op.x, is_quantized(op.stack)), [(ops.Projection(op.stack), result)]
            )
        case ops.FeedForward() if go.expands(op):
            gemm.feed_forward(go, op, result)
        case ops.FeedForward():
            gemv.feed_forward(go, op, _mlp_input(go, op), result)
        case ops.Experts():
            everyone, route = range(op.mlp.gate.weight.shape[0]), partial(gemm.read_route, go, op.route)
            experts(go, op, _mlp_input(go, op), go.memory.constants[op.mlp], everyone, route, result)
        case ops.Attention():
            attention.enqueue(go, op, step)
        case ops.Norm():
            _norm(go, op)
        case ops.Gate():
            go.for_each_cell(
                *("gate", go.rows, op.out.width, *go.activations(op.out), op.out.width, go[op.x]),
                *(go[op.logits], op.logits.width, int(op.activation), float(op.limit)),
            )
        case ops.Rotate():
            _rotate(go, op)
        case ops.Route():
            _route(go, op)
        case ops.DeltaRule():
            _delta_rule(go, op)
        case Quantize():
            quantize(go, go.activations(op.x), op.x.width)
        case _:
            _cell_by_cell(go, op)


def quantize(go: Launcher, x: Activations, width: int) -> None:
    go.for_each_cell("quantize", go.rows, width, x.floats, width, x.codes, x.scales)


def experts(
    go: Launcher,
    op: ops.Experts,
    x: Activations,
    table: Buffer,
    present: Container[int],
    read_route: Callable[[], Rows],
    result: Result,
) -> None:
    routed = gemv.Routed(go[op.route], op.used, table, op.mlp.gate.weight.shape[0], int(op.weighs_input))
    if go.expands(op):
        gemm.experts(go, op, routed, read_route(), present, result)
    else:
        gemv.experts(go, op, x, routed, result)


def _mlp_input(go: Launcher, op: ops.FeedForward | ops.Experts) -> Activations:
    return go.activations(op.x, is_quantized(op.mlp.gate.weight, op.mlp.up.weight))


def _linear(go: Launcher, siblings: list[tuple[ops.Linear, Result]]) -> None:
    on_blocks = []
    for op, result in siblings:
        if go.expands(op):
            gemm.linear(go, op, result)
        else:
            on_blocks.append((op.projection, result))
    if on_blocks:
        gemv.project(go, go.activations(op.x, is_quantized(op.projection.weight)), on_blocks)


def _cell_by_cell(go: Launcher, op: ops.Op) -> None:
    batch, vector, width = go.frame.batch, go.memory.vector, op.out.width

    def launch(kernel: str, *arguments: Buffer | int | float | None) -> None:
        go.for_each_cell(kernel, go.rows, width, go[op.out], width, *arguments)

    match op:
        case ops.Scale():
            launch("scale_and_add", go[op.x], float(op.factor), vector(op.weight), None)
        case ops.SoftCap():
            launch("soft_cap", go[op.x], float(op.cap))
        case ops.Add():
            launch("scale_and_add", go[op.y], float(op.factor), None, go[op.x])
        case ops.PositionScale():
            launch("scale_by_position", go[op.x], batch, float(op.gain), op.step, op.offset)
        case ops.Columns():
            launch("splice_heads", op.heads, go[op.x], op.x.width // op.heads, op.first, None, 0)
        case ops.Join():
            launch(
                "splice_heads",
                op.heads,
                go[op.x],
                op.x.width // op.heads,
                0,
                go[op.y],
                op.y.width // op.heads,
            )
        case ops.Angles():
            frequencies = go.memory.constants[op.frequencies]
            launch("make_angles", batch, frequencies, vector(op.divisors), float(op.magnitude))
        case ops.Rope():
            launch("rope", go[op.x], op.head_dim, go[op.angles], op.angles.width, int(op.halves))
        case ops.Convolve():
            (states,) = go.memory.pools[op.state]
            launch(kernel_names.convolve_kernel(op.taps.shape[1]), go[op.x], vector(op.taps), states, batch)
        case _:
            raise NotImplementedError(f"no CUDA kernel computes {type(op).__name__}")


def _norm(go: Launcher, op: ops.Norm) -> None:
    threads = min(round_up(op.span, WARP), _MOST_THREADS)
    go.launch(
        "normalize",
        (go.rows * op.x.width // op.span, blocks(op.span, threads), 1),
        (threads, 1, 1),
        *go.activations(op.out, rounds_its_output(op)),
        *(go[op.x], op.span, go.memory.vector(op.weight), float(op.epsilon)),
    )


def _rotate(go: Launcher, op: ops.Rotate) -> None:
    count, stretch = go.rows * op.x.width, max(op.span, THREADS)
    go.launch(
        *("hadamard", (blocks(count, stretch), 1, 1), (THREADS, 1, 1), *go.activations(op.out)),
        *(go[op.x], np.int64(count), stretch, op.span, int(op.by_fours)),
        shared=4 * stretch,
    )


def _route(go: Launcher, op: ops.Route) -> None:
    count, rule = op.logits.width, op.rule or ops.SoftmaxRouting()
    vectors = (rule.bias, None) if isinstance(rule, ops.SigmoidRouting) else (None, rule.expert_scales)
    go.launch(
        "route",
        (go.rows, 1, 1),
        (min(round_up(count, WARP), 2 * THREADS), 1, 1),
        *(
            go[op.out],
            op.used,
            go[op.logits],
            count,
            go.frame.batch,
            int(isinstance(rule, ops.SigmoidRouting)),
        ),
        *(
            *map(go.memory.vector, vectors),
            rule.groups,
            rule.groups_used,
            int(rule.normalize),
            float(rule.scale),
        ),
        shared=4 * (count + rule.groups + 2 * op.used),
    )


def _delta_rule(go: Launcher, op: ops.DeltaRule) -> None:
    heads = op.strengths.width
    dim = op.out.width // heads
    go.launch(
        kernel_names.delta_rule_kernel(op),
        (go.rows, heads, blocks(dim, _DELTA_WARPS * _DELTA_COLUMNS)),
        (WARP, _DELTA_WARPS, 1),
        *(go[op.out], dim, op.keys.width // dim, go[op.queries], go[op.keys], go[op.values]),
        *(
            go[op.decays],
            go[op.strengths],
            go.memory.vector(op.decay_scales),
            go.memory.vector(op.decay_bias),
        ),
        *(float(op.lowest_log_decay or 0), float(op.epsilon), *go.memory.pools[op.state], go.frame.batch),
    )
