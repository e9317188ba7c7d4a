"""This module packs the bytes of an `IntegerType`.

A block is one group: a float32 scale, a float32 offset if the type is unsigned, then the codes.
Signed codes of 8 bits are int8; narrower ones are raised by half their range, so all those are unsigned.

Codes of 8 bits lie in order. Narrower ones are cut into planes of 4, 2 and 1 bits, whichever add up to their
width. The planes follow each other, widest first, and the first holds the lowest bits. In a plane of 4 or 2
bits, each 32-bit word has the next 8 or 16 weights, of which number 4k + j is field k of byte j. So a shift
and a mask give four neighbours, a byte each. In a plane of 1 bit, weight i is bit i % 8 of byte i // 8.
"""

import numpy as np
from numpy.typing import NDArray

from pipe.formats.quants import IntegerType

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


def pack(codes: NDArray[np.integer], scales: Floats, offsets: Floats | None, kind: IntegerType) -> Bytes:
    """Returns (rows, bytes per row), from codes (rows, columns) and each group's scale and offset."""
    if (offsets is None) != kind.signed:
        raise ValueError(f"{kind.name} takes {'no ' * kind.signed}offsets")
    if codes.size and not kind.lowest <= int(codes.min()) <= int(codes.max()) < kind.lowest + 2**kind.bits:
        raise ValueError(f"codes from {codes.min()} to {codes.max()} do not fit {kind.name}")
    groups = codes.astype(np.uint8, order="C").reshape(-1, kind.block_size)
    groups += np.uint8(kind.zero)
    blocks = np.empty((len(groups), kind.block_bytes), np.uint8)
    for place, values in enumerate((scales,) if offsets is None else (scales, offsets)):
        blocks[:, 4 * place : 4 * place + 4] = (
            np.ascontiguousarray(values, "<f4").reshape(-1, 1).view(np.uint8)
        )
    for start, end, bits, shift in kind.planes:
        blocks[:, start:end] = _packed(groups if bits == 8 else (groups >> shift) & (2**bits - 1), bits)
    return blocks.reshape(len(codes), -1)


def _packed(fields: Bytes, bits: int) -> Bytes:
    if bits == 1:
        return np.packbits(fields, axis=1, bitorder="little")
    fours = fields.view("<u4").reshape(len(fields), -1, 8 // bits)
    words = fours[..., 0].copy()
    for k in range(1, 8 // bits):
        words |= fours[..., k] << (k * bits)
    return words.view(np.uint8)
