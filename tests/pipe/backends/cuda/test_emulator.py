"""The emulator must catch what would go wrong on a GPU, or go wrong there only now and then."""

import threading
from pathlib import Path

import numpy as np
import pytest

from pipe.backends.cuda.device import flags
from pipe.backends.cuda.device.driver import Buffer, DriverError, Source, host_address
from pipe.backends.cuda.jit.variants import STANDARD, Variant
from pipe.backends.cuda.selfcheck.compare import disagreements
from pipe.program import ops
from pipe.program.batch import Capacity
from pipe.program.program import Program, Segment
from tests.support.emulator.build import replacing
from tests.support.emulator.driver import EmulatedDriver
from tests.support.gpu.arrays import from_gpu, on_gpu

FOLDER = Path(__file__).parent / "kernels"
SAMPLES = Source(str(FOLDER / "samples.cu"), ("scale", "sum_rows<4>", "rotate", "gather"))
FAULTS = (
    "overruns_shared_array",
    "writes_constant",
    "divides_by_zero",
    "splits_at_barriers",
    "returns_before_barrier",
    "splits_at_shuffles",
    "trusts_lockstep",
    "fills_shared_memory",
    "reads_fresh_shared_memory",
    "reads_other_block",
)
ONE = (1, 1, 1)


class Rig:
    def __init__(self, source=SAMPLES, **options):
        self.driver = EmulatedDriver(**options)
        self.stream = self.driver.new_stream()
        self.kernels = self.driver.load(source)

    def put(self, values, dtype=np.float32):
        return on_gpu(self.driver, self.stream, np.array(values, dtype))

    def get(self, buffer, dtype=np.float32):
        return from_gpu(self.driver, self.stream, buffer, dtype)

    def launch(self, name, threads, *arguments, blocks=1, shared_bytes=0):
        self.driver.launch(
            self.stream, self.kernels[name], (blocks, 1, 1), (threads, 1, 1), arguments, shared_bytes
        )

    def run(self, *arguments, **named):
        self.launch(*arguments, **named)
        self.driver.await_stream(self.stream)


def mutated(old, new):
    return Rig(edit=replacing("samples.cu", old, new))


def faulty(**options):
    return Rig(Source(str(FOLDER / "faults.cu"), FAULTS), **options)


@pytest.mark.parametrize("barrier", ["all have written", "all have read"])
def test_a_removed_barrier_is_a_race(barrier):
    rig = mutated(f"__syncthreads();  // {barrier}", "")
    with pytest.raises(DriverError, match=r"rotate, block \(0, 0, 0\): thread .*race"):
        rig.run("rotate", 64, rig.put(range(64), np.int32), 2, shared_bytes=256)


def test_an_index_off_by_one_is_caught_even_inside_an_allocation():
    rig = mutated("index < count", "index <= count")
    arena = rig.put(range(64))
    with pytest.raises(DriverError, match=r"out of bounds: it reads 4 bytes .* offset 40 .* which has 40"):
        rig.run("scale", 32, arena.part(0, 40), arena.part(128, 40), 2.0, 10)


@pytest.mark.parametrize(
    ("file", "old", "new", "fault"),
    [
        ("reduce.cuh", "__syncthreads();", "", "race"),
        ("rowwise.cu", "column < span", "column <= span", "out of bounds"),
    ],
)
def test_mistakes_put_into_the_products_own_norm_are_caught(file, old, new, fault):
    x, out = ops.Value(0, 256), ops.Value(1, 256)
    program = Program(Segment((x,), (ops.Norm(out, x, None, 1e-5, 256),), (out,)), None)
    assert not disagreements(EmulatedDriver(), program, Capacity(1, 1, 1), STANDARD)
    broken = EmulatedDriver(edit=lambda name, text: text.replace(old, new) if name == file else text)
    with pytest.raises(DriverError, match=f"normalize.*{fault}"):
        disagreements(broken, program, Capacity(1, 1, 1), STANDARD)


def test_a_fault_fails_later_calls_but_not_other_gpus():
    rig = Rig()
    with pytest.raises(DriverError, match="out of bounds"):
        rig.run("scale", 32, None, rig.put([1]), 2.0, 1)
    with pytest.raises(DriverError, match="out of bounds"):
        rig.driver.allocate(1)
    rig = Rig()
    rig.run("scale", 32, values := rig.put([3]), values, 2.0, 1)
    assert rig.get(values) == [6]


def test_too_little_dynamic_shared_memory():
    rig = Rig()
    with pytest.raises(DriverError, match="out of bounds"):
        rig.run("rotate", 64, rig.put(range(64), np.int32), 1, shared_bytes=252)


@pytest.mark.parametrize(("offset", "fault"), [(8, "misaligned address"), (16, "out of bounds")])
def test_pointers_from_a_table_are_checked(offset, fault):
    rig = Rig()
    table = rig.put([rig.put(range(32)).address + offset], np.uint64)
    with pytest.raises(DriverError, match=fault):
        rig.run("gather", 8 if offset == 16 else 1, rig.driver.allocate(128), table)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("overruns_shared_array", "out of bounds"),
        ("writes_constant", "out of bounds: it writes"),
        ("divides_by_zero", r"division by zero at .*faults.cu:\d+"),
        ("splits_at_barriers", r"divergent barrier: .*faults.cu:\d+.*faults.cu:\d+"),
        ("returns_before_barrier", "divergent barrier"),
        ("splits_at_shuffles", "divergent barrier"),
        ("trusts_lockstep", "race"),
        ("fills_shared_memory", "49156 bytes of shared memory are too many"),
    ],
)
def test_a_faulty_kernel_is_named(kernel, fault):
    rig = faulty()
    with pytest.raises(DriverError, match=f"{kernel}.*{fault}"):
        rig.run(kernel, 64, rig.put([0] * 64, np.int32), shared_bytes=4)


def multiplier(kind, turing=False, edit=None):
    kernel = f"multiply<{str(kind == np.int8).lower()}>"
    rig = Rig(Variant(turing=turing).source(str(FOLDER / "collectives.cu"), (kernel,)), edit=edit)

    def multiply(a, b, rounds=1, threads=32):
        out = rig.driver.allocate(16 * 8 * 4)
        rig.run(kernel, threads, out, rig.put(a, kind), rig.put(b, kind), rounds)
        return rig.get(out, np.int32 if kind == np.int8 else np.float32).reshape(16, 8)

    return multiply


@pytest.mark.parametrize("turing", [False, True])
def test_mma_multiplies_bytes_exactly(turing):
    a, b = (np.random.default_rng(rows).integers(-128, 128, (rows, 32)) for rows in (16, 8))
    a[0] = b[0] = -128
    assert (multiplier(np.int8, turing)(a, b, rounds=100) == 100 * a @ b.T).all()


@pytest.mark.parametrize("turing", [False, True])
def test_mma_widens_every_kind_of_float16(turing):
    multiply = multiplier(np.float16, turing)
    a, b = (np.random.default_rng(rows).normal(size=(rows, 16)).astype(np.float16) for rows in (16, 8))
    a[0] *= 1e-6
    a[1:4, 0] = np.inf, np.nan, -65504
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    np.testing.assert_allclose(multiply(a, b), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("await_copies();", "", "race: thread .* has not awaited its copy"),
        ("__syncwarp();  // all have landed", "", "race: no barrier"),
        ("__syncwarp();  // all have read", "", "race: .* read"),
        ("a + lane", "a + lane + 1", "out of bounds: it reads 16 bytes"),
        ("int4 whole", "if (lane == 7) return; int4 whole", r"missing lanes: only 31 .*collectives.cu:\d+"),
        ("&left[lane % 16 * 2 + lane / 16]", "&left[0].z", "misaligned address .* ldmatrix"),
        ("&left[lane % 16 * 2 + lane / 16]", "a", "ldmatrix needs shared memory"),
    ],
)
def test_mistakes_around_the_tensor_cores_are_caught(old, new, fault):
    multiply = multiplier(np.int8, edit=replacing("collectives.cu", old, new))
    with pytest.raises(DriverError, match=fault):
        multiply(np.ones((16, 32)), np.ones((8, 32)))


def test_fresh_memory_is_poison():
    rig = faulty()
    assert np.isnan(rig.get(rig.driver.allocate(64))).all()
    rig.run("reads_fresh_shared_memory", 1, out := rig.put([0] * 3, np.int32), blocks=3)
    assert rig.get(out, np.int32).tolist() == [-1] * 3


def test_the_order_of_blocks_varies():
    rig, results = faulty(), set()
    for _ in range(8):
        rig.run("reads_other_block", 1, out := rig.put([0, 0], np.int32), blocks=2)
        results.add(tuple(rig.get(out, np.int32)))
    assert results == {(1, 2), (2, 1)}


@pytest.mark.parametrize("arguments", [(2.0,), (2, 1), (2.0, np.int64(1)), (2.0, 1, 1), (2.0, None)])
def test_arguments_must_match_the_signature(arguments):
    rig = Rig()
    with pytest.raises(DriverError, match="scale takes the arguments QQfi"):
        rig.launch("scale", 1, None, None, *arguments)


@pytest.mark.parametrize(
    ("grid", "block", "shared_bytes"),
    [
        ((0, 1, 1), ONE, 0),
        ((1, 65536, 1), ONE, 0),
        (ONE, (33, 32, 1), 0),
        (ONE, (1, 1, 65), 0),
        (ONE, ONE, 49153),
    ],
)
def test_launch_limits(grid, block, shared_bytes):
    rig = Rig()
    with pytest.raises(DriverError, match=r"no GPU launches|too many"):
        rig.driver.launch(rig.stream, rig.kernels["scale"], grid, block, [None, None, 1.0, 0], shared_bytes)


@pytest.mark.parametrize(("kernel", "threads", "last"), [("sum_rows<4>", 160, [0]), ("scale", 288, [1.0, 0])])
def test_a_block_must_be_within_the_launch_bounds(kernel, threads, last):
    with pytest.raises(DriverError, match=f"{threads} threads needs wider __launch_bounds__"):
        Rig().run(kernel, threads, None, None, *last)


def double_buffered(seed, omitted=None):
    """Two uploads through one buffer, each doubled by a kernel on another stream."""
    rig = Rig(seed=seed)
    driver, copies = rig.driver, rig.driver.new_stream()
    staging, out = driver.allocate(4), driver.allocate(8)
    arrived, consumed = driver.new_event(), driver.new_event()
    for index in range(2):
        if omitted != "consumed":
            driver.wait(copies, consumed)
        driver.upload(copies, staging, np.array([index + 1], np.float32))
        driver.record(copies, arrived)
        if omitted != "arrived":
            driver.wait(rig.stream, arrived)
        rig.launch("scale", 1, out.part(4 * index, 4), staging, 2.0, 1)
        driver.record(rig.stream, consumed)
    return rig.get(out).tolist()


@pytest.mark.parametrize("omitted", ["arrived", "consumed"])
def test_a_removed_event_wait_gives_a_wrong_result(omitted):
    assert all(double_buffered(seed) == [2, 4] for seed in range(6))
    assert any(double_buffered(seed, omitted) != [2, 4] for seed in range(6))


@pytest.mark.parametrize(("pinned", "arrives"), [(True, 2), (False, 1)])
def test_pinned_memory_is_read_when_the_copy_runs(pinned, arrives):
    rig, host = Rig(), np.ones(1, np.float32)
    if pinned:
        rig.driver.pin(host)
    buffer = on_gpu(rig.driver, rig.stream, host)
    host[0] = 2
    assert rig.get(buffer) == [arrives]


@pytest.mark.parametrize(
    "illegal",
    [
        lambda driver, stream, buffer: driver.allocate(4),
        lambda driver, stream, buffer: driver.await_stream(stream),
        lambda driver, stream, buffer: driver.matmul(stream, buffer, buffer, buffer, ONE),
        lambda driver, stream, buffer: driver.upload(stream, buffer, np.zeros(4, np.uint8)),
    ],
)
def test_what_a_capture_forbids(illegal):
    rig = Rig()
    buffer = rig.put([1])
    with pytest.raises(DriverError, match="not allowed during a capture"):
        rig.driver.capture(rig.stream, lambda: illegal(rig.driver, rig.stream, buffer))


def test_kernels_touch_pinned_memory_only_while_it_is_mapped():
    for is_unpinned in (False, True):
        rig, host = Rig(), np.ones(1, np.float32)
        rig.driver.pin(host)
        if is_unpinned:
            rig.driver.map(host)
            rig.driver.unpin(host)
        with pytest.raises(DriverError, match="not memory of this GPU"):
            rig.run("scale", 1, *[Buffer(host_address(host), 4)] * 2, 2.0, 1)


def test_a_stream_that_waits_for_a_flag_blocks_neither_other_streams_nor_other_threads():
    rig, flag = Rig(), np.zeros(1, np.uint32)
    driver, waiting = rig.driver, rig.driver.new_stream()
    driver.pin(flag)
    driver.wait_for_flag(waiting, mapped := driver.map(flag))
    one = rig.put([1], np.uint32)
    (thread := threading.Thread(target=driver.await_stream, args=[waiting], daemon=True)).start()
    assert rig.get(rig.put([7])) == [7] and thread.is_alive()
    driver.copy(rig.stream, mapped, one)  # nobody waits for this stream
    driver.await_stream(waiting)
    thread.join()


def order_of_two_streams(seed):
    rig, flag, order = Rig(seed=seed), np.ones(1, np.uint32), []
    driver, streams = rig.driver, [rig.stream, rig.driver.new_stream()]
    driver.pin(flag)
    for name, stream in zip("ab", streams, strict=True):
        for _ in range(2):
            driver._enqueue(stream, lambda name=name: order.append(name))
            driver.wait_for_flag(stream, driver.map(flag))
    for stream in streams:
        driver.await_stream(stream)
    return "".join(order)


def test_the_seed_interleaves_streams_that_wait_for_flags():
    orders = [order_of_two_streams(seed) for seed in range(20)]
    assert {"aabb", "abab", "abba"} <= set(orders)
    assert orders == [order_of_two_streams(seed) for seed in range(20)]


class NeverWaits(EmulatedDriver):
    def wait_for_flag(self, stream, flag):
        pass


class WaitsFirst(EmulatedDriver):
    """The host sees nothing of a graph before its flag is raised."""

    def wait_for_flag(self, stream, flag):
        super().wait_for_flag(stream, flag)
        self._captured[1].reverse()


class SeesOnlyItsOwnWrites(EmulatedDriver):
    def wait_for_flag(self, stream, flag):
        self.flag, self.cached = flag, np.zeros(1, np.uint32)
        self.memory.mapped.add(cached := Buffer(host_address(self.cached), 4))
        super().wait_for_flag(stream, cached)

    def launch(self, stream, kernel, grid, block, arguments):
        if arguments[0] == getattr(self, "flag", None):
            arguments = [Buffer(host_address(self.cached), 4), arguments[1]]
        super().launch(stream, kernel, grid, block, arguments)


@pytest.mark.parametrize(
    ("make", "obstacle"),
    [
        (lambda: EmulatedDriver(has_flags=False), "CUDA_ERROR_NOT_SUPPORTED"),
        (lambda: EmulatedDriver(pin_limit=0), "CUDA_ERROR_OUT_OF_MEMORY"),
        (NeverWaits, "goes on before the flag is raised"),
        (WaitsFirst, "CPU does not see what a kernel writes"),
        (SeesOnlyItsOwnWrites, "GPU does not see a flag"),
    ],
)
def test_the_probe_names_what_is_wrong_with_flags_and_leaves_nothing_waiting(monkeypatch, make, obstacle):
    monkeypatch.setattr(flags, "PATIENCE_SECONDS", 0.2)
    driver = make()
    assert obstacle in flags.flag_obstacle(driver)
    assert not driver.pinned
    driver.close()


def test_capacity_and_freed_memory():
    rig = Rig(total_bytes=1000)
    buffer = rig.driver.allocate(600)
    with pytest.raises(MemoryError):
        rig.driver.allocate(401)
    rig.driver.free(buffer)
    assert rig.driver.free_bytes() == 1000
    with pytest.raises(DriverError, match="not memory of this GPU"):
        rig.run("scale", 1, buffer, buffer, 1.0, 1)
