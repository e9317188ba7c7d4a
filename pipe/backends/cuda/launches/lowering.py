"""This queues the launches of one fused step, by the kind of its op."""

from collections.abc import Iterable

import numpy as np

from pipe.backends.cuda.device.driver import Argument, Buffer
from pipe.backends.cuda.fusion import FusedStep, Quantize, is_quantized, rounds_its_output
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.backends.cuda.launches import attention, cublas, gemv, matmul
from pipe.backends.cuda.launches.launcher import MOST_THREADS, THREADS, Activations, Launcher, Result
from pipe.program import ops
from pipe.units import ceil_div, round_up

_DELTA_WARPS = 4  # in a block
_DELTA_COLUMNS = 4  # kColumns of kernels/recurrent.cu
_SCORINGS = (ops.SoftmaxRouting, ops.SigmoidRouting, ops.RootSoftplusRouting)  # as in kernels/routing.cu


def enqueue(launcher: Launcher, step: FusedStep) -> None:
    op = step.op
    result = Result(launcher[op.out], launcher.optional(step.addend), float(step.factor))
    match op:
        case ops.Embed():
            pass  # its rows are uploaded
        case ops.Linear():
            _linear(
                launcher,
                [(op, result), *((sibling, Result(launcher[sibling.out])) for sibling in step.siblings)],
            )
        case ops.HeadLinear():
            _project(launcher, op, [(ops.Projection(op.stack), result)])
        case ops.FeedForward() if launcher.takes_cublas(op):
            cublas.feed_forward(launcher, op, result)
        case ops.FeedForward() if launcher.on_tensor_cores(op):
            matmul.feed_forward(launcher, op, result)
        case ops.FeedForward():
            gemv.feed_forward(launcher, op, _mlp_input(launcher, op), result)
        case ops.Experts():
            tables = launcher.tables
            table = (
                tables.table(launcher.number, op.layer) if op.resident else launcher.memory.constants[op.mlp]
            )
            experts(launcher, op, _mlp_input(launcher, op), table, result)
        case ops.MaskRoute():
            _mask_route(launcher, op)
        case ops.Attention():
            attention.enqueue(launcher, op, step)
        case ops.SparseAttention():
            attention.enqueue_sparse(launcher, op)
        case ops.Indexer():
            attention.enqueue_indexer(launcher, op)
        case ops.LayerNorm() | ops.RootDot() | ops.StreamWeights():
            _reduce_rows(launcher, op)
        case ops.Norm():
            _norm(launcher, op)
        case ops.Gate():
            launcher.for_each_cell(
                *(
                    "gate",
                    launcher.rows,
                    op.out.width,
                    *launcher.activations(op.out),
                    op.out.width,
                    launcher[op.x],
                ),
                *(launcher[op.logits], op.logits.width, int(op.activation), float(op.limit)),
            )
        case ops.Rotate():
            _rotate(launcher, op)
        case ops.Route():
            _route(launcher, op)
        case ops.DeltaRule():
            _delta_rule(launcher, op)
        case Quantize():
            if launcher.wants_codes:
                quantize(launcher, launcher.activations(op.x), op.x.width)
        case _:
            _cell_by_cell(launcher, op)


def quantize(launcher: Launcher, x: Activations, width: int) -> None:
    launcher.for_each_cell("quantize", launcher.rows, width, x.floats, width, x.codes, x.scales)


def experts(launcher: Launcher, op: ops.Experts, x: Activations, table: Buffer, result: Result) -> None:
    routed = gemv.Routed(launcher[op.route], op.used, table, op.count, int(op.weighs_input))
    if launcher.on_tensor_cores(op):
        matmul.experts(launcher, op, routed, result)
    else:
        gemv.experts(launcher, op, x, routed, result)


def _mlp_input(launcher: Launcher, op: ops.FeedForward | ops.Experts) -> Activations:
    return launcher.activations(op.x, is_quantized(op.mlp.gate.weight, op.mlp.up.weight))


def _linear(launcher: Launcher, siblings: list[tuple[ops.Linear, Result]]) -> None:
    # They all go one way, since a small matrix of floats has no large siblings.
    first = siblings[0][0]
    if launcher.takes_cublas(first):
        for op, result in siblings:
            cublas.linear(launcher, op, result)
    else:
        _project(launcher, first, [(op.projection, result) for op, result in siblings])


def _project(
    launcher: Launcher, op: ops.Linear | ops.HeadLinear, matmuls: list[tuple[ops.Projection, Result]]
) -> None:
    if launcher.on_tensor_cores(op):
        matmul.project(launcher, op, matmuls)
    else:
        gemv.project(launcher, launcher.activations(op.x, is_quantized(matmuls[0][0].weight)), matmuls)


def _cell_by_cell(launcher: Launcher, op: ops.Op) -> None:
    batch, vector, width = launcher.frame.batch, launcher.memory.vector, op.out.width

    def launch(kernel: str, *arguments: Argument) -> None:
        launcher.for_each_cell(kernel, launcher.rows, width, launcher[op.out], width, *arguments)

    match op:
        case ops.Scale():
            launch("scale_and_add", launcher[op.x], float(op.factor), vector(op.weight), None)
        case ops.SoftCap():
            launch("soft_cap", launcher[op.x], float(op.cap))
        case ops.Add():
            launch("scale_and_add", launcher[op.y], float(op.factor), None, launcher[op.x])
        case ops.PositionScale():
            launch("scale_by_position", launcher[op.x], batch, float(op.gain), op.step, op.offset)
        case ops.Columns():
            launch("splice_heads", op.heads, launcher[op.x], op.x.width // op.heads, op.first, None, 0)
        case ops.Join():
            launch(
                "splice_heads",
                op.heads,
                launcher[op.x],
                op.x.width // op.heads,
                0,
                launcher[op.y],
                op.y.width // op.heads,
            )
        case ops.Angles():
            frequencies = launcher.memory.constants[op.frequencies]
            launch("make_angles", batch, frequencies, vector(op.divisors), float(op.magnitude), op.step)
        case ops.Rope():
            rotation = launcher[op.angles], op.angles.width, int(op.halves)
            launch("rope", launcher[op.x], op.head_dim, *rotation, op.first)
        case ops.ReadStreams():
            weights = launcher.optional(op.weights), op.weights.width if op.weights else 0
            launch("read_streams", launcher[op.x], op.x.width // width, *weights, launcher.optional(op.gates))
        case ops.WriteStreams():
            launcher.for_each_cell(
                *("write_streams", launcher.rows, op.y.width, launcher[op.out], op.y.width, launcher[op.x]),
                *(width // op.y.width, launcher[op.weights], op.weights.width, launcher[op.y]),
            )
        case ops.Compress():
            inputs = launcher[op.x], launcher.optional(op.logits), vector(op.bias)
            launch(kernel_names.compress_kernel(op), *inputs, op.ratio, *_state(launcher, op.state))
        case ops.Convolve():
            kernel = kernel_names.convolve_kernel(op.taps.shape[1], op.dilation)
            launch(kernel, launcher[op.x], vector(op.taps), *_state(launcher, op.state))
        case _:
            raise NotImplementedError(f"no CUDA kernel computes {type(op).__name__}")


def _norm(launcher: Launcher, op: ops.Norm) -> None:
    threads = min(round_up(op.span, WARP), MOST_THREADS)
    launcher.launch(
        "normalize",
        (launcher.rows * op.x.width // op.span, ceil_div(op.span, threads), 1),
        (threads, 1, 1),
        *launcher.activations(op.out, rounds_its_output(op)),
        *(launcher[op.x], op.span, launcher.memory.vector(op.weight)),
        *(op.weight.shape[0] // op.span if op.weight else 1, float(op.epsilon)),
    )


def _reduce_rows(launcher: Launcher, op: ops.LayerNorm | ops.RootDot | ops.StreamWeights) -> None:
    x, width, vector = launcher[op.x], op.out.width, launcher.memory.vector

    def launch(kernel: str, blocks_per_row: int, threads: int, *arguments: Argument) -> None:
        grid = launcher.rows * blocks_per_row, 1, 1
        launcher.launch(kernel, grid, (round_up(threads, WARP), 1, 1), launcher[op.out], *arguments)

    match op:
        case ops.LayerNorm():
            launch("layer_norm", 1, WARP, width, x, vector(op.weight), vector(op.bias), float(op.epsilon))
        case ops.RootDot():
            span = op.x.width // width
            launch("root_dot", width, min(span, THREADS), span, x, launcher[op.y])
        case ops.StreamWeights():
            launch(
                *("stream_weights", 1, min(ceil_div(op.x.width, 8), MOST_THREADS), width, x, op.x.width),
                *(launcher[op.logits], vector(op.scales), vector(op.bias), op.count, op.rounds),
                *(float(op.epsilon), float(op.norm_epsilon)),
            )


def _rotate(launcher: Launcher, op: ops.Rotate) -> None:
    count, block_values = launcher.rows * op.x.width, max(op.span, THREADS)
    launcher.launch(
        *("hadamard", (ceil_div(count, block_values), 1, 1), (THREADS, 1, 1), *launcher.activations(op.out)),
        *(launcher[op.x], np.int64(count), block_values, op.span, int(op.by_fours)),
        shared=4 * block_values,
    )


def _route(launcher: Launcher, op: ops.Route) -> None:
    count, rule = op.logits.width, op.rule or ops.SoftmaxRouting()
    vectors = (rule.bias, None) if isinstance(rule, ops.SigmoidRouting) else (None, rule.expert_scales)
    launcher.launch(
        "route",
        (launcher.rows, 1, 1),
        (min(round_up(count, WARP), 2 * THREADS), 1, 1),
        *(
            launcher[op.out],
            op.used,
            launcher[op.logits],
            count,
            launcher.frame.batch,
            launcher.optional(op.chosen),
            _SCORINGS.index(type(rule)),
        ),
        *(
            *map(launcher.memory.vector, vectors),
            rule.groups,
            rule.groups_used,
            int(rule.normalize),
            float(rule.scale),
        ),
        launcher.tables.counters(launcher.number, op.out),
        shared=4 * (count + rule.groups + 2 * op.used),
    )


def _mask_route(launcher: Launcher, op: ops.MaskRoute) -> None:
    layer = launcher.tables.layers[op.layer]
    launcher.for_each_cell(
        *("mask_route", launcher.rows, layer.used, launcher[op.out], launcher[op.route], layer.used),
        *(launcher.tables.table(launcher.number, op.layer), layer.count),
    )


def _delta_rule(launcher: Launcher, op: ops.DeltaRule) -> None:
    heads = op.strengths.width
    dim = op.out.width // heads
    launcher.launch(
        kernel_names.delta_rule_kernel(op),
        (launcher.rows, heads, ceil_div(dim, _DELTA_WARPS * _DELTA_COLUMNS)),
        (WARP, _DELTA_WARPS, 1),
        *(
            launcher[op.out],
            dim,
            op.keys.width // dim,
            launcher[op.queries],
            launcher[op.keys],
            launcher[op.values],
        ),
        *(
            launcher[op.decays],
            launcher[op.strengths],
            launcher.memory.vector(op.decay_scales),
            launcher.memory.vector(op.decay_bias),
        ),
        *(float(op.lowest_log_decay or 0), float(op.epsilon), *_state(launcher, op.state)),
    )
    if launcher.capacity.rollback_rows:
        inputs = op.keys, op.values, op.decays, op.strengths
        arguments: Iterable[Argument] = (
            argument for value in inputs for argument in (launcher[value], value.width)
        )
        columns = sum(value.width for value in inputs)
        launcher.for_each_cell("log_rows", launcher.rows, columns, *arguments, *_state(launcher, op.state))


def _state(launcher: Launcher, state: ops.RecurrentState) -> tuple[Buffer, int, int, Buffer | None]:
    """Returns the last arguments of each kernel with recurrent state."""
    (blocks,), rows = launcher.memory.pools[state], launcher.capacity.rollback_rows
    return blocks, state.block_floats(rows), rows, launcher.frame.batch
