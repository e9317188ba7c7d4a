"""This module packs 2- to 7-bit codes as SDNQ does: a few neighbours share a few bytes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class _Field(NamedTuple):
    """A field is a part of a code in a pack.

    `width` bits of a code, from its bit `code_shift` up, lie in a byte from its bit `byte_shift` up.
    """

    code: int
    code_shift: int
    width: int
    byte: int
    byte_shift: int


def _fields(*rows: tuple[int, int, int, int, int]) -> list[_Field]:
    return [_Field(*row) for row in rows]


_FIELDS = {
    2: _fields(*((j, 0, 2, 0, 2 * j) for j in range(4))),
    3: _fields(
        *((j, 0, 3, j % 3, 3 * (j // 3)) for j in range(6)),
        *((6 + j, 0, 2, j, 6) for j in range(2)),
        *((6 + j, 2, 1, 2, 6 + j) for j in range(2)),
    ),
    4: _fields(*((j, 0, 4, 0, 4 * j) for j in range(2))),
    5: _fields(
        *((j, 0, 5, j, 0) for j in range(5)),
        *((5 + j, 0, 3, j, 5) for j in range(3)),
        *((5 + j, 3, 2, 3 + j, 5) for j in range(2)),
        *((7, 4 - j, 1, 3 + j, 7) for j in range(2)),
    ),
    6: _fields(*((j, 0, 6, j, 0) for j in range(3)), *((3, 4 - 2 * j, 2, j, 6) for j in range(3))),
    7: _fields(*((j, 0, 7, j, 0) for j in range(7)), *((7, 6 - j, 1, j, 7) for j in range(7))),
}


def pack_size(bits: int) -> tuple[int, int]:
    """Returns the codes and the bytes of one pack."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def packed_shape(count: int, bits: int) -> tuple[int, ...]:
    codes, size = pack_size(bits)
    return (count // codes,) if size == 1 else (count // codes, size)


def pack_codes(codes: np.ndarray, bits: int, signed: bool) -> Bytes:
    count, size = pack_size(bits)
    raised = (codes.astype(np.uint8) + _zero(bits, signed)).reshape(-1, count)
    packs = np.zeros((len(raised), size), np.uint8)
    for field in _FIELDS[bits]:
        part = (raised[:, field.code] >> field.code_shift) & (2**field.width - 1)
        packs[:, field.byte] |= part << field.byte_shift
    return packs.ravel()


def unpack_codes(data: Bytes, bits: int, signed: bool) -> np.ndarray:
    """Returns the codes flat, as int8 or uint8."""
    count, size = pack_size(bits)
    packs = data.reshape(-1, size)
    codes = np.zeros((len(packs), count), np.uint8)
    for field in _FIELDS[bits]:
        part = (packs[:, field.byte] >> field.byte_shift) & (2**field.width - 1)
        codes[:, field.code] |= part << field.code_shift
    codes -= _zero(bits, signed)
    return codes.ravel().view(np.int8 if signed else np.uint8)


def _zero(bits: int, signed: bool) -> np.uint8:
    """Returns what the code 0 is stored as.

    Signed codes are raised by half their range; they are not two's complement.
    """
    return np.uint8(signed << (bits - 1))
