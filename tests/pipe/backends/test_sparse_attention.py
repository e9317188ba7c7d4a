"""The CPU's kernels for sparse attention and residual streams, against the torch back end."""

import numpy as np
import pytest

from pipe.backends.backend import forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.torch.backend import TorchBackend
from pipe.program.batch import FULL, Capacity, Chunk
from pipe.program.ops import KvCache
from pipe.program.program import Program
from pipe.program.recorder import Recorder
from tests.support import sparse_ops
from tests.support.models.random_weights import write_gguf
from tests.support.op_inputs import normal

BATCHES = ([1, 31], [290, 2], [2, 1], [1, 0], [35, 34], [1, 1])


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def build(tmp_path, isa):
    def build(tensors, widths, body, batches=BATCHES, **types):
        record = Recorder(write_gguf(tmp_path / "ops.gguf", tensors), widths)
        program = Program(record.finish([body(record, *record.inputs)]), None)
        blocks = sparse_ops.blocks_needed(batches)
        capacity = Capacity(max(map(sum, batches)), 1, blocks, 2, blocks, **types)
        return CpuBackend(program, capacity, threads=3), TorchBackend(program, capacity)

    return build


def assert_agree(build, rng, program, tolerance, batches=BATCHES, **types):
    backends = build(*program, batches, **types)
    for chunks, inputs in sparse_ops.two_sequences(rng, program[1], batches):
        got, expected = (forward(backend, chunks, inputs)[0] for backend in backends)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("types", [("f16", "f16"), ("q8_0", "f16"), ("f16", "q8_0")])
@pytest.mark.parametrize("case", sparse_ops.ATTENTIONS)
def test_attention_over_a_list(build, rng, case, types):
    program = sparse_ops.attention(rng, case, groups=70)  # more rows than the softmax takes at once
    assert_agree(build, rng, program, 3e-5, key_type=types[0], value_type=types[1])


@pytest.mark.parametrize(("heads", "ratio", "groups"), [(1, 1, 700), (5, 3, 7), (64, 16, 40)])
def test_the_indexer_selects_the_same_groups(build, rng, heads, ratio, groups):
    batches = ([1040, 3], [1, 50], [1, 0]) if heads != 5 else BATCHES
    assert_agree(build, rng, sparse_ops.indexer(heads, ratio, groups), 0, batches)


@pytest.mark.parametrize(("ratio", "halves"), [(4, 2), (5, 1)])
def test_unfinished_groups_carry_over(build, rng, ratio, halves):
    assert_agree(build, rng, sparse_ops.compressor(rng, ratio, halves), 1e-5, BATCHES[2:])


@pytest.mark.parametrize("count", [2, 3, 4])
def test_residual_streams(build, rng, count):
    assert_agree(build, rng, sparse_ops.streams(rng, count), 1e-4, BATCHES[2:])


def test_a_nan_in_the_indexer_reaches_the_output_once_scores_matter(build, rng):
    program = sparse_ops.attention(rng, "grouped heads", groups=2)
    inputs = [normal(rng, 20, width) for width in program[1]]
    inputs[4][3, 0] = np.nan
    for backend in build(*program):
        (out,) = forward(backend, [Chunk([0] * 20, 0, {FULL: [1]})], inputs)
        assert np.isnan(out).all(1).tolist() == [False] * 11 + [True] * 9


def test_a_damaged_selection_reads_nothing_outside_the_sequence(build, rng):
    def body(record, queries, keys, selection):
        return record.sparse_attention((queries, keys, None), KvCache(0, 1, 32, 32), 1.0, 2, selection)

    selection = np.tile(np.array([1e9, -7, np.inf, np.nan, 40], "f4"), (30, 1))
    cpu, _ = build({}, [32, 32, 5], body)
    (out,) = forward(
        cpu, [Chunk([0] * 30, 0, {FULL: [1]})], [normal(rng, 30, 32), np.ones((30, 32), "f4"), selection]
    )
    np.testing.assert_allclose(out, 1, rtol=1e-6)
