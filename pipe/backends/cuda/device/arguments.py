"""Turns what callers give a driver into what a card takes. A card checks none of it."""

from collections.abc import Sequence

import numpy as np

from pipe.backends.cuda.device.driver import Argument, Buffer, DriverError, Extent, HostMemory

SLOT_BYTES = 8
_SLOTS = {
    Buffer: "Q",
    type(None): "Q",
    int: "i4x",
    bool: "i4x",
    float: "f4x",
    np.float64: "f4x",
    np.int64: "q",
}


def slot_format(arguments: Sequence[Argument]) -> str:
    """For `struct`: each argument at the start of its own slot. Packing refuses an int beyond 32 bits."""
    try:
        return "<" + "".join([_SLOTS[type(argument)] for argument in arguments])
    except KeyError as error:
        raise TypeError(f"a kernel cannot take an argument of {error}") from None


def slot_values(arguments: Sequence[Argument]) -> list[int | float | np.int64]:
    return [each.address if isinstance(each, Buffer) else 0 if each is None else each for each in arguments]


def host_address(memory: HostMemory) -> int:
    if not memory.flags.c_contiguous:
        raise DriverError("host memory must be contiguous")
    return memory.ctypes.data


def matmul_operands(out: Buffer, x: Buffer, weights: Buffer, shape: Extent) -> tuple[Buffer, Buffer, Buffer]:
    """Each cut to the size that the shape gives it."""
    m, n, k = shape
    if min(shape) < 1 or out.address % 4 or x.address % 2 or weights.address % 2:
        raise DriverError(f"a matmul of shape {shape} is empty or misaligned")
    return out.part(0, 4 * m * n), x.part(0, 2 * m * k), weights.part(0, 2 * n * k)
