"""This is `pipe selftest` for one GPU: all that can be checked without a model."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda.device.autotune import describe_variant
from pipe.backends.cuda.device.discovery import Gpu, machine, open_driver, torch_device, with_watchdog
from pipe.backends.cuda.device.driver import Driver
from pipe.backends.cuda.device.flags import flag_obstacle
from pipe.backends.cuda.device.measure import cublas_obstacle, probing
from pipe.backends.cuda.device.pinning import Pins
from pipe.backends.cuda.device.wsl_spill import BATCH_BYTES, spill_warning, under_wsl
from pipe.backends.watchdog import run_unless_hung
from pipe.errors import PipelineError
from pipe.formats.io.direct import Bytes, aligned_bytes
from pipe.memfd import create_memfd

TRANSFER_BYTES = 4 << 20
MATMUL_SHAPE = (37, 264, 512)
MOST_MATMUL_ERROR = 1e-4  # sums in float16 would be off by ten times as much


class Check(NamedTuple):
    """A check is one row of the report."""

    name: str
    detail: str
    passed: bool


def check_gpu(gpu: Gpu) -> list[Check]:
    """Runs all checks.

    One that fails or hangs becomes a row, since the report matters most when something is broken.
    """
    checks: list[Check] = []
    try:
        run_unless_hung("the next check", lambda: checks.extend(_checks(gpu)))
    except PipelineError as error:
        return [*checks, Check("progress", str(error), False)]
    return checks


def _checks(gpu: Gpu) -> Iterator[Check]:
    yield Check("timing", gpu.untimed or "measured", not gpu.untimed)
    with closing(with_watchdog(open_driver(gpu.uuid))) as driver:
        steps: dict[str, Callable[[Driver], Iterator[Check]]] = {
            "copies": _copies,
            "flags": _flags,
            "matmul": _matmul,
            "residence": _residence,
            "kernels": _kernels,
            "speed": _speed,
        }
        for name, step in steps.items():
            try:
                yield from step(driver)
            except Exception as error:
                yield Check(name, f"{type(error).__name__}: {error}", False)


def _copies(driver: Driver) -> Iterator[Check]:
    sent, received = aligned_bytes(TRANSFER_BYTES), aligned_bytes(TRANSFER_BYTES)
    yield _round_trip(driver, "copies, events and graphs", (sent, sent), (received, received))
    # The two ends of a ring map one memfd, and in the local runtime one process pins both mappings.
    yield _round_trip(driver, "copies through shared memory", _two_mappings(), _two_mappings())


def _two_mappings() -> tuple[Bytes, Bytes]:
    with os.fdopen(create_memfd("pipe-selftest"), "r+b") as file:
        file.truncate(TRANSFER_BYTES)
        first, second = (np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8) for _ in range(2))
    return first, second


def _round_trip(
    driver: Driver, name: str, inbound: tuple[Bytes, Bytes], outbound: tuple[Bytes, Bytes]
) -> Check:
    """Sends bytes to the GPU on one stream and then, after an event, through a graph and back on another.

    Each pair has the memory as the CPU sees it, and as the GPU does.
    """
    (written, sent), (read, received), refusals = inbound, outbound, list[str]()
    written[:] = np.random.default_rng(0).integers(0, 256, sent.size, np.uint8)
    pins = Pins(driver, refusals.append)
    for memory in (*inbound, *outbound):
        pins.hold(memory)
    with probing(driver) as probe:
        first, second = probe.allocate(sent.size), probe.allocate(sent.size)
        uploads, arrived = driver.new_stream(), driver.new_event()
        graph = driver.capture(probe.stream, lambda: driver.copy(probe.stream, second, first))
        driver.upload(uploads, first, sent)
        driver.record(uploads, arrived)
        driver.wait(probe.stream, arrived)
        driver.replay(probe.stream, graph)
        driver.download(probe.stream, received, second)
        driver.await_stream(probe.stream)
    return Check(name, refusals[0] if refusals else "pinned", np.array_equal(written, read))


def _flags(driver: Driver) -> Iterator[Check]:
    """A GPU that lacks them passes too, since it is only slower."""
    obstacle = flag_obstacle(driver)
    detail = (
        f"missing, so graphs are cut at pooled layers: {obstacle}" if obstacle else "graphs wait for them"
    )
    yield Check("flags in shared memory", detail, True)


def _matmul(driver: Driver) -> Iterator[Check]:
    """Checks cuBLAS. A GPU passes without it, since it is only used where it is faster."""
    if obstacle := cublas_obstacle(driver):
        yield Check("float16 matmul", f"not used: {obstacle}", True)
        return
    m, n, k = MATMUL_SHAPE
    operands = np.random.default_rng(0).standard_normal((m + n, k)).astype(np.float16)
    expected, got = operands[:m].astype(float) @ operands[m:].astype(float).T, np.empty((m, n), np.float32)
    with probing(driver) as probe:
        both, out = probe.allocate(operands.nbytes), probe.allocate(got.nbytes)
        driver.upload(probe.stream, both, operands)
        driver.matmul(probe.stream, out, both, both.part(operands[:m].nbytes), MATMUL_SHAPE)
        driver.download(probe.stream, got, out)
        driver.await_stream(probe.stream)
    error = float(np.abs(got - expected).max() / np.abs(expected).max())
    yield Check("float16 matmul", f"off by {error:.1e}", error <= MOST_MATMUL_ERROR)


def _residence(driver: Driver) -> Iterator[Check]:
    if under_wsl():
        with probing(driver) as probe:
            warning = spill_warning(driver, [probe.allocate(max(driver.free_bytes() - 2 * BATCH_BYTES, 0))])
        yield Check("free memory is on the GPU", warning or "it reads at the GPU's rate", not warning)


def _kernels(driver: Driver) -> Iterator[Check]:
    from pipe.backends.cuda.selfcheck.compare import verify_all  # imports torch

    variant = machine().arithmetic(driver).variant
    yield Check("variant", describe_variant(variant), True)
    for name, error, passed in verify_all(driver, variant, torch_device(driver.identity.uuid)):
        yield Check(name, f"off by {error:.1e}", bool(passed))


def _speed(driver: Driver) -> Iterator[Check]:
    from pipe.backends.cuda.selfcheck import compare, speed

    variant = machine().arithmetic(driver).variant
    if variant.tensor_cores and not machine().simulation():  # whose timings mean nothing
        for timing in speed.beside_plain(driver, compare.every_op(), variant):
            yield Check(f"speed of {timing.name}", str(timing), timing.passed)
