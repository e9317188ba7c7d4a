"""This times the kernels on tensor cores beside the plain ones and beside cuBLAS, at the sizes of a prompt.

Weights are random. Outputs are compared too, since only a real GPU can afford a check at these sizes.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.autotune import SECOND_TRY_SECONDS
from pipe.backends.cuda.device.driver import Buffer, Driver
from pipe.backends.cuda.device.measure import Probe, probing
from pipe.backends.cuda.executor import Executor
from pipe.backends.cuda.jit.kernel_names import named
from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.launches import shapes
from pipe.backends.cuda.selfcheck import cublas_choice
from pipe.backends.cuda.selfcheck.cases import ROUNDED_ACTIVATIONS, Builder, attention_name, row_width
from pipe.backends.cuda.selfcheck.compare import ProgramRunner, relative_error
from pipe.formats.checkpoint import Tensor
from pipe.formats.quants import QuantType
from pipe.program import ops
from pipe.program.batch import FULL, Capacity, Chunk, blocks_for
from pipe.program.program import Program
from pipe.progress import progress

# Sound kernels should take a fraction of the plain ones' time, so noise cannot bridge this.
MOST_SLOWDOWN = 1.1
ROWS, WIDTH, DEPTH = 512, 4096, 2048  # so large that launches count for little
_EXPERTS, _USED = 16, 2
_MOST_QUERY_VALUES = 1 << 22  # in a chunk
_ROUNDS, _RUNS = 4, 4  # the runs of one timing are queued together
_DISTINCT_BLOCKS = 4099  # of a matrix. The number is prime, so that rows differ

_Record = Callable[[Builder], list[ops.Value]]


class Timing(NamedTuple):
    """A timing compares a kernel on tensor cores with the plain one."""

    name: str
    seconds: float
    plain_seconds: float
    error: float  # as a share of the largest output

    @property
    def passed(self) -> bool:
        return self.error <= ROUNDED_ACTIVATIONS and self.seconds <= MOST_SLOWDOWN * self.plain_seconds

    def __str__(self) -> str:
        times = f"takes {1e3 * self.seconds:.3g} ms, and the plain kernel {1e3 * self.plain_seconds:.3g} ms"
        return times if self.error <= ROUNDED_ACTIVATIONS else f"is off by {self.error:.2g}"


class _VariantTimer:
    """This runs one program with random weights in several variants, on the same random chunks."""

    def __init__(self, probe: Probe, program: Program, executors: Iterable[Executor]) -> None:
        self._probe, self._program, self._random = probe, program, np.random.default_rng(0)
        self.runners = [ProgramRunner(probe.driver, probe.stream, each, program.body) for each in executors]

    def advance(self, rows: int) -> None:
        """Runs chunks of so many rows, up to DEPTH if there is a KV cache. The last is the one to time."""
        for start in range(0, DEPTH if self._program.caches else 1, rows):
            chunk = Chunk([0] * rows, start, {FULL: list(range(blocks_for(start + rows)))})
            inputs = [
                self._random.standard_normal((rows, x.width), np.float32) for x in self._program.body.inputs
            ]
            for runner in self.runners:
                runner.feed([chunk], inputs)
                runner.run()
                self._probe.driver.await_stream(self._probe.stream)

    def best_seconds(self) -> list[float]:
        # In turns, so that a change of clocks or another program affects all.
        rounds = [list(map(self._seconds, self.runners)) for _ in range(_ROUNDS)]
        return [min(times) for times in zip(*rounds, strict=True)]

    def _seconds(self, runner: ProgramRunner) -> float:
        def enqueue() -> None:
            for _ in range(_RUNS):
                runner.run()

        return self._probe.seconds(enqueue, 1) / _RUNS


def beside_plain(
    driver: Driver, work: Iterable[tuple[ops.Op, Capacity]], variant: Variant
) -> Iterator[Timing]:
    """Times each kernel on tensor cores that the ops use. Raises MemoryError if VRAM is too short."""
    timed: dict[str, tuple[_Record, Capacity, int]] = {}
    for op, capacity in work:
        if isinstance(op, ops.Attention):
            rows = max(min(_MOST_QUERY_VALUES // op.queries.width, 2 * ROWS), 2 * shapes.DECODE_ROWS)
            timed[attention_name(op, capacity)] = partial(_attention, op), capacity, rows
        elif shapes.on_tensor_cores(op, ROWS):
            matmul, use = (_experts, "experts") if isinstance(op, ops.Experts) else (_linear, "dense")
            for kind in (matrix.type for group in shapes.multiplied(op) for matrix in group):
                timed[f"{named('matmul', kind)}, {use}"] = partial(matmul, kind), capacity, ROWS
    variants = variant, variant._replace(tensor_cores=False)
    with progress("Timing the kernels", len(timed)) as advance:
        for name, (record, capacity, rows) in timed.items():
            with _timing(driver, record, capacity, rows, variants) as timer:
                timer.advance(rows)
                error = relative_error(*(runner.outputs()[0] for runner in timer.runners))
                own, plain = timer.best_seconds()
                if own > MOST_SLOWDOWN * plain:
                    time.sleep(SECOND_TRY_SECONDS)
                    own, plain = map(min, (own, plain), timer.best_seconds())
                yield Timing(name, own, plain, error)
            advance(1)


def beside_cublas(driver: Driver, program: Program, variant: Variant) -> cublas_choice.Timings:
    """Times each kind of dense step of a program with the grouped matmul, and with cuBLAS."""
    timings: cublas_choice.Timings = {}
    variants = variant, variant._replace(cublas_rows=min(cublas_choice.ROWS))
    steps, most = dict(cublas_choice.dense_steps(program)), max(cublas_choice.ROWS)
    with progress("Timing cuBLAS", len(steps)) as advance:
        for name, step in steps.items():
            with _timing(driver, partial(_dense, step), Capacity(1, 1, 1), most, variants) as timer:
                timings[name] = []
                for rows in cublas_choice.ROWS:
                    timer.advance(rows)
                    timings[name].append(timer.best_seconds())
            advance(1)
    return timings


@contextmanager
def _timing(
    driver: Driver, record: _Record, capacity: Capacity, most_rows: int, variants: Sequence[Variant]
) -> Iterator[_VariantTimer]:
    build = Builder(Path())  # the weights go straight to the GPU
    program = build.finish(record(build))
    capacity = Capacity(
        most_rows,
        1,
        blocks_for(DEPTH + most_rows),
        key_type=capacity.key_type,
        value_type=capacity.value_type,
    )

    def upload(tensor: Tensor) -> Buffer:
        buffer = probe.allocate(sizes.weight_bytes(tensor))
        blocks = build.blocks(tensor.type, _DISTINCT_BLOCKS, tensor.shape[-1] ** -0.5)
        driver.upload(probe.stream, buffer, np.resize(blocks, tensor.nbytes))
        driver.await_stream(probe.stream)
        return buffer

    with probing(driver) as probe, ExitStack() as held:
        weights = {tensor: upload(tensor) for tensor in program.tensors}
        executors = (
            held.enter_context(closing(Executor(driver, program, capacity, weights, each)))
            for each in variants
        )
        yield _VariantTimer(probe, program, executors)


def _matrix(name: str, kind: QuantType, *shape: int) -> ops.Projection:
    return ops.Projection(Tensor(name, shape, kind, Path(), 0))


def _linear(kind: QuantType, build: Builder) -> list[ops.Value]:
    width = row_width(WIDTH, kind)
    return [build.op(ops.Linear, WIDTH, build.input(width), _matrix("dense", kind, WIDTH, width))]


def _experts(kind: QuantType, build: Builder) -> list[ops.Value]:
    width = row_width(WIDTH // 2, kind)
    gate, up, down = (_matrix(name, kind, _EXPERTS, width, width) for name in ("gate", "up", "down"))
    route = build.op(ops.Route, 2 * _USED, build.input(_EXPERTS), None)
    return [build.op(ops.Experts, width, build.input(width), route, ops.Mlp(gate, up, down), 0)]


def _attention(op: ops.Attention, build: Builder) -> list[ops.Value]:
    cache = replace(op.cache, window=None)
    inputs = map(build.like, (op.queries, op.keys, op.values))
    return [build.op(ops.Attention, op.out.width, *inputs, cache, 3 * cache.head_dim**-0.5, None)]


def _dense(step: Sequence[ops.Linear | ops.FeedForward], build: Builder) -> list[ops.Value]:
    def unbiased(weight: Tensor) -> ops.Projection:
        return _matrix(weight.name, weight.type, *weight.shape)

    def like(mlp: ops.Mlp) -> ops.Mlp:
        gate, up, down = map(unbiased, mlp.weights)
        return ops.Mlp(gate, up, down)

    x = build.input(step[0].x.width)
    return [
        build.op(ops.Linear, op.out.width, x, unbiased(op.projection.weight))
        if isinstance(op, ops.Linear)
        else build.op(ops.FeedForward, op.out.width, x, like(op.mlp))
        for op in step
    ]
