"""This module describes a GGUF tensor as a rearrangement of a checkpoint's tensors.

It reads no file.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

Indices = range | np.ndarray


@dataclass(frozen=True, eq=False)
class Piece:
    """A piece is `matrix[rows][:, columns]`, transposed or not.

    `matrix` is the source with all axes but its last joined. A vector is one row. `source_shape` is what
    config.json implies, not what a file holds.
    """

    source: str
    source_shape: tuple[int, ...]
    rows: Indices
    columns: Indices
    transposed: bool = False

    @staticmethod
    def whole(source: str, shape: tuple[int, ...]) -> "Piece":
        return Piece(source, shape, range(math.prod(shape[:-1])), range(shape[-1]))

    @property
    def height(self) -> int:
        return len(self.columns if self.transposed else self.rows)

    @property
    def width(self) -> int:
        return len(self.rows if self.transposed else self.columns)

    @property
    def keeps_rows_whole(self) -> bool:
        """Says whether each row of the result is a row of the source, so quantized rows may be copied."""
        whole = isinstance(self.columns, range) and self.columns == range(self.source_shape[-1])
        return whole and not self.transposed

    def cut(self, first: int, end: int) -> "Piece":
        """Returns the piece that gives only these rows of the result."""
        if self.transposed:
            return replace(self, columns=self.columns[first:end])
        return replace(self, rows=self.rows[first:end])

    def split(self, count: int) -> list["Piece"]:
        """Returns `count` pieces, each with an equal share of the source's rows."""
        share = len(self.rows) // count
        return [replace(self, rows=self.rows[index * share : (index + 1) * share]) for index in range(count)]

    def arrange(self, rows: np.ndarray) -> np.ndarray:
        """Returns the result, given the source's `rows` in that order. Any element type will do."""
        chosen = rows[:, as_index(self.columns)]
        return chosen.T if self.transposed else chosen


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight is the rows of `pieces` one below another, passed through the elementwise `function`.

    A tensor that follows from config.json alone has `values` instead. `storage` names the GGUF type of one
    that is not free to be quantized: F32 for vectors, routers and the like, MXFP4 where the source is that.
    """

    name: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    function: Callable[[np.ndarray], np.ndarray] | None = None
    values: np.ndarray | None = None
    storage: str | None = None

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(piece.height for piece in self.pieces)]

    def pieces_of_rows(self, first: int, end: int) -> Iterator[Piece]:
        """Yields the pieces that give these rows, which count over all axes but the last."""
        for index in range(bisect_right(self._starts, first) - 1, len(self.pieces)):
            if (start := self._starts[index]) >= end:
                break
            yield self.pieces[index].cut(max(first - start, 0), end - start)


def exponential(values: np.ndarray) -> np.ndarray:
    """Returns exp(values), rounded from float64, so that every CPU gives the same bytes."""
    with np.errstate(over="ignore"):  # a writer refuses infinities by name
        result: np.ndarray = np.exp(values, dtype=np.float64).astype(np.float32)
    return result


def as_index(indices: Indices) -> slice | np.ndarray:
    """Returns a range as a slice, and any other indices as they are.

    NumPy copies for a range, but makes a view for a slice.
    """
    return slice(indices.start, indices.stop, indices.step) if isinstance(indices, range) else indices


def runs(indices: Indices) -> Iterator[range]:
    """Yields the indices in their order, as runs of neighbours."""
    if isinstance(indices, range) and indices.step == 1:
        yield indices
        return
    listed = np.asarray(indices)
    for run in np.split(listed, np.flatnonzero(np.diff(listed) != 1) + 1):
        yield range(int(run[0]), int(run[-1]) + 1)
