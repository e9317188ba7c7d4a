"""These are dense matmuls through cuBLAS, for GPUs where that is faster: weights are expanded to float16."""

from collections.abc import Iterable, Iterator, Sequence

from pipe.backends.cuda.device.driver import Buffer
from pipe.backends.cuda.fusion import RUN
from pipe.backends.cuda.jit.kernel_names import named
from pipe.backends.cuda.launches.launcher import THREADS, Launcher, Result
from pipe.backends.cuda.launches.shapes import expanded_rows, multiplied
from pipe.backends.cuda.sizes import cublas_temporaries
from pipe.formats.checkpoint import Tensor
from pipe.program import ops
from pipe.units import ceil_div

_Room = dict[str, Buffer]


def linear(launcher: Launcher, op: ops.Linear, result: Result) -> None:
    _project(launcher, _room(launcher, op), launcher[op.x], op.projection, result)


def feed_forward(launcher: Launcher, op: ops.FeedForward, result: Result) -> None:
    room, mlp = _room(launcher, op), op.mlp
    vectors = *launcher.memory.scale_and_bias(mlp.gate), *launcher.memory.scale_and_bias(mlp.up)
    for first, columns in _multiply(launcher, room, launcher[op.x], (mlp.gate.weight, mlp.up.weight)):
        launcher.for_each_cell(
            *("finish_gate", launcher.rows, columns, room["hidden"], mlp.hidden_width, first, columns),
            *(room["products"], room["scales"], *vectors, int(mlp.activation), float(mlp.limit)),
        )
    _project(launcher, room, room["hidden"], mlp.down, result)


def warm_up(launcher: Launcher, expanding: Iterable[ops.Op]) -> None:
    """Multiplies whatever the workspace holds, once in each shape that these ops have."""
    owners: dict[tuple[int, int], ops.Op] = {}
    for op in expanding:
        for matrices in multiplied(op):
            (rows, width), tile = matrices[0].shape, expanded_rows(*matrices)
            owners |= {(len(matrices) * columns, width): op for columns in (tile, rows % tile or tile)}
    for shape, op in owners.items():
        room = _room(launcher, op)
        for rows in {launcher.variant.cublas_rows, launcher.rows}:
            launcher.driver.matmul(
                launcher.stream, room["products"], room["halves"], room["tile"], (rows, *shape)
            )


def _room(launcher: Launcher, op: ops.Op) -> _Room:
    return launcher.divide_workspace(cublas_temporaries(op, launcher.rows))


def _project(launcher: Launcher, room: _Room, x: Buffer, projection: ops.Projection, result: Result) -> None:
    vectors = launcher.memory.scale_and_bias(projection)
    for first, columns in _multiply(launcher, room, x, (projection.weight,)):
        launcher.for_each_cell(
            *("finish", launcher.rows, columns, result.out, projection.weight.shape[0], first, columns),
            *(room["products"], room["scales"], *vectors, result.addend, result.factor),
        )


def _multiply(
    launcher: Launcher, room: _Room, x: Buffer, matrices: Sequence[Tensor]
) -> Iterator[tuple[int, int]]:
    """Fills `products` with one tile's columns at a time, and yields their first and their number."""
    (rows, width), tile = matrices[0].shape, expanded_rows(*matrices, values=launcher.tile_values)
    block = THREADS, 1, 1
    launcher.launch(
        "narrow", (launcher.rows, 1, 1), block, room["halves"], room["scales"], x, width, width, None, 0
    )
    for first in range(0, rows, tile):
        columns = min(tile, rows - first)
        count = columns * width
        for part, matrix in enumerate(matrices):
            launcher.launch(
                *(named("expand", matrix.type), (ceil_div(count, 2 * RUN * THREADS), 1, 1), block),
                *(room["tile"].part(2 * part * count), first, width, count, launcher.memory.weights[matrix]),
            )
        shape = launcher.rows, len(matrices) * columns, width
        launcher.driver.matmul(launcher.stream, room["products"], room["halves"], room["tile"], shape)
        yield first, columns
