"""Matrices that come with a rotation and a low-rank part, against the plain matrices they stand for."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from bench.support.logits import exact_backend
from pipe.backends.backend import forward
from pipe.errors import InputError
from pipe.program.batch import Capacity, Chunk
from pipe.program.ops import Activation, FeedForward, Rotate
from pipe.program.program import Program
from pipe.program.recorder import ROTATION_KEY, Recorder
from tests.support.models.random_weights import write_gguf

SHAPES = {"gate": (128, 64), "up": (128, 64), "down": (64, 128)}


def hadamard(signed_span):
    """Entry by entry, from the digits of the row's and the column's number."""
    span = abs(signed_span)
    rows, columns = np.indices((span, span))
    if signed_span > 0:
        flips = sum((rows & columns) >> bit & 1 for bit in range(12))
    else:
        flips = sum((rows >> shift & 3) + (columns >> shift & 3) == 3 for shift in range(0, 12, 2))
    return (-1.0) ** flips / span**0.5


def checkpoint_of(path, tensors, spans):
    typed = {name: (data.astype("f4"), gguf.GGMLQuantizationType.F32) for name, data in tensors.items()}
    return replace(write_gguf(path, typed), metadata={ROTATION_KEY + name: spans[name] for name in spans})


def mlp_program(checkpoint):
    record = Recorder(checkpoint, [64])
    mlp = record.mlp("{}", 64, 128, limit=1.5, activation=Activation.GELU)
    return Program(record.finish([record.feed_forward(record.inputs[0], mlp)]), None)


@pytest.mark.parametrize("span", [32, 64, -16, -64])
def test_an_mlp_equals_that_of_the_matrices_that_it_stands_for(tmp_path, span):
    rng, stored, meant = np.random.default_rng(0), {}, {}
    for name, (rows, columns) in SHAPES.items():
        weight, up, down = (
            rng.normal(0, 0.15, shape) for shape in ((rows, columns), (rows, 3), (3, columns))
        )
        bias = {f"{name}.bias": rng.normal(0, 1, rows)}
        stored |= {f"{name}.weight": weight, f"{name}.svd_up": up, f"{name}.svd_down": down} | bias
        rotation = np.kron(np.eye(columns // abs(span)), hadamard(span))
        meant |= {f"{name}.weight": (weight + up @ down) @ rotation} | bias
    factored = mlp_program(checkpoint_of(tmp_path / "stored.gguf", stored, dict.fromkeys(SHAPES, span)))
    plain = mlp_program(checkpoint_of(tmp_path / "meant.gguf", meant, {}))
    assert [type(op) for op in plain.body.ops] == [FeedForward]
    assert sum(isinstance(op, Rotate) for op in factored.body.ops) == 2  # gate and up share one

    x = rng.standard_normal((5, 64), np.float32)
    got, expected = (
        forward(exact_backend(program, Capacity(5, 1, 1)), [Chunk([0] * 5, 0, {})], [x])[0]
        for program in (factored, plain)
    )
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("span", [1, 24, 128, -32, 1 << 40])
def test_a_rotation_that_does_not_fit_is_refused(tmp_path, span):
    tensors = {f"{name}.weight": np.ones(shape) for name, shape in SHAPES.items()}
    with pytest.raises(InputError, match=rf"pipe\.rotation\.up is {span}, but .* divides 64"):
        mlp_program(checkpoint_of(tmp_path / "bad.gguf", tensors, {"up": span}))


def test_experts_and_embeddings_never_lose_a_rotation_in_silence(tmp_path):
    tensors = {f"{name}.weight": np.ones((2, *shape)) for name, shape in SHAPES.items()}
    checkpoint = checkpoint_of(
        tmp_path / "x.gguf", tensors | {"table.weight": np.ones((3, 64))}, {"down": 4, "table": 4}
    )
    record = Recorder(checkpoint, [64, 2])
    with pytest.raises(InputError, match=r"down\.weight has a rotation"):
        record.experts(*record.inputs, record.mlp("{}", 64, 128, 2), 0)
    with pytest.raises(InputError, match=r"table\.weight has a rotation"):
        record.embed("table", 3, 64)
