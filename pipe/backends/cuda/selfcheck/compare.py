"""This runs each case through the kernels and through the torch back end, and compares the outputs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import torch

from pipe.backends.backend import Rows, forward
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.driver import Buffer, Driver, DriverError, Stream
from pipe.backends.cuda.device.measure import cublas_obstacle
from pipe.backends.cuda.executor import Executor
from pipe.backends.cuda.jit.kernel_names import EVERY_TYPE, sources
from pipe.backends.cuda.jit.parallel import compile_all
from pipe.backends.cuda.jit.variants import STANDARD, Variant
from pipe.backends.cuda.launches import shapes
from pipe.backends.cuda.launches.shapes import TILE_VALUES
from pipe.backends.cuda.selfcheck.cases import Builder, CheckCase, cases_for
from pipe.backends.cuda.selfcheck.mailbox import mailbox_error
from pipe.backends.torch.backend import TorchBackend
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.reads import read_into
from pipe.formats.quants import quant_type
from pipe.program import ops
from pipe.program.batch import FULL, RECURRENT, WINDOWED, Capacity, Chunk, Window
from pipe.program.program import Program, Segment
from pipe.progress import progress
from pipe.settings import KV_TYPES
from pipe.units import round_up

_CAPACITY = Capacity(
    micro_batch_tokens=1, head_rows=1, kv_blocks=5, sequences=2, window_blocks=5, rollback_rows=4
)
_TABLES = ({FULL: [3, 0, 4], WINDOWED: [1, 4, 2], RECURRENT: [1]}, {FULL: [2], WINDOWED: [0], RECURRENT: [0]})
_ROLLBACKS = ((0, 3, 3), (2, 2, 2), (3, 1, 0))  # each chunk's start, tokens and tentative rows
_MAILBOX = "SendToPool and ReceiveFromPool"
_FAR_POSITION = 20_000
# The sequence goes over its first blocks again, so it has more blocks than splits, and more splits than the
# warps that merge them.
_DEEP_TOKENS, _DEEP_TABLE = 288, [4, 8, 1, 6, 0, 9, 3, 7, 2, 4, 8, 1, 5]
_DEEP_CHUNKS = ((0, _DEEP_TOKENS), (384, 1), (385, 3))  # the position and the tokens of each


class Finding(NamedTuple):
    """A finding is the outcome of one case."""

    name: str
    error: float  # the largest, as a share of the largest output; NaN if an output is
    passed: bool


class _Recorded(NamedTuple):
    case: CheckCase
    program: Program
    capacity: Capacity
    variant: Variant
    tile_values: int


def disagreements(
    driver: Driver,
    program: Program,
    capacity: Capacity,
    variant: Variant,
    device: str = "cpu",
    streamed: Sequence[ops.Experts] = (),
) -> list[str]:
    """Checks each kernel that the program would use. `device` is where torch computes.

    In a variant with cuBLAS, it checks only what that adds.
    """
    work = [(op, capacity, variant) for op in sizes.all_ops(program, streamed)]
    findings = _verify(driver, work, device)
    return [f"{name} (off by {error:.2g})" for name, error, passed in findings if not passed]


def verify_all(driver: Driver, variant: Variant, device: str = "cpu", only: str = "") -> Iterator[Finding]:
    """Checks every op and every type without a model, or `only` the case of that name.

    That includes what a stage may choose in place of the kernels on tensor cores.
    """
    work = [(op, capacity, variant) for op, capacity in every_op()]
    if variant.tensor_cores:
        plain, with_cublas = variant._replace(tensor_cores=False), always_cublas(variant)
        work += [(op, capacity, plain) for op, capacity in every_op() if isinstance(op, ops.Attention)]
        if not cublas_obstacle(driver):
            work += [(op, capacity, with_cublas) for op, capacity in every_op()]
    return _verify(driver, work, device, only)


def always_cublas(variant: Variant) -> Variant:
    return variant._replace(cublas_rows=shapes.DECODE_ROWS + 1)


def relative_error(got: Rows, expected: Rows) -> float:
    """Returns the largest error, as a share of the largest output."""
    return float(np.abs(got - expected).max() / np.abs(expected).max())


class ProgramRunner:
    """A runner gives micro-batches to an executor whose program is one subgraph."""

    def __init__(self, driver: Driver, stream: Stream, executor: Executor, body: Segment) -> None:
        self._driver, self._stream, self._executor, self._body = driver, stream, executor, body

    def feed(self, chunks: Sequence[Chunk], inputs: Sequence[Rows]) -> None:
        self._executor.begin(self._stream, 0, chunks)
        for value, rows in zip(self._body.inputs, inputs, strict=True):
            self._driver.upload(self._stream, self._executor.place(0, value), rows)

    def run(self) -> None:
        self._executor.run(self._stream, 0, 0)

    def outputs(self) -> list[Rows]:
        """Waits for them."""
        results = []
        for value in self._body.outputs:
            place = self._executor.place(0, value)
            results.append(np.empty(place.size // 4, np.float32).reshape(-1, value.width))
            self._driver.download(self._stream, results[-1], place)
        self._driver.await_stream(self._stream)
        return results


class Comparison:
    """This runs a program of one subgraph on the executor and on the torch back end."""

    def __init__(
        self,
        driver: Driver,
        program: Program,
        capacity: Capacity,
        variant: Variant = STANDARD,
        device: str = "cpu",
        tile_values: int = TILE_VALUES,
    ) -> None:
        self._driver, self._body, self.stream = driver, program.body, driver.new_stream()
        self.oracle = TorchBackend(program, capacity, device, torch.get_num_threads())
        self.weights = {tensor: self._upload(tensor) for tensor in sizes.device_tensors(program)}
        driver.await_stream(self.stream)
        self.executor = Executor(driver, program, capacity, self.weights, variant, tile_values=tile_values)

    def on_gpu(self, chunks: Sequence[Chunk], inputs: Sequence[Rows]) -> list[Rows]:
        runner = ProgramRunner(self._driver, self.stream, self.executor, self._body)
        runner.feed(chunks, inputs)
        runner.run()
        return runner.outputs()

    def both(self, chunks: Sequence[Chunk], inputs: Sequence[Rows]) -> tuple[Rows, Rows]:
        """Returns the GPU's outputs side by side, and torch's."""
        return np.hstack(self.on_gpu(chunks, inputs)), np.hstack(forward(self.oracle, chunks, inputs))

    def close(self) -> None:
        self.executor.close()
        for buffer in self.weights.values():
            self._driver.free(buffer)

    def _upload(self, tensor: Tensor) -> Buffer:
        buffer = self._driver.allocate(sizes.weight_bytes(tensor))
        read_into(tensor, data := np.empty(tensor.nbytes, np.uint8))
        self._driver.upload(self.stream, buffer, data)
        return buffer


def _verify(
    driver: Driver, work: Iterable[tuple[ops.Op, Capacity, Variant]], device: str, only: str = ""
) -> Iterator[Finding]:
    work = list(work)
    distinct = {
        case.name: (case, capacity, variant)
        for op, capacity, variant in work
        for case in cases_for(op, capacity, variant)
        if only in ("", case.name)
    }
    with TemporaryFile() as file:  # it has no name, so not even a kill leaves it behind
        recorded = [_record(Path(f"/proc/self/fd/{file.fileno()}"), *each) for each in distinct.values()]
        needed = (sources(each.program.body.ops, each.capacity, each.variant) for each in recorded)
        compile_all(driver, chain.from_iterable(needed))
        with progress("Checking the kernels", len(recorded)) as advance:
            for each in recorded:
                try:
                    error = _error(driver, each, device)
                except DriverError as failure:
                    raise DriverError(f"{each.case.name}: {failure}") from failure
                advance(1)
                yield Finding(each.case.name, error, error <= each.case.tolerance)
    senders = [
        variant for op, _, variant in work if isinstance(op, ops.SendToPool) and not variant.cublas_rows
    ]
    if only in ("", _MAILBOX) and senders:
        error = mailbox_error(driver, senders[0])
        yield Finding(_MAILBOX, error, error == 0)


def _record(path: Path, case: CheckCase, capacity: Capacity, variant: Variant) -> _Recorded:
    build = Builder(path)
    program = build.finish(case.record(build))
    capacity = replace(
        _CAPACITY,
        key_type=capacity.key_type,
        value_type=capacity.value_type,
        rollback_rows=capacity.rollback_rows and _CAPACITY.rollback_rows,
    )
    return _Recorded(case, program, capacity, variant, build.tile_values)


def _error(driver: Driver, recorded: _Recorded, device: str) -> float:
    case, program, capacity, variant, tile_values = recorded
    random, results = np.random.default_rng(0), []
    if case.deep:
        capacity = replace(capacity, micro_batch_tokens=_DEEP_TOKENS, kv_blocks=max(_DEEP_TABLE) + 1)
        batches = [[Chunk([0] * count, start, {FULL: _DEEP_TABLE})] for start, count in _DEEP_CHUNKS]
    else:
        capacity = replace(capacity, micro_batch_tokens=round_up(max(map(sum, case.batches)), 16))
        batches = list(_short_batches(case, 0 if program.state_groups else _FAR_POSITION))
        if program.states and capacity.rollback_rows:
            end = sum(counts[0] for counts in case.batches)
            batches += [
                [Chunk([0] * count, end + start, _TABLES[0], (), tentative)]
                for start, count, tentative in _ROLLBACKS
            ]
    with closing(Comparison(driver, program, capacity, variant, device, tile_values)) as comparison:
        for chunks in batches:
            rows = sum(len(chunk.tokens) for chunk in chunks)
            inputs = [random.standard_normal((rows, x.width), np.float32) for x in program.body.inputs]
            results.append(comparison.both(chunks, inputs))
    got, expected = (np.vstack(side) for side in zip(*results, strict=True))
    return relative_error(got, expected)


def _short_batches(case: CheckCase, second_start: int) -> Iterator[list[Chunk]]:
    starts = [0, second_start]
    for counts in case.batches:
        sequences = zip(counts, starts, _TABLES, strict=True)
        yield [Chunk([0] * count, start, tables) for count, start, tables in sequences if count]
        starts = [start + count for start, count in zip(starts, counts, strict=True)]


def every_op() -> Iterator[tuple[ops.Op, Capacity]]:
    """Yields every kind of op. Cases need only types and shapes, so the tensors lie in no file."""

    def x(width: int) -> ops.Value:
        return ops.Value(0, width)

    def tensor(kind: str, *shape: int) -> Tensor:
        return Tensor("", shape, quant_type(kind), Path(), 0)

    def attention(heads: int, cache: ops.KvCache, sinks: Tensor | None = None) -> ops.Attention:
        keys = x(cache.heads * cache.head_dim)
        values = None if cache.latent_dim else keys
        out, queries = x(heads * cache.value_dim), x(heads * cache.head_dim)
        return ops.Attention(out, queries, keys, values, cache, 1.0, sinks)

    def sparse(cache: ops.SparseCache, second: ops.SparseCache | None = None) -> ops.SparseAttention:
        dense, sinks = attention(6, cache), tensor("F32", 6) if second else None
        inputs, rows = (dense.queries, dense.keys, dense.values), dense.keys if second else None
        return ops.SparseAttention(dense.out, *inputs, cache, 1.0, 4, x(8), sinks, rows, second)

    row, vector, state = x(256), tensor("F16", 256), ops.RecurrentState
    grouped = ops.SigmoidRouting(tensor("F32", 32), 4, 2, True, 2.5)
    per_head, delta = tensor("F32", 2), state("delta", 256 * 128, 3 * 256 + 2)
    found: list[ops.Op] = [
        ops.Scale(row, row, 0.5, tensor("F32", 1)),
        ops.Add(row, row, row, 0.5),
        ops.Norm(row, row, vector, 1e-5, 256),
        ops.SoftCap(row, row, 1.5),
        *(ops.Rotate(row, row, 64, by_fours) for by_fours in (False, True)),
        ops.PositionScale(row, row, 0.1, 8192, 1),
        *(ops.HeadLinear(row, row, tensor(kind, 2, 128, 128)) for kind in ("F16", "Q8_0")),
        ops.Columns(x(64), row, 2, 7),
        ops.Join(x(320), row, x(64), 2),
        *(ops.Gate(row, row, x(2), activation, 1.5) for activation in ops.Activation),
        ops.Angles(x(4), (1.0, 0.01), None, 1.0),
        *(ops.Rope(row, row, x(64), 128, halves) for halves in (False, True)),
        ops.Route(x(8), x(128), None),
        ops.Route(x(8), x(32), grouped),
        ops.MaskRoute(x(8), x(8), 0),
        ops.SendToPool(x(0), row, x(8), 0),
        ops.Route(x(8), x(32), ops.SoftmaxRouting(tensor("F32", 32), 4, 2, False, 2.5)),
        ops.Convolve(row, row, tensor("F32", 256, 4), state("convolution", 3 * 256, 256)),
        ops.DeltaRule(row, row, row, row, row, x(2), per_head, vector, -5, 1e-6, delta),
        ops.DeltaRule(
            row,
            x(128),
            x(128),
            row,
            x(2),
            x(2),
            per_head,
            per_head,
            None,
            1e-6,
            replace(delta, floats_per_row=128 + 256 + 4),
        ),
        attention(3, ops.KvCache(0, 1, 64, window=Window(1, chunked=False)), tensor("F32", 3)),
        attention(2, ops.KvCache(0, 1, 256)),
        attention(4, ops.KvCache(0, 1, 576, 512)),
        ops.Norm(row, row, vector, 1e-5, 64),
        ops.LayerNorm(row, row, vector, vector, 1e-6),
        ops.RootDot(x(4), row, row),
        ops.StreamWeights(x(24), row, x(24), tensor("F32", 3), tensor("F32", 24), 4, 20, 1e-6, 1e-5),
        *(ops.ReadStreams(x(64), row, *by) for by in ((x(24), None), (None, row))),
        *(ops.WriteStreams(row, row, x(64), weights) for weights in (x(24), x(4))),
        ops.Rope(row, row, x(64), 128, first=64),
        ops.Route(x(8), x(32), ops.RootSoftplusRouting(normalize=True), x(4)),
        ops.Convolve(row, row, tensor("F32", 256, 4), state("dilated", 9 * 256, 256), dilation=3),
        ops.Compress(x(128), row, row, tensor("F32", 4, 256), 4, state("compressor", 3 * 256, 3 * 256)),
        ops.Indexer(x(8), x(6 * 64), x(64), x(6), ops.SparseCache(0, 1, 64, 64, ratio=4)),
        sparse(ops.SparseCache(0, 2, 64)),
        sparse(ops.SparseCache(0, 1, 512, 512, Window(8, False)), ops.SparseCache(0, 1, 512, 512, ratio=4)),
    ]
    matrices = {kind: ops.Projection(tensor(kind, 256, 256)) for kind in EVERY_TYPE}
    found.append(ops.FeedForward(row, row, ops.Mlp(matrices["Q4_K"], matrices["F16"], matrices["F16"])))
    for matrix in matrices.values():
        mlp = ops.Mlp(matrix, matrix, matrix)
        found += [
            ops.Linear(row, row, matrix),
            ops.FeedForward(row, row, mlp),
            ops.Experts(row, row, x(4), mlp, 0),
        ]
    yield from ((op, _CAPACITY) for op in found)
    for kind in KV_TYPES:
        yield attention(4, ops.KvCache(0, 2, 128)), replace(_CAPACITY, key_type=kind, value_type=kind)
    yield sparse(ops.SparseCache(0, 1, 256)), replace(_CAPACITY, key_type="q8_0", value_type="q8_0")
