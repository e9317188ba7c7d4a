"""Random rearrangements, read in slabs, against NumPy on the whole tensor."""

import numpy as np
import safetensors.numpy

from pipe.formats.conversion import values
from pipe.formats.conversion.layout import Piece, Weight
from pipe.formats.safetensors import index_safetensors


def test_any_rows_of_any_rearrangement(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "SLAB_VALUES", 30)
    monkeypatch.setattr(values, "BAND_VALUES", 50)
    dice = np.random.default_rng(0)
    source = dice.standard_normal((3, 8, 24), "f4")
    safetensors.numpy.save_file({"source": source}, tmp_path / "model.safetensors")
    tensors, matrix = index_safetensors(tmp_path), source.reshape(24, 24)

    def indices(count):
        first, step = int(dice.integers(4)), int(dice.integers(1, 3))
        return (
            range(first, first + count * step, step) if dice.random() < 0.5 else dice.permutation(24)[:count]
        )

    def piece():
        across, down = indices(10), indices(int(dice.integers(1, 11)))
        transposed = dice.random() < 0.5
        return Piece("source", source.shape, *((across, down) if transposed else (down, across)), transposed)

    for _ in range(100):
        pieces = (piece(), piece(), piece())
        parts = [matrix[np.ix_(each.rows, each.columns)] for each in pieces]
        expected = np.vstack(
            [part.T if each.transposed else part for each, part in zip(pieces, parts, strict=True)]
        )
        weight = Weight("weight", expected.shape, pieces, np.negative)
        np.testing.assert_array_equal(np.vstack(list(values.float_slabs(weight, tensors))), -expected)
        first, end = sorted(dice.permutation(len(expected) + 1)[:2])
        rows = [values.read_piece(each, tensors["source"]) for each in weight.pieces_of_rows(first, end)]
        np.testing.assert_array_equal(np.vstack(rows), expected[first:end])
