"""This module finds NaNs and infinities in a checkpoint's tensors."""

from math import prod

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint, Tensor
from pipe.formats.io.direct import DISK_BLOCK, Bytes, ReadPolicy, aligned_bytes
from pipe.formats.io.tensor_files import TensorFiles
from pipe.progress import progress

_PIECE_BYTES = 8 << 20
_HALF, _UPPER_FLOAT = 0x7C00, 0x7F80  # the exponent bits, which are all set in a NaN or an infinity


def _words(mask: int, *offsets: int) -> list[dict[int, int]]:
    return [{offset: mask & 0xFF, offset + 1: mask >> 8} for offset in offsets]


_FIRST_HALF = ("F16", "Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS")
# For each float in a block, its exponent's bits by byte. Any value of the other bytes is valid.
_EXPONENTS = {
    "F32": _words(_UPPER_FLOAT, 2),
    "BF16": _words(_UPPER_FLOAT, 0),
    **dict.fromkeys((*_FIRST_HALF, "IQ2_XXS", "IQ1_S", "Q2_0"), _words(_HALF, 0)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), _words(_HALF, 0, 2)),
    **dict.fromkeys(("Q3_K", "Q6_K"), _words(_HALF, -2)),
    "Q2_K": _words(_HALF, -4, -2),
    "IQ1_M": [{-3: 0xC0, -1: 0x70}],  # its scale is spread over the top four bits of the last four words
    "MXFP4": [{0: 0xFF}],  # the NaN of E8M0
    "NVFP4": [{offset: 0x7F} for offset in range(4)],  # the NaN of E4M3, whose mantissa is all ones too
    "F8_E4M3": [{0: 0x7F}],
}


def check_tensors(checkpoint: Checkpoint, policy: ReadPolicy) -> None:
    """Checks all the values of every tensor of a type that can run, in bounded memory."""
    tensors = [tensor for tensor in checkpoint.stored.values() if tensor.type.name in _EXPONENTS]
    files = TensorFiles(tensors, policy)
    buffer = aligned_bytes(_PIECE_BYTES + 2 * DISK_BLOCK)
    with progress("checking tensors", sum(tensor.nbytes for tensor in tensors)) as advance:
        for tensor in tensors:
            step = _PIECE_BYTES - _PIECE_BYTES % tensor.type.block_bytes
            for start in range(0, tensor.nbytes, step):
                piece = files.read(tensor, start, min(step, tensor.nbytes - start), buffer)
                _check_piece(tensor, start, piece)
                advance(len(piece))


def _check_piece(tensor: Tensor, start: int, piece: Bytes) -> None:
    blocks = piece.reshape(-1, tensor.type.block_bytes)
    broken = np.zeros(len(blocks), bool)
    for exponent in _EXPONENTS[tensor.type.name]:
        broken |= np.all([blocks[:, at] & bits == bits for at, bits in exponent.items() if bits], axis=0)
    if broken.any():
        block = start // tensor.type.block_bytes + int(broken.argmax())
        expert = block * tensor.type.block_size // prod(tensor.shape[-2:])
        what = "a NaN or an infinite " + ("scale" if tensor.type.block_size > 1 else "value")
        where = f"block {block}" + (
            f", which is in matrix {expert} of the stack" if len(tensor.shape) > 2 else ""
        )
        raise InputError(
            f"{tensor.path}: the tensor {tensor.name} has {what} in {where}; the file is damaged"
        )
