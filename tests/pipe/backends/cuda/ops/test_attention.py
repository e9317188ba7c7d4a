"""Paged attention against the torch back end."""

import numpy as np
import pytest

from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.launches import shapes
from pipe.program.batch import BLOCK_TOKENS, DROPPED, Chunk, StateCopy, Window
from pipe.program.ops import KvCache
from tests.support.models.random_weights import random_tensor
from tests.support.op_inputs import assert_close, normal

FLOAT32, AMPERE, TURING = Variant(tensor_cores=False), Variant(), Variant(turing=True)


def attention(build, heads, cache, variant=FLOAT32, **capacity):
    widths = [heads * cache.head_dim] + [cache.heads * cache.head_dim] * 2

    def body(record, queries, keys, values):
        return record.attention(
            queries, keys, None if cache.latent_dim else values, cache, 2 / cache.head_dim**0.5
        )

    return widths, build({}, widths, body, variant, **capacity)


def converse(rng, pair, widths, cache, tables, batches, tolerance=3e-5):
    """Two sequences, whose tables lose each block as soon as no token can see it."""
    lengths = [0, 0]
    for counts in batches:
        chunks = []
        for count, start, table in zip(counts, lengths, tables, strict=True):
            gone = cache.window.first_visible(start) // BLOCK_TOKENS if cache.window else 0
            chunks += [Chunk([0] * count, start, {cache.group: [DROPPED] * gone + table[gone:]})] * (
                count > 0
            )
        got, expected = pair.both(chunks, [normal(rng, sum(counts), width) for width in widths])
        np.testing.assert_allclose(got, expected, atol=tolerance, equal_nan=False)
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]


BATCHES = ([1, 31], [61, 2], [2, 1], [1, 0], [35, 34], [1, 1])
TABLES = ([7, 0, 5, 2], [3, 6, 1])
IN_FLOAT16 = 5e-3  # tensor cores take rounded queries and weights


@pytest.mark.parametrize(
    ("heads", "shape"),
    [
        (4, (2, 128)),
        (3, (3, 10)),
        (5, (1, 100)),
        (11, (1, 6)),
        (2, (1, 200)),
        (3, (1, 576, 512)),
        (2, (1, 512)),
        (5, (1, 43, 37)),
    ],
)
def test_scattered_blocks(build, rng, heads, shape):
    widths, pair = attention(build, heads, cache := KvCache(0, *shape))
    converse(rng, pair, widths, cache, TABLES, BATCHES)


@pytest.mark.parametrize("most_splits", [1, 2])
def test_a_warp_takes_several_blocks(build, rng, monkeypatch, most_splits):
    monkeypatch.setattr(shapes, "_MOST_SPLITS", most_splits)
    widths, pair = attention(build, 2, cache := KvCache(0, 1, 16))
    converse(rng, pair, widths, cache, TABLES, BATCHES)


def test_many_splits_are_merged(build, rng):
    widths, pair = attention(build, 1, KvCache(0, 1, 4), kv_blocks=80)
    long_table = [*rng.integers(0, 2, 75).tolist(), 2]  # two blocks over and over stand in for a long text
    for chunk in (Chunk([0] * 64, 0, {"full": [0, 1]}), Chunk([0], 75 * BLOCK_TOKENS, {"full": long_table})):
        got, expected = pair.both([chunk], [normal(rng, len(chunk.tokens), width) for width in widths])
        np.testing.assert_allclose(got, expected, atol=3e-5, equal_nan=False)


@pytest.mark.parametrize("most_splits", [1, 2, 256])
@pytest.mark.parametrize("window", [Window(40, True), Window(32, True), Window(21, False), Window(1, False)])
def test_windows_never_touch_dropped_blocks(build, rng, monkeypatch, window, most_splits):
    monkeypatch.setattr(shapes, "_MOST_SPLITS", most_splits)
    widths, pair = attention(build, 3, cache := KvCache(0, 1, 16, window=window))
    converse(rng, pair, widths, cache, TABLES, BATCHES)


@pytest.mark.parametrize(
    ("shape", "key_type", "value_type"),
    [
        ((2, 100), "q8_0", "q8_0"),
        ((1, 43, 37), "q8_0", "f16"),
        ((2, 40), "f16", "q8_0"),
        ((2, 40), "q8_0", "f16"),
    ],
)
def test_quantized_caches(build, rng, shape, key_type, value_type):
    widths, pair = attention(build, 2, cache := KvCache(0, *shape), key_type=key_type, value_type=value_type)
    converse(rng, pair, widths, cache, TABLES, BATCHES)


@pytest.mark.parametrize(
    ("heads", "shape", "types", "variant"),
    [
        (10, (2, 128), ("f16", "f16"), AMPERE),
        (3, (3, 10), ("f16", "f16"), TURING),
        (3, (1, 100), ("q8_0", "q8_0"), TURING),
        (6, (2, 40), ("f16", "q8_0"), AMPERE),
        (2, (1, 200), ("f16", "f16"), AMPERE),
        (1, (1, 512), ("f16", "f16"), AMPERE),
        (1, (1, 576, 512), ("f16", "f16"), AMPERE),
        (35, (1, 270, 37), ("q8_0", "f16"), AMPERE),
    ],
)
def test_tensor_cores(build, rng, heads, shape, types, variant):
    cache, kinds = KvCache(0, *shape), dict(zip(("key_type", "value_type"), types, strict=True))
    widths, pair = attention(build, heads, cache, variant, **kinds)
    batches = BATCHES if cache.head_dim <= 256 else ([1, 2], [34, 0], [1, 1])
    converse(rng, pair, widths, cache, TABLES, batches, IN_FLOAT16)


@pytest.mark.parametrize("most_splits", [1, 2, 256])
@pytest.mark.parametrize("window", [None, Window(40, True), Window(21, False), Window(1, False)])
def test_windows_and_splits_on_tensor_cores(build, rng, monkeypatch, window, most_splits):
    monkeypatch.setattr(shapes, "_MOST_SPLITS", most_splits)
    widths, pair = attention(build, 5, cache := KvCache(0, 1, 16, window=window), AMPERE)
    converse(rng, pair, widths, cache, TABLES, ([61, 2], [2, 33], [60, 0]), IN_FLOAT16)


def test_steps_of_half_a_block_follow_a_window(build, rng, monkeypatch):
    monkeypatch.setattr(shapes, "_MOST_SPLITS", 2)
    widths, pair = attention(build, 1, cache := KvCache(0, 1, 200, window=Window(43, False)), AMPERE)
    converse(rng, pair, widths, cache, TABLES, ([61, 0], [66, 0]), IN_FLOAT16)


@pytest.mark.parametrize("slope", [0.05, 3, -3])
def test_scores_that_keep_rising_or_falling(build, rng, monkeypatch, slope):
    monkeypatch.setattr(shapes, "_MOST_SPLITS", 1)
    widths, pair = attention(build, 1, KvCache(0, 1, 16), AMPERE, micro_batch_tokens=128)
    queries, keys, values = (normal(rng, 128, width) for width in widths)
    queries[:, 0], keys[:, 0] = 2 * np.log(2), slope * np.arange(128)  # whole powers of two, once scaled
    got, expected = pair.both([Chunk([0] * 128, 0, {"full": TABLES[0]})], [queries, keys, values])
    np.testing.assert_allclose(got, expected, atol=IN_FLOAT16, equal_nan=False)


@pytest.mark.parametrize("most_splits", [1, 256])
@pytest.mark.parametrize("window", [None, Window(21, False)])
def test_sinks(build, rng, monkeypatch, window, most_splits):
    monkeypatch.setattr(shapes, "_MOST_SPLITS", most_splits)

    def body(record, *inputs):
        return record.attention(*inputs, cache, 0.5, record.vector("sinks", 4))

    cache, widths = KvCache(0, 2, 16, window=window), [64, 32, 32]
    pair = build({"sinks": (np.float32([-200, 0.5, 3, 200]), None)}, widths, body)
    converse(rng, pair, widths, cache, TABLES, BATCHES, IN_FLOAT16)


def test_layers_share_rotated_keys_and_their_cache(build, rng):
    def body(record, queries, keys, values):
        doubling = record.angles((0.0, 0.0), None, 2.0)  # exact, so that no key rounds the other way
        keys = record.rope(keys, doubling, 16, halves=True)
        for _ in range(2):
            queries = record.attention(queries, keys, values, cache, 0.25)
        return queries

    cache, widths = KvCache(0, 1, 16), [32, 16, 16]
    converse(rng, build({}, widths, body, FLOAT32), widths, cache, TABLES, BATCHES)


@pytest.mark.parametrize(("tensor_cores", "halves"), [(True, False), (True, True), (False, False)])
def test_rotation_before_and_rounding_after(build, rng, tensor_cores, halves):
    def body(record, queries, keys, values):
        angles = record.angles((1.0, 0.3, 0.1), "none", 1.1)
        turned = (record.rope(x, angles, 24, halves) for x in (queries, keys))
        mixed = record.attention(*turned, values, KvCache(0, 2, 24), 0.3)
        return [mixed, record.linear(mixed, "w", 9)]

    widths = [96, 48, 48]
    pair = build(
        {"w.weight": random_tensor(rng, "Q8_0", (9, 96))}, widths, body, Variant(tensor_cores=tensor_cores)
    )
    for batch in ([(0, 33)], [(33, 3), (0, 35)], [(36, 3)]):
        tables = zip(batch, ([4, 2], [0, 1]), strict=False)
        chunks = [Chunk([0] * count, start, {"full": table}) for (start, count), table in tables]
        rows = sum(count for _, count in batch)
        got, expected = pair.both(chunks, [normal(rng, rows, width) for width in widths])
        assert_close(got[:, :96], expected[:, :96], 5e-3)  # a rotated key may round the other way
        assert_close(got[:, 96:], expected[:, 96:], 0.04)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_nans_come_through_but_are_not_inherited_and_large_values_saturate(build, rng, kind):
    widths, pair = attention(build, 2, KvCache(0, 1, 100), key_type=kind, value_type=kind)
    whole_block = [Chunk([0] * 32, 0, {"full": [3]})]
    for spoiled in range(3):
        inputs = [normal(rng, 32, width) for width in widths]
        inputs[spoiled][:, 5] = np.nan
        assert np.isnan(pair.on_gpu(whole_block, inputs)[0]).any(1).all()

    queries, keys, values = (normal(rng, 5, width) for width in widths)
    values[0, :2] = 1e9, -1e9
    got, expected = pair.both([Chunk([0] * 5, 0, {"full": [3]})], [queries, keys, values])
    np.testing.assert_allclose(got[0, :2], [65504, -65504], rtol=1e-3)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("kind", "variant"), [("f16", AMPERE), ("q8_0", TURING)])
def test_nans_and_large_values_on_tensor_cores(build, rng, kind, variant):
    widths, pair = attention(build, 1, KvCache(0, 1, 100), variant, key_type=kind, value_type=kind)
    for spoiled in range(3):
        inputs = [normal(rng, 64, width) for width in widths]
        inputs[spoiled][:, 5] = np.nan
        assert np.isnan(pair.on_gpu([Chunk([0] * 64, 0, {"full": [3, 1]})], inputs)[0]).any(1).all()

    queries, keys, values = (normal(rng, 35, width) for width in widths)
    values[0, :2], queries[20, 7] = (1e9, -1e9), 1e9
    got, expected = pair.both([Chunk([0] * 35, 0, {"full": [3, 1]})], [queries, keys, values])
    np.testing.assert_allclose(got[0, :2], [65504, -65504], rtol=1e-3)
    np.testing.assert_allclose(got[:, 2:], expected[:, 2:], atol=IN_FLOAT16, equal_nan=False)


def test_a_copied_block_continues_the_sequence(build, rng):
    widths, pair = attention(build, 2, KvCache(0, 2, 16))
    pair.both([Chunk([0] * 7, 0, {"full": [3]})], [normal(rng, 7, width) for width in widths])
    for copy in (StateCopy("full", 3, 11), StateCopy("recurrent", 0, 11)):
        pair.executor.copy_state(pair.stream, copy)
        pair.oracle.copy_state(copy)
    assert_close(
        *pair.both([Chunk([0], 7, {"full": [11]})], [normal(rng, 1, width) for width in widths]), 1e-4
    )
