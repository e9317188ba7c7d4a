"""These steps time single ops beside torch's, which take float16. Times are in microseconds.

Both sides replay CUDA graphs, so the host's speed does not count, but for the path that expands for cuBLAS.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.gpu.setup import DENSE, DEPTH, MOE, GpuSetup
from bench.gpu.steps import Figures, StepFailed, rounded
from pipe.backends.cuda.device.autotune import LEAST_MMA_CAPABILITY
from pipe.backends.cuda.device.discovery import machine, open_driver, torch_device
from pipe.backends.cuda.device.driver import Buffer
from pipe.backends.cuda.device.measure import Probe, probing
from pipe.backends.cuda.executor import Executor
from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.launches.shapes import MATMUL_ROWS
from pipe.backends.cuda.sizes import weight_bytes
from pipe.formats.checkpoint import Tensor
from pipe.formats.quants import quant_type
from pipe.program import ops
from pipe.program.batch import FULL, Capacity, Chunk, blocks_for
from pipe.program.program import Program, Segment
from pipe.units import ceil_div
from tests.support.models.random_weights import random_tensor

_KINDS, _ROWS = ("Q4_K", "Q6_K", "Q8_0", "F16"), (16, 32, 128, 512, 2048)
_UNCACHED_BYTES = 256 << 20  # copies of a matrix take turns until they are this large, so L2 holds none
_PATTERN = (256, 1024)  # random weights, which repeat through a tensor
_TRIES, _TRY_SECONDS = 5, 0.005  # a try is long enough that the wait at its end counts for little
_TOLERANCE = 0.05  # of the root mean square: rounding gives about 0.01, and a wrong index about 1

_Times = dict[str, float]  # by path
_Floats = NDArray[np.float32]


class _OpTimer:
    """This times ops on random data, on each of pipe's paths that the GPU has."""

    def __init__(self, probe: Probe, setup: GpuSetup) -> None:
        self._probe, self._setup, self._weights = probe, setup, dict[Tensor, Buffer]()
        self.random = np.random.default_rng(0)
        self._noise = probe.allocate(4 * setup.size(max(_ROWS) * 4096, 1 << 14))
        self._upload(self._noise, self.random.standard_normal(self._noise.size // 4, np.float32))
        plain = machine().arithmetic(probe.driver).variant._replace(tensor_cores=False, cublas_rows=0)
        self.paths = {"plain": plain}
        if setup.gpus[0].capability >= LEAST_MMA_CAPABILITY:
            self.paths["pipe"] = plain._replace(tensor_cores=True)

    def matrix(self, kind: str, *shape: int) -> ops.Projection:
        tensor = Tensor(str(len(self._weights)), shape, quant_type(kind), Path(), 0)
        self._weights[tensor] = self._probe.driver.allocate(weight_bytes(tensor))
        pattern = random_tensor(self.random, kind, _PATTERN)[0].view(np.uint8)
        self._upload(self._weights[tensor], np.resize(pattern, tensor.nbytes))
        return ops.Projection(tensor)

    def free_weights(self) -> None:
        while self._weights:
            self._probe.driver.free(self._weights.popitem()[1])

    def times(
        self,
        body: Sequence[ops.Op],
        inputs: Mapping[ops.Value, _Floats | None],
        rows: int,
        depth: int = 0,
    ) -> _Times:
        """Returns the mean time of the ops on each path. Inputs that are None get noise."""
        program = Program(Segment(tuple(inputs), tuple(body), tuple(op.out for op in body)), None)
        runs = {name: self._run(program, inputs, rows, depth, path) for name, path in self.paths.items()}
        expected = runs["plain"][1]
        for name, (_, result) in runs.items():
            if not np.linalg.norm(result - expected) < _TOLERANCE * np.linalg.norm(expected):
                raise StepFailed(f"at {rows} rows, the path {name!r} disagrees with the plain kernels")
        return {name: rounded(time / len(body)) for name, (time, _) in runs.items()}

    def _run(
        self,
        program: Program,
        inputs: Mapping[ops.Value, _Floats | None],
        rows: int,
        depth: int,
        variant: Variant,
    ) -> tuple[float, _Floats]:
        """Returns the time of a chunk that follows `depth` tokens, and its first op's result."""
        driver, stream, blocks = self._probe.driver, self._probe.stream, blocks_for(depth + rows)
        capacity, wait = Capacity(rows, 1, blocks), partial(driver.await_stream, stream)
        with closing(Executor(driver, program, capacity, self._weights, variant)) as executor:
            run = partial(executor.run, stream, 0, 0)
            for start in range(0, depth + 1, rows):
                executor.begin(stream, 0, [Chunk([0] * rows, start, {FULL: list(range(blocks))})])
                for value, given in inputs.items():
                    if given is None:
                        driver.copy(
                            stream, place := executor.place(0, value), self._noise.part(0, place.size)
                        )
                    else:
                        self._upload(executor.place(0, value), given)
                run()
                wait()
            out = program.body.outputs[0]
            driver.download(stream, result := np.empty((rows, out.width), np.float32), executor.place(0, out))
            return _best_time(self._setup, run, wait), result

    def _upload(self, target: Buffer, values: NDArray[Any]) -> None:
        self._probe.driver.upload(self._probe.stream, target, values)
        self._probe.driver.await_stream(self._probe.stream)


@contextmanager
def _timing(setup: GpuSetup) -> Iterator[_OpTimer]:
    with closing(open_driver(setup.gpus[0].uuid)) as driver, probing(driver) as probe:
        yield _OpTimer(probe, setup)


def matmuls(setup: GpuSetup) -> Figures:
    """Times two matrices of the 8B's shape. pipe's times include the rounding of its float32 input."""
    import torch

    model, row_counts = setup.shape(DENSE), setup.size(_ROWS, (16,))
    shapes = dict.fromkeys([(model.hidden, model.width), (model.width, model.width)])
    found: dict[str, _Times] = {}

    def copies(kind: str, weights: int) -> range:
        return range(setup.size(ceil_div(_UNCACHED_BYTES, quant_type(kind).nbytes(weights)), 2))

    def cublas(height: int, width: int, rows: int) -> float:
        turns = copies("F16", height * width)
        pairs = [(_normal(setup, rows, width), _normal(setup, height, width)) for _ in turns]
        return rounded(_torch_time(setup, lambda: [torch.matmul(x, w.T) for x, w in pairs]) / len(turns))

    with _timing(setup) as timer:
        if "pipe" in timer.paths:
            timer.paths["expanded"] = timer.paths["pipe"]._replace(cublas_rows=MATMUL_ROWS)
        for height, width in shapes:
            baselines = {rows: cublas(height, width, rows) for rows in row_counts}
            for kind in setup.size(_KINDS, _KINDS[:1]):
                matrices = [timer.matrix(kind, height, width) for _ in copies(kind, height * width)]
                # Each has its own input, or they would share a launch.
                body = [
                    ops.Linear(ops.Value(2 * index, height), ops.Value(2 * index + 1, width), matrix)
                    for index, matrix in enumerate(matrices)
                ]
                for rows in row_counts:
                    times = timer.times(body, dict.fromkeys(op.x for op in body), rows)
                    found[f"{kind} {height}x{width}, {rows} rows"] = times | {"cublas": baselines[rows]}
                    yield {"us": found}
                timer.free_weights()


def experts(setup: GpuSetup) -> Figures:
    """Times the experts of a layer of the 30B-A3B's shape, all equally likely to be chosen."""
    model, found = setup.shape(MOE), dict[str, _Times]()
    count, used, width, hidden = model.experts, model.used, model.width, model.expert_hidden
    x, route, out = ops.Value(0, width), ops.Value(1, 2 * used), ops.Value(2, width)
    with _timing(setup) as timer:
        gate, up = (timer.matrix("Q4_K", count, hidden, width) for _ in range(2))
        for kind in setup.size(_KINDS[:2], _KINDS[:1]):
            op = ops.Experts(out, x, route, ops.Mlp(gate, up, timer.matrix(kind, count, width, hidden)), 0)
            for rows in setup.size(_ROWS, (16,)):
                chosen = timer.random.random((rows, count)).argsort()[:, :used]
                routes = np.hstack([chosen, np.full(chosen.shape, 1 / used)]).astype(np.float32)
                found[f"Q4_K, down {kind}, {rows} rows"] = timer.times([op], {x: None, route: routes}, rows)
                yield {"us": found}


def attention(setup: GpuSetup) -> Figures:
    """Times a chunk deep in a prompt. pipe's times include storing its keys and values."""
    depth, found = setup.size(DEPTH, 64), dict[str, _Times]()
    with _timing(setup) as timer:
        for name, rows in setup.size(product((MOE, DENSE), (512, 128, 2048)), product([MOE], [64])):
            model = setup.shape(name)
            cache = ops.KvCache(0, model.kv_heads, model.head_width)
            heads = (model.heads, model.heads, cache.heads, cache.heads)
            out, queries, keys, values = (ops.Value(i, n * cache.head_dim) for i, n in enumerate(heads))
            op = ops.Attention(out, queries, keys, values, cache, cache.head_dim**-0.5)
            times = timer.times([op], dict.fromkeys((queries, keys, values)), rows, depth)
            found[f"{name}, {rows} rows"] = times | _sdpa(setup, cache, model.heads, rows, depth)
            yield {"depth": depth, "us": found}


def _sdpa(setup: GpuSetup, cache: ops.KvCache, heads: int, rows: int, depth: int) -> _Times:
    """Times torch's own choice of kernel, and its FlashAttention, which came with Ampere.

    A mask would slow them, so they get none, and as many keys as pipe's rows see on average.
    """
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    # A group's heads share their keys, as further rows.
    queries = _normal(setup, 1, cache.heads, heads // cache.heads * rows, cache.head_dim)
    keys, values = (_normal(setup, 1, cache.heads, depth + rows // 2, cache.head_dim) for _ in range(2))
    times = {}
    for name in ("sdpa", "flash") if setup.gpus[0].capability >= (8, 0) else ("sdpa",):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if name == "flash" else nullcontext():
            times[name] = _torch_time(setup, partial(scaled_dot_product_attention, queries, keys, values))
    return times


def _normal(setup: GpuSetup, *shape: int) -> Any:
    import torch

    return torch.randn(shape, dtype=torch.float16, device=torch_device(setup.gpus[0].uuid))


def _torch_time(setup: GpuSetup, work: Callable[[], object]) -> float:
    import torch

    work()  # it chooses its kernel, which it may not do inside a capture
    if setup.emulated:
        return _best_time(setup, work, lambda: None)
    torch.cuda.set_device(torch_device(setup.gpus[0].uuid))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return _best_time(setup, graph.replay, torch.cuda.synchronize)


def _best_time(setup: GpuSetup, enqueue: Callable[[], object], wait: Callable[[], None]) -> float:
    repeats, best = 1, math.inf
    for _ in range(setup.size(_TRIES, 1)):
        began = perf_counter()
        for _ in range(repeats):
            enqueue()
        wait()
        best = min(best, (perf_counter() - began) / repeats)
        repeats = math.ceil(_TRY_SECONDS / best)
    return rounded(1e6 * best)
