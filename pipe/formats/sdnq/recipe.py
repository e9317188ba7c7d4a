"""This module derives a layer's layout from its settings and shape.

Tensors record little of it, so both must agree.
"""

from dataclasses import dataclass

from pipe.formats.sdnq.hadamard import HadamardRotation

Version = tuple[int, ...]

ROTATES_BY_FOURS = (0, 2, 0)
MULTIPLIES_UNSIGNED = (0, 2, 2)


@dataclass(frozen=True)
class Recipe:
    """A recipe is the quantization settings of one layer."""

    version: Version
    bits: int
    signed: bool
    group_size: int  # 0 is automatic, and -1 a whole row
    use_matmul: bool
    integer_matmul: bool
    hadamard_size: int  # 0 for none
    svd_rank: int  # 0 for none
    svd_steps: int
    float32_scales: bool

    @property
    def dtype(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"

    def has_matmul(self, rows: int, columns: int) -> bool:
        """Says whether a linear layer of this shape quantizes its activations."""
        return self.use_matmul and min(rows, columns) >= 32 and rows % 16 == columns % 16 == 0

    def feeds_matmul(self, rows: int, columns: int) -> bool:
        """Says whether the quantized matmul can take the codes as they are, given one scale for each row."""
        fitting = self.integer_matmul and (self.signed or self.version >= MULTIPLIES_UNSIGNED)
        return fitting and self.has_matmul(rows, columns)

    def groups(self, rows: int, columns: int, embedding: bool) -> int:
        """Returns how many scales a row has."""
        target = self.group_size
        if target == 0 and not (self.bits >= 6 and self.feeds_matmul(rows, columns)):
            target = 2 ** (self.bits + 2 + bool(self.svd_rank) - embedding)
        if not 0 < target < columns:
            return 1
        if columns % target == 0:
            return columns // target
        # The quotient itself is passed over even where it divides the row.
        return next((count for count in range(columns // target - 1, 0, -1) if columns % count == 0), 1)

    def rotation(self, columns: int) -> HadamardRotation | None:
        if not self.hadamard_size:
            return None
        span = min(1 << (self.hadamard_size - 1).bit_length(), columns & -columns)
        power_of_four = span.bit_length() % 2 == 1
        return (
            HadamardRotation(span, power_of_four and self.version >= ROTATES_BY_FOURS) if span >= 4 else None
        )
