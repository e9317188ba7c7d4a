"""The kernels for sparse attention and residual streams, against the torch back end."""

import numpy as np
import pytest

from pipe.program.batch import FULL, Chunk
from tests.support import sparse_ops
from tests.support.op_inputs import normal

BATCHES = ([1, 31], [61, 2], [2, 1], [35, 0], [1, 1])


def assert_agree(build, rng, program, tolerance, batches=BATCHES, **types):
    blocks = sparse_ops.blocks_needed(batches)
    sizes = {"kv_blocks": blocks, "window_blocks": blocks, "micro_batch_tokens": max(70, *map(sum, batches))}
    pair = build(*program, **sizes, **types)
    for chunks, inputs in sparse_ops.two_sequences(rng, program[1], batches):
        np.testing.assert_allclose(*pair.both(chunks, inputs), rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("case", "key_type"), list(zip(sparse_ops.ATTENTIONS, ["q8_0", "f16", "q8_0", "f16"], strict=True))
)
def test_attention_over_a_list(build, rng, case, key_type):
    assert_agree(build, rng, sparse_ops.attention(rng, case, groups=13), 3e-5, key_type=key_type)


@pytest.mark.parametrize(("heads", "ratio", "groups"), [(1, 1, 260), (5, 3, 7)])
def test_the_indexer_selects_the_same_groups(build, rng, heads, ratio, groups):
    batches = (
        ([275, 3], [1, 2]) if heads == 1 else BATCHES[1:3]
    )  # more groups than threads, and several slices
    assert_agree(build, rng, sparse_ops.indexer(heads, ratio, groups), 0, batches)


@pytest.mark.parametrize(("ratio", "halves"), [(4, 2), (5, 1)])
def test_unfinished_groups_carry_over(build, rng, ratio, halves):
    assert_agree(build, rng, sparse_ops.compressor(rng, ratio, halves), 1e-5)


@pytest.mark.parametrize("count", [3, 4])
def test_residual_streams(build, rng, count):
    assert_agree(build, rng, sparse_ops.streams(rng, count), 1e-4, BATCHES[2:])


def test_a_nan_in_the_indexer_reaches_the_output_once_scores_matter(build, rng):
    program = sparse_ops.attention(rng, "latent, groups across blocks", groups=2)
    inputs = [normal(rng, 12, width) for width in program[1]]
    inputs[4][2, 0] = np.nan
    (out,) = build(*program).on_gpu([Chunk([0] * 12, 0, {FULL: [1]})], inputs)
    assert np.isnan(out).all(1).tolist() == [False] * 8 + [True] * 4
