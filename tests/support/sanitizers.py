"""A pytest plugin for `make sanitize`: this process uses only the module that PIPE_SANITIZED names."""

import ctypes
import importlib.util
import os
import sys
import weakref
from pathlib import Path

import numpy as np

from pipe.backends.cpu.arena import Arena
from pipe.formats.io.direct import DISK_BLOCK
from pipe.native import loader
from tests.support.intrinsics import build

_libc, _take_from_arena = ctypes.CDLL(None), Arena.take


def _take_apart(arena, size):
    """Inside one arena, AddressSanitizer would not see a kernel run from one buffer into the next."""
    _take_from_arena(arena, size)
    address = ctypes.c_void_p()
    if _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(DISK_BLOCK), ctypes.c_size_t(size)):
        raise MemoryError
    memory = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(memory, _libc.free, address).atexit = False
    ctypes.memset(address, 0, size)
    return np.frombuffer(memory, np.uint8)


def _install(path):
    name = path.name.partition(".")[0]
    spec = importlib.util.spec_from_file_location(f"pipe.native.{name}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    loader.instruction_sets = lambda: [name.removeprefix("_kernels_")]
    Arena.take = _take_apart
    build.EMULATED.clear()


# Taken out, so that the processes that tests start run as usual.
os.environ.pop("LD_PRELOAD", None)
_install(Path(os.environ["PIPE_SANITIZED"]))
