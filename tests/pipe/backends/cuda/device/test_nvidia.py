"""The code for real GPUs, without one: real cuda-bindings and NVRTC, and a stand-in for libcuda."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipe.backends.cuda.device.discovery import survey_gpus
from pipe.backends.cuda.device.driver import DriverError, Identity, Source
from pipe.backends.cuda.device.measure import ASSUMED_RATES
from pipe.backends.cuda.device.nvidia import compiler, support
from pipe.backends.cuda.device.nvidia.libraries import TorchBuild
from pipe.errors import InputError
from tests.support.emulator.machine import SETTINGS, EmulatedGpu, uuid_of
from tests.support.nvidia_stand_in.build import stand_in_gpus
from tests.support.nvidia_stand_in.library import CONTEXT_BYTES

GIB = 1 << 30
HERE = Path(__file__).parent

TWO_GPUS = """
import threading
import numpy as np
import pytest
from pipe.backends.cuda.device.discovery import open_driver
from pipe.backends.cuda.device.driver import DriverError
from tests.support.gpu.arrays import from_gpu, on_gpu
from tests.support.nvidia_stand_in.machine import library

drivers = open_driver(0), open_driver(1)
streams = [driver.new_stream() for driver in drivers]
shared = np.arange(8, dtype=np.float32)
for driver in drivers:
    driver.pin(shared)
assert len(library.registered) == 1
buffers = [on_gpu(driver, stream, shared) for driver, stream in zip(drivers, streams)]

with pytest.raises(DriverError, match="during a capture"):
    drivers[0].capture(streams[0], lambda: drivers[0].upload(streams[0], buffers[0], np.zeros(1)))
drivers[0].capture(streams[0], lambda: drivers[0].zero(streams[0], buffers[0]))
drivers[0].matmul(streams[0], buffers[0].part(16), buffers[0], buffers[0], (1, 1, 1))
drivers[0].new_event()
drivers[0].close()
assert len(library.registered) == 1

results = []
thread = threading.Thread(target=lambda: results.extend(from_gpu(drivers[1], streams[1], buffers[1])))
thread.start()
thread.join()
assert results == list(range(8))
drivers[1].close()
assert not library.registered and not library.objects
assert not any(gpu.memory.allocations for gpu in library.gpus)
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch, cache):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in (stand_in_gpus(GIB, 5 * GIB) | {"PIPE_CACHE": str(cache)}).items():
        monkeypatch.setenv(name, value)


def run_python(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_survey_measures_each_gpu_once(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    gpu = survey_gpus().gpu(0)
    assert (gpu.name, gpu.uuid, gpu.capability) == ("Emulated GPU", uuid_of(1), (7, 5))
    assert (gpu.total_bytes, gpu.context_bytes, gpu.untimed) == (5 * GIB, CONTEXT_BYTES, "")
    assert survey_gpus().gpus == [gpu]  # timings would differ


def test_a_gpu_too_full_to_time_is_still_offered(monkeypatch):
    monkeypatch.setenv(SETTINGS, stand_in_gpus(30_000)[SETTINGS])
    survey = survey_gpus()
    assert survey.gpu(0).memory_bytes_per_second == ASSUMED_RATES.memory_bytes_per_second
    assert survey.warnings() == [
        "the speed of cuda:0 is assumed: too little of its memory is free to time it"
    ]


def test_a_limit_on_pinning_is_not_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path))
    for limit in (GIB, None):
        monkeypatch.setenv(SETTINGS, stand_in_gpus(EmulatedGpu(pin_limit=limit))[SETTINGS])
        assert survey_gpus().gpu(0).pin_bytes == limit


def test_a_driver_without_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert survey_gpus() == ([], {}, "no GPU is visible under CUDA_VISIBLE_DEVICES=7")


def test_the_tests_for_real_gpus_pass_through_the_bindings():
    summary = run_python("-m", "pytest", "-q", "-pno:cacheprovider", "-m", "gpu", HERE / "test_driver.py")
    assert " passed" in summary and "skipped" not in summary


def test_two_gpus_share_pinned_memory_and_threads_and_leave_nothing():
    run_python("-c", TWO_GPUS)


def test_a_compile_error_quotes_the_compiler(tmp_path):
    (tmp_path / "broken.cu").write_text("__global__ void broken() { nonsense; }")
    with pytest.raises(DriverError, match=r"(?s)broken.cu does not compile.*nonsense"):
        compiler.compile_source(Source(str(tmp_path / "broken.cu"), ("broken",)), 75)


def test_compiled_code_is_cached_by_all_that_goes_into_it(tmp_path, monkeypatch):
    path = tmp_path / "kernel.cu"
    path.write_text("__global__ void kernel(float* x) { *x = *x * VALUE + x[1]; }")
    source = Source(str(path), ("kernel",), (("VALUE", 3),))
    others = source._replace(defines=(("VALUE", 5),)), source._replace(fused_multiply_add=False)
    cubins = [compiler.compile_source(each, 75).cubin for each in (source, *others)]
    cubins.append(compiler.compile_source(source, 86).cubin)
    with monkeypatch.context() as patched:
        patched.delattr(compiler, "_compile")
        assert compiler.compile_source(source, 75).cubin == cubins[0]
    path.write_text(path.read_text().replace("x[1]", "x[2]"))
    assert len({*cubins, compiler.compile_source(source, 75).cubin}) == 5


def test_a_gpu_newer_than_the_compiler_gets_code_of_its_generation(monkeypatch):
    monkeypatch.setattr(compiler, "architectures", lambda: [75, 80, 86, 90])
    assert [compiler.architecture_for(gpu) for gpu in [(7, 5), (8, 0), (8, 9)]] == [75, 80, 86]
    with pytest.raises(DriverError, match="cannot compile for sm_120"):
        compiler.architecture_for((12, 0))


CUDA_13 = TorchBuild("2.13.0+cu130", "13.0"), ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "compute_120"]
CUDA_12 = TorchBuild("2.13.0+cu126", "12.6"), ["sm_50", "sm_60", "sm_70", "sm_75", "sm_86", "sm_90a"]
CPU = TorchBuild("2.13.0+cpu", None), []


@pytest.mark.parametrize(
    ("torch", "capability", "driver_version", "advice"),
    [
        (CUDA_13, (7, 5), 13000, ""),
        (CUDA_13, (8, 9), 13020, ""),
        (CUDA_13, (13, 0), 13020, ""),
        (CPU, (8, 6), 13000, "built without CUDA. Install torch's CUDA 13.0 build (cu130)"),
        (CPU, (8, 6), 12040, "(cu126)"),
        (CUDA_13, (8, 6), 12080, "driver 580 or later, or torch's CUDA 12.6 build"),
        (CUDA_13, (6, 1), 13000, "does not support the GPU (sm_61). Install torch's CUDA 12.6 build"),
        (CUDA_12, (12, 0), 12080, "does not support the GPU (sm_120). Install torch's CUDA 12.9 build"),
        (CUDA_12, (6, 1), 13000, "pip install 'cuda-bindings==12.*'"),
        (CUDA_12, (7, 5), 11080, "Install NVIDIA's driver"),
        (CUDA_12, (3, 7), 11040, "no build of torch"),
    ],
)
def test_what_to_install(monkeypatch, torch, capability, driver_version, advice):
    monkeypatch.setattr(support, "torch_build", lambda: torch[0])
    monkeypatch.setattr(support, "_torch_architectures", lambda: torch[1])
    monkeypatch.setattr(support, "BINDINGS_MAJOR", 13)
    obstacle = support.obstacle(Identity("GPU", "", capability, 1, GIB, driver_version))
    assert advice in obstacle if advice else not obstacle


def test_a_missing_compiler_names_its_package(monkeypatch):
    def missing():
        raise RuntimeError("Failed to dlopen")

    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", missing)
    with pytest.raises(InputError, match="pip install 'nvidia-cuda-nvrtc"):
        compiler.compiler_version.__wrapped__()
