"""Graphs, memory, refusals, streamed experts and the verification, on the emulator."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from pipe.backends.backend import forward
from pipe.backends.cuda import sizes
from pipe.backends.cuda.batch import spans
from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.executor import LEAST_FREE_BYTES, LONG_GRAPH_BYTES, Executor
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.variants import STANDARD, Variant
from pipe.backends.cuda.launches import shapes
from pipe.backends.cuda.selfcheck.compare import Comparison, disagreements, verify_all
from pipe.backends.cuda.selfcheck.mailbox import mailbox_error
from pipe.backends.torch.backend import TorchBackend
from pipe.models.registry import load_model
from pipe.program import ops
from pipe.program.batch import Capacity, Chunk
from pipe.program.rewrites import with_pool
from tests.support.emulator.build import replacing
from tests.support.emulator.driver import EmulatedDriver
from tests.support.gpu.arrays import from_gpu, on_gpu
from tests.support.op_inputs import assert_close, mlp_tensors, normal

CAPACITY = Capacity(micro_batch_tokens=40, head_rows=3, kv_blocks=8, sequences=3, frames=2)


@pytest.fixture
def emulator():
    with closing(EmulatedDriver()) as opened:
        yield opened


@pytest.fixture
def last_layer(moe):
    return load_model(moe).record(range(3, 4))


def test_one_graph_serves_every_batch_of_a_size(emulator, last_layer, rng):
    pair = Comparison(emulator, last_layer, CAPACITY)
    pair.both([Chunk([0] * 31, 0, {"full": [5]})], [normal(rng, 31, 256)])
    for start, count, others in ((31, 3, []), (34, 3, [Chunk([0], 0, {"full": [7]})]), (37, 4, [])):
        before = emulator.calls.copy()
        chunks = [*others, Chunk([0] * count, start, {"full": [5, 1]})]
        assert_close(*pair.both(chunks, [normal(rng, count + len(others), 256)]), 0.05)
        calls = emulator.calls - before
        assert (calls["replay"], calls["await_stream"]) == (1, 1)  # the wait is the comparison's own
        assert (calls["capture"], calls["launch"]) == ((1, 14) if start == 31 else (0, 0))


@pytest.mark.parametrize("tensor_cores", [True, False])
def test_long_graphs_do_what_launches_do_and_their_padding_writes_nothing(record, rng, tensor_cores):
    def body(record, x, logits):
        mixed = record.experts(x, record.route(logits, 2), record.mlp("{}", 64, 32, 5), 0)
        return record.attention(mixed, x, x, ops.KvCache(0, 1, 64), 0.1)

    def run(pair, chunks, inputs):
        (out,) = pair.on_gpu(chunks, inputs)
        (pools,) = pair.executor._memory.pools.values()
        return out, np.hstack([from_gpu(pair._driver, pair.stream, pool, np.uint8) for pool in pools])

    program = record(mlp_tensors(rng, ["Q8_0"] * 3, (5,), 64, 32), [64, 5], body)
    capacity = replace(CAPACITY, micro_batch_tokens=50, kv_blocks=40, sequences=40, frames=1)
    variant, table = Variant(tensor_cores=tensor_cores), {"full": [0, 3, 1, 2, 4]}
    prompt = [[Chunk([0] * count, start, table)] for start, count in ((0, 33), (33, 47), (80, 35))]
    decoding = [
        [Chunk([0], start, {"full": [5 + each]}) for each in range(count)]
        for start, count in enumerate((35, 33))
    ]
    with closing(EmulatedDriver()) as roomy, closing(EmulatedDriver()) as full:
        replaying, launching = (Comparison(gpu, program, capacity, variant) for gpu in (roomy, full))
        full.free_bytes = lambda: LEAST_FREE_BYTES
        for chunks in prompt + decoding:
            rows = sum(len(chunk.tokens) for chunk in chunks)
            inputs = [normal(rng, rows, 64), normal(rng, rows, 5)]
            out, cache = run(replaying, chunks, inputs)
            with patch.object(shapes, "long_bucket", lambda rows, most: rows):
                unpadded_out, unpadded_cache = run(launching, chunks, inputs)
            assert_close(out, unpadded_out, 1e-3)  # more rows may have fewer splits
            np.testing.assert_array_equal(cache, unpadded_cache)
        assert (roomy.calls["capture"], roomy.calls["replay"], full.calls["capture"]) == (2, 5, 0)


def test_long_graphs_keep_to_their_share_of_vram_but_for_full_chunks(emulator, record, rng, monkeypatch):
    program = record({}, [4], lambda record, x: record.scale(x, 2.0))
    pair = Comparison(emulator, program, replace(CAPACITY, micro_batch_tokens=100))
    monkeypatch.setattr(
        emulator, "free_bytes", lambda: (1 << 30) - LONG_GRAPH_BYTES * emulator.calls["capture"]
    )
    for counts, replays in (([1, 99], 0), ([40], 1), ([60], 1), ([48], 2), ([100], 3)):
        x = normal(rng, sum(counts), 4)
        np.testing.assert_array_equal(pair.on_gpu([Chunk([0] * n, 0, {}) for n in counts], [x])[0], 2 * x)
        assert emulator.calls["replay"] == replays


@pytest.mark.parametrize("refused", [False, True])
def test_a_gpu_too_full_for_graphs_still_decodes(emulator, record, rng, monkeypatch, refused):
    def capture(stream, enqueue):
        raise MemoryError

    pair = Comparison(emulator, record({}, [4], lambda record, x: record.scale(x, 2.0)), CAPACITY)
    if refused:
        monkeypatch.setattr(emulator, "capture", capture)
    else:
        monkeypatch.setattr(emulator, "free_bytes", lambda: LEAST_FREE_BYTES - 1)
    with pytest.warns(UserWarning, match="no room is left for more graphs") as warnings:
        for rows in (2, 4, 1, 2, 1):
            x = normal(rng, rows, 4)
            np.testing.assert_array_equal(pair.on_gpu([Chunk([0] * rows, 0, {})], [x])[0], 2 * x)
    assert (len(warnings), emulator.calls["replay"]) == (1, 0 if refused else 2)


def test_without_tensor_cores_a_prompt_takes_the_decode_kernels(emulator, last_layer, rng):
    pair = Comparison(emulator, last_layer, CAPACITY, Variant(tensor_cores=False))
    assert_close(*pair.both([Chunk([0] * 40, 0, {"full": [5, 1]})], [normal(rng, 40, 256)]), 0.08)
    assert not emulator.calls["matmul"]


@pytest.mark.parametrize(
    ("counts", "lengths"),
    [
        ([1, 1, 500], [2, 500]),
        ([33, 0, 40, 31, 1], [33, 40, 32]),
        ([3, 64, 1], [3, 64, 1]),
        ([1] * 40, [32, 8]),
    ],
)
def test_long_chunks_attend_by_themselves(counts, lengths):
    found = spans(counts)
    assert list(map(len, found)) == lengths
    assert [row for span in found for row in span] == list(range(sum(counts)))


def test_a_row_beside_a_prompt_has_as_many_warps_as_alone(emulator, record, rng, monkeypatch):
    def body(record, queries, keys):
        return record.attention(queries, keys, keys, ops.KvCache(0, 1, 4), 1.0)

    def note(stream, kernel, grid, *rest):
        grids.append(grid)

    program, capacity = (
        record({}, [32 * 4, 4], body),
        replace(CAPACITY, micro_batch_tokens=512, kv_blocks=1024),
    )
    executor, stream, grids = Executor(emulator, program, capacity, {}), emulator.new_stream(), []
    monkeypatch.setattr(emulator, "launch", note)
    decoding, prompt = Chunk([0], 32_000, {"full": [0] * 1001}), Chunk([0] * 511, 0, {"full": [1] * 16})
    for chunks in ([decoding], [decoding, prompt]):
        executor.begin(stream, 0, chunks)
        executor.run(stream, 0, 0)
    assert grids[1] == (256, 1, 1) and grids[4:6] == grids[1:3]  # attend and merge, after each store


def test_the_head(emulator, last_layer, rng):
    pair, head = Comparison(emulator, last_layer, CAPACITY), last_layer.head
    for rows in (3, 1):
        x = normal(rng, rows, 256)
        emulator.upload(pair.stream, pair.executor.head_place(head.inputs[0], rows), x)
        pair.executor.run_head(pair.stream, rows)
        got = from_gpu(emulator, pair.stream, pair.executor.head_place(head.outputs[0], rows))
        assert_close(got.reshape(rows, -1), pair.oracle.logits([x]), 0.03)
    with pytest.raises(ValueError, match="4 rows do not fit"):
        pair.executor.run_head(pair.stream, 4)


def test_it_takes_what_the_sizes_say_and_gives_it_back(emulator, last_layer):
    free = emulator.free_bytes()
    pair = Comparison(emulator, last_layer, CAPACITY)
    weights = sum(map(sizes.weight_bytes, sizes.device_tensors(last_layer)))
    planned = weights + sizes.kv_bytes(last_layer, CAPACITY) + sizes.buffer_bytes(last_layer, CAPACITY)
    assert free - emulator.free_bytes() == planned
    pinned = sizes.host_bytes(last_layer, CAPACITY)
    assert sum(memory.nbytes for memory in emulator.pinned.values()) == pinned
    pair.close()
    assert (emulator.free_bytes(), emulator.pinned) == (free, {})


def test_no_batch_needs_more_workspace_than_the_largest(last_layer):
    capacity = replace(CAPACITY, micro_batch_tokens=700, kv_blocks=1000)
    for op in last_layer.body.ops:
        largest = sizes.temporaries(op, capacity.micro_batch_tokens, capacity)
        grouped = sizes.matmul_temporaries(op, capacity.micro_batch_tokens)
        for rows in range(1, capacity.micro_batch_tokens):
            needs = sizes.temporaries(op, rows, capacity)
            assert all(size <= largest[name] for name, size in needs.items())
            assert all(size <= grouped[name] for name, size in sizes.matmul_temporaries(op, rows).items())
            if isinstance(op, ops.Attention):
                assert 4 * rows * shapes.splits(op, rows, capacity) * op.out.width <= needs["partials"]


def test_sizing_needs_neither_torch_nor_cuda():
    script = "import sys, pipe.backends.cuda.sizes; sys.exit(bool({'torch', 'cuda'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_only_the_types_in_use_are_compiled(last_layer):
    sources = kernel_names.sources(sizes.all_ops(last_layer), CAPACITY, STANDARD)
    projections = {name for source in sources for name in source.kernels if name.startswith("matmul<")}
    assert projections == {
        f"matmul<{kind}>" for kind in ("F32", "F16", "Q8_0", "Q5_0", "Q3_K", "Q4_K", "Q6_K")
    }


def test_bad_batches_are_refused_before_the_gpu_sees_them(emulator, last_layer, record):
    pair = Comparison(emulator, last_layer, CAPACITY)
    for start, table in ((0, [CAPACITY.kv_blocks]), (0, [-1]), (32, [0]), (-1, [0]), (0, [1 << 32])):
        with pytest.raises(IndexError, match="block table"):
            pair.executor.begin(pair.stream, 0, [Chunk([0], start, {"full": table})])
    with pytest.raises(ValueError, match="41 rows do not fit"):
        pair.executor.begin(pair.stream, 0, [Chunk([0] * 41, 0, {"full": [0, 1]})])
    with pytest.raises(ValueError, match="tables do not fit"):
        pair.executor.begin(pair.stream, 0, [Chunk([0], 255, {"full": list(range(8))})] * 40)

    program = record({"c.weight": (np.ones((4, 2), "f4"), None)}, [4], lambda r, x: r.convolve(x, "c", 2))
    pair = Comparison(emulator, program, CAPACITY)
    with pytest.raises(ValueError, match="two chunks of one recurrent sequence"):
        pair.executor.begin(pair.stream, 0, [Chunk([0], start, {"recurrent": [1]}) for start in (0, 1)])


def test_a_batch_begun_early_does_not_change_one_that_is_queued(emulator, record, rng):
    program = record({}, [4], lambda record, x: record.position_scale(x, 1.0, 1, 0))
    executor, stream = Executor(emulator, program, CAPACITY, {}), emulator.new_stream()
    kept = [emulator.allocate(16) for _ in range(2)]
    for frame, start, copy in zip((0, 1), (3, 4), kept, strict=True):
        executor.begin(stream, frame, [Chunk([0], start, {})])
        emulator.upload(stream, executor.place(frame, program.body.inputs[0]), np.ones(4, np.float32))
        executor.run(stream, frame, 0)
        emulator.copy(stream, copy, executor.place(frame, program.body.outputs[0]))
    got = [from_gpu(emulator, stream, copy)[0] for copy in kept]
    np.testing.assert_allclose(got, 1 + np.log1p([3, 4]), rtol=1e-6)


@pytest.mark.parametrize(("tokens", "tensor_cores"), [(3, True), (40, True), (40, False)])
def test_streamed_experts_add_up_in_waves(emulator, record, rng, tokens, tensor_cores):
    def body(record, x, logits):
        return record.experts(x, record.route(logits, 2), record.mlp("{}", 96, 32, 5), 0)

    tensors = mlp_tensors(rng, ["Q8_0", "Q8_0", "Q5_0"], (5,), 96, 32)
    whole = record(tensors, [96, 5], body)
    op, stream = whole.body.ops[-1], emulator.new_stream()

    def put(data):
        return on_gpu(emulator, stream, np.resize(data.view(np.uint8), sizes.padded(data.nbytes)))

    biases = {bias: put(tensors[bias.name][0]) for bias in sizes.vectors(op)}
    emulator.await_stream(stream)
    variant = Variant(tensor_cores=tensor_cores)
    executor = Executor(emulator, with_pool(whole, {0: ()}), CAPACITY, biases, variant, [op])
    chunks, inputs = [Chunk([0] * tokens, 0, {})], [normal(rng, tokens, 96), normal(rng, tokens, 5)]
    executor.begin(stream, 1, chunks)
    for value, rows in zip(whole.body.inputs, inputs, strict=True):
        emulator.upload(stream, executor.place(1, value), rows)
    executor.run(stream, 1, 0)
    out = emulator.allocate(4 * tokens * 96)
    for wave in ((4, 1), (0,), (2, 3)):
        experts = {
            each: tuple(put(tensors[stack.name][0][each]) for stack in op.mlp.weights) for each in wave
        }
        executor.run_experts(stream, 1, op, experts, out, add=wave != (4, 1))
    (expected,) = forward(TorchBackend(whole, CAPACITY), chunks, inputs)
    assert_close(from_gpu(emulator, stream, out).reshape(tokens, 96), expected, 0.1)


def test_every_kernel_passes_the_verification(driver):
    assert [finding for finding in verify_all(driver, STANDARD) if not finding.passed] == []
    if isinstance(driver, EmulatedDriver):
        every = {name for source in kernel_names.every_source(STANDARD) for name in source.kernels}
        assert every - set(driver.kernels_run) == set()


def test_the_verification_runs_each_kernel_that_a_program_does(emulator, last_layer, rng):
    assert disagreements(emulator, last_layer, CAPACITY, STANDARD) == []
    verified = set(emulator.kernels_run)
    pair = Comparison(emulator, last_layer, CAPACITY)
    for rows in (1, 2, 33):
        pair.on_gpu([Chunk([0] * rows, 0, {"full": [0, 1]})], [normal(rng, rows, 256)])
    assert set(emulator.kernels_run) == verified


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("miss ? expert : -1", "expert"),
        ("sent_rows == 0;", "1;"),
        ("missed[blockIdx.x] ?", "1 ?"),
        ("source[index]", "0"),
    ],
)
def test_a_broken_mailbox_kernel_is_caught(old, new):
    with edited("mailbox.cu", old, new) as broken:
        assert mailbox_error(broken, STANDARD) > 0


def test_ops_that_differ_only_in_a_setting_are_verified_apart(record):
    def body(record, x):
        return [record.gate(x, x, activation) for activation in (ops.Activation.GELU, ops.Activation.SILU)]

    with edited("activations.cuh", "0.044715f", "0.05f") as broken:
        (found,) = disagreements(broken, record({}, [64], body), CAPACITY, STANDARD)
    assert found.startswith("Gate") and "GELU" in found


def edited(file, old, new):
    return closing(EmulatedDriver(edit=replacing(file, old, new)))


ON_FEW_ROWS, ON_TENSOR_CORES = "Linear Q4_0, 19 rows", "Linear Q4_0, on tensor cores"


@pytest.mark.parametrize(
    ("file", "old", "new", "cublas_rows", "names"),
    [
        (
            "quants.cuh",
            "centred(block, nibbles(block), 8)",
            "centred(block, nibbles(block), 7)",
            0,
            [ON_FEW_ROWS],
        ),
        ("gemv.cu", "int part = 0; part < blockDim.y", "int part = 0; part < 1", 0, [ON_FEW_ROWS]),
        ("matmul_tiles.cuh", "lifted.y, 2 * m,", "lifted.z, 2 * m,", 0, [ON_TENSOR_CORES]),
        (
            "matmul_support.cu",
            "* 0x1p-13f",
            "* 0x1p-23f",
            33,
            [f"{ON_FEW_ROWS}, by cuBLAS"],
        ),  # float16 overflows
    ],
)
def test_the_verification_names_a_wrong_kernel(record, rng, file, old, new, cublas_rows, names):
    tensors = mlp_tensors(rng, ["Q4_0"] * 3, (), 32, 32)
    program = record(tensors, [32], lambda record, x: record.scale(record.linear(x, "up", 32), 2.0))
    with edited(file, old, new) as broken:
        found = disagreements(broken, program, CAPACITY, Variant(cublas_rows=cublas_rows))
    assert [each.partition(" (off by")[0] for each in found] == names


@pytest.mark.parametrize(
    ("file", "old", "new", "fault"),
    [
        ("reduce.cuh", "__syncthreads();", "", "race"),
        ("rowwise.cu", "inside = column < span", "inside = column <= span", "outside|past|bounds"),
    ],
)
def test_the_emulator_catches_faults_in_the_real_kernels(record, file, old, new, fault):
    program = record({}, [70], lambda record, x: record.norm(x, None, 1e-5))
    with pytest.raises(DriverError, match=f"Norm of sizes.*({fault})"), edited(file, old, new) as broken:
        disagreements(broken, program, CAPACITY, STANDARD)
