"""What the emulator and a real GPU must both do."""

import os
from pathlib import Path

import numpy as np
import pytest

from pipe.backends.cuda.device.driver import PinError, Source
from pipe.backends.cuda.device.flags import flag_obstacle
from pipe.formats.io.direct import aligned_bytes
from tests.support.gpu.arrays import from_gpu, on_gpu

NAMES = ("scale", "echo", "sum_rows<4>", "rotate", "gather", "convert", "dot", "neighbours")
NAMES += ("count_negative_blocks",)
SAMPLES = Source(str(Path(__file__).parents[1] / "kernels" / "samples.cu"), NAMES)
ONE = (1, 1, 1)


@pytest.fixture(scope="module")
def kernels(driver):
    return driver.load(SAMPLES)


@pytest.fixture
def stream(driver):
    return driver.new_stream()


def test_every_kind_of_argument_arrives(driver, kernels, stream):
    out = driver.allocate(32)
    driver.launch(stream, kernels["echo"], ONE, ONE, [out, -7, np.int64(-(2**40)), 1.5, None])
    assert from_gpu(driver, stream, out, np.int64).tolist() == [-7, -(2**40), 0x3FC00000, 1]


def test_warps_and_shared_memory_sum_rows(driver, kernels, stream):
    x = np.random.default_rng(0).integers(-99, 99, (5, 300)).astype(np.float32)
    out = driver.allocate(20)
    arguments = [out, on_gpu(driver, stream, x), 300]
    driver.launch(stream, kernels["sum_rows<4>"], (5, 1, 1), (128, 1, 1), arguments)
    assert np.array_equal(from_gpu(driver, stream, out), x.sum(1))


def test_dynamic_shared_memory_across_the_largest_block(driver, kernels, stream):
    values = on_gpu(driver, stream, np.arange(1024, dtype=np.int32))
    driver.launch(stream, kernels["rotate"], ONE, (1024, 1, 1), [values, 3], shared_bytes=4096)
    assert np.array_equal(from_gpu(driver, stream, values, np.int32), np.roll(np.arange(1024), -3))


def test_shuffles_and_votes(driver, kernels, stream):
    out = driver.allocate(5 * 32 * 4)
    driver.launch(stream, kernels["neighbours"], ONE, (32, 1, 1), [out])
    one, up, down, ballot, sums = from_gpu(driver, stream, out, np.int32).reshape(5, 32)
    values = 10 * np.arange(32)
    assert set(one) == {50} and set(ballot) == {0x22222222}
    assert up.tolist() == [*values[:3], *values[:-3]]
    assert down.tolist() == [*values[3:], *values[-3:]]
    assert np.array_equal(sums, values.reshape(4, 8).sum(1).repeat(8))


def test_a_block_votes_across_its_warps(driver, kernels, stream):
    values = np.zeros((5, 96), np.int32)
    values[[0, 2, 2, 3], [95, 0, 40, 33]] = -1
    arguments = [on_gpu(driver, stream, np.zeros(1, np.uint32)), on_gpu(driver, stream, values)]
    driver.launch(stream, kernels["count_negative_blocks"], (5, 1, 1), (96, 1, 1), arguments)
    assert from_gpu(driver, stream, arguments[0], np.uint32) == [3]


def test_a_pointer_table_reaches_other_allocations(driver, kernels, stream):
    rows = np.arange(3 * 32, dtype=np.float32).reshape(3, 32)
    table = np.array([on_gpu(driver, stream, row).address for row in rows], np.uint64)
    out = driver.allocate(rows.nbytes)
    driver.launch(stream, kernels["gather"], (3, 1, 1), (8, 1, 1), [out, on_gpu(driver, stream, table)])
    assert np.array_equal(from_gpu(driver, stream, out), rows.ravel())


def test_halves_convert_as_in_numpy(driver, kernels, stream):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        floats = (halves.astype(np.float32) + np.roll(halves, 1)) / 2  # every tie
        floats[::3] *= np.float32(1.001)
        expected = floats.astype(np.float16)
    widened, narrowed = driver.allocate(floats.nbytes), driver.allocate(halves.nbytes)
    arguments = [widened, narrowed, on_gpu(driver, stream, halves), on_gpu(driver, stream, floats)]
    driver.launch(stream, kernels["convert"], (256, 1, 1), (256, 1, 1), arguments)
    assert np.array_equal(from_gpu(driver, stream, widened), halves, equal_nan=True)
    assert np.array_equal(from_gpu(driver, stream, narrowed, np.float16), expected, equal_nan=True)


@pytest.mark.parametrize("defines", [(), (("USE_DP2A", 1),), (("HAS_DOT_PRODUCTS", 0),)], ids=str)
def test_all_dot_products_are_signed(driver, stream, defines):
    kernel = driver.load(SAMPLES._replace(defines=defines))["dot"]
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 256, 4), np.int8)
    out = driver.allocate(1024)
    arguments = [out, on_gpu(driver, stream, a), on_gpu(driver, stream, b)]
    driver.launch(stream, kernel, ONE, (256, 1, 1), arguments)
    assert np.array_equal(from_gpu(driver, stream, out, np.int32), (a.astype(int) * b).sum(1) + 7)


def test_a_graph_keeps_its_arguments_and_runs_only_when_replayed(driver, kernels, stream):
    values = on_gpu(driver, stream, np.ones(4, np.float32))
    arguments = [values, values, 2.0, 4]
    graph = driver.capture(stream, lambda: driver.launch(stream, kernels["scale"], ONE, (4, 1, 1), arguments))
    arguments[2] = 5.0
    for _ in range(3):
        driver.replay(stream, graph)
    assert from_gpu(driver, stream, values).tolist() == [8] * 4


def test_an_event_orders_two_streams(driver, stream):
    other, event = driver.new_stream(), driver.new_event()
    host = np.arange(1024, dtype=np.float32)
    driver.pin(host)
    first, second = driver.allocate(host.nbytes), driver.allocate(host.nbytes)
    driver.upload(other, first, host)
    driver.zero(other, first.part(0, 8))
    driver.record(other, event)
    driver.wait(stream, event)
    driver.copy(stream, second, first)
    assert from_gpu(driver, stream, second).tolist() == [0, 0, *range(2, 1024)]
    driver.unpin(host)


def test_an_event_is_done_once_it_has_been_awaited(driver, stream):
    event = driver.new_event()
    assert driver.is_done(event)
    driver.zero(stream, driver.allocate(4))
    driver.record(stream, event)
    driver.await_event(event)
    assert driver.is_done(event)


def test_kernels_reach_any_part_of_pinned_memory_once_it_is_mapped(driver, kernels, stream):
    host = aligned_bytes(8192).view(np.float32)
    host[:] = 3
    with pytest.raises(PinError):
        driver.map(host)
    driver.pin(host)
    arguments = [driver.map(host[1500:1504]), driver.map(host[7:11]), 2.0, 4]
    driver.launch(stream, kernels["scale"], ONE, (4, 1, 1), arguments)
    driver.unpin(host)
    assert np.flatnonzero(host == 6).tolist() == [1500, 1501, 1502, 1503]


def test_a_flag_holds_its_stream_and_a_descriptor_ends_the_hosts_wait(driver, stream):
    if driver.identity.name != "Emulated GPU" and (obstacle := flag_obstacle(driver)):
        pytest.skip(obstacle)
    assert flag_obstacle(driver) is None
    flag, done, message = aligned_bytes(4096).view(np.uint32), driver.new_event(), os.eventfd(1)
    flag[:] = 0
    driver.pin(flag)
    try:
        driver.wait_for_flag(stream, driver.map(flag[16:17]))
        driver.record(stream, done)
        assert not driver.await_event_unless(done, [message])
        assert not any(driver.is_done(done) for _ in range(10))
    finally:
        flag[16] = 1
    os.eventfd_read(message)
    assert driver.await_event_unless(done, [message])
    os.close(message)
    driver.unpin(flag)


def test_matmul_sums_in_float32(driver, stream):
    generator = np.random.default_rng(0)
    x, weights = (generator.integers(0, 200, (rows, 40)).astype(np.float16) for rows in (3, 5))
    out = driver.allocate(3 * 5 * 4)
    driver.matmul(stream, out, on_gpu(driver, stream, x), on_gpu(driver, stream, weights), (3, 5, 40))
    expected = x.astype(int) @ weights.astype(int).T
    assert expected.min() > 65504
    assert np.array_equal(from_gpu(driver, stream, out).reshape(3, 5), expected)


def test_too_much_memory_is_refused(driver):
    with pytest.raises(MemoryError):
        driver.allocate(2 * driver.identity.total_bytes)
