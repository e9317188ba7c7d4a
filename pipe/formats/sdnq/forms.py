"""This module chooses the form in which each GGUF tensor goes to the back ends, and makes its rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pipe.errors import InputError
from pipe.formats.conversion.layout import Piece, Weight, as_index
from pipe.formats.conversion.values import check_shape
from pipe.formats.integers import pack
from pipe.formats.quants import IntegerType, QuantType, lossless_type, quant_type
from pipe.formats.sdnq.folder import Parameter
from pipe.formats.sdnq.grids import FLOATS, Grid, gather, span
from pipe.formats.sdnq.hadamard import HadamardRotation
from pipe.formats.sdnq.matrix import LowRank, Matrix

Parameters = Mapping[str, Parameter]


@dataclass(frozen=True)
class Form:
    """A form is a tensor as the back ends get it.

    `make` gives some of the rows, which count over all axes but the last, in the bytes of `type`.
    """

    name: str
    shape: tuple[int, ...]
    type: QuantType
    make: Callable[[range], np.ndarray]
    files: frozenset[Path] = frozenset()
    rotation: HadamardRotation | None = None
    expanded_for: str | None = None  # why a quantized matrix has become floats


def forms_of(weight: Weight, parameters: Parameters) -> list[Form]:
    """Returns the tensor, then its SVD factors if it has any. No value is rounded."""
    if weight.values is not None:
        values = np.asarray(weight.values, "<f4").reshape(-1, weight.shape[-1])
        return [Form(weight.name, weight.shape, quant_type("F32"), lambda rows: values[as_index(rows)])]
    sources = [_checked(piece, parameters[piece.source]) for piece in weight.pieces]
    files = frozenset(each.weight.path if isinstance(each, Matrix) else each.path for each in sources)
    floats = Form(weight.name, weight.shape, quant_type("F32"), partial(_floats, weight, parameters), files)
    if weight.storage or len(weight.shape) == 1:
        return [floats]
    matrices = [source for source in sources if isinstance(source, Matrix)]
    if not matrices:
        kinds = {source.type for source in sources if not isinstance(source, Matrix)}
        if weight.function or len(kinds) > 1:
            return [floats]
        return [replace(floats, type=kinds.pop(), make=partial(_stored, weight, parameters))]
    if obstacle := _obstacle(weight, matrices):
        return [replace(floats, expanded_for=obstacle)]
    kind = _integer_type(weight, matrices)
    if not isinstance(kind, IntegerType):
        return [replace(floats, expanded_for="rows or groups of a size that the kernels lack")]
    make = partial(_integers, weight, {each.weight.name: each for each in matrices}, kind)
    form = replace(floats, type=kind, make=make, rotation=matrices[0].rotation)
    return [form, *_factors(weight, matrices[0].low_rank)] if matrices[0].low_rank else [form]


def _checked(piece: Piece, source: Parameter) -> Parameter:
    if isinstance(source, Matrix):
        check_shape(replace(source.weight, shape=source.shape), piece.source_shape)
    elif source.type.name not in FLOATS:
        raise InputError(f"{source.path}: {source.name} is {source.type.name}, and has no scale")
    else:
        check_shape(source, piece.source_shape)
    return source


def _obstacle(weight: Weight, matrices: list[Matrix]) -> str | None:
    """Returns what keeps the codes from being used as they are."""
    if weight.function or any(piece.transposed for piece in weight.pieces):
        return "a matrix that runs transposed or transformed"
    if len(matrices) < len(weight.pieces) or len({each.recipe.signed for each in matrices}) > 1:
        return "a mixture of types in one tensor"
    if not any(each.low_rank or each.rotation for each in matrices):
        return None
    if len(weight.shape) > 2 or "token_embd" in weight.name:
        return "SVD or Hadamard on routed experts, an embedding or a matrix for each head"
    whole = all(piece.keeps_rows_whole for piece in weight.pieces)
    if len(set(matrices)) > 1 or (not whole and (matrices[0].rotation or len(weight.pieces) > 1)):
        return "SVD or Hadamard on a matrix that runs rearranged"
    return None


def _integer_type(weight: Weight, matrices: list[Matrix]) -> QuantType:
    """Returns the type with the widest codes, in the largest groups that never span two of any source's."""
    width = group = weight.shape[-1]
    for piece, matrix in zip(weight.pieces, matrices, strict=True):
        if piece.keeps_rows_whole:
            group = math.gcd(group, matrix.group)
        else:
            borders = np.flatnonzero(np.diff(np.asarray(piece.columns) // matrix.group)) + 1
            group = math.gcd(group, *borders.tolist())
    bits, per_token = max(each.recipe.bits for each in matrices), all(each.per_token for each in matrices)
    return lossless_type(bits, matrices[0].recipe.signed, group, width, per_token)


def _integers(weight: Weight, matrices: Mapping[str, Matrix], kind: IntegerType, rows: range) -> np.ndarray:
    def packed(piece: Piece) -> np.ndarray:
        matrix = matrices[piece.source]
        groups = np.asarray(piece.columns[:: kind.block_size]) // matrix.group

        def read(run: range) -> np.ndarray:
            offsets = matrix.offsets.floats(run)[:, groups] if matrix.offsets else None
            return pack(piece.arrange(matrix.codes(run)), matrix.scales.floats(run)[:, groups], offsets, kind)

        return gather(read, piece.rows, matrix.shape[1])

    return _by_pieces(weight, packed, rows)


def _floats(weight: Weight, parameters: Parameters, rows: range) -> np.ndarray:
    def read(piece: Piece) -> np.ndarray:
        source = parameters[piece.source]
        if not isinstance(source, Matrix):
            return _arranged(Grid(source, piece.source_shape[-1]).floats, piece)
        chosen = gather(
            lambda run: source.values(run)[:, as_index(piece.columns)], piece.rows, source.shape[1]
        )
        return chosen.T if piece.transposed else chosen

    values = _by_pieces(weight, read, rows)
    return np.asarray(weight.function(values), "<f4") if weight.function else values


def _stored(weight: Weight, parameters: Parameters, rows: range) -> np.ndarray:
    def read(piece: Piece) -> np.ndarray:
        source = parameters[piece.source]
        assert not isinstance(source, Matrix)
        return _arranged(Grid(source, piece.source_shape[-1]).stored, piece)

    return _by_pieces(weight, read, rows)


def _factors(weight: Weight, low_rank: LowRank) -> list[Form]:
    """Returns the SVD factors.

    The matrix's rows are rearranged in one factor, and its columns in the other.
    """
    name, up, down, rank = weight.name.removesuffix(".weight"), low_rank.up, low_rank.down, low_rank.rank
    columns = as_index(weight.pieces[0].columns)
    return [
        Form(
            f"{name}.svd_up",
            (weight.shape[0], rank),
            up.tensor.type,
            partial(_by_pieces, weight, lambda piece: gather(up.stored, piece.rows, rank)),
            frozenset([up.tensor.path]),
        ),
        Form(
            f"{name}.svd_down",
            (rank, weight.shape[1]),
            down.tensor.type,
            lambda rows: down.stored(rows)[:, columns],
            frozenset([down.tensor.path]),
        ),
    ]


def _arranged(read: Callable[[range, range], np.ndarray], piece: Piece) -> np.ndarray:
    """Returns a piece's values, and reads only the columns around its own."""
    columns = span(piece.columns)
    chosen = gather(lambda run: read(run, columns), piece.rows, len(columns))
    if columns is not piece.columns:
        chosen = chosen[:, np.asarray(piece.columns) - columns.start]
    return chosen.T if piece.transposed else chosen


def _by_pieces(weight: Weight, read: Callable[[Piece], np.ndarray], rows: range) -> np.ndarray:
    parts = [read(piece) for piece in weight.pieces_of_rows(rows.start, rows.stop)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
