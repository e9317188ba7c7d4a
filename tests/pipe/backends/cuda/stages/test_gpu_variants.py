"""Which kernels a stage chooses at load. They run on the emulator, and the clock is made up."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from pipe.backends.cuda import loading
from pipe.backends.cuda.costs import CALL_SECONDS
from pipe.backends.cuda.device import measure
from pipe.backends.cuda.device.discovery import open_driver
from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.selfcheck import at_load, compare, cublas_choice, speed
from pipe.engine.local import run_locally
from pipe.program import ops
from pipe.program.batch import Capacity
from tests.support.emulator.build import replacing
from tests.support.emulator.driver import EmulatedDriver
from tests.support.gpu.stages import TOLERANCE, distance, plan_on, whole_program
from tests.support.pipelines import PROMPT

ON_TENSOR_CORES = ("matmul<", "flash_attend<")


@pytest.fixture
def gpu(emulate):
    return emulate(1 << 30)[0]


@pytest.fixture
def examined(monkeypatch):
    """The check runs in this process, with these edits. `seconds(kernel)` turns its timings on."""

    def install(edit=None, seconds=None):
        def now():
            return sum(count * seconds(name) for name, count in opened[-1].kernels_run.items())

        opened = []
        monkeypatch.setattr(at_load, "examine_in_child", at_load.examine)
        monkeypatch.setattr(
            at_load, "open_driver", lambda gpu: opened.append(EmulatedDriver(edit=edit)) or opened[-1]
        )
        if seconds:
            monkeypatch.setattr(at_load, "machine", lambda: SimpleNamespace(simulation=lambda: None))
            monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=now))
            small = {"ROWS": 17, "WIDTH": 64, "DEPTH": 1, "_EXPERTS": 3, "_ROUNDS": 2, "_RUNS": 1}
            for name, value in (small | {"SECOND_TRY_SECONDS": 0}).items():
                monkeypatch.setattr(speed, name, value)
            monkeypatch.setattr(cublas_choice, "ROWS", (33,))
        return opened

    return install


@pytest.fixture
def only_timed(monkeypatch):
    monkeypatch.setattr(compare, "disagreements", lambda *_, **__: [])


def run_plain(checkpoint, gpu, drivers, capsys):
    """Returns the warning of a stage that gives right answers on the plain CUDA kernels."""
    with run_locally(plan_on(checkpoint, [gpu])) as coordinator:
        assert distance(coordinator, checkpoint, [PROMPT[:39]], 1) < TOLERANCE
    assert drivers[-1].kernels_run and not any(
        name.startswith(ON_TENSOR_CORES) for name in drivers[-1].kernels_run
    )
    printed = capsys.readouterr().err
    assert loading.FALLBACK not in printed
    return printed.partition(f"WARNING: cuda:0: {at_load.PLAIN_FALLBACK}")[2]


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("matmul.cu", "blockIdx.x * kTileTokens;", "0;", "on tensor cores (off by"),
        ("matmul.cu", '#include "routes.cuh"', "#error", "matmul<"),
        ("flash_attention.cu", "min(block_rows, chunk->left)", "block_rows", "on tensor cores"),  # padding
    ],
)
def test_a_wrong_kernel_gives_way_to_the_plain_ones(
    models, gpu, drivers, examined, capsys, file, old, new, words
):
    examined(replacing(file, old, new))
    assert words in run_plain(models["llama"], gpu, drivers, capsys)


@pytest.mark.parametrize(("kernel", "words"), [("matmul<", "dense takes"), ("flash_attend<", "Attention")])
def test_a_slow_kernel_gives_way_to_the_plain_ones(
    models, gpu, drivers, examined, only_timed, capsys, kernel, words
):
    examined(seconds=lambda name: 100 if name.startswith(kernel) else plain_is_slow(name))
    assert words in run_plain(models["llama"], gpu, drivers, capsys)


def plain_is_slow(name):
    return 10 if name.startswith(("project<", "gate_and_up<", "attend<")) else 1e-3


def chosen(gpu, program, warn=pytest.fail):
    with closing(open_driver(gpu)) as driver:
        trial = at_load.Trial(driver.identity, program, Capacity(64, 1, 1), STANDARD, ())
    return at_load.choose_variant(trial, warn)


@pytest.fixture
def feed_forward(tmp_path):
    build = compare.Builder(tmp_path / "weights")
    op = next(
        op
        for op, _ in compare.every_op()
        if isinstance(op, ops.FeedForward) and op.mlp.gate.weight.type.name == "Q8_0"
    )
    return build.finish(next(compare.cases_for(op, Capacity(1, 1, 1))).record(build))


def test_a_burst_of_other_work_does_not_cost_the_tensor_cores(models, gpu, examined, only_timed, monkeypatch):
    def end_burst(_):
        burst.clear()

    burst = ["matmul<"]
    examined(seconds=lambda name: 100 if name.startswith(tuple(burst)) else plain_is_slow(name))
    monkeypatch.setattr(speed, "time", SimpleNamespace(sleep=end_burst))
    assert chosen(gpu, whole_program(models["granitemoe"])).tensor_cores and not burst


def test_a_pass_without_room_for_the_timings_is_not_remembered(
    gpu, examined, only_timed, feed_forward, monkeypatch, capsys
):
    def full(*_):
        raise MemoryError

    examined(seconds=lambda name: 100 if name.startswith("matmul<") else 1)
    with monkeypatch.context() as patch:
        patch.setattr(EmulatedDriver, "allocate", full)
        assert chosen(gpu, feed_forward) == STANDARD and "too little free VRAM" in capsys.readouterr().err
    assert not chosen(gpu, feed_forward, warn=print).tensor_cores


@pytest.mark.parametrize(("cublas", "rows"), [("fast", 33), ("slow", 0), ("wrong", 0), ("missing", 0)])
def test_cublas_is_used_only_where_it_is_there_and_right_and_faster(
    gpu, examined, feed_forward, monkeypatch, cublas, rows
):
    def missing(*_):
        raise DriverError("cuBLAS does not load")

    own = {"matmul<Q8_0>": 1, "expand<Q8_0>": 5 if cublas == "slow" else 0.01}
    opened = examined(seconds=lambda name: own.get(name) or plain_is_slow(name))
    if cublas in ("wrong", "missing"):
        monkeypatch.setattr(EmulatedDriver, "matmul", missing if cublas == "missing" else lambda *_: None)
    assert chosen(gpu, feed_forward) == chosen(gpu, feed_forward) == STANDARD._replace(cublas_rows=rows)
    assert len(opened) == 1


def test_cublas_starts_where_it_stays_ahead_and_pays_for_the_graph(models):
    program = whole_program(models["granitemoe"])

    def least(shares, seconds=1.0, most_rows=1024):
        times = [[seconds, seconds * share] for share in shares]
        timings = {name: times for name, _ in cublas_choice.dense_steps(program)}
        return cublas_choice.cublas_rows(timings, program, most_rows)

    assert least([0.5, 1.2, 0.8, 0.7]) == 512
    assert least([0.5, 1.2, 0.8, 0.7], most_rows=300) == 0
    assert least([0.95] * 4) == 0
    assert (least([0.5] * 4), least([0.5] * 4, seconds=CALL_SECONDS)) == (128, 0)
