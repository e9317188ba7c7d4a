"""This module checks a quantized matrix's tensors against each other and the config, and reads them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.reads import read_into
from pipe.formats.sdnq.grids import FLOATS, Grid
from pipe.formats.sdnq.hadamard import HadamardRotation
from pipe.formats.sdnq.packing import pack_size, packed_shape, unpack_codes
from pipe.formats.sdnq.recipe import Recipe
from pipe.units import ceil_div

COMPANIONS = ("scale", "zero_point", "svd_up", "svd_down")


@dataclass(frozen=True)
class LowRank:
    """This is the SVD part of a matrix, `up @ down`."""

    up: Grid
    down: Grid

    @property
    def rank(self) -> int:
        return self.up.columns


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix is (codes * scales + offsets + up @ down) @ rotation. Each group has a scale and an offset."""

    weight: Tensor
    shape: tuple[int, int]
    recipe: Recipe
    scales: Grid
    offsets: Grid | None
    low_rank: LowRank | None

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.columns

    @property
    def rotation(self) -> HadamardRotation | None:
        return self.recipe.rotation(self.shape[1])

    @property
    def per_token(self) -> bool:
        return self.recipe.integer_matmul and self.recipe.has_matmul(*self.shape)

    def codes(self, rows: range) -> np.ndarray:
        width, bits = self.shape[1], self.recipe.bits
        if bits == 8:
            return Grid(self.weight, width, self.scales.transposed).stored(rows)
        count, size = pack_size(bits)  # a pack may straddle two rows
        first, skipped = divmod(rows.start * width, count)
        packs = np.empty((ceil_div(rows.stop * width, count) - first, size), np.uint8)
        read_into(self.weight, packs, first * size)
        codes = unpack_codes(packs, bits, self.recipe.signed)
        return codes[skipped : skipped + len(rows) * width].reshape(-1, width)

    def values(self, rows: range) -> np.ndarray:
        groups = self.codes(rows).astype(np.float32, order="C").reshape(len(rows), -1, self.group)
        groups *= self.scales.floats(rows)[..., None]
        if self.offsets:
            groups += self.offsets.floats(rows)[..., None]
        values = groups.reshape(len(rows), -1)
        if self.low_rank:
            values += self.low_rank.up.floats(rows) @ self.low_rank.down.floats(range(self.low_rank.rank))
        return self.rotation.apply(values) if self.rotation else values


def assemble(weight: Tensor, companions: Mapping[str, Tensor], recipe: Recipe) -> Matrix:
    """Returns the matrix that these tensors make up.

    The layout is taken from the shapes wherever they show it. `companions` has at least the scale.
    """
    for tensor in companions.values():
        if tensor.type.name not in FLOATS:
            raise _fault(tensor, f"is {tensor.type.name}, but should be F32, F16 or BF16")
    scale, zero_point = companions["scale"], companions.get("zero_point")
    rows, groups, transposed = _scale_layout(scale)
    columns = _columns(weight, recipe, rows, groups, transposed)
    if recipe.signed == bool(zero_point):
        state = "has a zero_point" if zero_point else "lacks its zero_point"
        raise _fault(weight, f"{state}, but the config makes it {recipe.dtype}")
    if zero_point and zero_point.shape != scale.shape:
        raise _fault(zero_point, f"has the shape {zero_point.shape}, but its scale has {scale.shape}")
    offsets = Grid(zero_point, groups, transposed) if zero_point else None
    low_rank = _low_rank(weight, companions, recipe, rows, columns)
    return Matrix(weight, (rows, columns), recipe, Grid(scale, groups, transposed), offsets, low_rank)


def _scale_layout(scale: Tensor) -> tuple[int, int, bool]:
    """Returns the rows, the groups in each, and whether the codes are transposed.

    Square ones would hide that.
    """
    match scale.shape:
        case (rows, 1) if rows:
            return rows, 1, False
        case (1, rows) if rows:
            return rows, 1, True
        case (rows, groups, 1) if rows and groups > 1:
            return rows, groups, False
    raise _fault(scale, f"has the shape {scale.shape}; quantized convolutions and the like are not supported")


def _columns(weight: Tensor, recipe: Recipe, rows: int, groups: int, transposed: bool) -> int:
    columns = weight.nbytes * 8 // recipe.bits // rows
    if recipe.bits < 8:
        kind, shape = "U8", packed_shape(rows * columns, recipe.bits)
    else:
        kind = "I8" if recipe.signed else "U8"
        plain = (columns, rows) if transposed else (rows, columns)
        shape = (rows, groups, columns // groups) if groups > 1 else plain
    whole = columns and columns % groups == 0 and rows * columns * recipe.bits == weight.nbytes * 8
    if (weight.type.name, weight.shape) != (kind, shape) or not whole or (transposed and recipe.bits < 8):
        raise _fault(
            weight,
            f"is {weight.type.name} of shape {weight.shape}, which does not fit the config's {recipe.dtype} "
            f"and a scale for {rows} rows of {groups} group(s)",
        )
    return columns


def _low_rank(
    weight: Tensor, companions: Mapping[str, Tensor], recipe: Recipe, rows: int, columns: int
) -> LowRank | None:
    up, down = companions.get("svd_up"), companions.get("svd_down")
    if not (up or down or recipe.svd_rank):
        return None
    if not (up and down):
        raise _fault(weight, f"lacks its {'svd_down' if up else 'svd_up'}")
    # Square factors fit both ways, so the way that the config implies is tried first.
    expected = recipe.has_matmul(rows, columns)
    for transposed in (expected, not expected):
        match [shape[::-1] if transposed else shape for shape in (up.shape, down.shape)]:
            case [(height, rank), (inner, width)] if rank and (height, inner, width) == (rows, rank, columns):
                return LowRank(Grid(up, rank, transposed), Grid(down, columns, transposed))
    raise _fault(weight, f"is {rows} x {columns}, but its SVD factors are {up.shape} and {down.shape}")


def _fault(tensor: Tensor, cause: str) -> InputError:
    return InputError(f"{tensor.path}: {tensor.name} {cause}")
