"""This module reads a tensor's bytes from its file."""

import math
import os
from pathlib import Path

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.files import open_regular
from pipe.formats.io.virtual import virtual_file
from pipe.native.loader import load_kernels

_FLOAT_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def read_into(tensor: Tensor, buffer: memoryview | np.ndarray, start: int = 0) -> None:
    """Fills a contiguous buffer with the tensor's bytes, from byte `start` of the tensor on."""
    if start < 0 or start + buffer.nbytes > tensor.nbytes:
        raise ValueError(f"{buffer.nbytes} bytes from {start} lie outside tensor {tensor.name}")
    if buffer.nbytes == 0:
        return
    unfilled = (buffer.data if isinstance(buffer, np.ndarray) else buffer).cast("B")
    for path, offset, size in tensor.extents(start, unfilled.nbytes):
        _fill(tensor, unfilled[:size], path, offset)
        unfilled = unfilled[size:]


def _fill(tensor: Tensor, unfilled: memoryview, path: Path, position: int) -> None:
    if virtual := virtual_file(path):
        virtual.fill(position, np.frombuffer(unfilled, np.uint8))
        return
    with open_regular(path) as descriptor:
        while unfilled.nbytes:
            count = os.preadv(descriptor, [unfilled], position)
            if count == 0:
                raise InputError(
                    f"{path}: the file has shrunk since it was opened: tensor {tensor.name!r} is cut short"
                )
            unfilled, position = unfilled[count:], position + count


def read_values(tensor: Tensor, first: int, count: int) -> np.ndarray:
    """Returns a flat run of an F32, F16 or BF16 tensor's values, as float32."""
    if tensor.type.name not in _FLOAT_STORAGE:
        raise InputError(
            f"{tensor.path}: tensor {tensor.name!r} should be F32, F16 or BF16, but is {tensor.type.name}"
        )
    stored = np.empty(count, _FLOAT_STORAGE[tensor.type.name])
    read_into(tensor, stored, first * stored.itemsize)
    return as_float32(tensor, stored)


def as_float32(tensor: Tensor, data: np.ndarray) -> np.ndarray:
    """Returns flat values from a float tensor's bytes, or from all of another's. F32 ones are not copied."""
    if tensor.type.name not in _FLOAT_STORAGE:
        values = np.empty(math.prod(tensor.shape), np.float32)
        load_kernels().Matrix(tensor.type.name, data, None, 1, 1, len(values)).expand_row(0, values)
        return values
    stored = data.view(_FLOAT_STORAGE[tensor.type.name])
    if tensor.type.name == "BF16":
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)
