"""The part `facts` records what stays true of a GPU whatever pipe does, and the time of each kernel."""

import mmap
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from bench.gpu import op_times
from bench.gpu.setup import GIB, SHORT_DENSE, SHORT_MOE, GpuSetup
from bench.gpu.steps import Figures, Outcomes, Step, rounded
from bench.gpu.tensor_cores import layouts
from pipe.backends.cuda.device.discovery import MACHINE_OVERRIDE, open_driver
from pipe.backends.cuda.device.driver import (
    Argument,
    Driver,
    Extent,
    Kernel,
    Source,
    Stream,
)
from pipe.backends.cuda.device.flags import flag_obstacle
from pipe.backends.cuda.device.measure import PROBES, Probe, probing
from pipe.backends.cuda.device.pinning import Pins
from pipe.backends.cuda.embedding import after_embedding
from pipe.backends.cuda.executor import Executor
from pipe.backends.cuda.sizes import gpu_tensors
from pipe.backends.cuda.upload import upload_weights
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.io.direct import ReadPolicy, aligned_bytes
from pipe.memfd import create_memfd
from pipe.models.registry import load_model
from pipe.program.batch import FULL, Capacity, Chunk, blocks_for
from tests.support.nvidia_stand_in.build import MACHINE as STAND_IN

_TRIES = 5
_ANSWER = 64  # bytes after the question's flag, so that the two share no cache line
_ZERO, _ONE = 128, 192  # where the GPU finds those values
_POOL = f"""
import mmap, sys
flags = mmap.mmap(int(sys.argv[1]), 0)
print(flush=True)
while True:
    if flags[0]:
        flags[0] = 0
        flags[{_ANSWER}] = 1
"""


def steps(setup: GpuSetup, outcomes: Outcomes) -> Iterator[Step]:
    yield Step("mma and ldmatrix", 60, partial(layouts, setup))
    yield Step("launches and graph nodes", 60, partial(launch_costs, setup))
    yield Step("pinning", 60, partial(pinning_costs, setup))
    for name in (SHORT_DENSE, SHORT_MOE):
        yield Step(
            f"kernels of {name.removesuffix('-short')}", 120, partial(kernel_times, setup, name), (name,)
        )
    yield Step("matmul", 120, partial(op_times.matmuls, setup))
    yield Step("experts", 60, partial(op_times.experts, setup))
    yield Step("attention", 60, partial(op_times.attention, setup))
    # This one is last, since it may hang the GPU. It rehearses NVIDIA's calls, on the stand-in.
    environment = setup.size({}, {MACHINE_OVERRIDE: STAND_IN})
    yield Step(
        "flag between a graph and a process", 45, partial(flag_round_trip, setup), environment=environment
    )


def launch_costs(setup: GpuSetup) -> Figures:
    count = setup.size(500, 5)  # fewer than a launch queue holds
    with closing(open_driver(setup.gpus[0].uuid)) as driver, probing(driver) as probe:
        kernel, word, one = driver.load(PROBES)["read_memory"], probe.allocate(16), (1, 1, 1)
        queueing = []

        def launch(times: int) -> None:
            began = time.perf_counter()
            for _ in range(times):
                driver.launch(probe.stream, kernel, one, one, (word, word, np.int64(0), 1))
            queueing.append((time.perf_counter() - began) / times)

        probe.seconds(partial(launch, count), _TRIES)
        yield {
            "launch_host_us": _us(min(queueing)),
            "launch_and_wait_us": _us(probe.seconds(partial(launch, 1), 50)),
        }
        free = driver.free_bytes()
        graphs = [driver.capture(probe.stream, partial(launch, nodes)) for nodes in (1, 1 + count)]
        short, long = (probe.seconds(partial(driver.replay, probe.stream, graph), 50) for graph in graphs)
        yield {"replay_and_wait_us": _us(short), "graph_node_us": _us((long - short) / count)}
        yield {"graph_node_vram_bytes": (free - driver.free_bytes()) // count}


def pinning_costs(setup: GpuSetup) -> Figures:
    size = min(setup.size(GIB, 1 << 20), setup.ram_bytes // 4)
    with closing(open_driver(setup.gpus[0].uuid)) as driver, probing(driver) as probe:
        target = probe.allocate(size // 4)
        with os.fdopen(create_memfd("pipe-bench"), "r+b") as file:
            file.truncate(size)
            shared = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        for name, memory in (("anonymous", aligned_bytes(size)), ("memfd", shared)):
            memory.fill(1)
            upload = partial(driver.upload, probe.stream, target, memory[: target.size])
            unpinned, free, began = probe.seconds(upload, _TRIES), driver.free_bytes(), time.perf_counter()
            driver.pin(memory)
            yield {
                name: {
                    "pin_ms_per_gib": rounded(1e3 * (time.perf_counter() - began) * GIB / size),
                    "vram_bytes_per_gib": (free - driver.free_bytes()) * GIB // size,
                    "pinned_gb_per_second": rounded(target.size / probe.seconds(upload, _TRIES) / 1e9),
                    "unpinned_gb_per_second": rounded(target.size / unpinned / 1e9),
                }
            }
            driver.unpin(memory)


class _Profiler:
    """This driver times each kind of kernel where it is first launched, on the data that it has there."""

    def __init__(self, probe: Probe, setup: GpuSetup) -> None:
        self.seconds: dict[str, float] | None = None  # for one launch of each kind; None times nothing
        self.counts = Counter[str]()
        self._probe, self._names, self._repeats = probe, dict[Kernel, str](), setup.size(10, 1)
        # Reading this between launches empties the GPU's cache, and keeps the host ahead.
        self._flush = partial(probe.read, probe.allocate(setup.size(256 << 20, 16)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._probe.driver, name)

    def load(self, source: Source) -> Any:
        kernels = self._probe.driver.load(source)
        self._names |= {kernel: name for name, kernel in kernels.items()}
        return kernels

    def capture(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        """Captures no graph, so that the executor launches kernel by kernel."""

    def launch(
        self,
        stream: Stream,
        kernel: Kernel,
        grid: Extent,
        block: Extent,
        arguments: Sequence[Argument],
        shared: int,
    ) -> None:
        launch = partial(self._probe.driver.launch, stream, kernel, grid, block, arguments, shared)
        sizes = " ".join(str(each) for each in arguments if type(each) is int)
        kind = f"{self._names[kernel]} grid {'x'.join(map(str, grid))} ({sizes})"
        launch()
        if self.seconds is not None:
            self.counts[kind] += 1
            if kind not in self.seconds:
                self._probe.driver.await_stream(self._probe.stream)
                self.seconds[kind] = self._time(launch) - self._time(lambda: None)

    def _time(self, enqueue: Callable[[], None]) -> float:
        def repeat() -> None:
            for _ in range(self._repeats):
                self._flush()
                enqueue()

        return self._probe.seconds(repeat, min(self._repeats, _TRIES)) / self._repeats


def kernel_times(setup: GpuSetup, name: str) -> Figures:
    """Lists the kernels of micro-batches of several sizes, with their grids, integers, counts and times."""
    model = load_model(open_gguf(setup.file(name)))
    program = after_embedding(model.record(range(model.layer_count)))
    assert program.head
    chunk, depth, timed = setup.size((512, 4096, (1, 8, 32, 512)), (2, 2, (1, 2)))
    blocks = blocks_for(depth + chunk)
    random, tables = np.random.default_rng(0), {FULL: list(range(blocks))}
    yield {"layers": model.layer_count, "depth": depth}
    with closing(open_driver(setup.gpus[0].uuid)) as driver, probing(driver) as probe:
        weights = upload_weights(
            driver, Pins(driver, print), gpu_tensors(program, ()), ReadPolicy(), lambda _: None
        )
        profiler: Any = _Profiler(probe, setup)
        executor = Executor(profiler, program, Capacity(chunk, 1, blocks), weights, warn=lambda _: None)

        def run(start: int, rows: int) -> None:
            executor.begin(probe.stream, 0, [Chunk([0] * rows, start, tables)])
            for x in program.body.inputs:
                driver.upload(
                    probe.stream, executor.place(0, x), random.standard_normal((rows, x.width), np.float32)
                )
            executor.run(probe.stream, 0, 0)

        for start in range(0, depth, chunk):
            run(start, chunk)
        for rows in timed:
            profiler.seconds, profiler.counts = {}, Counter()
            run(depth, rows)
            for x, out in zip(program.head.inputs, program.body.outputs, strict=True):
                driver.copy(
                    probe.stream, executor.head_place(x, 1), executor.place(0, out).part(0, 4 * x.width)
                )
            executor.run_head(probe.stream, 1)
            kinds = profiler.counts.items()
            yield {
                f"rows_{rows}": {
                    kind: {"count": count, "us": _us(profiler.seconds[kind])} for kind, count in kinds
                }
            }


def flag_round_trip(setup: GpuSetup) -> Figures:
    """Times a graph that sets a flag in a pinned memfd, and waits for another process to set a second."""
    count = setup.size(48, 3)
    with ExitStack() as held:
        driver: Driver = held.enter_context(closing(open_driver(setup.gpus[0].uuid)))
        if obstacle := flag_obstacle(driver):  # that is a fact too
            yield {"supported": False, "refusal": obstacle}
            return
        probe = held.enter_context(probing(driver))
        file = held.enter_context(os.fdopen(create_memfd("pipe-bench"), "r+b"))
        file.truncate(mmap.PAGESIZE)
        flags = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        command = [sys.executable, "-c", _POOL, str(file.fileno())]
        pool = held.enter_context(subprocess.Popen(command, pass_fds=[file.fileno()], stdout=subprocess.PIPE))
        held.callback(pool.kill)
        assert pool.stdout and pool.stdout.readline()

        flags[_ONE] = 1
        driver.pin(flags)
        kernel, mapped, one = driver.load(PROBES)["copy_word"], driver.map(flags), (1, 1, 1)
        question, answer, low, high = (mapped.part(offset, 4) for offset in (0, _ANSWER, _ZERO, _ONE))

        def exchange() -> None:
            for _ in range(count):
                driver.launch(probe.stream, kernel, one, one, (answer, low))
                driver.launch(probe.stream, kernel, one, one, (question, high))
                driver.wait_for_flag(probe.stream, answer)

        yield {"round_trip_in_a_stream_us": _us(probe.seconds(exchange, _TRIES) / count)}
        replay = partial(driver.replay, probe.stream, driver.capture(probe.stream, exchange))
        yield {"supported": True, "round_trip_in_a_graph_us": _us(probe.seconds(replay, _TRIES) / count)}


def _us(seconds: float) -> float:
    return rounded(1e6 * seconds)
