"""The inverse of `pipe.formats.integers.pack`, to check it against."""

import numpy as np


def unpack(rows, kind):
    """Returns the codes, scales and offsets that `pack` took. Scales and offsets are (rows, groups)."""
    blocks = rows.reshape(-1, kind.block_bytes)
    groups = np.zeros((len(blocks), kind.block_size), np.uint8)
    for start, end, bits, shift in kind.planes:
        groups |= _unpacked(np.ascontiguousarray(blocks[:, start:end]), bits) << shift
    groups -= np.uint8(kind.zero)

    def floats(start):
        return blocks[:, start : start + 4].copy().view("<f4").reshape(len(rows), -1)

    codes = groups.reshape(len(rows), -1)
    return (codes.view(np.int8), floats(0), None) if kind.signed else (codes, floats(0), floats(4))


def _unpacked(plane, bits):
    if bits == 1:
        return np.unpackbits(plane, axis=1, bitorder="little")
    words, mask = plane.view("<u4"), (2**bits - 1) * 0x01010101
    fours = np.stack([(words >> shift) & mask for shift in range(0, 8, bits)], axis=-1)
    return fours.reshape(len(plane), -1).view(np.uint8)
