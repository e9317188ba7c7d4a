"""This is the rotation that spreads a row's outliers before it is quantized."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

MAX_SPAN = 4096


@dataclass(frozen=True)
class HadamardRotation:
    """This multiplies each `span` columns by a Hadamard matrix, which is its own inverse."""

    span: int
    by_fours: bool

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return (rows.reshape(-1, self.span) @ _matrix(self)).reshape(rows.shape)


@lru_cache(maxsize=4)
def _matrix(rotation: HadamardRotation) -> np.ndarray:
    index = np.arange(rotation.span, dtype=np.uint16)
    minuses: np.ndarray
    if rotation.by_fours:  # one minus sign for each digit, in base 4, where row and column add up to 3
        differing = index[:, None] ^ index
        minuses = differing & (differing >> 1) & 0x5555
    else:  # Sylvester's: one for each bit that they share
        minuses = index[:, None] & index
    size = np.float32(rotation.span**-0.5)
    return np.where(np.bitwise_count(minuses) & 1, -size, size)
