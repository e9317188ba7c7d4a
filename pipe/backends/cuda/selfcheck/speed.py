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

from pipe.backends.backend import Rows
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.autotune import SECOND_TRY_SECONDS
from pipe.backends.cuda.device.driver import Buffer, Driver
from pipe.backends.cuda.device.measure import Probe, probing
from pipe.backends.cuda.executor import Executor
from pipe.backends.cuda.jit.kernel_names import named
from pipe.backends.cuda.jit.sources import Variant
from pipe.backends.cuda.selfcheck import cublas_choice
from pipe.backends.cuda.selfcheck.cases import ROUNDED_ACTIVATIONS, Builder, attention_name, row_width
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


class _Runner:
    """A runner repeats the last chunk of one sequence in one variant."""

    def __init__(self, probe: Probe, executor: Executor, program: Program) -> None:
        self._probe, self._executor, self._body, self._rows = probe, executor, program.body, 0

    def advance(self, start: int, inputs: Sequence[Rows]) -> None:
        driver, stream, self._rows = self._probe.driver, self._probe.stream, len(inputs[0])
        table = {FULL: list(range(blocks_for(start + self._rows)))}
        self._executor.begin(stream, 0, [Chunk([0] * self._rows, start, table)])
        for value, rows in zip(self._body.inputs, inputs, strict=True):
            driver.upload(stream, self._executor.place(0, value), rows)
        self._executor.run(stream, 0, 0)
        driver.await_stream(stream)

    def output(self) -> Rows:
        value, probe = self._body.outputs[0], self._probe
        result = np.empty((self._rows, value.width), np.float32)
        probe.driver.download(probe.stream, result, self._executor.place(0, value))
        probe.driver.await_stream(probe.stream)
        return result

    def seconds(self) -> float:
        run = partial(self._executor.run, self._probe.stream, 0, 0)
        return self._probe.seconds(lambda: [run() for _ in range(_RUNS)], 1) / _RUNS


def beside_plain(
    driver: Driver, work: Iterable[tuple[ops.Op, Capacity]], variant: Variant
) -> Iterator[Timing]:
    """Times each kernel on tensor cores that the ops use. Raises MemoryError if VRAM is too short."""
    timed: dict[str, tuple[_Record, Capacity, int]] = {}
    for op, capacity in work:
        if isinstance(op, ops.Attention):
            rows = max(min(_MOST_QUERY_VALUES // op.queries.width, 2 * ROWS), 2 * sizes.DECODE_ROWS)
            timed[attention_name(op, capacity)] = partial(_attention, op), capacity, rows
        elif sizes.on_tensor_cores(op, ROWS):
            matmul, use = (_experts, "experts") if isinstance(op, ops.Experts) else (_linear, "dense")
            for kind in (matrix.type for group in sizes.multiplied(op) for matrix in group):
                timed[f"{named('matmul', kind)}, {use}"] = partial(matmul, kind), capacity, ROWS
    variants = variant, variant._replace(tensor_cores=False)
    with progress("Timing the kernels", len(timed)) as advance:
        for name, (record, capacity, rows) in timed.items():
            with _runners(driver, record, capacity, rows, variants) as (feed, runners):
                feed(rows)
                got, expected = (runner.output() for runner in runners)
                error = float(np.abs(got - expected).max() / np.abs(expected).max())
                own, plain = _best_seconds(runners)
                if own > MOST_SLOWDOWN * plain:
                    time.sleep(SECOND_TRY_SECONDS)
                    own, plain = map(min, (own, plain), _best_seconds(runners))
                yield Timing(name, own, plain, error)
            advance(1)


def beside_cublas(driver: Driver, program: Program, variant: Variant) -> cublas_choice.Timings:
    """Times each kind of dense step of a program with the grouped matmul, and with cuBLAS."""
    timings: cublas_choice.Timings = {}
    variants = variant, variant._replace(cublas_rows=min(cublas_choice.ROWS))
    steps, most = dict(cublas_choice.dense_steps(program)), max(cublas_choice.ROWS)
    with progress("Timing cuBLAS", len(steps)) as advance:
        for name, step in steps.items():
            with _runners(driver, partial(_dense, step), Capacity(1, 1, 1), most, variants) as (
                feed,
                runners,
            ):
                timings[name] = []
                for rows in cublas_choice.ROWS:
                    feed(rows)
                    timings[name].append(_best_seconds(runners))
            advance(1)
    return timings


def _best_seconds(runners: Sequence[_Runner]) -> list[float]:
    # In turns, so that a change of clocks or another program affects all.
    rounds = [[runner.seconds() for runner in runners] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


@contextmanager
def _runners(
    driver: Driver, record: _Record, capacity: Capacity, most_rows: int, variants: Sequence[Variant]
) -> Iterator[tuple[Callable[[int], None], list[_Runner]]]:
    """Yields a function that gives all runners the same random chunks of so many rows, and the runners."""
    build = Builder(Path())  # the weights go straight to the GPU
    program = build.finish(record(build))
    kinds = capacity.key_type, capacity.value_type
    capacity = Capacity(most_rows, 1, blocks_for(DEPTH + most_rows), key_type=kinds[0], value_type=kinds[1])
    random = np.random.default_rng(0)

    def upload(tensor: Tensor) -> Buffer:
        buffer = probe.allocate(sizes.weight_bytes(tensor))
        blocks = build.blocks(tensor.type, _DISTINCT_BLOCKS, tensor.shape[-1] ** -0.5)
        driver.upload(probe.stream, buffer, np.resize(blocks, tensor.nbytes))
        driver.await_stream(probe.stream)
        return buffer

    def feed(rows: int) -> None:
        for start in range(0, DEPTH if program.caches else 1, rows):
            inputs = [random.standard_normal((rows, x.width), np.float32) for x in program.body.inputs]
            for runner in runners:
                runner.advance(start, inputs)

    with probing(driver) as probe, ExitStack() as held:
        weights = {tensor: upload(tensor) for tensor in program.tensors}
        executors = (
            held.enter_context(closing(Executor(driver, program, capacity, weights, each)))
            for each in variants
        )
        runners = [_Runner(probe, executor, program) for executor in executors]
        yield feed, runners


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
