"""This is the one matmul that prefill takes from cuBLAS.

The library is the one that comes with torch. Calling it directly spares each stage the import of torch, and
gives float32 results from float16 operands with every version of it.
"""

import ctypes
from ctypes import POINTER, byref, c_float, c_int, c_void_p
from functools import cache
from typing import Any

from pipe.backends.cuda.device.driver import Buffer, DriverError, Extent
from pipe.backends.cuda.device.nvidia.libraries import load_library, torch_build

_PLAIN, _TRANSPOSED = 0, 1  # cublasOperation_t
_FLOAT32, _FLOAT16 = 0, 2  # cudaDataType
_SUM_IN_FLOAT32 = 68  # CUBLAS_COMPUTE_32F
_DEFAULT_ALGORITHM = -1  # uses tensor cores where there are any
_ALLOCATION_FAILED = 3


@cache
def load_cublas() -> ctypes.CDLL:
    try:
        # The second needs the first, and might otherwise find the system's.
        _, library = (
            load_library(f"{name}.so.{torch_build().cuda_major}") for name in ("libcublasLt", "libcublas")
        )
    except OSError as error:
        raise DriverError(f"cuBLAS, which comes with a CUDA build of torch, does not load: {error}") from None
    scalar = POINTER(c_float)
    matrix: list[Any] = [c_void_p, c_int, c_int]  # address, type, stride
    library.cublasCreate_v2.argtypes = [POINTER(c_void_p)]
    library.cublasSetStream_v2.argtypes = [c_void_p, c_void_p]
    library.cublasDestroy_v2.argtypes = [c_void_p]
    library.cublasGemmEx.argtypes = [
        c_void_p,
        *[c_int] * 5,
        scalar,
        *matrix,
        *matrix,
        scalar,
        *matrix,
        c_int,
        c_int,
    ]
    return library


class CublasHandle:
    """This is a cuBLAS handle for one stream of the current context, since each handle has one workspace."""

    def __init__(self, stream: int) -> None:
        self._handle = c_void_p()
        _check(load_cublas().cublasCreate_v2(byref(self._handle)))
        _check(load_cublas().cublasSetStream_v2(self._handle, stream))

    def multiply(self, out: Buffer, x: Buffer, weights: Buffer, shape: Extent) -> None:
        m, n, k = shape
        # cuBLAS sees each matrix transposed, so ask it for out' = weights . x'.
        status = load_cublas().cublasGemmEx(
            *(self._handle, _TRANSPOSED, _PLAIN, n, m, k),
            *(byref(c_float(1)), weights.address, _FLOAT16, k, x.address, _FLOAT16, k),
            *(byref(c_float(0)), out.address, _FLOAT32, n),
            *(_SUM_IN_FLOAT32, _DEFAULT_ALGORITHM),
        )
        _check(status)

    def close(self) -> None:
        load_cublas().cublasDestroy_v2(self._handle)


def _check(status: int) -> None:
    if status == _ALLOCATION_FAILED:
        raise MemoryError("cuBLAS: the GPU is out of memory")
    if status:
        raise DriverError(f"cuBLAS failed with status {status}")
