"""One-hot inputs show which lane holds what in `mma` and `ldmatrix`, as fixtures for the emulator.

An element's number is its lane times the elements of that operand in a lane, plus its place in the lane's
registers, low bits first.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.gpu.setup import GpuSetup
from bench.gpu.steps import Figures, StepFailed
from pipe.backends.cuda.device.autotune import LEAST_MMA_CAPABILITY
from pipe.backends.cuda.device.discovery import open_driver
from pipe.backends.cuda.device.driver import Kernel, Source
from pipe.backends.cuda.device.measure import Probe, probing
from pipe.backends.cuda.device.nvidia.compiler import compile_source
from pipe.backends.cuda.jit.kernel_names import WARP

_A_BYTES, _B_BYTES, _RESULTS = 16, 8, 4  # in each lane: Operands and Results of tensor_cores.cu
_BASE = 16  # B holds its elements' numbers a digit at a time, since int8 has too few values


class Mma(NamedTuple):
    """This is one shape and type of `mma`, with the first compute capability that has it."""

    m: int
    n: int
    k: int
    kind: str
    since: tuple[int, int]

    @property
    def name(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}_{self.kind}"


MMAS = (
    Mma(16, 8, 8, "f16", (7, 5)),
    Mma(8, 8, 16, "s8", (7, 5)),
    Mma(16, 8, 16, "f16", (8, 0)),
    Mma(16, 8, 16, "s8", (8, 0)),
    Mma(16, 8, 32, "s8", (8, 0)),
)
_LOADS = {f"ldmatrix_x{count}{order}": count for count in (1, 2, 4) for order in ("", "_trans")}


def layouts(setup: GpuSetup) -> Figures:
    capability = setup.gpus[0].capability
    if capability < LEAST_MMA_CAPABILITY:
        yield {"ran": False, "reason": "these instructions came with Turing"}
        return
    if setup.emulated:
        built = {f"sm_{major}{minor}": _compile((major, minor)) for major, minor in ((7, 5), (9, 0))}
        yield {"ran": False, "reason": "only a real GPU can show them", "compiled": built}
        return
    with closing(open_driver(setup.gpus[0].uuid)) as driver, probing(driver) as probe:
        kernels = driver.load(_source(capability))
        yield {"ran": True}
        for mma in (mma for mma in MMAS if mma.name in kernels):
            yield {mma.name: products(mma, partial(_run, probe, kernels[mma.name]))}
        for name, count in _LOADS.items():
            loaded = _run(probe, kernels[name]).view(np.uint16)[0, :, : 2 * count]
            yield {name: loaded.tolist()}  # for each lane, the elements of shared memory that it got
            if sorted(loaded.flat) != list(range(loaded.size)):
                raise StepFailed(f"{name} did not load each element once")


def products(mma: Mma, run: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]) -> list[list[list[int]]]:
    """Returns for each element of A the elements of B that it meets, each with the result they go to."""
    kind, result_kind = (np.float16, np.float32) if mma.kind == "f16" else (np.int8, np.int32)
    a_count, b_numbers = mma.m * mma.k, np.arange(mma.k * mma.n).reshape(WARP, -1)
    one_hot = np.eye(a_count, dtype=kind).reshape(a_count, WARP, -1).view(np.uint8)
    digits: list[NDArray[Any]] = []
    for digit in divmod(b_numbers, _BASE):
        operands = np.zeros((a_count, WARP, _A_BYTES + _B_BYTES), np.uint8)
        b = (1 + digit).astype(kind).view(np.uint8)
        operands[..., : one_hot.shape[2]], operands[..., _A_BYTES : _A_BYTES + b.shape[1]] = one_hot, b
        results = run(operands).view(result_kind)[..., : mma.m * mma.n // WARP]
        digits.append(results.reshape(a_count, -1).astype(int) - 1)
    partners = _BASE * digits[0] + digits[1]
    found = [[[int(row[result]), int(result)] for result in np.flatnonzero(row >= 0)] for row in partners]
    if any(len(pairs) != mma.n for pairs in found):
        raise StepFailed(f"in {mma.name}, an element of A does not meet {mma.n} of B")
    return found


def _source(capability: tuple[int, int]) -> Source:
    kernels = (*(mma.name for mma in MMAS if mma.since <= capability), *_LOADS)
    return Source(str(Path(__file__).with_suffix(".cu")), kernels)


def _compile(capability: tuple[int, int]) -> list[str]:
    return list(compile_source(_source(capability), 10 * capability[0] + capability[1]).usages)


def _run(probe: Probe, kernel: Kernel, operands: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    results = np.empty((1 if operands is None else len(operands), WARP, 4 * _RESULTS), np.uint8)
    buffers = [probe.allocate(results.nbytes)]
    if operands is not None:
        buffers.append(probe.allocate(operands.nbytes))
        probe.driver.upload(probe.stream, buffers[1], operands)
    probe.driver.launch(probe.stream, kernel, (len(results), 1, 1), (WARP, 1, 1), buffers)
    probe.driver.download(probe.stream, results, buffers[0])
    probe.driver.await_stream(probe.stream)
    return results
