"""SDNQ's integer types, against their definition: weight = code * scale + offset."""

from contextlib import closing

import numpy as np
import pytest

from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.selfcheck.cases import Builder
from pipe.backends.cuda.selfcheck.compare import Comparison, disagreements
from pipe.formats.integers import pack
from pipe.formats.quants import quant_type
from pipe.program import ops
from pipe.program.batch import Capacity
from tests.support.op_inputs import assert_close, exact_in_int8, stateless

CAPACITY = Capacity(micro_batch_tokens=40, head_rows=1, kv_blocks=1)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("INT8_G256", 256),
        ("UINT8_G64", 2112),
        ("INT7_G48", 1056),  # a piece straddles two groups, and they are only 2-aligned
        ("UINT6_G1376_T", 1376),
        ("INT5_G32", 96),
        ("UINT4_G64", 192),
        ("UINT3_G16", 64),
        ("INT2_G16", 96),
    ],
)
def test_linear(driver, rng, tmp_path, name, width):
    kind, rows, build = quant_type(name), 7, Builder(tmp_path / "weights")
    codes = rng.integers(kind.lowest, kind.lowest + 2**kind.bits, (rows, width))
    scales, offsets = rng.normal(size=(2, rows, width // kind.block_size)).astype(np.float32)
    scales /= 2**kind.bits
    weights = codes * scales.repeat(kind.block_size, 1)
    weights += 0 if kind.signed else offsets.repeat(kind.block_size, 1)
    matrix = build.stored(kind, (rows, width), pack(codes, scales, None if kind.signed else offsets, kind))
    program = build.finish([build.op(ops.Linear, rows, build.input(width), ops.Projection(matrix))])
    with closing(Comparison(driver, program, CAPACITY)) as pair:
        for tokens in (1, 3, 35):
            x = exact_in_int8(rng, tokens, width)
            assert_close(stateless(pair, x)[0], x @ weights.T, 2e-5)


def test_an_mlp_whose_groups_are_whole_rows_is_verified_on_small_samples(driver, tmp_path, monkeypatch):
    build, narrow, wide = Builder(tmp_path / "weights"), quant_type("INT8_G256"), quant_type("UINT6_G1376_T")
    gate, down = (ops.Projection(build.tensor(*each)) for each in ((narrow, 1376, 256), (wide, 256, 1376)))
    program = build.finish([build.op(ops.FeedForward, 256, build.input(256), ops.Mlp(gate, gate, down))])
    sampled, stored = set(), Builder.stored

    def noting(self, kind, shape, data):
        sampled.add((kind.name, shape))
        return stored(self, kind, shape, data)

    monkeypatch.setattr(Builder, "stored", noting)
    assert disagreements(driver, program, CAPACITY, STANDARD) == []
    assert {(narrow.name, (64, 256)), (wide.name, (64, 1376))} <= sampled
    assert max(np.prod(shape) for _, shape in sampled) == 160 * 1376
