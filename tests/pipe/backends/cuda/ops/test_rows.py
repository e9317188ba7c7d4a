"""Ops within a row, and those with a recurrent state, against the torch back end."""

import gguf
import numpy as np
import pytest

from pipe.program.batch import Chunk
from pipe.program.ops import Activation, SigmoidRouting, SoftmaxRouting
from tests.support.models.random_weights import random_tensor
from tests.support.op_inputs import assert_close, normal, stateless
from tests.support.rollbacks import ROLLBACK_ROWS, recurrent_ops, with_and_without_rollbacks


@pytest.mark.parametrize("width", [1, 7, 100, 1031])
def test_norm_scale_and_add(build, rng, width):
    def body(record, x, y):
        return record.add(record.norm(x, "n", 1e-3), record.scale(record.norm(y, None, 1e-3), 12.0), 0.22)

    pair = build({"n.weight": random_tensor(rng, "F16", (width,))}, [width, width], body)
    assert_close(*stateless(pair, normal(rng, 5, width), normal(rng, 5, width) / 100), 1e-5)


@pytest.mark.parametrize(("width", "heads"), [(1056, 1), (96, 2), (96, 4)])
def test_a_norm_rounds_its_output_for_a_product(build, rng, width, heads):
    tensors = {"w.weight": random_tensor(rng, "Q8_0", (40, width))}
    pair = build(tensors, [width], lambda r, x: r.linear(r.norm(x, None, 1e-5, heads), "w", 40))
    assert_close(*stateless(pair, normal(rng, 3, width)), 0.02)


def test_a_stored_factor_and_the_soft_cap(build, rng):
    def body(record, x):
        return record.soft_cap(record.scale_by(x, "s"), 1.5)

    pair = build({"s.weight": random_tensor(rng, "BF16", (1,))}, [300], body)
    x = normal(rng, 3, 300) * np.float32([[1e-3], [5], [1e30]])
    np.testing.assert_allclose(*stateless(pair, x), rtol=1e-5)


@pytest.mark.parametrize("activation", Activation)
def test_gates(build, rng, activation):
    def body(record, x, logits, one_logit):
        return [record.gate(x, logits, activation, 0.8), record.gate(x, one_logit, activation)]

    x, logits = normal(rng, 3, 70), 3 * normal(rng, 3, 70)
    logits[0, :2] = -200, 200
    assert_close(*stateless(build({}, [70, 70, 1], body), x, logits, normal(rng, 3, 1)), 1e-5)


@pytest.mark.parametrize(
    ("width", "span", "by_fours"),
    [
        (6, 2, False),
        (384, 128, False),
        (4096, 2048, False),
        (12, 4, True),
        (192, 64, True),
        (4096, 4096, True),
    ],
)
def test_hadamard_rotations(build, rng, width, span, by_fours):
    pair = build({}, [width], lambda record, x: record.rotate(x, span, by_fours))
    assert_close(*stateless(pair, normal(rng, 3, width)), 1e-5)


def test_rotations_and_gates_round_their_outputs_for_a_product(build, rng):
    def body(record, x):
        return [record.linear(each, "w", 40) for each in (record.rotate(x, 16, True), record.gate(x, x))]

    pair = build({"w.weight": random_tensor(rng, "Q8_0", (40, 96))}, [96], body)
    assert_close(*stateless(pair, normal(rng, 5, 96)), 0.03)


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize(("head_dim", "pairs"), [(128, 64), (25, 7)])
def test_ops_that_know_the_position(build, rng, head_dim, pairs, halves):
    frequencies = tuple(1e4 ** -(pair / pairs) for pair in range(pairs))
    divisors = (rng.uniform(1, 8, pairs).astype(np.float32), gguf.GGMLQuantizationType.F32)

    def body(record, x):
        turned = record.rope(x, record.angles(frequencies, "divisors", 1.2), head_dim, halves)
        return record.position_scale(turned, 0.1, 8192, 1)

    pair = build({"divisors.weight": divisors}, [3 * head_dim], body)
    chunks = [Chunk([0] * 4, 8189, {}), Chunk([0] * 3, 1_000_000, {})]
    assert_close(*pair.both(chunks, [normal(rng, 7, 3 * head_dim)]), 1e-5)


def test_ops_on_heads(build, rng):
    def body(record, x, head_logits, logits):
        first, rest = record.split(x, 32, heads=3)
        joined = record.norm(record.join(rest, first, heads=3), "n", 1e-5, heads=3)
        return record.gate(record.gate(joined, head_logits), logits)

    widths = [3 * 91, 3, 3 * 91]
    pair = build({"n.weight": random_tensor(rng, "F32", (91,))}, widths, body)
    assert_close(*stateless(pair, *(normal(rng, 35, width) for width in widths)), 1e-5)


@pytest.mark.parametrize(("count", "used"), [(37, 5), (1, 1), (600, 40)])
def test_route_breaks_ties_by_the_lower_number(build, rng, count, used):
    pair = build({}, [count], lambda record, logits: record.route(logits, used))
    np.testing.assert_allclose(*stateless(pair, rng.integers(0, 9, (3, count)).astype("f4")), atol=1e-6)


@pytest.mark.parametrize(("groups", "groups_used", "normalize"), [(1, 1, False), (5, 2, True), (7, 7, True)])
def test_route_by_sigmoid(build, rng, groups, groups_used, normalize):
    def body(record, logits):
        return record.route(
            logits, 4, SigmoidRouting(record.vector("b", 35), groups, groups_used, normalize, 2.5)
        )

    pair = build({"b": random_tensor(rng, "F32", (35,))}, [35], body)
    logits = normal(rng, 60, 35)
    logits[0] -= 30  # the sum of the shares meets its floor
    np.testing.assert_allclose(*stateless(pair, logits), atol=1e-5)

    logits[1, 20] = logits[2] = np.nan
    got, _ = stateless(pair, logits)
    assert np.flatnonzero(np.isnan(got).any(1)).tolist() == [1, 2]
    assert all(len(set(row) & set(range(35))) == 4 for row in got[:, :4].tolist())


@pytest.mark.parametrize(
    ("groups", "groups_used", "normalize"), [(1, 1, False), (5, 2, False), (35, 6, True)]
)
def test_route_by_softmax(build, rng, groups, groups_used, normalize):
    def body(record, logits):
        rule = SoftmaxRouting(record.vector("s", 35), groups, groups_used, normalize, 2.5)
        return record.route(logits, 4, rule)

    pair = build({"s": random_tensor(rng, "F16", (35,))}, [35], body)
    logits = normal(rng, 20, 35)
    logits[0] += 200  # beyond exp's range
    np.testing.assert_allclose(*stateless(pair, logits), atol=1e-5)

    logits[1, 20] = np.nan
    assert np.flatnonzero(np.isnan(stateless(pair, logits)[0]).any(1)).tolist() == [1]


def test_route_without_a_bias_tells_saturated_sigmoids_apart(build, rng):
    pair = build({}, [16], lambda record, logits: record.route(logits, 2, SigmoidRouting()))
    np.testing.assert_allclose(*stateless(pair, 40 * normal(rng, 9, 16)), atol=1e-6)


@pytest.mark.parametrize(("heads", "dim", "taps"), [(3, 7, 2), (1, 128, 4), (2, 37, 5)])
def test_recurrent_ops_keep_each_sequences_state(build, rng, heads, dim, taps):
    def body(record, x, *others):
        convolved = record.convolve(x, "c", taps)
        return [convolved, record.delta_rule([convolved, *others], "s", -5.0, 1e-6)]

    width = heads * dim
    shapes = {"c.weight": (width, taps), "s_a": (heads,), "s_dt.bias": (width,)}
    widths = [width] * 4 + [heads]
    pair = build({name: random_tensor(rng, "F16", shape) for name, shape in shapes.items()}, widths, body)
    take_turns(rng, pair, widths)


@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(6, 2, 7), (2, 1, 128)])
def test_the_delta_rule_with_one_decay_for_each_head(build, rng, heads, key_heads, dim):
    scales = -rng.uniform(0.01, 1, heads).astype(np.float32), gguf.GGMLQuantizationType.F32
    widths = [key_heads * dim] * 2 + [heads * dim, heads, heads]
    tensors = {"s_a": scales, "s_dt.bias": random_tensor(rng, "F32", (heads,))}
    tensors["s_dt.bias"][0][0] = 100  # where softplus must not overflow
    tensors["s_a"][0][0] = -0.001
    take_turns(rng, build(tensors, widths, lambda r, *inputs: r.delta_rule(inputs, "s", None, 1e-6)), widths)


@pytest.mark.parametrize("by_channel", [False, True])
def test_recurrent_state_rolls_back_to_any_tentative_row(build, rng, by_channel):
    tensors, widths, body = recurrent_ops(rng, by_channel)
    pair = build(tensors, widths, body, rollback_rows=ROLLBACK_ROWS)
    assert_close(*with_and_without_rollbacks(lambda *batch: pair.on_gpu(*batch)[0], rng, widths), 1e-5)


def take_turns(rng, pair, widths):
    # Tokens, start and block. Padding must spare block 0; at last a new sequence takes over block 2.
    for batch in ([(1, 0, 2), (33, 0, 0)], [(1, 33, 0), (2, 1, 2)], [(5, 3, 2)], [(3, 0, 2), (1, 34, 0)]):
        chunks = [Chunk([0] * count, start, {"recurrent": [block]}) for count, start, block in batch]
        rows = sum(count for count, _, _ in batch)
        assert_close(*pair.both(chunks, [normal(rng, rows, each) for each in widths]), 1e-4)
