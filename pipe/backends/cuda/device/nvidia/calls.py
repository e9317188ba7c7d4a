"""These functions call NVIDIA's driver library, and raise its failures as exceptions."""

import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from pipe.backends.cuda.device.driver import DriverError

SUCCESS = cu.CUresult.CUDA_SUCCESS


class _Current(threading.local):
    context: Any = None


_current = _Current()


def set_context(context: Any) -> None:
    _current.context = None
    call(cu.cuCtxSetCurrent, context)
    _current.context = context


def keep_context(context: Any) -> None:
    """Sets the context unless this thread last did, since each call gives up the GIL and may wait for it.

    Other libraries may have set another meanwhile, so this serves only calls whose handles would then fail.
    """
    if _current.context is not context:
        set_context(context)


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Returns the function's first result, if it has any. The bindings release the GIL meanwhile."""
    reply = function(*arguments)
    if reply[0] != SUCCESS:
        raise failure(function.__name__, reply[0])
    return reply[1] if len(reply) > 1 else None


def failure(name: str, status: cu.CUresult) -> Exception:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return MemoryError(f"{name}: the GPU is out of memory")
    return DriverError(f"{name} failed: {status.name}")
