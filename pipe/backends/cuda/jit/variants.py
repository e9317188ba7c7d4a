"""These are the variants in which the kernels can be built and used."""

from typing import NamedTuple

from pipe.backends.cuda.device.driver import Source
from pipe.backends.cuda.jit.sources import source_files


class Variant(NamedTuple):
    """A variant is one way to build and use the kernels.

    Mining GPUs throttle dp4a, fused multiply-add and tensor cores, so each can be done without.
    """

    dp4a: bool = True
    fused_multiply_add: bool = True
    tensor_cores: bool = True  # if not, prompts take the decode kernels too
    cublas_rows: int = 0  # from so many rows on, if any, dense matrices are expanded for cuBLAS
    turing: bool = False  # a later GPU runs Turing's `mma` shapes too, to test them

    def source(self, file: str, kernels: tuple[str, ...], codebooks: tuple[str, ...] = ()) -> Source:
        switches = {"USE_DP2A": not self.dp4a, "TURING": self.turing and "mma.cuh" in source_files(file)}
        defines = tuple((name, 1) for name, is_on in switches.items() if is_on)
        return Source(file, kernels, defines, self.fused_multiply_add, codebooks)


STANDARD = Variant()
THROTTLED = Variant(dp4a=False, fused_multiply_add=False)
