"""Which lane holds what in `mma` and `ldmatrix`, against the traits of NVIDIA's CuTe."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bench.gpu.tensor_cores import MMAS
from pipe.backends.cuda.device.autotune import has_mma
from pipe.backends.cuda.jit.kernel_names import WARP
from pipe.backends.cuda.jit.variants import Variant
from tests.support.emulator.build import replacing, run_compiler
from tests.support.emulator.driver import EmulatedDriver
from tests.support.gpu.arrays import from_gpu, on_gpu
from tests.support.skips import skip_on_this_machine

KERNELS = Path(__file__).parent / "kernels"
HEADERS = "PIPE_CUTLASS"  # the folder that `make pytest` installs CuTe's and CUDA's headers into
INCLUDED = ("cutlass_library/source/include", "nvidia/cu13/include", "nvidia/cu13/include/cccl")
LOADS = ("ldmatrix<false>", "ldmatrix<true>")


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    if not os.environ.get(HEADERS):
        pytest.skip(f"{HEADERS} is not set")
    program = tmp_path_factory.mktemp("cute") / "layouts"
    folders = (f"-I{Path(os.environ[HEADERS], folder)}" for folder in INCLUDED)
    run_compiler("-std=c++17", "-w", *folders, KERNELS / "cute_layouts.cpp", "-o", program)
    printed = json.loads(subprocess.check_output(program))
    return {name: np.reshape(numbers, (WARP, -1)) for name, numbers in printed.items()}


def run_warp(driver, kernel, turing, *inputs):
    """Returns the 16 bytes that each lane stores."""
    if not has_mma(driver):
        skip_on_this_machine("these instructions came with Turing")
    names = (*(mma.name for mma in MMAS), *LOADS)
    kernels = driver.load(Variant(turing=turing).source(str(KERNELS / "collectives.cu"), names))
    stream, results = driver.new_stream(), driver.allocate(16 * WARP)
    arguments = results, *(on_gpu(driver, stream, each) for each in inputs)
    driver.launch(stream, kernels[kernel], (1, 1, 1), (WARP, 1, 1), arguments)
    return from_gpu(driver, stream, results, np.uint8).reshape(WARP, 16)


def multiplies_as_cute_says(driver, cute, mma, turing):
    kind, sum_kind = (np.float16, np.float32) if mma.kind == "f16" else (np.int8, np.int32)
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (rows, mma.k)) for rows in (mma.m, mma.n))

    def fragments(matrix, operand, kind):
        return matrix.ravel("F")[cute[f"{mma.name} {operand}"]].astype(kind).view(np.uint8)

    operands = np.zeros((WARP, 16 + 8), np.uint8)
    for start, own in ((0, fragments(a, "a", kind)), (16, fragments(b, "b", kind))):
        operands[:, start : start + own.shape[1]] = own
    expected = fragments(a @ b.T, "c", sum_kind)
    return (run_warp(driver, mma.name, turing, operands)[:, : expected.shape[1]] == expected).all()


@pytest.mark.parametrize("turing", [False, True])
@pytest.mark.parametrize("mma", MMAS, ids=lambda mma: mma.name)
def test_mma(driver, cute, mma, turing):
    assert multiplies_as_cute_says(driver, cute, mma, turing)


@pytest.mark.parametrize("kernel", LOADS)
def test_ldmatrix(driver, cute, kernel):
    source, target = (cute[f"{kernel} {side}"][:, ::16] // 16 for side in ("source", "target"))
    stored = np.argsort(source.ravel())  # by CuTe's number of an element, the kernel's
    assert (run_warp(driver, kernel, False).view(np.uint16) == stored[target]).all()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("m16n8k16_f16", "mma_m16n8k8_f16({a.z, a.w}", "mma_m16n8k8_f16({a.w, a.z}"),
        ("m16n8k16_s8", "upper.y, lower.x", "lower.x, upper.y"),
        (
            "m16n8k32_s8",
            "{a.z, a.w}, b.y, mma_m16n8k16_s8({a.x, a.y}",
            "{a.y, a.w}, b.y, mma_m16n8k16_s8({a.x, a.z}",
        ),
    ],
)
def test_a_swapped_index_is_caught(cute, name, old, new):
    (mma,) = (mma for mma in MMAS if mma.name == name)
    assert not multiplies_as_cute_says(EmulatedDriver(edit=replacing("mma.cuh", old, new)), cute, mma, True)
