"""`python -m bench.gpu`, without a GPU. `--emulate` by itself rehearses all steps, which takes minutes."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from bench.gpu import speed, steps
from bench.gpu.agreement import RANDOM_TOLERANCE, compare_with_cpu, greedy
from bench.gpu.setup import DENSE, MOE, SHORT_DENSE, SHORT_MOE, GpuSetup
from bench.gpu.steps import Step, StepFailed, StepRunner
from bench.gpu.tensor_cores import MMAS, products
from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import TINY
from pipe.backends.cuda.backend import CUT_GRAPHS
from pipe.backends.cuda.loading import FALLBACK
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.planner import make_plan
from tests.support.hardware import GIB, gpu, host
from tests.support.pipelines import start
from tests.support.process_tree import wait_for

ROOT = Path(__file__).parents[2]


def bench(*arguments, before="", **environment):
    script = f"import runpy, sys; {before or 'pass'}; runpy.run_module('bench.gpu', run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_some_steps_of_each_part_are_rehearsed(tmp_path):
    names = ["machine", f"{MOE} against the cpu", "cpu threads", "mma and ldmatrix", f"kernels of {MOE}"]
    names += ["matmul", "flag between a graph and a process"]
    done = bench(tmp_path / "a b", "--emulate", *(f"--step={name}" for name in names))
    assert done.returncode == 0, done.stderr
    found = results(tmp_path / "a b")
    assert [(each["step"], each["ok"], each["emulated"]) for each in found] == [
        (name, True, True) for name in names
    ]
    assert found[1]["same_as_cpu"] == 2 and "1" in found[2]["decode"] and found[6]["supported"]
    assert any(kind.startswith("mix_experts") for kind in found[4]["rows_1"])
    assert [list(times) for times in found[5]["us"].values()] == [["plain", "pipe", "expanded", "cublas"]]


@pytest.mark.parametrize(
    ("flags", "before", "cause"),
    [
        ([], "", "there is no GPU to use: CUDA_VISIBLE_DEVICES is empty"),
        ([], "sys.modules['gguf'] = sys.modules['ray'] = None", "not installed: gguf, ray"),
        (
            ["--emulate"],
            "import shutil; shutil.disk_usage = lambda _: shutil._ntuple_diskusage(9, 9, 0)",
            "too little disk",
        ),
        (["--emulate", "--step", "all"], "", "there is no 'all'"),
        (["--model", "README.md"], "", "README.md"),
        (["--llama-cpp", "docs"], "", "no program llama-bench"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_written(tmp_path, flags, before, cause):
    done = bench(
        tmp_path / "out", *flags, before=before, CUDA_VISIBLE_DEVICES="", PIPE_CACHE=str(tmp_path / "cache")
    )
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def scripted(source):
    """A step's work. The child evaluates this expression for its figures."""
    return partial(eval, source)


def test_a_step_that_fails_hangs_or_falls_back_stops_no_other(tmp_path, monkeypatch):
    sleeper = "__import__('subprocess').Popen(['sleep', '99'])"
    work = {
        "raises": "({'before': 1 / n} for n in (1, 0))",
        "hangs": f"({{'pid': own.pid}} if n else own.wait() for own in [{sleeper}] for n in (1, 0))",
        "crashes": "__import__('os').abort()",
        "falls back": f"[print('WARNING: {FALLBACK}') or {{}}]",
        "unpinned": "[print('a buffer is not pinned') or {}]",
        "cut": f"[print('WARNING: it cannot wait, {CUT_GRAPHS}') or {{}}]",
        "slow": "[{'decode': 0.001}]",
    }
    runner = StepRunner(tmp_path, 1, False)
    runner.run_part(
        "check", [Step(name, 8 if name == "hangs" else 60, scripted(text)) for name, text in work.items()]
    )
    monkeypatch.setattr(steps, "PART_SECONDS", 0)
    runner.run_part(
        "speed", [Step("late", 60, scripted("[]")), Step("extra", 60, scripted("[]"), extra=True)]
    )
    found = {each["step"]: each for each in results(tmp_path)}
    assert [name for name, each in found.items() if each["ok"]] == ["cut", "slow", "extra"]
    assert [name for name, each in found.items() if "cut_graphs" in each] == ["cut"]
    assert found["raises"]["before"] == 1 and "ZeroDivisionError" in found["raises"]["error"]
    assert "within 8 s" in found["hangs"]["error"] and "Aborted" in found["crashes"]["error"]
    assert "out of time" in found["late"]["error"]
    pid = found["hangs"]["pid"]
    wait_for(
        lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", "its child's end"
    )


@pytest.mark.parametrize("lost", ["nothing", "ffn_down_exps", "attn_output"])
def test_a_gpu_that_loses_its_experts_or_its_attention_fails_the_comparison(tmp_path, lost):
    shape = replace(TINY, layers=8, experts=16, used=8, expert_hidden=256).shape()
    write_shaped(model := tmp_path / "whole.gguf", shape)
    tensors = [replace(each, deviation=0) if lost in each.name else each for each in shape.tensors]
    write_shaped(tmp_path / "damaged.gguf", replace(shape, tensors=tensors))
    with start(open_gguf(tmp_path / "damaged.gguf"), 1) as coordinator:
        answers = [greedy(coordinator, [1, 2, 3, 4, 5], 2)]
    with nullcontext() if lost == "nothing" else pytest.raises(StepFailed, match="differ from the cpu"):
        (figures,) = compare_with_cpu(model, answers, RANDOM_TOLERANCE)
        assert figures["same_as_cpu"] == 2


@pytest.mark.parametrize("sizes", [[80], [6], [12, 8]], ids=str)
def test_the_cases_fit_the_gpus_and_30_gb_of_disk(tmp_path, sizes):
    gpus = tuple(gpu(index, size * GIB) for index, size in enumerate(sizes))
    setup = GpuSetup(tmp_path, gpus, 8, 64 * GIB, False, None, None)
    assert sum(map(setup.file_bytes, (DENSE, MOE, SHORT_DENSE, SHORT_MOE))) < 28e9
    assert (setup.shape(MOE).layers == 48) == (sizes == [80])
    for name in (DENSE, MOE):
        write_shaped(setup.path(name), replace(setup.shape(name).shape(), vocabulary=None), sparse=True)
    assert replace(setup, gpus=(gpu(0, 5 * GIB),)).path(MOE) == setup.path(MOE)
    for step in speed.steps(setup, {}):
        if step.work.func in (speed.measure, speed.scale):
            name, settings = step.work.args[1:3]
            plan = make_plan(open_gguf(setup.path(name)), settings, [host(*gpus)])
            assert plan.fits and all(stage.gpu_uuid for stage in plan.stages), step.name
            assert bool(plan.pool_on(0)) == ("pool" in step.name), step.name


@pytest.mark.parametrize("mma", MMAS, ids=lambda mma: mma.name)
def test_one_hot_inputs_recover_any_layout_of_an_mma(mma):
    """The instruction is made up: its elements lie in a random order."""
    m, n, k = mma[:3]
    a_order, b_order, d_order = map(np.random.default_rng(0).permutation, (m * k, k * n, m * n))
    kind, result_kind = (np.float16, np.float32) if mma.kind == "f16" else (np.int8, np.int32)

    def run(operands):
        elements = operands.view(kind)
        a = elements[..., : m * k // 32].reshape(len(operands), -1)[:, a_order].reshape(-1, m, k)
        b = elements[..., 16 // elements.itemsize :][..., : k * n // 32].reshape(len(operands), -1)[
            :, b_order
        ]
        d = np.zeros((len(operands), m * n), result_kind)
        d[:, d_order] = (a.astype(result_kind) @ b.reshape(-1, k, n)).reshape(len(operands), -1)
        return np.pad(d.reshape(len(operands), 32, -1), ((0, 0), (0, 0), (0, 4 - m * n // 32))).view(np.uint8)

    found = products(mma, run)
    for row, inner in np.ndindex(m, k):
        expected = [[b_order[inner * n + column], d_order[row * n + column]] for column in range(n)]
        assert sorted(found[a_order[row * k + inner]]) == sorted(expected)
    with pytest.raises(StepFailed):
        products(mma, lambda operands: 0 * run(operands))
