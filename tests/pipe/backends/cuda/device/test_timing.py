"""What is decided by timing. The kernels run on the emulator, but the clock is made up."""

from types import SimpleNamespace

import pytest

from pipe.backends.cuda.device import autotune, measure, wsl_spill
from pipe.backends.cuda.device.autotune import describe_variant, measure_arithmetic
from pipe.backends.cuda.device.measure import Rates, measure_rates
from pipe.backends.cuda.jit.variants import Variant
from tests.support.emulator.driver import TURING, EmulatedDriver

MIB = 1 << 20
DP4A_OPS = 12 * 256 * 8 * 8 / 1e-3  # blocks, threads, chains, and operations in a dp4a
FAST, SLOW = 400e9, 10e9  # bytes a second, in the GPU's memory and over PCIe


class TimedGpu(EmulatedDriver):
    def __init__(self, dp4a_cost=1, fma_cost=1, matmul_flops=2 * DP4A_OPS, int8_gain=4, **identity):
        super().__init__(identity=TURING._replace(multiprocessors=1, **identity))
        self.int8_gain = int8_gain
        self.now, self.sources, self.spilled = 0, {}, []
        self.dp4a_cost, self.fma_cost, self.matmul_flops = dp4a_cost, fma_cost, matmul_flops

    def load(self, source):
        kernels = super().load(source)
        self.sources |= {kernel: (name, source) for name, kernel in kernels.items()}
        return kernels

    def launch(self, stream, kernel, grid, block, arguments):
        super().launch(stream, kernel, grid, block, arguments)
        name, source = self.sources[kernel]
        if name == "read_memory":
            in_host = any(0 <= arguments[1].address - each.address < each.size for each in self.spilled)
            self.now += 16 * int(arguments[2]) / (SLOW if in_host else FAST)
        elif name.endswith("mma"):  # each warp runs 8 chains
            depth, rate = (16, 1) if name == "repeat_float_mma" else (32, self.int8_gain)
            self.now += 12 * 8 * 8 * arguments[1] * 2 * 16 * 8 * depth / (rate * self.matmul_flops)
        elif name == "repeat_dot":
            self.now += 1e-3 * arguments[1] * (2 if source.defines else self.dp4a_cost)
        else:
            self.now += 1e-3 * arguments[1] * (self.fma_cost if source.fused_multiply_add else 2)

    def upload(self, stream, target, source):
        super().upload(stream, target, source)
        self.now += source.nbytes / SLOW


@pytest.fixture
def timed(monkeypatch, tmp_path):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path))

    def timed(while_pausing=lambda gpu: None, **settings):
        gpu = TimedGpu(**settings)
        monkeypatch.setattr(autotune, "time", SimpleNamespace(sleep=lambda _: while_pausing(gpu)))
        monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: gpu.now))
        return gpu

    return timed


def best_variant(gpu):
    return measure_arithmetic(gpu).variant


@pytest.mark.parametrize(("dp4a_cost", "fma_cost"), [(1, 1), (14, 1), (1, 16), (14, 16), (2.2, 2.2)])
def test_each_throttle_is_avoided_by_itself(timed, dp4a_cost, fma_cost):
    gpu = timed(dp4a_cost=dp4a_cost, fma_cost=fma_cost)
    assert best_variant(gpu) == Variant(dp4a_cost < 10, fma_cost < 10)
    assert gpu.free_bytes() == gpu.identity.total_bytes


@pytest.mark.parametrize(
    ("dp4a_cost", "share", "described"),
    [
        (1, 0.35, "dp4a, FMA"),
        (1, 0.2, "dp4a, FMA, no tensor cores"),
        (14, 0.17, "dp2a, FMA"),  # against dp2a, at half the rate
        (14, 0.1, "dp2a, FMA, no tensor cores"),
    ],
)
def test_a_crippled_matmul_is_avoided(timed, dp4a_cost, share, described):
    assert (
        describe_variant(best_variant(timed(matmul_flops=share * DP4A_OPS, dp4a_cost=dp4a_cost))) == described
    )


def test_mma_that_is_no_faster_than_dot_products_is_avoided(timed):
    assert not best_variant(timed(matmul_flops=DP4A_OPS / 2, int8_gain=2)).tensor_cores


def test_a_gpu_before_turing_builds_no_mma_and_is_timed_once(timed):
    assert not best_variant(gpu := timed(capability=(7, 0))).tensor_cores
    assert {source.file for _, source in gpu.sources.values()} == {"probe.cu"}
    assert not best_variant(same := timed(capability=(7, 0))).tensor_cores and not same.calls


def test_a_gpu_is_timed_once_and_another_afresh(timed):
    assert not best_variant(timed(dp4a_cost=14)).dp4a
    assert not best_variant(same := timed()).dp4a and not same.calls
    assert best_variant(timed(uuid="GPU-2")).dp4a


def test_another_programs_work_does_not_cost_the_tensor_cores_for_good(timed):
    assert not best_variant(timed(matmul_flops=1e3)).tensor_cores
    assert best_variant(
        timed(lambda gpu: setattr(gpu, "matmul_flops", 2 * DP4A_OPS), matmul_flops=1e3)
    ).tensor_cores


def test_rates_are_in_bytes_and_operations_a_second(timed, monkeypatch):
    monkeypatch.setattr(measure, "READ_BYTES", 4096)
    monkeypatch.setattr(measure, "UPLOAD_BYTES", 8192)
    gpu = timed()
    assert measure_rates(gpu) == pytest.approx((FAST, SLOW, SLOW))
    steps_per_second = 12 * 256 * 8 / 1e-3
    assert measure_arithmetic(gpu)[:3] == pytest.approx(
        (2 * DP4A_OPS, 8 * steps_per_second, 2 * steps_per_second), 1e-3
    )
    assert gpu.free_bytes() == gpu.identity.total_bytes and not gpu.pinned


def test_memory_that_windows_moved_is_noticed(timed, monkeypatch):
    monkeypatch.setattr(wsl_spill, "BATCH_BYTES", MIB)
    monkeypatch.setattr(wsl_spill, "machine", lambda: SimpleNamespace(rates=lambda _: Rates(FAST, SLOW, 1)))
    gpu = timed()
    buffers = [gpu.allocate(5 * MIB), gpu.allocate(100).part(2)]
    monkeypatch.setattr(wsl_spill.platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert not wsl_spill.spill_warning(gpu, buffers)
    gpu.spilled.append(buffers[0].part(3 * MIB))
    warning = wsl_spill.spill_warning(gpu, buffers)
    assert (
        warning.startswith("2.0 MiB") and "10 GB/s instead of 400" in warning and "Sysmem Fallback" in warning
    )
    monkeypatch.setattr(wsl_spill.platform, "release", lambda: "6.8.0-generic")
    assert not wsl_spill.spill_warning(gpu, buffers)
