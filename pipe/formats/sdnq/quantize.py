"""This module quantizes one matrix as sdnq does, a band of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipe.errors import InputError
from pipe.formats.checkpoint import Tensor
from pipe.formats.sdnq.grids import Grid, encode_floats, rounded
from pipe.formats.sdnq.packing import pack_codes, packed_shape
from pipe.formats.sdnq.recipe import Recipe

BAND_VALUES = 1 << 22


class Output(NamedTuple):
    """An output is one tensor that quantizing a matrix writes."""

    name: str
    type: str
    shape: tuple[int, ...]
    transposed: bool = False


class Band(NamedTuple):
    """A band is the next rows of an output, as they would be if it were not transposed."""

    name: str
    values: np.ndarray


@dataclass(frozen=True)
class QuantizeJob:
    """This quantizes one matrix by its recipe."""

    source: Tensor
    recipe: Recipe
    embedding: bool

    @cached_property
    def outputs(self) -> list[Output]:
        (rows, columns), recipe, groups, rank = self.source.shape, self.recipe, self._groups, self._rank
        flip = recipe.bits == 8 and groups == 1 and recipe.feeds_matmul(rows, columns)
        codes: tuple[int, ...] = (rows, groups, columns // groups) if groups > 1 else (rows, columns)
        scales = (rows, groups, 1) if groups > 1 else (rows, 1)
        if recipe.bits < 8:
            codes = packed_shape(rows * columns, recipe.bits)
        parts = [("weight", "I8" if recipe.dtype == "int8" else "U8", codes, flip)]
        parts += [
            (part, self._scale_type, scales, flip) for part in ("scale", "zero_point")[: 2 - recipe.signed]
        ]
        if rank:
            kind, flip = self.source.type.name, recipe.has_matmul(rows, columns)
            parts += [("svd_up", kind, (rows, rank), flip), ("svd_down", kind, (rank, columns), flip)]
        return [
            Output(self._name(part), kind, shape[::-1] if flipped else shape, flipped)
            for part, kind, shape, flipped in parts
        ]

    def bands(self) -> Iterator[Band]:
        """Yields the bands of all outputs.

        First comes the rotation, then the removal of the low-rank part, then the rounding of what is left.
        """
        kind, down = self.source.type.name, None
        if self._rank:
            down = rounded(self._main_directions(), kind)
            yield Band(self._name("svd_down"), encode_floats(down, kind))
        for values in self._rotated():
            if down is not None:
                up = rounded(values @ down.T, kind)
                yield Band(self._name("svd_up"), encode_floats(up, kind))
                values = values - up @ down
            yield from self._quantized(values.reshape(len(values), self._groups, -1))

    @cached_property
    def _groups(self) -> int:
        rows, columns = self.source.shape
        return self.recipe.groups(rows, columns, self.embedding)

    @property
    def _rank(self) -> int:
        return min(self.recipe.svd_rank, *self.source.shape)

    @property
    def _scale_type(self) -> str:
        float_matmul = self.recipe.has_matmul(*self.source.shape) and not self.recipe.integer_matmul
        return "F32" if self.recipe.float32_scales or float_matmul else self.source.type.name

    def _name(self, part: str) -> str:
        return self.source.name.removesuffix("weight") + part

    def _rotated(self) -> Iterator[np.ndarray]:
        rows, columns = self.source.shape
        rotation = self.recipe.rotation(columns)
        step = max(BAND_VALUES // columns // 8, 1) * 8  # so that no pack straddles two bands
        for first in range(0, rows, step):
            values = self._finite(Grid(self.source, columns).floats(range(first, min(first + step, rows))))
            yield rotation.apply(values) if rotation else values

    def _main_directions(self) -> np.ndarray:
        """Returns orthonormal rows near the first right singular vectors, by seeded subspace iteration."""
        basis = np.random.default_rng(0).standard_normal((self.source.shape[1], self._rank), np.float32)
        for _ in range(self.recipe.svd_steps + 1):
            image = np.zeros(basis.shape)
            for values in self._rotated():
                image += values.T @ (values @ basis)
            basis = np.linalg.qr(self._finite(image)).Q.astype(np.float32)
        return basis.T

    def _quantized(self, groups: np.ndarray) -> Iterator[Band]:
        bits, signed, kind = self.recipe.bits, self.recipe.signed, self._scale_type
        lowest, highest = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
        if signed:
            extent = np.abs(groups).max(-1, keepdims=True)
        else:
            least = groups.min(-1, keepdims=True)
            extent = groups.max(-1, keepdims=True) - least
            groups = groups - self._finite(rounded(least, kind))
            yield Band(self._name("zero_point"), encode_floats(least[..., 0], kind))
        scales = self._finite(rounded(extent / np.float32(highest), kind))
        yield Band(self._name("scale"), encode_floats(scales[..., 0], kind))
        steps = groups / np.where(scales == 0, np.float32(np.inf), scales)
        np.clip(np.rint(steps, out=steps), lowest, highest, out=steps)
        codes = steps.astype(np.int8 if signed else np.uint8).reshape(len(groups), -1)
        yield Band(self._name("weight"), codes if bits == 8 else pack_codes(codes, bits, signed))

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise InputError(
                f"{self.source.path}: {self.source.name} holds a NaN, an infinity or too large a value"
            )
        return values
