"""The storage types of GGUF tensors.

The table repeats the gguf package's, because importing that package takes about 0.1 s of start-up.
"""

from dataclasses import dataclass

from pipe.errors import InputError


@dataclass(frozen=True)
class QuantType:
    """Values are stored in blocks of `block_size`, each taking `block_bytes`. `id` is ggml's number."""

    name: str
    id: int
    block_size: int
    block_bytes: int

    def nbytes(self, values: int) -> int:
        """The bytes that hold `values` values, which must fill whole blocks."""
        if values % self.block_size:
            raise ValueError(f"{values} values do not fill {self.name} blocks of {self.block_size}")
        return values // self.block_size * self.block_bytes


KNOWN = (
    QuantType("F32", 0, 1, 4),
    QuantType("F16", 1, 1, 2),
    QuantType("Q4_0", 2, 32, 18),
    QuantType("Q4_1", 3, 32, 20),
    QuantType("Q5_0", 6, 32, 22),
    QuantType("Q5_1", 7, 32, 24),
    QuantType("Q8_0", 8, 32, 34),
    QuantType("Q8_1", 9, 32, 40),
    QuantType("Q2_K", 10, 256, 84),
    QuantType("Q3_K", 11, 256, 110),
    QuantType("Q4_K", 12, 256, 144),
    QuantType("Q5_K", 13, 256, 176),
    QuantType("Q6_K", 14, 256, 210),
    QuantType("Q8_K", 15, 256, 292),
    QuantType("IQ2_XXS", 16, 256, 66),
    QuantType("IQ2_XS", 17, 256, 74),
    QuantType("IQ3_XXS", 18, 256, 98),
    QuantType("IQ1_S", 19, 256, 50),
    QuantType("IQ4_NL", 20, 32, 18),
    QuantType("IQ3_S", 21, 256, 110),
    QuantType("IQ2_S", 22, 256, 82),
    QuantType("IQ4_XS", 23, 256, 136),
    QuantType("I8", 24, 1, 1),
    QuantType("I16", 25, 1, 2),
    QuantType("I32", 26, 1, 4),
    QuantType("I64", 27, 1, 8),
    QuantType("F64", 28, 1, 8),
    QuantType("IQ1_M", 29, 256, 56),
    QuantType("BF16", 30, 1, 2),
    QuantType("TQ1_0", 34, 256, 54),
    QuantType("TQ2_0", 35, 256, 66),
    QuantType("MXFP4", 39, 32, 17),
    QuantType("NVFP4", 40, 64, 36),
    QuantType("Q1_0", 41, 128, 18),
    QuantType("Q2_0", 42, 64, 18),
    QuantType("F8_E4M3", 43, 1, 1),
)
BY_ID = {known.id: known for known in KNOWN}
_BY_NAME = {known.name: known for known in KNOWN}

RUNNABLE: tuple[str, ...] = (
    *("F32", "F16", "BF16"),
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL"),
)


def quant_type(name: str) -> QuantType:
    """The type of this name, in any case."""
    try:
        return _BY_NAME[name.upper()]
    except KeyError:
        raise InputError(f"unknown tensor type {name!r}; known: {', '.join(_BY_NAME)}") from None
