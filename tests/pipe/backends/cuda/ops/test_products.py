"""The kernels that read matrices, against the torch back end, on odd shapes and random weights."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from pipe.backends.cuda.jit.variants import STANDARD, THROTTLED, Variant
from pipe.backends.cuda.launches.shapes import MATMUL_ROWS, TILE_TOKENS, pair_tiles
from pipe.formats.quants import RUNNABLE, quant_type
from pipe.program.ops import Activation
from tests.support.models.gguf_packages import dequantize
from tests.support.models.random_weights import random_tensor
from tests.support.op_inputs import assert_close, exact_in_int8, mlp_tensors, normal, random_scales, stateless

HALF_ROUNDING = 3e-3
MLPS = [
    (("F32", "F32", "BF16"), 45, 131, 2e-5),
    (("Q4_K", "F16", "F16"), 256, 75, 2e-5),
    (("Q5_1", "Q5_1", "Q4_0"), 96, 160, 0.05),  # the hidden values are rounded to int8
    (("IQ4_NL", "IQ4_NL", "Q6_K"), 32, 256, 0.05),
    (("IQ2_XS", "IQ1_M", "MXFP4"), 256, 32, 0.05),  # two code books in one kernel
]


CUBLAS, TURING = Variant(cublas_rows=33), Variant(turing=True)


def tolerance_for(tokens, on_few_rows):
    """An MLP's hidden values are rounded more coarsely for the tensor cores."""
    return max(2 * on_few_rows, 4 * HALF_ROUNDING) if tokens >= MATMUL_ROWS else on_few_rows


@pytest.mark.parametrize("kind", RUNNABLE)
def test_linear_equals_the_gguf_packages_weights(build, rng, kind):
    shapes = {1: [(5, 1032), (515, 7), (513, 72)], 32: [(5, 2144), (37, 32)], 256: [(5, 2304), (37, 256)]}
    shapes[64] = [(5, 2112), (37, 64)]
    for rows, width in shapes[quant_type(kind).block_size]:
        weight, bias = random_tensor(rng, kind, (rows, width)), random_tensor(rng, "F16", (rows,))
        pair = build({"w.weight": weight, "w.bias": bias}, [width], lambda r, x, n=rows: r.linear(x, "w", n))
        for tokens in (1, 3, 11):
            x = exact_in_int8(rng, tokens, width)
            expected = x @ dequantize(*weight).T + bias[0]
            narrowed = kind in ("F32", "BF16") and rows > 512 and tokens >= MATMUL_ROWS
            assert_close(stateless(pair, x)[0], expected, HALF_ROUNDING if narrowed else 2e-5)


@pytest.mark.parametrize("kind", ["F8_E4M3", "NVFP4"])
def test_every_e4m3_is_read_as_llama_cpp_reads_it(build, rng, kind):
    data, ggml_type = random_tensor(rng, kind, (520, 64))
    data[:, :4] = np.arange(520)[:, None] % 256
    tensors = {"w.weight": (data, ggml_type), "w.scale": (np.float32([0.3]), None)}
    pair = build(tensors, [64], lambda record, x: record.linear(x, "w", 520), CUBLAS)
    for tokens in (2, 9, 33):
        x = np.eye(tokens, 64, dtype=np.float32)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(stateless(pair, x)[0], x @ dequantize(data, ggml_type).T * 0.3, 1e-6)


@pytest.mark.parametrize("variant", [STANDARD, TURING], ids=["ampere", "turing"])
@pytest.mark.parametrize(
    ("kind", "rows", "width"), [("Q4_K", 131, 1280), ("Q6_K", 131, 256), ("F16", 513, 1031)]
)
def test_a_token_gets_the_same_bits_in_any_tile(build, rng, variant, kind, rows, width):
    tensors = {"w.weight": random_tensor(rng, kind, (rows, width))}
    pair = build(tensors, [width], lambda record, x: record.linear(x, "w", rows), variant)
    x = exact_in_int8(rng, 70, width)
    got, expected = stateless(pair, x)
    assert_close(got, expected, 2e-5)
    np.testing.assert_array_equal(stateless(pair, x[::-1].copy())[0], got[::-1])


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K"])
def test_the_variant_for_throttled_gpus(build, rng, kind):
    tensors = {"w.weight": random_tensor(rng, kind, (9, 512))}
    pair = build(tensors, [512], lambda record, x: record.linear(x, "w", 9), variant=THROTTLED)
    assert_close(*stateless(pair, exact_in_int8(rng, 3, 512)), 2e-5)


@pytest.mark.parametrize("variant", [STANDARD, CUBLAS], ids=["mma", "cublas"])
@pytest.mark.parametrize("kinds", [("Q4_K",) * 4, ("F16", "Q6_K", "F16", "Q6_K")])
def test_projections_of_one_input_and_residuals(build, rng, kinds, variant):
    heights = dict(zip("bdce", (517, 3, 70, 13), strict=True))
    tensors = {
        f"{name}.weight": random_tensor(rng, kind, (heights[name], 256))
        for name, kind in zip(heights, kinds, strict=True)
    }
    tensors |= {f"{name}.scale": random_scales((), seed) for seed, name in enumerate("bce")}

    def body(record, x, residual):
        outputs = [record.linear(x, name, rows) for name, rows in heights.items()]
        scaled_product = record.add(residual, record.linear(x, "c", 70), 0.25)
        scaled_residual = record.add(record.linear(x, "c", 70), residual, 0.25)
        return [*outputs, scaled_product, scaled_residual, record.add(outputs[2], residual)]

    pair = build(tensors, [256, 70], body, variant, tile_values=14_000)
    for tokens in (1, 2, 33):
        got, expected = stateless(pair, exact_in_int8(rng, tokens, 256), normal(rng, tokens, 70))
        assert_close(got, expected, HALF_ROUNDING if variant == CUBLAS and tokens > 32 else 2e-5)


@pytest.mark.parametrize(("kind", "dim"), [("F16", 21), ("Q5_0", 32)])
def test_head_linear(build, rng, kind, dim):
    tensors = {"w.weight": random_tensor(rng, kind, (3, 9, dim))}
    pair = build(tensors, [3 * dim], lambda record, x: record.head_linear(x, "w", 3, 9))
    for tokens in (1, 37):
        assert_close(*stateless(pair, exact_in_int8(rng, tokens, 3 * dim)), 2e-5)


@pytest.mark.parametrize(("kinds", "width", "hidden", "tolerance"), MLPS)
def test_feed_forward(build, rng, kinds, width, hidden, tolerance):
    def body(record, x):
        return record.add(x, record.feed_forward(x, record.mlp("{}", width, hidden, limit=1.5)), 3.0)

    pair = build(mlp_tensors(rng, kinds, (), width, hidden), [width], body, CUBLAS, tile_values=14_000)
    for tokens in (1, 3, 13, 41):
        got, expected = stateless(pair, exact_in_int8(rng, tokens, width))
        assert_close(got, expected, 2 * HALF_ROUNDING if tokens > 32 else tolerance_for(tokens, tolerance))


def experts(build, rng, kinds, width, hidden, count, used, weighs_input=False):
    def body(record, x, route):
        return record.experts(x, route, record.mlp("{}", width, hidden, count), 0, weighs_input)

    biased = ("down",) if weighs_input else ("gate", "up", "down")
    return build(mlp_tensors(rng, kinds, (count,), width, hidden, biased), [width, 2 * used], body)


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.SHIFTED_SWISH])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_other_activations(build, rng, activation, stack):
    def body(record, x, logits):
        mlp = record.mlp("{}", 8, 21, *stack, limit=0.7, activation=activation)
        return record.experts(x, record.route(logits, 2), mlp, 0) if stack else record.feed_forward(x, mlp)

    pair = build(mlp_tensors(rng, ["F32"] * 3, stack, 8, 21), [8, 3], body)
    for tokens in (1, 3, 33):
        got, expected = stateless(pair, normal(rng, tokens, 8), normal(rng, tokens, 3))
        assert_close(got, expected, tolerance_for(tokens, 2e-5))


def random_route(rng, tokens, count, used):
    numbers = rng.permuted(np.tile(np.arange(count), (tokens, 1)), axis=1)[:, :used]
    return np.hstack([numbers, rng.uniform(0.5, 1, (tokens, used))]).astype(np.float32)


@pytest.mark.parametrize(("count", "used", "weighs_input"), [(5, 3, False), (3, 1, True)])
@pytest.mark.parametrize(("kinds", "width", "hidden", "tolerance"), MLPS)
def test_experts(build, rng, kinds, width, hidden, tolerance, count, used, weighs_input):
    pair = experts(build, rng, kinds, width, hidden, count, used, weighs_input)
    for tokens in (1, 3, 41):
        got, expected = stateless(
            pair, exact_in_int8(rng, tokens, width), random_route(rng, tokens, count, used)
        )
        assert_close(got, expected, tolerance_for(tokens, tolerance))


@pytest.mark.parametrize("kind", ["Q2_0", "NVFP4", "F8_E4M3"])
def test_experts_whose_width_is_no_multiple_of_256(build, rng, kind):
    pair = experts(build, rng, [kind] * 3, 64, 640, 2, 1)
    for tokens in (1, 9):
        got, expected = stateless(pair, exact_in_int8(rng, tokens, 64), random_route(rng, tokens, 2, 1))
        assert_close(got, expected, tolerance_for(tokens, 2e-5 if kind == "F8_E4M3" else 0.03))


@pytest.mark.parametrize(("count", "used", "tokens"), [(11, 10, 2), (40, 2, 9)])
def test_more_experts_than_warps_or_pairs(build, rng, count, used, tokens):
    pair = experts(build, rng, ["F32"] * 3, 8, 12, count, used)
    got, expected = stateless(pair, normal(rng, tokens, 8), random_route(rng, tokens, count, used))
    assert_close(got, expected, tolerance_for(tokens, 2e-5))


@pytest.mark.parametrize("uses", [(0, 140, 0, 0), (65, 65, 1, 9), (64, 0, 48, 28)])
def test_empty_and_crowded_experts(build, rng, uses):
    pair = experts(build, rng, ["Q8_0", "Q8_0", "F16"], 160, 70, 4, 2)
    route = random_route(rng, 70, 4, 2)
    route[:, :2] = rng.permutation(np.repeat(np.arange(4), uses)).reshape(70, 2)
    assert_close(*stateless(pair, exact_in_int8(rng, 70, 160), route), 4 * HALF_ROUNDING)


def test_no_route_fills_more_tiles_than_are_launched(rng):
    for _ in range(500):
        count, used, rows = rng.integers(1, (12, 4, 200))
        op = SimpleNamespace(count=count, used=used)
        uses = rng.multinomial(rows * used, rng.dirichlet([0.3] * count))
        assert np.ceil(uses / TILE_TOKENS).sum() <= pair_tiles(op, rows)


@pytest.mark.parametrize("tokens", [7, 40])
def test_a_number_outside_the_stack_adds_nothing(build, rng, tokens):
    pair = experts(build, rng, ["F32"] * 3, 8, 12, 3, 2)
    x, route = normal(rng, tokens, 8), random_route(rng, tokens, 3, 2)
    route[:6, 0] = -1, 3, 1e30, np.nan, np.inf, -np.inf
    assert_close(*stateless(pair, x, route), 2 * HALF_ROUNDING)
    route[:, :2] = 3
    assert not stateless(pair, x, route)[0].any()


@pytest.mark.parametrize("tokens", [4, 40])
def test_huge_and_tiny_activations_survive_float16(build, rng, tokens):
    def body(record, x, logits):
        routed = record.experts(x, record.route(logits, 2), record.mlp("{}", 64, 96, 3), 0)
        return [routed, record.linear(x, "w", 64)]

    tensors = mlp_tensors(rng, ["Q8_0"] * 3, (3,), 64, 96, biased=())
    pair = build(tensors | {"w.weight": random_tensor(rng, "Q8_0", (64, 64))}, [64, 3], body)
    x = normal(rng, tokens, 64)
    x[:4] *= np.float32([1e5, 1e12, 1e-9, 0])[:, None]
    got, expected = stateless(pair, x, normal(rng, tokens, 3))
    for own, wanted in zip(got.reshape(-1, 64), expected.reshape(-1, 64), strict=True):
        assert_close(own, wanted, 0.08)


@pytest.mark.parametrize("kind", ["BF16", "F32"])
@pytest.mark.parametrize("variant", [STANDARD, CUBLAS], ids=["grouped", "cublas"])
def test_huge_and_tiny_weights_survive_float16(build, rng, kind, variant):
    rows, width = 513, 1024  # whose width is split
    weights = normal(rng, rows, width) * 10 ** rng.uniform(-20, 20, (rows, 1)).astype(np.float32)
    weights[::2] *= np.logspace(-4, 4, width, dtype=np.float32)  # so their scales keep shrinking
    weights[1::4] *= np.logspace(4, -4, width, dtype=np.float32)
    weights[3] = 0
    stored = gguf.quantize(weights, kind := gguf.GGMLQuantizationType[kind]), kind
    pair = build({"w.weight": stored}, [width], lambda record, x: record.linear(x, "w", rows), variant)
    x = normal(rng, 33, width)
    got, expected = stateless(pair, x)[0], x @ dequantize(*stored).T
    assert (np.abs(got - expected) <= HALF_ROUNDING * np.abs(expected).max(0)).all()


@pytest.mark.parametrize("tokens", [9, 40])
def test_a_nan_is_not_lost_and_stays_in_its_row(build, rng, tokens):
    def body(record, x, logits):
        return record.experts(x, record.route(logits, 2), record.mlp("{}", 64, 32, 4, limit=1.0), 0)

    pair = build(mlp_tensors(rng, ["Q8_0"] * 3, (4,), 64, 32), [64, 4], body)
    x, logits = normal(rng, tokens, 64), normal(rng, tokens, 4)
    x[3, 40] = logits[7, 3] = logits[8] = np.nan
    got, _ = stateless(pair, x, logits)
    assert np.flatnonzero(np.isnan(got).any(1)).tolist() == [3, 7, 8]
