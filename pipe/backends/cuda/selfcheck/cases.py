"""The self-check's cases are small programs with random weights, which use the kernels of a model's ops."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pipe.backends.cuda.jit.variants import STANDARD, Variant
from pipe.backends.cuda.launches.shapes import (
    MATMUL_ROWS,
    TILE_ROWS,
    TILE_TOKENS,
    TILE_VALUES,
    on_tensor_cores,
    suits_cublas,
)
from pipe.backends.cuda.selfcheck.traits import traits
from pipe.backends.torch.dequantize import dequantize
from pipe.formats import integers
from pipe.formats.checkpoint import Tensor
from pipe.formats.quants import ROW_STEP, IntegerType, QuantType, quant_type
from pipe.program import ops
from pipe.program.batch import Capacity, Window
from pipe.program.ops import Op, Value
from pipe.program.program import Program, Segment
from pipe.units import round_up

# The largest error that passes, as a share of the largest output.
_EXACT = 1e-4
_ROUNDED_CACHE = 0.02  # a key may round the other way
ROUNDED_ACTIVATIONS = 0.04
_WIDTH = 256
_BLOCK_DRAWS = 16384
_TWO_TILES, _SPLIT_WIDTH = TILE_ROWS + 5, 1024  # of the grouped matmul
_MOST_RATIO, _SELECTED = 4, 9  # of sparse attention
_LARGE_ROWS = 515  # smaller matrices of floats never reach the tensor cores

# Each batch has the tokens of two sequences.
_DECODING = ((1, 0), (1, 2))  # one row, and a padded graph
_PROMPT = ((37, 3),)
_LONE_CHUNK = ((35, 0),)  # which is padded, and a graph
_TWO_TOKEN_TILES = ((TILE_TOKENS + 3, 0),)


class Builder:
    """A builder records the program of one case, and appends its weights to a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._random = path, np.random.default_rng(0)
        self._inputs: list[Value] = []
        self._ops: list[Op] = []
        self.tile_values = TILE_VALUES  # with fewer, small matrices take several tiles in cuBLAS

    def input(self, width: int) -> Value:
        self._inputs.append(self._value(width))
        return self._inputs[-1]

    def op(self, kind: type[Op], width: int, *arguments: Any, **settings: Any) -> Value:
        self._ops.append(kind(self._value(width), *arguments, **settings))
        return self._ops[-1].out

    def tensor(self, kind: QuantType, *shape: int) -> Tensor:
        """Returns a tensor of random weights. Matrices keep their input's size; vectors are of about 1."""
        size, count = shape[-1] ** -0.5 if len(shape) > 1 else 1, math.prod(shape) // kind.block_size
        return self.stored(kind, shape, self.blocks(kind, count, size))

    def blocks(self, kind: QuantType, count: int, size: float) -> NDArray[np.uint8]:
        """Returns random blocks whose weights are of about that size."""
        if isinstance(kind, IntegerType):
            return _random_groups(self._random, kind, count, size)
        return self._random.choice(_blocks_near(kind, size), count)

    def stored(self, kind: QuantType, shape: tuple[int, ...], data: NDArray[Any]) -> Tensor:
        with self._path.open("ab") as file:
            offset = file.tell()
            file.write(data.tobytes())
            file.write(bytes(-file.tell() % 32))
        return Tensor(f"sample.{offset}", shape, kind, self._path, offset)

    def vector(self, width: int) -> Tensor:
        return self.tensor(quant_type("F32"), width)

    def scales(self, count: int) -> Tensor:
        """Returns the scales of so many matrices. None is near 1, so one that is left out shows."""
        return self.stored(
            quant_type("F32"), (count,), self._random.uniform(0.4, 0.8, count).astype(np.float32)
        )

    def like(self, part: Any) -> Any:
        """Returns an op's field, with a new input for a value, and random numbers for a tensor."""
        if isinstance(part, Value):
            return self.input(part.width)
        if isinstance(part, Tensor):
            return self.tensor(part.type, *part.shape)
        return replace(part, **self.like_fields(part)) if isinstance(part, ops.Routing) else part

    def like_fields(self, holder: object) -> dict[str, Any]:
        return {name: self.like(part) for name, part in vars(holder).items() if name != "out"}

    def finish(self, outputs: list[Value]) -> Program:
        return Program(Segment(tuple(self._inputs), tuple(self._ops), tuple(outputs)), None)

    def _value(self, width: int) -> Value:
        return Value(len(self._inputs) + len(self._ops), width)


class CheckCase(NamedTuple):
    """A case is a program to record, with the largest error that passes."""

    name: str  # cases of the same name check the same
    tolerance: float
    record: Callable[[Builder], list[Value]]
    deep: bool = False  # it runs on one long sequence, and not on `batches`
    batches: tuple[tuple[int, int], ...] = _PROMPT + _DECODING + _LONE_CHUNK


def cases_for(op: Op, capacity: Capacity, variant: Variant = STANDARD) -> Iterator[CheckCase]:
    """Yields the cases for the kernels that an op takes in a variant, or only for cuBLAS if that has it."""
    cases = _cases(op, capacity)
    if variant.cublas_rows:
        if suits_cublas(op, variant.cublas_rows):
            yield from (case._replace(name=f"{case.name}, by cuBLAS", batches=_PROMPT) for case in cases)
    elif variant.tensor_cores and on_tensor_cores(op, MATMUL_ROWS):
        yield from (case._replace(batches=_DECODING) for case in cases)
        for name, record in _grouped_matmuls(op):
            yield CheckCase(f"{name}, on tensor cores", ROUNDED_ACTIVATIONS, record, batches=_TWO_TOKEN_TILES)
    elif variant.tensor_cores and isinstance(op, ops.Attention):
        yield from (case._replace(name=f"{case.name}, on tensor cores") for case in cases)
    else:
        yield from cases


def attention_name(op: ops.AnyAttention, capacity: Capacity) -> str:
    heads = f"{op.queries.width // op.cache.head_dim}/{op.cache.heads} heads of {op.cache.head_dim}"
    return f"Attention {capacity.key_type} {capacity.value_type}, {heads}"


def _grouped_matmuls(op: Op) -> Iterator[tuple[str, Callable[[Builder], list[Value]]]]:
    """Yields named programs with several tiles of rows. A dense one's width is split."""
    title = type(op).__name__
    if isinstance(op, ops.Linear):
        kind = op.projection.weight.type
        rows = _LARGE_ROWS if kind.block_size == 1 else _TWO_TILES
        yield f"{title} {kind.name}", partial(_linear, kind, rows, _SPLIT_WIDTH)
    elif isinstance(op, ops.HeadLinear):
        yield f"{title} {op.stack.type.name}", partial(_heads, op.stack.type, _TWO_TILES)
    elif isinstance(op, ops.FeedForward | ops.Experts):
        for kinds in _mlp_types(op.mlp):
            name = " ".join((title, *(kind.name for kind in kinds)))
            yield ", ".join((name, *traits(op))), partial(_mlp, op, kinds, _TWO_TILES)


def _cases(op: Op, capacity: Capacity) -> Iterator[CheckCase]:
    title, details = type(op).__name__, "".join(f", {trait}" for trait in traits(op))
    match op:
        case ops.Embed() | ops.SendToPool() | ops.ReceiveFromPool() | ops.Fetch() | ops.Prefetch():
            pass
        case ops.Linear():
            kind = op.projection.weight.type
            is_large = kind.block_size == 1 and on_tensor_cores(op, MATMUL_ROWS)
            # Few rows are made wide enough for several warps.
            rows, width = (_LARGE_ROWS, _WIDTH) if is_large else (19, 9 * _WIDTH)
            name = f"{title} {kind.name}, {rows} rows"
            yield CheckCase(name, ROUNDED_ACTIVATIONS, partial(_linear, kind, rows, width))
        case ops.HeadLinear():
            kind = op.stack.type
            yield CheckCase(f"{title} {kind.name}", ROUNDED_ACTIVATIONS, partial(_heads, kind, 5))
        case ops.FeedForward() | ops.Experts():
            for kinds in _mlp_types(op.mlp):
                name = f"{title} {' '.join(kind.name for kind in kinds)}{details}"
                yield CheckCase(name, ROUNDED_ACTIVATIONS, partial(_mlp, op, kinds, 64))
        case ops.MaskRoute():
            yield CheckCase(f"{title} of size {op.out.width}", _EXACT, partial(_mask_route, op))
        case ops.Attention():
            cache = op.cache
            name = f"{attention_name(op, capacity)}, {cache.group}"
            yield CheckCase(name + details, _ROUNDED_CACHE, partial(_attention, op))
            if not cache.window:
                name = f"{title} {capacity.key_type} {capacity.value_type}, {cache.head_dim} wide, deep"
                yield CheckCase(
                    name, _ROUNDED_CACHE, partial(_attention, _with_one_head(op), sharpness=3), True
                )
        case ops.Indexer():
            name = (
                f"{title} {capacity.key_type}, {op.queries.width // op.keys.width} heads of {op.keys.width}"
            )
            yield CheckCase(name + details, _EXACT, partial(_indexer, op))
        case ops.SparseAttention():
            name = f"Sparse{attention_name(op, capacity)}{details}"
            yield CheckCase(name, _ROUNDED_CACHE, partial(_sparse_attention, op))
        case _:
            sizes = [value.width for value in ops.parts(op, Value)]
            sizes += [tensor.shape[-1] for tensor in ops.parts(op, Tensor)]
            name = f"{title} of sizes {' '.join(map(str, sizes))}{details}"
            yield CheckCase(name, _EXACT, partial(_as_it_is, op))


def _as_it_is(op: Op, build: Builder) -> list[Value]:
    fields = build.like_fields(op)
    if isinstance(op, ops.DeltaRule) and op.lowest_log_decay is None:  # or the state would grow without end
        scales = np.linspace(-0.1, -1, op.strengths.width, dtype=np.float32)
        fields["decay_scales"] = build.stored(quant_type("F32"), scales.shape, scales)
    if isinstance(op, ops.Route) and op.chosen:
        other = build.op(ops.Route, op.out.width, build.like(op.logits), None)
        fields["chosen"] = build.op(ops.Columns, op.used, other, 1, 0)
    return [build.op(type(op), op.out.width, **fields)]


def _indexer(op: ops.Indexer, build: Builder) -> list[Value]:
    """Records a selection so narrow that even a short sequence loses groups."""
    cache = replace(op.cache, ratio=min(op.cache.ratio, _MOST_RATIO))
    return [build.op(ops.Indexer, _SELECTED, **build.like_fields(op) | {"cache": cache})]


def _sparse_attention(op: ops.SparseAttention, build: Builder) -> list[Value]:
    ratio, row = min(op.ratio, _MOST_RATIO), Value(0, ROW_STEP)
    keys = ops.SparseCache(0, 1, ROW_STEP, ROW_STEP, ratio=ratio, name="indexer")
    fields = build.like_fields(op) | {
        "cache": replace(op.cache, window=op.cache.window and Window(24, False)),
        "scale": op.cache.head_dim**-0.5,
        "ratio": ratio,
        "selection": op.selection and _indexer(ops.Indexer(row, row, row, None, keys), build)[0],
        "compressed_cache": op.compressed_cache and replace(op.compressed_cache, ratio=ratio),
    }
    return [build.op(ops.SparseAttention, op.out.width, **fields)]


def _linear(kind: QuantType, rows: int, least_width: int, build: Builder) -> list[Value]:
    """Records two sibling matmuls, and one with a residual."""
    width = row_width(least_width, kind)
    build.tile_values = width * max(rows // 2, 8)
    x = build.op(ops.Norm, width, build.input(width), build.vector(width), 1e-5, width)
    projections = [
        ops.Projection(build.tensor(kind, count, width), build.vector(count), build.scales(1))
        for count in (rows, 6, 9)
    ]
    *siblings, added = (build.op(ops.Linear, each.weight.shape[0], x, each) for each in projections)
    return [*siblings, build.op(ops.Add, added.width, build.input(added.width), added, 0.5)]


def _heads(kind: QuantType, rows: int, build: Builder) -> list[Value]:
    width = row_width(_WIDTH, kind)
    return [build.op(ops.HeadLinear, 3 * rows, build.input(3 * width), build.tensor(kind, 3, rows, width))]


def row_width(least: int, *kinds: QuantType) -> int:
    return round_up(least, math.lcm(ROW_STEP, *(kind.block_size for kind in kinds)))


def _mlp_types(mlp: ops.Mlp) -> list[tuple[QuantType, ...]]:
    """Returns the weight types of each case for an MLP.

    Where groups are whole rows, one case would be as large as the MLP, so each side gets its own.
    """
    gate, up, down = (weight.type for weight in mlp.weights)
    if row_width(1, gate, up) * row_width(1, down) <= _WIDTH**2:
        return [(gate, up, down)]
    small = quant_type("Q8_0")
    return [(gate, up, small), (small, small, down)]


def _mlp(
    op: ops.FeedForward | ops.Experts, kinds: tuple[QuantType, ...], least_width: int, build: Builder
) -> list[Value]:
    width, hidden = row_width(least_width, *kinds[:2]), row_width(least_width, kinds[2])
    stack = (4,) if isinstance(op, ops.Experts) else ()

    def like(part: ops.Projection, kind: QuantType, rows: int, columns: int) -> ops.Projection:
        bias = part.bias and build.tensor(quant_type("F32"), *stack, rows)
        scale = part.scale and build.scales(math.prod(stack))
        return ops.Projection(build.tensor(kind, *stack, rows, columns), bias, scale)

    gate, up = like(op.mlp.gate, kinds[0], hidden, width), like(op.mlp.up, kinds[1], hidden, width)
    mlp = ops.Mlp(gate, up, like(op.mlp.down, kinds[2], width, hidden), 2.0, op.mlp.activation)
    x = build.input(width)
    build.tile_values = hidden * width // 2  # so cuBLAS takes two tiles or more
    if isinstance(op, ops.FeedForward):
        return [build.op(ops.FeedForward, width, x, mlp)]
    # Every token takes the first expert, and none the second.
    bias = build.stored(quant_type("F32"), stack, np.array([2, -2, 0, 0], np.float32))
    route = build.op(ops.Route, 2 * 2, build.input(*stack), ops.SigmoidRouting(bias, 1, 1, True, 1.0))
    resident = (2, 0) if op.resident else ()
    return [build.op(ops.Experts, width, x, route, mlp, 0, weighs_input=op.weighs_input, resident=resident)]


def _mask_route(op: ops.MaskRoute, build: Builder) -> list[Value]:
    """Records a shared layer too, since that owns the table. Every other expert is resident."""
    width, count = ROW_STEP, op.out.width + 1
    stack = ops.Projection(build.tensor(quant_type("F32"), count, width, width))
    route = build.op(ops.Route, op.out.width, build.input(count), None)
    mlp, resident = ops.Mlp(stack, stack, stack), tuple(range(count - 1, 0, -2))
    build.op(ops.Experts, width, build.input(width), route, mlp, 0, resident=resident)
    return [build.op(ops.MaskRoute, route.width, route, 0)]


def _with_one_head(op: ops.Attention) -> ops.Attention:
    keys, out = Value(0, op.cache.head_dim), Value(0, op.cache.value_dim)
    return ops.Attention(out, keys, keys, op.values and keys, replace(op.cache, heads=1), op.scale, None)


def _attention(op: ops.Attention, build: Builder, sharpness: float = 1) -> list[Value]:
    """Records RoPE and attention.

    Sharp scores let a few keys decide each output. Over a long context, all would otherwise be near 0.
    """
    window, dim = op.cache.window, op.cache.head_dim
    cache = replace(op.cache, window=window and Window(24, window.chunked))
    frequencies = tuple(0.9**pair for pair in range(max(dim // 2, 1)))
    angles = build.op(ops.Angles, 2 * len(frequencies), frequencies, None, 1.0)
    queries, keys = (
        build.op(ops.Rope, x.width, build.like(x), angles, dim, halves)
        for x, halves in ((op.queries, True), (op.keys, False))  # so that both pairings are checked
    )
    values, sinks = build.like(op.values), build.like(op.sinks)
    return [build.op(ops.Attention, op.out.width, queries, keys, values, cache, sharpness * dim**-0.5, sinks)]


def _random_groups(
    random: np.random.Generator, kind: IntegerType, count: int, size: float
) -> NDArray[np.uint8]:
    levels = 2**kind.bits
    codes = random.integers(kind.lowest, kind.lowest + levels, (count, kind.block_size), np.int16)
    scales = (random.uniform(2, 4, count) * size / levels).astype(np.float32)
    return integers.pack(codes, scales, None if kind.signed else scales * (1 - levels) / 2, kind)


def _blocks_near(kind: QuantType, size: float) -> NDArray[np.uint8]:
    blocks, sizes = _random_blocks(kind)
    return blocks[(sizes > size / 2) & (sizes < 2 * size)]


@cache
def _random_blocks(kind: QuantType) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Returns blocks of random bytes, and the size of each one's weights.

    Random bytes are valid blocks, of all sizes; so choosing among them needs little knowledge of the type.
    """
    draws = _BLOCK_DRAWS * (4 if kind.block_size == 1 else 1) // (4 if kind.block_size > 32 else 1)
    blocks = np.random.default_rng(kind.id).integers(0, 256, (draws, kind.block_bytes), np.uint8)
    if kind.name == "NVFP4":  # its four scales would hardly ever be small together
        blocks[:, :4] >>= np.arange(draws, dtype=np.uint8)[:, None] % 8
    return blocks, dequantize(torch.from_numpy(blocks), kind).square().mean(1).sqrt().numpy()
