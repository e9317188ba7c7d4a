"""This module reads rectangles of a stored matrix, in memory that is proportional to their size."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.conversion.layout import Indices
from pipe.formats.io.files import open_regular
from pipe.formats.io.reads import as_float32, read_into

FLOATS = ("F32", "F16", "BF16")
STEP_VALUES = 1 << 20

_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "U8": "u1"}
_CALL_BYTES = 4096  # copying this much costs about as much as another system call


@dataclass(frozen=True)
class Grid:
    """A grid is a tensor as a matrix of `columns`.

    The file holds that matrix, or if `transposed`, its transpose.
    """

    tensor: Tensor
    columns: int
    transposed: bool = False

    def stored(self, rows: range, columns: range | None = None) -> np.ndarray:
        """Returns a rectangle in the file's own type, where BF16 is uint16.

        Both ranges have a step of one.
        """
        columns = range(self.columns) if columns is None else columns
        if self.transposed:
            return _rectangle(self.tensor, self.tensor.shape[-1], columns, rows).T
        return _rectangle(self.tensor, self.columns, rows, columns)

    def floats(self, rows: range, columns: range | None = None) -> np.ndarray:
        return as_float32(self.tensor, self.stored(rows, columns))


def gather(read: Callable[[range], np.ndarray], rows: Indices, width: int) -> np.ndarray:
    """Returns any rows in any order, from a reader of neighbouring rows that are `width` wide."""
    step = max(STEP_VALUES // width, 1)
    if isinstance(rows, range) and rows.step == 1 and len(rows) <= step:
        return read(rows)
    listed = np.asarray(rows)
    order = np.argsort(listed, kind="stable")
    ordered = listed[order]
    windows = np.split(ordered, np.flatnonzero(np.diff((ordered - ordered[0]) // step)) + 1)
    found = np.concatenate([read(span(window))[window - window[0]] for window in windows])
    return found[np.argsort(order)]


def span(indices: Indices) -> range:
    """Returns the shortest run that covers them."""
    if isinstance(indices, range) and indices.step == 1:
        return indices
    return range(int(np.min(indices)), int(np.max(indices)) + 1)


def encode_floats(values: np.ndarray, kind: str) -> np.ndarray:
    """Returns float32 values in a file's float type, rounded to the nearest and ties to even."""
    if kind != "BF16":
        return np.ascontiguousarray(values, _NUMPY_TYPES[kind])
    bits = np.ascontiguousarray(values, "<f4").view("<u4")
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")


def rounded(values: np.ndarray, kind: str) -> np.ndarray:
    """Returns the float32 values that a file of this type would give back."""
    stored = encode_floats(values, kind)
    return (stored.astype("<u4") << 16).view("<f4") if kind == "BF16" else stored.astype("<f4", copy=False)


def _rectangle(tensor: Tensor, width: int, rows: range, columns: range) -> np.ndarray:
    out = np.empty((len(rows), len(columns)), _NUMPY_TYPES[tensor.type.name])
    row_bytes = width * out.itemsize
    if len(columns) == width:
        read_into(tensor, out, rows.start * row_bytes)
    elif (width - len(columns)) * out.itemsize <= _CALL_BYTES:
        step = max(STEP_VALUES // width, 1)
        for first in range(0, len(rows), step):
            whole = _rectangle(tensor, width, rows[first : first + step], range(width))
            out[first : first + step] = whole[:, columns.start : columns.stop]
    else:
        origin = tensor.offset + columns.start * out.itemsize
        with open_regular(tensor.path) as descriptor:
            for row, line in zip(rows, out, strict=True):
                if os.preadv(descriptor, [line.data], origin + row * row_bytes) < line.nbytes:
                    raise InputError(f"{tensor.path}: the file has shrunk since it was opened")
    return out
