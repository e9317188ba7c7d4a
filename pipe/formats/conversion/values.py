"""This module reads a `Weight` in bounded memory: as floats, or as MXFP4 blocks in GGUF's order."""

from collections.abc import Iterator, Mapping

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.conversion.layout import Indices, Piece, Weight, as_index, runs
from pipe.formats.io.reads import read_into, read_values

# Small enough for a quantizer's temporaries to stay in the CPU's cache.
SLAB_VALUES = 1 << 16
# A transposed piece is gathered in bands of this size, each of which takes one pass over the source.
BAND_VALUES = 1 << 24

BLOCK_VALUES = 32


def check_floats(piece: Piece, tensors: Mapping[str, Tensor]) -> None:
    tensor = tensors[piece.source]
    if tensor.type.name not in ("F32", "F16", "BF16"):
        raise InputError(
            f"{tensor.path}: {tensor.name} is {tensor.type.name}; only F32, F16 and BF16 convert"
        )
    check_shape(tensor, piece.source_shape)


def check_shape(tensor: Tensor, implied: tuple[int, ...]) -> None:
    """Refuses a tensor that lacks the `implied` shape.

    Axes of length one do not count: checkpoints of one family differ in them.
    """
    if [size for size in tensor.shape if size != 1] != [size for size in implied if size != 1]:
        raise InputError(
            f"{tensor.path}: {tensor.name} has shape {tensor.shape}, but config.json implies {implied}"
        )


def float_slabs(weight: Weight, tensors: Mapping[str, Tensor]) -> Iterator[np.ndarray]:
    """Yields the weight's float32 rows in order, a few at a time."""
    if weight.values is not None:
        yield weight.values
    for piece in weight.pieces:
        for band in cuts(piece, BAND_VALUES if piece.transposed else SLAB_VALUES):
            values, step = read_piece(band, tensors[piece.source]), max(SLAB_VALUES // band.width, 1)
            for first in range(0, len(values), step):
                slab = np.ascontiguousarray(values[first : first + step])
                yield weight.function(slab) if weight.function else slab


def read_piece(piece: Piece, tensor: Tensor) -> np.ndarray:
    """Returns a piece's float32 values, of shape (height, width)."""
    width = piece.source_shape[-1]
    step = max(SLAB_VALUES // width, 1)
    values = np.empty((len(piece.rows), len(piece.columns)), np.float32)
    for first in range(0, len(values), step):
        rows = _read_rows(tensor, piece.rows[first : first + step], width)
        values[first : first + step] = rows[:, as_index(piece.columns)]
    return values.T if piece.transposed else values


def cuts(piece: Piece, values: int) -> Iterator[Piece]:
    step = max(values // piece.width, 1)
    return (piece.cut(first, first + step) for first in range(0, piece.height, step))


def _read_rows(tensor: Tensor, rows: Indices, width: int) -> np.ndarray:
    if isinstance(rows, range) and rows.step == 1:
        return read_values(tensor, rows.start * width, len(rows) * width).reshape(-1, width)
    # Sorted, the rows of a permutation form a few long runs.
    wanted, places = np.unique(np.asarray(rows), return_inverse=True)
    values = [read_values(tensor, run.start * width, len(run) * width) for run in runs(wanted)]
    return np.concatenate(values).reshape(-1, width)[places]


def check_mxfp4(piece: Piece, tensors: Mapping[str, Tensor]) -> None:
    *rows, width = piece.source_shape
    codes, scales = _codes_and_scales(piece, tensors)
    if width % BLOCK_VALUES:
        raise InputError(f"{codes.path}: {codes.name}: rows of {width} values do not fill MXFP4 blocks")
    for tensor, block_bytes in ((codes, BLOCK_VALUES // 2), (scales, 1)):
        if tensor.type.name != "U8":
            raise InputError(f"{tensor.path}: {tensor.name} is {tensor.type.name}, but MXFP4 is stored as U8")
        check_shape(tensor, (*rows, width // BLOCK_VALUES, block_bytes))


def mxfp4_slabs(weight: Weight, tensors: Mapping[str, Tensor]) -> Iterator[np.ndarray]:
    """Yields the weight's blocks, a few rows at a time: a scale, then value i beside value i + 16."""
    for piece in weight.pieces:
        for slab in cuts(piece, 8 * SLAB_VALUES):
            codes, scales = (_read_byte_rows(tensor, slab) for tensor in _codes_and_scales(piece, tensors))
            values = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 2, BLOCK_VALUES // 2)
            yield np.concatenate([scales.reshape(-1, 1), values[:, 0] | values[:, 1] << 4], axis=1)


def _codes_and_scales(piece: Piece, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    scales = piece.source.removesuffix("_blocks") + "_scales"
    if scales not in tensors:
        raise InputError(f"{tensors[piece.source].path}: the tensor {scales} is missing")
    return tensors[piece.source], tensors[scales]


def _read_byte_rows(tensor: Tensor, slab: Piece) -> np.ndarray:
    """Returns the bytes of a slab's rows, which must ascend and lie close together."""
    experts, rows, _ = slab.source_shape
    first, row_bytes = int(slab.rows[0]), tensor.nbytes // (experts * rows)
    span = np.empty((int(slab.rows[-1]) + 1 - first, row_bytes), np.uint8)
    read_into(tensor, span, first * row_bytes)
    return span[np.asarray(slab.rows) - first]
