"""SDNQ's integers, against their definition: weight = code * scale + offset."""

import pickle

import numpy as np
import pytest

from pipe.backends.backend import forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.torch.backend import TorchBackend
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint, Tensor
from pipe.formats.integers import pack
from pipe.formats.quants import integer_type, lossless_type, quant_type
from pipe.program.batch import Capacity, Chunk
from pipe.program.program import Program
from pipe.program.recorder import Recorder
from tests.support.integer_blocks import unpack
from tests.support.op_inputs import assert_close, normal, rounded_to_int8

CAPACITY = Capacity(micro_batch_tokens=40, head_rows=1, kv_blocks=1)
# Groups of half a vector, of no whole number of vectors, of whole vectors, and across spans and panels.
GROUPS_AND_WIDTHS = [(16, 96), (48, 288), (32, 160), (64, 576), (352, 704), (576, 576)]


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def random_parts(rng, kind, shape):
    codes = rng.integers(kind.lowest, kind.lowest + 2**kind.bits, shape)
    scales, offsets = normal(rng, 2, *shape[:-1], shape[-1] // kind.block_size) * shape[-1] ** -0.5
    return codes, scales / 2**kind.bits, None if kind.signed else offsets


def weights_of(codes, scales, offsets):
    group = codes.shape[-1] // scales.shape[-1]
    return codes * scales.repeat(group, -1).astype(float) + (
        0 if offsets is None else offsets.repeat(group, -1)
    )


def program_of(folder, matrices, widths, body):
    """`matrices` has a type and parts for each name."""
    tensors = {}
    for name, (kind, parts) in matrices.items():
        pack(*parts, kind).tofile(folder / name)
        tensors[f"{name}.weight"] = Tensor(f"{name}.weight", parts[0].shape, kind, folder / name, 0)
    record = Recorder(Checkpoint(folder, (), {}, tensors), widths)
    return Program(record.finish([body(record, *record.inputs)]), None)


def run(backend, *inputs):
    return forward(backend, [Chunk([0] * len(inputs[0]), 0, {})], inputs)[0].copy()


def clear_of_ties(rng, tokens, width):
    """Activations that int8 holds exactly, under one scale for each 32."""
    codes = rng.integers(-127, 128, (tokens, width))
    codes[:, ::32] = 127
    return (codes * 2.0 ** rng.integers(-9, -5, (tokens, 1))).astype(np.float32)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_products_and_embeddings(tmp_path, rng, isa, bits, signed):
    for group, width in GROUPS_AND_WIDTHS:
        kind = integer_type(bits, signed, group, per_token=group == width)
        parts = random_parts(rng, kind, (19, width))
        weights, matrices = weights_of(*parts), {"w": (kind, parts)}
        linear = CpuBackend(
            program_of(tmp_path, matrices, [width], lambda r, x: r.linear(x, "w", 19)), CAPACITY, threads=1
        )
        for tokens in (1, 3, 6, 35):
            x = clear_of_ties(rng, tokens, width)
            x[:, 32:64] *= 0.25
            together = run(linear, x)
            assert_close(together, x @ weights.T, 3e-5)
            assert run(linear, x[-1:]).tobytes() == together[-1].tobytes()
        embed = program_of(tmp_path, matrices, [], lambda r, width=width: r.embed("w", 19, width))
        for backend in (CpuBackend(embed, CAPACITY, threads=1), TorchBackend(embed, CAPACITY)):
            assert_close(forward(backend, [Chunk([18, 0, 7], 0, {})], ())[0], weights[[18, 0, 7]], 1e-6)


@pytest.mark.parametrize(
    "name", ["INT8_G4096_T", "INT8_G4096", "UINT8_G4096", "UINT7_G64", "UINT6_G64", "UINT4_G16"]
)
def test_the_largest_codes_do_not_overflow(tmp_path, rng, isa, name):
    kind = quant_type(name)
    codes, scales, offsets = random_parts(rng, kind, (2, 4096))
    codes[0], codes[1] = kind.lowest, kind.lowest + 2**kind.bits - 1
    program = program_of(
        tmp_path, {"w": (kind, (codes, scales, offsets))}, [4096], lambda r, x: r.linear(x, "w", 2)
    )
    backend = CpuBackend(program, CAPACITY, threads=1)
    for tokens in (2, 32):
        x = np.ones((tokens, 4096), np.float32)
        x[::2] = -1
        assert_close(run(backend, x), x @ weights_of(codes, scales, offsets).T, 1e-4)


@pytest.mark.parametrize("per_token", [True, False])
def test_activations_take_a_scale_for_each_32_in_any_batch(tmp_path, rng, isa, per_token):
    width, hidden = 128, 320
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    kinds = {name: integer_type(8, True, shape[1], per_token) for name, shape in shapes.items()}
    matrices = {name: (kind, random_parts(rng, kind, shapes[name])) for name, kind in kinds.items()}
    gate, up, down = (weights_of(*parts) for _, parts in matrices.values())
    program = program_of(
        tmp_path, matrices, [width], lambda r, x: r.feed_forward(x, r.mlp("{}", width, hidden))
    )
    backend = CpuBackend(program, CAPACITY, threads=2)
    for tokens in (1, 32):
        x = normal(rng, tokens, width)
        inputs = rounded_to_int8(x, 32)
        values = inputs @ gate.T / (1 + np.exp(-inputs @ gate.T)) * (inputs @ up.T)
        expected = rounded_to_int8(values, 32) @ down.T
        # The median, since a value at a tie may round either way.
        assert np.median(abs(run(backend, x) - expected)) < 1e-5 * expected.std()


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_packing_keeps_values_and_size(rng, bits, signed):
    kind = integer_type(bits, signed, 48)
    parts = random_parts(rng, kind, (5, 96))
    packed = pack(*parts, kind)
    assert packed.nbytes == kind.nbytes(5 * 96) == 5 * 96 * bits // 8 + parts[1].nbytes * (1 if signed else 2)
    for got, expected in zip(unpack(packed, kind), parts, strict=True):
        np.testing.assert_array_equal(got, expected)
    with pytest.raises(ValueError, match="do not fit"):
        pack(parts[0] + 2**bits, *parts[1:], kind)


def test_types_are_known_by_name():
    kind = integer_type(4, False, 1376, per_token=True)
    assert quant_type("uint4_g1376_t") == pickle.loads(pickle.dumps(kind)) == kind
    for name in ("INT8_G24", "INT9_G32", "INT4_G0", "INT8_G131072"):
        with pytest.raises(InputError, match=name):
            quant_type(name)


@pytest.mark.parametrize(
    ("bits", "group", "row", "name"),
    [
        (8, 576, 576, "INT8_G576"),
        (1, 16, 64, "INT2_G16"),
        (8, 2**17, 2**17, "INT8_G65536"),
        (4, 8, 64, "F32"),
        (4, 48, 48, "F32"),
        (12, 32, 64, "F32"),
    ],
)
def test_the_nearest_lossless_type(bits, group, row, name):
    assert lossless_type(bits, True, group, row).name == name
