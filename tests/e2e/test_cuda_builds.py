"""What NVRTC makes of the kernels. These tests build a sample; `make test-builds` builds everything."""

import json
import os

import pytest

from launch.cli.main import main
from pipe.backends.cuda.device.driver import DriverError, Source
from pipe.backends.cuda.device.nvidia import builds, compiler
from pipe.backends.cuda.jit.cache import remembered
from pipe.backends.cuda.jit.kernel_names import every_source, flash_kernel
from pipe.backends.cuda.jit.sources import source_files
from pipe.backends.cuda.jit.variants import STANDARD
from pipe.program.batch import Capacity
from pipe.program.ops import KvCache
from tests.support.emulator.build import cache_folder
from tests.support.gpu.machine_code import SHARED_BYTES, machine_code

ARCHITECTURES = tuple(SHARED_BYTES)
EVERY_BUILD = bool(os.environ.get("PIPE_EVERY_BUILD"))
# This gives the start of a kernel's name, and where its source is built: the usual types, and those that come
# closest to spilling.
SAMPLE = {
    "project<Q8_0": (75, 120),
    "project<Q3_K": (75, 120),
    "project<Q6_K": (75, 90),
    "project<IQ3_XXS": (75, 86),
    "project<Integers<7": (75, 90),
    "project<Q4_K": (120,),
    "project<F16": (86,),
    "attend<Q8Tiles": (75,),
    "attend<F16Tiles, F16Tiles, 4, 512": (86,),
    "matmul<Q4_K": (75,),
    "matmul<Q6_K": (86,),
    "matmul<F16": (90,),
    "matmul<MXFP4": (120,),
    "matmul<NVFP4": (120,),
    "flash_attend<F16Tiles, F16Tiles, 128": (75, 120),
    "flash_attend<Q8Tiles, Q8Tiles": (86,),
    "flash_attend<F16Tiles, F16Tiles, 576": (90,),
}
MIXED_KV = [
    STANDARD.source("flash_attention.cu", (flash_kernel(KvCache(0, 1, 128), Capacity(1, 1, 1, **types)),))
    for types in ({"key_type": "q8_0"}, {"value_type": "q8_0"})
]
SAMPLED_FILES = ("gemv.cu", "attention.cu", "matmul.cu", "flash_attention.cu")
FLOAT_KERNELS = ("matmul<F32>", "matmul<F16>", "matmul<BF16>", "matmul<F8_E4M3>", "flash_attend<")


@pytest.fixture(autouse=True)
def lasting_cache(monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(cache_folder()))  # by content, so a second run is quick


@pytest.fixture
def selftest(capsys):
    def run(*flags):
        main(["selftest", "--json", *flags])
        printed, errors = capsys.readouterr()
        assert printed, errors
        return json.loads(printed)

    return run


def built_for(source):
    if EVERY_BUILD:
        return ARCHITECTURES
    if source.file not in SAMPLED_FILES:
        return (75,)
    named = [where for start, where in SAMPLE.items() if any(k.startswith(start) for k in source.kernels)]
    return named[0] if named else ()


def uses_mma(source):
    return "mma.cuh" in source_files(source.file, source.codebooks)


def check_syntax(source):
    """NVRTC instantiates the kernels, and makes no code. That takes a tenth of the time."""
    files = source_files(source.file, source.codebooks)
    options = ["--gpu-architecture=sm_75", "--std=c++17", "--fdevice-syntax-only"]
    key = files, source.kernels, compiler.compiler_version()
    return remembered("syntax", key, lambda: list(compiler._compile(files, source.kernels, options)[1]))


def test_the_sample_names_real_kernels():
    kernels = [kernel for source in every_source(STANDARD) for kernel in source.kernels]
    assert [start for start in SAMPLE if not any(kernel.startswith(start) for kernel in kernels)] == []


def test_the_kernels_build_and_no_decode_matmul_spills(selftest, monkeypatch):
    build_one, standard = builds._build, every_source(STANDARD)

    def build_sample(source, architecture):
        is_wanted = source in standard or EVERY_BUILD or source.file == "gemv.cu"
        is_wanted &= architecture in built_for(source)
        return build_one(source, architecture) if is_wanted else ({}, [])

    monkeypatch.setattr(builds, "_build", build_sample)
    found = selftest("--compile", ",".join(f"sm_{each}" for each in ARCHITECTURES))["builds"]
    assert [failure for build in found for failure in build["failures"]] == []
    *others, throttled = found
    for architecture, build in zip(ARCHITECTURES, others, strict=True):
        wanted = {
            kernel for source in standard if architecture in built_for(source) for kernel in source.kernels
        }
        assert (build["architecture"], set(build["kernels"])) == (f"sm_{architecture}", wanted)
    assert throttled["architecture"] == "sm_75" and "mix_experts<Q8_0>" in throttled["kernels"]


def test_nvrtc_accepts_the_kernels_outside_the_sample(tmp_path):
    for source in every_source(STANDARD):
        assert built_for(source) or check_syntax(source) == list(source.kernels)
    (path := tmp_path / "kernel.cu").write_text("template <typename T> __global__ void f(T x) { x.y = 0; }")
    with pytest.raises(DriverError, match="does not compile"):
        check_syntax(Source(str(path), ("f<int>",)))


@pytest.mark.parametrize(
    ("source", "architecture"),
    [
        pytest.param(source, architecture, id=f"{source.kernels[0]}-sm_{architecture}")
        for source in filter(uses_mma, [*every_source(STANDARD), *MIXED_KV])
        for architecture in built_for(source)
    ],
)
def test_machine_code_uses_tensor_cores_without_spills_and_fits_twice(source, architecture):
    code = machine_code(source, architecture)
    products = {opcode for opcode in code.instructions if opcode.endswith("MMA")}
    assert products == {"HMMA" if source.kernels[0].startswith(FLOAT_KERNELS) else "IMMA"}
    assert code.instructions["LDSM"]
    assert code.spilled_bytes == code.instructions["STL"] == 0
    assert code.blocks_by_registers >= 2
    # Q2_K has a scale and an offset for each 16 weights, which is too much for Turing's shared memory.
    assert code.blocks_by_shared_memory >= 2 or (source.kernels, architecture) == (("matmul<Q2_K>",), 75)


def test_nothing_for_gpus_before_turing_includes_mma(monkeypatch):
    asked = []
    monkeypatch.setattr(builds, "architectures", lambda: [61, 70])  # as NVRTC 12 has them
    monkeypatch.setattr(builds, "_build", lambda source, _: asked.append(source) or ({}, []))
    builds.build_all([61, 70])
    assert asked and not any(map(uses_mma, asked))


@pytest.mark.gpu
def test_a_real_gpu_passes(selftest, real_gpu):
    (gpu,) = selftest("--devices", f"cuda:{real_gpu.index}")["cards"]
    assert [check for check in gpu["checks"] if not check["passed"]] == []
