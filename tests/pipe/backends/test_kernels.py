"""Each kernel against the torch back end, on odd shapes and random weights."""

from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise, product

import gguf
import numpy as np
import pytest

from pipe.backends.backend import forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.torch.backend import TorchBackend
from pipe.formats.quants import RUNNABLE, quant_type
from pipe.program.batch import BLOCK_TOKENS, DROPPED, Capacity, Chunk, StateCopy, Window
from pipe.program.ops import Activation, KvCache, SigmoidRouting, SoftmaxRouting
from pipe.program.program import Program
from pipe.program.recorder import Recorder
from pipe.settings import KV_TYPES
from tests.support.models.gguf_packages import dequantize
from tests.support.models.random_weights import random_tensor, write_gguf
from tests.support.op_inputs import assert_close, normal, random_scales, rounded_to_int8
from tests.support.rollbacks import ROLLBACK_ROWS, recurrent_ops, with_and_without_rollbacks

QUANTIZED = [kind for kind in RUNNABLE if quant_type(kind).block_size > 1]
WIDTHS = {1: [3, 77, 531], 32: [32, 96, 800], 64: [64, 192, 640], 256: [256, 768]}  # by the size of a block
CAPACITY = Capacity(micro_batch_tokens=300, head_rows=1, kv_blocks=40, sequences=3, window_blocks=41)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def build(tmp_path, isa):
    """Gives (cpu, torch) back ends for the ops that `body` records."""

    def build(tensors, widths, body, capacity=CAPACITY):
        record = Recorder(write_gguf(tmp_path / "ops.gguf", tensors), widths)
        program = Program(record.finish([body(record, *record.inputs)]), None)
        return CpuBackend(program, capacity, threads=3), TorchBackend(program, capacity)

    return build


def run(backends, *inputs, chunks=None):
    chunks = chunks or [Chunk([0] * len(inputs[0]), 0, {})]
    return [forward(backend, chunks, inputs)[0].copy() for backend in backends]


def sharing_a_scale(kind):
    """How many activations share a scale before weights of this type."""
    return 256 if quant_type(kind).block_size == 256 and kind != "IQ4_XS" else 32


def exact_in_int8(rng, tokens, width, *kinds):
    """Activations that rounding to int8 leaves as they are, so that no tolerance can hide a fault."""
    if width % 32:
        return normal(rng, tokens, width)
    # Under one scale for 256, a group's magnitudes must not add up to too much.
    shared = max(map(sharing_a_scale, kinds), default=32)
    most = 127 if shared == 32 else 40
    codes = rng.integers(-most, most + 1, (tokens, width // 32, 32))
    codes[..., 5] = rng.choice([-127, 127], codes.shape[:2])
    scales = 2.0 ** rng.integers(-9, -5, (tokens, width // shared, 1))
    return (codes.reshape(tokens, -1, shared) * scales).reshape(tokens, width).astype("f4")


def odd_widths(kind):
    return WIDTHS[quant_type(kind).block_size]


@pytest.mark.parametrize("kind", RUNNABLE)
def test_dequantization_equals_the_gguf_package(build, rng, kind):
    width = odd_widths(kind)[-1]
    table = random_tensor(rng, kind, (9, width))
    backends = build({"table.weight": table}, [], lambda record: record.embed("table", 9, width))
    tokens = [8, 0, 3, 3, 7]
    for got in run(backends, chunks=[Chunk(tokens, 0, {})]):
        np.testing.assert_array_equal(got, dequantize(*table)[tokens])


@pytest.mark.parametrize(("kind", "width"), [("F8_E4M3", 160), ("NVFP4", 64)])
def test_every_e4m3_is_read_as_llama_cpp_reads_it(build, rng, kind, width):
    data, ggml_type = random_tensor(rng, kind, (256, width))
    data[:, :4] = np.arange(256)[:, None]
    tensors = {"table.weight": (data, ggml_type), "table.scale": (np.float32([0.3]), None)}
    backends = build(tensors, [], lambda record: record.embed("table", 256, width))
    for got in run(backends, chunks=[Chunk(list(range(256)), 0, {})]):
        np.testing.assert_array_equal(got, dequantize(data, ggml_type) * np.float32(0.3))


@pytest.mark.parametrize("kind", RUNNABLE)
def test_linear(build, rng, kind):
    for rows, width in zip([1, 115, 37], odd_widths(kind)[::-1], strict=False):
        tensors = {
            "w.weight": random_tensor(rng, kind, (rows, width)),
            "w.bias": random_tensor(rng, "F16", (rows,)),
        }
        backends = build(tensors, [width], lambda record, x, rows=rows: record.linear(x, "w", rows))
        for tokens in (1, 2, 3, 4, 5, 7, 10, 23, 35):
            got, expected = run(backends, exact_in_int8(rng, tokens, width, kind))
            np.testing.assert_allclose(got, expected, atol=3e-5)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_activations_are_rounded_to_the_nearest_of_255_steps(build, rng, kind):
    backends = build(
        {"w.weight": random_tensor(rng, kind, (33, 1280))}, [1280], lambda r, x: r.linear(x, "w", 33)
    )
    for tokens in (1, 10):
        x = rng.standard_t(3, (tokens, 1280)).astype(np.float32)  # with outliers, as in real models
        rounded = rounded_to_int8(x, sharing_a_scale(kind)).astype(np.float32)
        assert_close(run(backends[:1], x)[0], run(backends[1:], rounded)[0], 1e-4)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_activations_that_follow_a_rows_signs_do_not_overflow(build, rng, kind):
    """Such a token has the largest dot products that any can have with that row."""
    weight = random_tensor(rng, kind, (9, 512))
    backends = build({"w.weight": weight}, [512], lambda record, x: record.linear(x, "w", 9))
    signs = np.where(dequantize(*weight) < 0, -1, 1).astype(np.float32)
    for x in (signs[:2], signs, -signs):
        assert_close(*run(backends, x), 1e-4)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_activations_without_outliers_lose_little_to_a_grown_scale(build, rng, kind):
    backends = build(
        {"w.weight": random_tensor(rng, kind, (33, 1280))}, [1280], lambda r, x: r.linear(x, "w", 33)
    )
    for x in (normal(rng, 10, 1280), rng.random((10, 1280), np.float32)):
        got, expected = run(backends, x)
        assert np.linalg.norm(got - expected) < 0.013 * np.linalg.norm(expected)


@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_the_largest_codes_do_not_overflow(build, rng, kind, fill):
    if (fill == 0 and kind in ("Q8_0", "Q2_K", "Q4_K", "Q5_K", "Q6_K")) or (
        kind.endswith("FP4") and fill % 8 == 0
    ):
        fill = 0x81  # zeros would make all their weights zero
    weight = random_tensor(rng, kind, (5, 256), fill)
    backends = build({"w.weight": weight}, [256], lambda record, x: record.linear(x, "w", 5))
    for tokens in (2, 10):
        x = np.ones((tokens, 256), np.float32)
        x[::2] = -1
        np.testing.assert_allclose(*run(backends, x), atol=2e-4, equal_nan=False)


def mlp_tensors(rng, pattern, kinds, stack, width, hidden):
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    tensors = {}
    for (name, shape), kind in zip(shapes.items(), kinds, strict=True):
        tensors[f"{pattern.format(name)}.weight"] = random_tensor(rng, kind, (*stack, *shape))
        tensors[f"{pattern.format(name)}.bias"] = random_tensor(rng, "F32", (*stack, shape[0]))
        tensors[f"{pattern.format(name)}.scale"] = random_scales(stack, len(tensors))
    return tensors


MLPS = [
    (("F32", "F16", "BF16"), 45, 131, 2e-5),
    (("Q4_K", "Q8_0", "F16"), 256, 75, 1e-4),
    (("Q5_1", "F16", "Q4_0"), 96, 352, 0.08),  # the hidden values are rounded to int8
    (("IQ4_NL", "Q4_1", "Q6_K"), 32, 256, 0.15),  # under one scale for 256, which is coarser
    (("F8_E4M3", "NVFP4", "Q2_0"), 64, 640, 0.08),
]


@pytest.mark.parametrize(("kinds", "width", "hidden", "tolerance"), MLPS)
def test_feed_forward(build, rng, kinds, width, hidden, tolerance):
    tensors = mlp_tensors(rng, "{}", kinds, (), width, hidden)
    backends = build(
        tensors, [width], lambda record, x: record.feed_forward(x, record.mlp("{}", width, hidden, limit=1.5))
    )
    for tokens in (1, 3, 13, 259):
        got, expected = run(backends, exact_in_int8(rng, tokens, width, *kinds[:2]))
        assert_close(got, expected, tolerance * (2 if tokens > 100 else 1))


@pytest.mark.parametrize(("count", "used"), [(7, 3), (2, 2), (5, 1)])
@pytest.mark.parametrize(("kinds", "width", "hidden", "tolerance"), MLPS)
def test_experts(build, rng, kinds, width, hidden, tolerance, count, used):
    tensors = mlp_tensors(rng, "{}", kinds, (count,), width, hidden)
    backends = build(
        tensors,
        [width, count],
        lambda r, x, logits: r.experts(x, r.route(logits, used), r.mlp("{}", width, hidden, count), 0),
    )
    for tokens in (1, 9, 259):
        got, expected = run(
            backends, exact_in_int8(rng, tokens, width, *kinds[:2]), normal(rng, tokens, count)
        )
        assert_close(got, expected, tolerance * (2 if tokens > 100 else 1))


def test_hidden_values_share_a_scale_for_each_256_whichever_tasks_make_them(build, rng):
    tensors = mlp_tensors(rng, "{}", ("Q8_0", "Q4_0", "Q4_K"), (3,), 64, 768)
    (cpu, _) = build(
        tensors, [64, 3], lambda r, x, logits: r.experts(x, r.route(logits, 1), r.mlp("{}", 64, 768, 3), 0)
    )

    def project(name, x, chosen):
        weights = dequantize(*tensors[f"{name}.weight"]).astype(float)
        weights *= tensors[f"{name}.scale"][0][:, None, None]
        return (weights @ x.T)[chosen, :, range(len(x))] + tensors[f"{name}.bias"][0][chosen]

    for tokens in (1, 9, 299):
        x, logits = exact_in_int8(rng, tokens, 64), normal(rng, tokens, 3) + np.float32([3, 0, 0])
        gates, ups = (project(name, x, logits.argmax(1)) for name in ("gate", "up"))
        expected = project("down", rounded_to_int8(gates / (1 + np.exp(-gates)) * ups, 256), logits.argmax(1))
        errors = abs(run([cpu], x, logits)[0] - expected).max(1) / expected.std()
        assert (
            np.quantile(errors, 0.9) < 1e-4 and errors.max() < 0.03
        )  # a value at a tie may round either way


@pytest.mark.parametrize("used", [1, 3])
def test_experts_whose_weights_scale_their_input(build, rng, used):
    tensors = mlp_tensors(rng, "{}", ("F32", "Q8_0", "F16"), (5,), 64, 75)
    del tensors["gate.bias"], tensors["up.bias"]

    def body(record, x, logits):
        route = record.route(logits, used, SigmoidRouting())
        return record.experts(x, route, record.mlp("{}", 64, 75, 5), 0, weighs_input=True)

    backends = build(tensors, [64, 5], body)
    for tokens in (1, 9, 299):
        assert_close(*run(backends, exact_in_int8(rng, tokens, 64), normal(rng, tokens, 5)), 1e-4)


def test_raw_logits_choose_where_sigmoids_would_tie(build):
    backends = build({}, [4], lambda record, logits: record.route(logits, 2, SigmoidRouting()))
    for got in run(backends, np.array([[30, -1, 50, 40], [-200, 0, -300, -100]], np.float32)):
        np.testing.assert_allclose(got, [[2, 3, 1, 1], [1, 3, 0.5, 0]], atol=1e-6)


def test_position_scale_steps_one_position_before_the_chunk_ends(build):
    backends = build({}, [3], lambda record, x: record.position_scale(x, 0.1, 8192, 1))
    chunks = [Chunk([0] * 2, 8190, {}), Chunk([0], 3 * 8192, {})]
    for got in run(backends, np.ones((3, 3), np.float32), chunks=chunks):
        np.testing.assert_allclose(got.T, [1 + 0.1 * np.log([1, 2, 4])] * 3, rtol=1e-6)


def test_route_breaks_ties_by_the_lower_number(build, rng):
    backends = build({}, [37], lambda record, logits: record.route(logits, 5))
    got, expected = run(backends, rng.integers(0, 9, (50, 37)).astype(np.float32))
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize("width", [1, 7, 100, 1031])
def test_norm_scale_and_add(build, rng, width):
    def body(record, x, y):
        return record.add(record.norm(x, "n", 1e-3), record.scale(y, 12.0), 0.22)

    backends = build({"n.weight": random_tensor(rng, "F16", (width,))}, [width, width], body)
    assert_close(*run(backends, normal(rng, 19, width), normal(rng, 19, width) / 100), 1e-5)


@pytest.mark.parametrize(("head_dim", "pairs"), [(64, 32), (10, 5), (25, 7)])
@pytest.mark.parametrize("halves", [False, True])
def test_rope(build, rng, head_dim, pairs, halves):
    frequencies = tuple(1e4 ** -(pair / pairs) for pair in range(pairs))
    divisors = (rng.uniform(1, 8, pairs).astype(np.float32), gguf.GGMLQuantizationType.F32)

    def body(record, x):
        return record.rope(x, record.angles(frequencies, "divisors", 1.2), head_dim, halves)

    backends = build({"divisors.weight": divisors}, [3 * head_dim], body)
    chunks = [Chunk([0] * 4, 0, {}), Chunk([0] * 3, 100_000, {})]
    assert_close(*run(backends, normal(rng, 7, 3 * head_dim), chunks=chunks), 1e-5)


@pytest.mark.parametrize("kind", ["F16", "Q5_0"])
def test_ops_on_heads(build, rng, kind):
    def body(record, x, head_logits, logits):
        first, rest = record.split(x, 32, heads=3)
        joined = record.join(rest, record.head_linear(first, "w", 3, 9), heads=3)
        return record.gate(record.gate(record.norm(joined, "n", 1e-5, heads=3), head_logits), logits)

    tensors = {"w.weight": random_tensor(rng, kind, (3, 9, 32)), "n.weight": random_tensor(rng, "F32", (41,))}
    backends = build(tensors, [192, 3, 123], body)
    for tokens in (1, 260):
        inputs = exact_in_int8(rng, tokens, 192), normal(rng, tokens, 3), normal(rng, tokens, 123)
        assert_close(*run(backends, *inputs), 1e-4)


@pytest.mark.parametrize(("groups", "groups_used", "normalize"), [(1, 1, False), (5, 2, True), (7, 7, True)])
def test_route_by_sigmoid(build, rng, groups, groups_used, normalize):
    def body(record, logits):
        return record.route(
            logits, 4, SigmoidRouting(record.vector("b", 35), groups, groups_used, normalize, 2.5)
        )

    backends = build({"b": random_tensor(rng, "F32", (35,))}, [35], body)
    np.testing.assert_allclose(*run(backends, normal(rng, 200, 35)), atol=1e-5)


@pytest.mark.parametrize(
    ("groups", "groups_used", "normalize"), [(1, 1, False), (5, 2, True), (35, 4, False)]
)
def test_route_by_softmax(build, rng, groups, groups_used, normalize):
    def body(record, logits):
        return record.route(
            logits, 4, SoftmaxRouting(record.vector("s", 35), groups, groups_used, normalize, 2.5)
        )

    backends = build({"s": random_tensor(rng, "F32", (35,))}, [35], body)
    np.testing.assert_allclose(*run(backends, normal(rng, 200, 35)), atol=1e-5)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("logits", [1, 3, 33])
def test_each_activation_gates(build, rng, activation, logits):
    backends = build({}, [33, logits], lambda record, x, gates: record.gate(x, gates, activation, 2.5))
    assert_close(*run(backends, 3 * normal(rng, 20, 33), 3 * normal(rng, 20, logits)), 1e-5)


def test_soft_cap(build, rng):
    backends = build({}, [9001], lambda record, x: record.soft_cap(x, 30.0))
    x = normal(rng, 3, 9001) * np.float32([[0.01], [30], [1e6]])
    np.testing.assert_allclose(*run(backends, x), atol=2e-5)


@pytest.mark.parametrize(("span", "by_fours"), [(2, False), (128, False), (4, True), (64, True)])
def test_rotate(build, rng, span, by_fours):
    backends = build({}, [3 * span], lambda record, x: record.rotate(x, span, by_fours))
    assert_close(*run(backends, normal(rng, 5, 3 * span)), 1e-5)


def test_delta_rule_with_one_decay_for_each_head_and_shared_keys(build, rng):
    tensors = {"s_a": (-rng.uniform(0.1, 2, 6).astype("f4"), gguf.GGMLQuantizationType.F32)}
    tensors["s_dt.bias"] = random_tensor(rng, "F32", (6,))
    widths = [2 * 20, 2 * 20, 6 * 20, 6, 6]
    backends = build(tensors, widths, lambda record, *inputs: record.delta_rule(inputs, "s", None, 1e-6))
    for start, rows in ((0, 30), (30, 1)):
        chunks = [Chunk([0] * rows, start, {"recurrent": [1]})]
        assert_close(*run(backends, *(normal(rng, rows, each) for each in widths), chunks=chunks), 1e-4)


@pytest.mark.parametrize(("heads", "dim", "taps"), [(3, 7, 2), (2, 128, 4), (5, 70, 5)])
def test_recurrent_ops_keep_each_sequences_state(build, rng, heads, dim, taps):
    def body(record, x, keys, values, decays, strengths):
        return record.delta_rule(
            [record.convolve(x, "c", taps), keys, values, decays, strengths], "s", -5.0, 1e-6
        )

    width = heads * dim
    shapes = {"c.weight": (width, taps), "s_a": (heads,), "s_dt.bias": (width,)}
    widths = [width] * 4 + [heads]
    backends = build({name: random_tensor(rng, "F32", shape) for name, shape in shapes.items()}, widths, body)
    # Tokens, start and slot. A new sequence takes over slot 2 in the last micro-batch.
    for batch in ([(1, 0, 2), (40, 0, 0)], [(1, 40, 0), (2, 1, 2)], [(9, 3, 2)], [(3, 0, 2), (1, 41, 0)]):
        chunks = [Chunk([0] * count, start, {"recurrent": [slot]}) for count, start, slot in batch]
        rows = sum(count for count, _, _ in batch)
        assert_close(*run(backends, *(normal(rng, rows, each) for each in widths), chunks=chunks), 1e-4)


@pytest.mark.parametrize("by_channel", [False, True])
def test_recurrent_state_rolls_back_to_any_tentative_row(build, rng, by_channel):
    tensors, widths, body = recurrent_ops(rng, by_channel, dim=70)
    cpu, reference = build(tensors, widths, body, replace(CAPACITY, rollback_rows=ROLLBACK_ROWS))
    own = with_and_without_rollbacks(lambda *batch: forward(cpu, *batch)[0], rng, widths)
    np.testing.assert_array_equal(*own)
    assert_close(*with_and_without_rollbacks(lambda *batch: forward(reference, *batch)[0], rng, widths), 1e-5)
    for backend in (cpu, reference):
        with pytest.raises(IndexError, match="cannot roll back"):
            forward(
                backend,
                [Chunk([0], 60, {"recurrent": [0]}, (), 6)],
                [normal(rng, 1, each) for each in widths],
            )


def attention_backends(build, heads, kv_heads, head_dim, latent_dim=0, *, window=None, types=("f16", "f16")):
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    cache = KvCache(0, kv_heads, head_dim, latent_dim, window)

    def body(record, queries, keys, values):
        return record.attention(queries, keys, None if latent_dim else values, cache, 2 / head_dim**0.5)

    return widths, build({}, widths, body, replace(CAPACITY, key_type=types[0], value_type=types[1]))


@pytest.mark.parametrize(
    "shape", [(4, 2, 64), (3, 3, 10), (7, 1, 100), (50, 1, 6), (3, 1, 576, 512), (5, 1, 43, 37)]
)
@pytest.mark.parametrize("types", list(product(KV_TYPES, repeat=2)), ids="-".join)
def test_attention_over_scattered_blocks(build, rng, shape, types):
    widths, backends = attention_backends(build, *shape, types=types)
    blocks = rng.permutation(CAPACITY.kv_blocks).tolist()
    tables, lengths = [blocks[:20], blocks[20:]], [0, 0]
    for counts in ([1, 31], [249, 1], [13, 1], [1, 257], [280, 1], [1, 1]):
        chunks = [
            Chunk([0] * n, at, {"full": table}) for n, at, table in zip(counts, lengths, tables, strict=True)
        ]
        got, expected = run(backends, *(normal(rng, sum(counts), width) for width in widths), chunks=chunks)
        np.testing.assert_allclose(got, expected, atol=2e-5)
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]


@pytest.mark.parametrize("window", [None, Window(700, False)])
def test_attention_far_into_a_text_has_the_same_bits_in_splits_and_in_long_chunks(build, rng, window):
    cache, widths = KvCache(0, 2, 16, window=window), [64, 32, 32]
    sinks = (np.float32([-3, 2, 9, 200]), gguf.GGMLQuantizationType.F32)

    def body(record, *inputs):
        return record.attention(*inputs, cache, 0.5, record.vector("sinks", 4))

    capacity = Capacity(micro_batch_tokens=1000, head_rows=1, kv_blocks=140, window_blocks=140)
    backends = build({"sinks": sinks}, widths, body, capacity)
    inputs, tables = (
        [normal(rng, 4400, each) for each in widths],
        {cache.group: rng.permutation(140).tolist()},
    )

    def feed(start, end, among=backends):
        return run(among, *(x[start:end] for x in inputs), chunks=[Chunk([0] * (end - start), start, tables)])

    for start, end in pairwise([0, 260, 1100, 2000, 2900, 3500, 4358]):
        whole, expected = feed(start, end)
        np.testing.assert_allclose(whole, expected, atol=2e-5)
        for first, last in pairwise([end - 20, end - 11, end - 3, end - 1, end]):
            assert (
                feed(first, last, backends[:1])[0].tobytes() == whole[first - start : last - start].tobytes()
            )


@pytest.mark.parametrize("shape", [(4, 2, 64), (7, 1, 100), (20, 1, 160, 96)])
@pytest.mark.parametrize("kind", KV_TYPES)
def test_attention_has_the_same_bits_in_any_chunks(build, rng, shape, kind):
    widths, (cpu, _) = attention_backends(build, *shape, types=(kind, kind))
    inputs, tables = [normal(rng, 290, width) for width in widths], {"full": rng.permutation(10).tolist()}

    def in_chunks(*ends):
        return b"".join(
            run([cpu], *(x[a:b] for x in inputs), chunks=[Chunk([0] * (b - a), a, tables)])[0].tobytes()
            for a, b in pairwise([0, *ends, 290])
        )

    assert in_chunks(1, 2, 35, 100, 250, 255, 256, 257, 259, 267, 289) == in_chunks()


@pytest.mark.parametrize("kind", RUNNABLE)
def test_a_token_has_the_bits_that_it_has_alone_among_any_others(build, rng, kind):
    width = odd_widths(kind)[-1]
    weight, x = random_tensor(rng, kind, (83, width)), normal(rng, 40, width)
    backends = build({"w.weight": weight}, [width], lambda record, x: record.linear(x, "w", 83))[:1]
    alone = np.concatenate([run(backends, row[None])[0] for row in x])
    for rows in (2, 3, 4, 5, 6, 9, 32, 40):
        assert run(backends, x[:rows])[0].tobytes() == alone[:rows].tobytes()


def test_matrices_that_share_an_input_give_what_each_gives_by_itself(build, rng):
    kinds = {"Q4_K": 70, "F16": 3, "Q6_K": 33, "Q5_K": 16, "Q8_0": 130}
    tensors = {f"{kind}.weight": random_tensor(rng, kind, (rows, 512)) for kind, rows in kinds.items()}

    def body(record, x):
        return reduce(partial(record.join, heads=1), [record.linear(x, *each) for each in kinds.items()])

    backends = build(tensors, [512], body)
    for tokens in (1, 259):
        np.testing.assert_allclose(*run(backends, exact_in_int8(rng, tokens, 512, *kinds)), atol=3e-5)


@pytest.mark.parametrize("size", [1, 5, 64, 300])
@pytest.mark.parametrize("chunked", [False, True])
def test_windowed_attention_needs_no_dropped_block(build, rng, size, chunked):
    window = Window(size, chunked)
    widths, backends = attention_backends(build, 2, 1, 16, window=window)
    queries, keys, values = (normal(rng, 640, width).astype(np.float16).astype("f4") for width in widths)
    # DROPPED is -1, which as an index would mean the last block: fill that with NaNs.
    poison = (np.full((32, width), np.nan, "f4") for width in widths)
    run(backends, *poison, chunks=[Chunk([0] * 32, 0, {"windowed": [40]})])
    rows, columns = np.indices((640, 640))
    seen = (columns <= rows) & (columns // size == rows // size if chunked else columns > rows - size)
    weights = np.exp(queries[:, :16].astype("f8") @ keys.T / 2) * seen
    expected = weights @ values / weights.sum(1, keepdims=True)
    table, start = rng.permutation(20).tolist(), 0
    for count in (1, 250, 13, 1, 35, 1, 290, 1, 48):
        dropped, own = window.first_visible(start) // BLOCK_TOKENS, slice(start, start + count)
        chunk = Chunk([0] * count, start, {"windowed": [DROPPED] * dropped + table[dropped:]})
        for got in run(backends, queries[own], keys[own], values[own], chunks=[chunk]):
            np.testing.assert_allclose(got[:, :16], expected[own], atol=2e-5)
        start += count


def test_q8_0_values_are_rounded_as_the_gguf_package_does(build, rng):
    widths, backends = attention_backends(build, 1, 1, 96, window=Window(1, False), types=("f16", "q8_0"))
    queries, keys, values = (normal(rng, 30, width) for width in widths)
    values[3, 32:64] = 0
    kind = gguf.GGMLQuantizationType.Q8_0
    for got in run(backends, queries, keys, values, chunks=[Chunk([0] * 30, 0, {"windowed": [0]})]):
        np.testing.assert_allclose(got, dequantize(gguf.quantize(values, kind), kind), rtol=1e-6)


@pytest.mark.parametrize("kind", KV_TYPES)
@pytest.mark.parametrize("shape", [(4, 2, 40), (3, 1, 43, 37)])
def test_a_copied_block_reads_like_its_source(build, rng, shape, kind):
    widths, backends = attention_backends(build, *shape, types=(kind, kind))
    run(backends, *(normal(rng, 20, width) for width in widths), chunks=[Chunk([0] * 20, 0, {"full": [3]})])
    for backend in backends:
        backend.copy_state(StateCopy("full", 3, 7))
    inputs = [normal(rng, 2, width) for width in widths]
    source, target = (run(backends, *inputs, chunks=[Chunk([0] * 2, 20, {"full": [at]})]) for at in (3, 7))
    np.testing.assert_array_equal(source, target)


@pytest.mark.parametrize("kind", KV_TYPES)
def test_a_nan_in_the_cache_is_not_lost(build, rng, kind):
    widths, backends = attention_backends(build, 1, 1, 32, types=(kind, kind))
    queries, keys, values = (normal(rng, 1, width) for width in widths)
    values[0, 5] = np.nan
    for got in run(backends, queries, keys, values, chunks=[Chunk([0], 0, {"full": [0]})]):
        assert np.isnan(got[0, 5])


def test_attention_ignores_what_an_earlier_sequence_left_and_saturates_large_values(build, rng):
    widths, backends = attention_backends(build, 2, 1, 16)
    run(
        backends,
        *(np.full((32, width), np.nan, "f4") for width in widths),
        chunks=[Chunk([0] * 32, 0, {"full": [3]})],
    )
    queries, keys, values = (normal(rng, 5, width) for width in widths)
    values[0, :3] = 1e9, -1e9, 1e-7
    got, expected = run(backends, queries, keys, values, chunks=[Chunk([0] * 5, 0, {"full": [3]})])
    assert got[0, :3].tolist() == [65504, -65504, np.float16(1e-7)]
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_a_nan_is_not_lost_and_stays_in_its_row(build, rng):
    tensors = mlp_tensors(rng, "{}", ["Q8_0"] * 3, (4,), 64, 32)
    (cpu, _) = build(
        tensors, [64, 4], lambda r, x, logits: r.experts(x, r.route(logits, 2), r.mlp("{}", 64, 32, 4), 0)
    )
    x, logits = normal(rng, 20, 64), normal(rng, 20, 4)
    x[3, 40] = logits[7, 3] = np.nan
    (got,) = run([cpu], x, logits)
    assert np.flatnonzero(np.isnan(got).any(1)).tolist() == [3, 7]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_1", "Q4_K", "Q6_K"])
def test_an_infinite_activation_gives_nans_in_any_batch(build, rng, kind):
    backends = build(
        {"w.weight": random_tensor(rng, kind, (20, 256))}, [256], lambda r, x: r.linear(x, "w", 20)
    )
    for tokens, infinity in product((1, 5), (np.inf, -np.inf)):
        x = normal(rng, tokens, 256)
        x[0, 7] = infinity
        (got,) = run(backends[:1], x)
        assert np.isnan(got[0]).all() and np.isfinite(got[1:]).all()


def test_indices_out_of_bounds_are_refused(build, rng):
    widths, (cpu, _) = attention_backends(build, 1, 1, 8)
    for start, table in ((0, [CAPACITY.kv_blocks]), (0, [-1]), (32, [0])):
        with pytest.raises(IndexError, match="block table"):
            run(
                [cpu],
                *(normal(rng, 1, width) for width in widths),
                chunks=[Chunk([0], start, {"full": table})],
            )
    cpu, _ = build(
        {"t.weight": random_tensor(rng, "F32", (9, 8))}, [], lambda record: record.embed("t", 9, 8)
    )
    with pytest.raises(IndexError, match="vocabulary"):
        run([cpu], chunks=[Chunk([9], 0, {})])
    with pytest.raises(ValueError, match="do not fit"):
        run([cpu], chunks=[Chunk([0] * 10 * CAPACITY.micro_batch_tokens, 0, {})])
