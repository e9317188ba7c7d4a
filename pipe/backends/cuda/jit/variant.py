"""The ways to build and use the kernels."""

from typing import NamedTuple

from pipe.backends.cuda.device.driver import Source


class Variant(NamedTuple):
    """Mining cards throttle dp4a, fused multiply-add and tensor cores, so each can be done without."""

    dp4a: bool = True
    fused_multiply_add: bool = True
    tensor_cores: bool = True  # if not, prompts take the decode kernels too

    def source(self, file: str, kernels: tuple[str, ...], books: tuple[str, ...] = ()) -> Source:
        return Source(file, kernels, () if self.dp4a else (("USE_DP2A", 1),), self.fused_multiply_add, books)


PLAIN = Variant()
THROTTLED = Variant(dp4a=False, fused_multiply_add=False)
VARIANTS = (PLAIN, THROTTLED)
