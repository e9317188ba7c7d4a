"""These are the storage types of tensors: GGUF's, and the plain integers of SDNQ.

The table repeats the gguf package's, because importing that package takes about 0.1 s of start-up.
"""

import re
from dataclasses import dataclass

from pipe.errors import InputError


@dataclass(frozen=True)
class QuantType:
    """A type stores values in blocks of `block_size`, each taking `block_bytes`. `id` is ggml's, or -1."""

    name: str
    id: int
    block_size: int
    block_bytes: int

    def nbytes(self, values: int) -> int:
        """Returns the bytes that hold `values` values, which must fill whole blocks."""
        if values % self.block_size:
            raise ValueError(f"{values} values do not fill {self.name} blocks of {self.block_size}")
        return values // self.block_size * self.block_bytes


@dataclass(frozen=True)
class IntegerType(QuantType):
    """This type stores weight = code * scale + offset in float32, and its block is one group.

    Signed types have no offset.

    `per_token` says that the sdnq package gives each token one activation scale; pipe's are always finer.
    `pipe.formats.integers` has the layout.
    """

    bits: int
    signed: bool
    per_token: bool

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def zero(self) -> int:
        """Returns what the code 0 is stored as."""
        return -self.lowest if self.bits < 8 else 0

    @property
    def planes(self) -> list[tuple[int, int, int, int]]:
        """Returns each plane's start and end in the block, its bits, and its lowest bit of a code."""
        found, start, shift = [], 4 if self.signed else 8, 0
        for bits in (8, 4, 2, 1):
            if self.bits & bits:
                end = start + self.block_size * bits // 8
                found.append((start, end, bits, shift))
                start, shift = end, shift + bits
        return found


GROUP_STEP = 16  # an integer type's group is a multiple of this,
ROW_STEP = 32  # and its row of this
LARGEST_GROUP = 2**16
_INTEGER_NAME = re.compile(r"(U?)INT([2-8])_G([1-9][0-9]{0,8})(_T)?")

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
# Ollama's first gpt-oss used a retired id. Its files open far enough to be refused by name.
BY_ID = {known.id: known for known in (*KNOWN, QuantType("MXFP4_OLLAMA", 4, 32, 17))}
_BY_NAME = {known.name: known for known in KNOWN}

RUNNABLE: tuple[str, ...] = (
    *("F32", "F16", "BF16"),
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL"),
    *("IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M", "MXFP4"),
    *("Q2_0", "NVFP4", "F8_E4M3"),
)


def runnable(kind: QuantType) -> bool:
    return isinstance(kind, IntegerType) or kind.name in RUNNABLE


def integer_type(bits: int, signed: bool, group: int, per_token: bool = False) -> IntegerType:
    """Returns the type of such integers, named as in INT8_G576_T or UINT4_G64."""
    name = f"{'INT' if signed else 'UINT'}{bits}_G{group}{'_T' * per_token}"
    if not 2 <= bits <= 8 or not 0 < group <= LARGEST_GROUP or group % GROUP_STEP:
        raise InputError(
            f"there is no type {name}: integers have 2 to 8 bits, "
            f"in groups that are multiples of {GROUP_STEP} up to {LARGEST_GROUP}"
        )
    return IntegerType(name, -1, group, (4 if signed else 8) + group * bits // 8, bits, signed, per_token)


def lossless_type(bits: int, signed: bool, group: int, row: int, per_token: bool = False) -> QuantType:
    """Returns the nearest type that holds such integers exactly, in rows of `row`: F32 at worst.

    Its groups may be a divisor of `group`; the scales and offsets are then repeated.
    """
    if bits > 8 or group % GROUP_STEP or row % ROW_STEP:
        return _BY_NAME["F32"]
    sizes = range(min(group, LARGEST_GROUP), 0, -GROUP_STEP)
    return integer_type(max(bits, 2), signed, next(size for size in sizes if group % size == 0), per_token)


def quant_type(name: str) -> QuantType:
    """Returns the type of this name, in any case."""
    if match := _INTEGER_NAME.fullmatch(name.upper()):
        unsigned, bits, group, per_token = match.groups()
        return integer_type(int(bits), not unsigned, int(group), bool(per_token))
    try:
        return _BY_NAME[name.upper()]
    except KeyError:
        raise InputError(f"unknown tensor type {name!r}; known: {', '.join(_BY_NAME)}") from None
