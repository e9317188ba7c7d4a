"""A memfd is a file in RAM that has no name, and so vanishes with the processes that hold it."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


def create_memfd(label: str) -> int:
    """Returns a new memfd's descriptor.

    It asks libc, since conda-forge's Python is built without `os.memfd_create`.
    """
    if (descriptor := _LIBC.memfd_create(label.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
