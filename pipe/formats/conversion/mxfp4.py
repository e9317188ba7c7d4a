"""From the MXFP4 blocks and scales of a safetensors file to GGUF's blocks. No value changes."""

from collections.abc import Iterator, Mapping

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.conversion.layout import Piece, Weight
from pipe.formats.conversion.values import SLAB_VALUES, check_shape, cuts
from pipe.formats.io.reads import read_into

BLOCK_VALUES = 32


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
    """The weight's blocks in order, a few rows at a time: a scale, then value i beside value i + 16."""
    for piece in weight.pieces:
        for slab in cuts(piece, 8 * SLAB_VALUES):
            codes, scales = (_read_rows(tensor, slab) for tensor in _codes_and_scales(piece, tensors))
            values = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 2, BLOCK_VALUES // 2)
            yield np.concatenate([scales.reshape(-1, 1), values[:, 0] | values[:, 1] << 4], axis=1)


def _codes_and_scales(piece: Piece, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    scales = piece.source.removesuffix("_blocks") + "_scales"
    if scales not in tensors:
        raise InputError(f"{tensors[piece.source].path}: the tensor {scales} is missing")
    return tensors[piece.source], tensors[scales]


def _read_rows(tensor: Tensor, slab: Piece) -> np.ndarray:
    """The rows ascend, and lie close together."""
    experts, rows, _ = slab.source_shape
    first, row_bytes = int(slab.rows[0]), tensor.nbytes // (experts * rows)
    span = np.empty((int(slab.rows[-1]) + 1 - first, row_bytes), np.uint8)
    read_into(tensor, span, first * row_bytes)
    return span[np.asarray(slab.rows) - first]
