import json
from itertools import islice

import pytest

from launch.cli.main import main
from pipe.backends.cuda.device.nvidia import builds
from pipe.backends.cuda.selfcheck import compare
from tests.support.emulator.driver import EmulatedDriver
from tests.support.emulator.machine import EmulatedGpu, emulated_gpus, read_log, uuid_of

# 1,024 threads leave each 64 registers.
SPILLING = """
template <int N>
__global__ void __launch_bounds__(1024) NAME(volatile float* x) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = x[i];
#pragma unroll
    for (int i = 0; i < N; i++) x[i] = values[N - 1 - i];
}
"""


@pytest.fixture
def selftest(monkeypatch, tmp_path, capsys):
    """With two emulated GPUs, and only the first few ops: the kernels have tests of their own."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus = emulated_gpus(1 << 30, EmulatedGpu(pin_limit=0), log=tmp_path / "log")
    for name, value in (gpus | {"PIPE_CACHE": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    first_ops = list(islice(compare.every_op(), 3))
    monkeypatch.setattr(compare, "every_op", lambda: first_ops)
    return lambda *flags: (main(["selftest", *flags]), *capsys.readouterr())


def test_the_report_on_a_gpu(selftest, tmp_path):
    status, report, _ = selftest("--devices", "cuda:1")
    assert status == 0 and "FAILED" not in report and uuid_of(1) not in report
    for fact in (
        "NVRTC",
        "Emulated GPU, sm_75",
        "2.00 GiB",
        "400 GB/s",
        "refuses to pin",
        "shared memory",
        "graphs are cut at pooled layers",
        "ok  Norm",
    ):
        assert fact in report
    assert {entry["uuid"] for entry in read_log(tmp_path / "log") if entry["event"] == "launch"} == {
        uuid_of(1)
    }


def test_a_broken_library_fails_its_row_and_the_rest_still_runs(selftest, monkeypatch):
    monkeypatch.setattr(EmulatedDriver, "matmul", lambda *_: None)
    monkeypatch.setattr(EmulatedDriver, "copy", lambda *_: 1 / 0)
    status, printed, errors = selftest("--devices", "auto", "--json")
    report = json.loads(printed)
    assert (status, report["passed"], len(report["cards"])) == (1, False, 2) and "4 of the checks" in errors
    checks = report["cards"][0]["checks"]
    assert [check["name"] for check in checks if not check["passed"]] == ["copies", "float16 matmul"]
    assert {"name": "flags in shared memory", "detail": "graphs wait for them", "passed": True} in checks
    assert checks[-1]["name"].startswith("Norm")


@pytest.mark.parametrize(
    ("name", "size", "failure"),
    [
        ("project", 8, ""),
        ("attend", 100, ""),
        ("project", 100, "spills"),
        ("project", -1, "does not compile"),
    ],
)
def test_spills_fail_only_in_decode_matmuls(selftest, monkeypatch, tmp_path, name, size, failure):
    (path := tmp_path / "kernel.cu").write_text(SPILLING.replace("NAME", name))
    monkeypatch.setattr(
        builds, "every_source", lambda variant: [variant.source(str(path), (f"{name}<{size}>",))]
    )
    status, report, _ = selftest("--compile", "8.6; SM_75,")
    assert status == bool(failure) and report.count("FAILED") == 3 * bool(failure) and failure in report
    assert "sm_86 (dp4a, FMA)" in report and "sm_75 (dp2a, no FMA)" in report


def test_the_json_gives_each_kernels_usage(selftest, monkeypatch, tmp_path):
    (path := tmp_path / "kernel.cu").write_text(SPILLING.replace("NAME", "attend"))
    monkeypatch.setattr(builds, "every_source", lambda variant: [variant.source(str(path), ("attend<100>",))])
    _, printed, _ = selftest("--compile", "sm_86", "--json")
    usage = json.loads(printed)["builds"][0]["kernels"]["attend<100>"]
    assert usage.keys() == {"registers", "spilled_bytes", "stack_bytes"} and min(usage.values()) > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--compile", "turing"], "'turing' is not an architecture"),
        (["--compile", ""], "'' is not an architecture"),
        (["--compile", "sm_20"], "cannot compile for sm_20. It knows"),
        (["--devices", "cuda:2"], "cuda:2 is not there"),
        (["--devices", "other/cuda:0"], "this machine alone"),
        (["--compile", "sm_75", "model.gguf"], "leave out --compile"),
    ],
)
def test_bad_flags(selftest, flags, cause):
    status, _, errors = selftest(*flags)
    assert status == 2 and cause in errors
