"""The calls of a full-size micro-batch, counted on the null driver. No machine's speed changes them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.support.models.random_files import header_only
from bench.support.models.shaped import MODELS
from pipe.backends.cuda.costs import DriverCalls
from pipe.models.registry import load_model

ROOT = Path(__file__).parents[4]


def host_time(flags):
    command = [sys.executable, "-m", "bench.gpu_host_time", "--rounds", "1", *flags.split(), "--json"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("flags", "driver_calls", "waits"),
    [
        ("llama3-8b --rows 1", 5, 1),
        ("llama3-8b --rows 512 --direct", 526, 2),
        ("llama3-8b --rows 512 --depth 200000", 526, 34),  # a wait for each layer, for the watchdog's sake
        ("30b-a3b --rows 1 --vram 10GiB --rounds 100", 6, 2),
        ("30b-a3b --rows 1 --pooled 29 --cut", 63, 30),
        ("30b-a3b --rows 512 --depth 16000", 14, 2),
        ("30b-a3b --rows 512 --direct", 974, 2),
    ],
)
def test_the_calls_and_waits_of_a_micro_batch(flags, driver_calls, waits):
    figures = json.loads(host_time(flags).stdout)
    assert (figures["driver_calls"], figures["waits"]) == (driver_calls, waits)
    assert "cuCtxSetCurrent" not in figures["calls"]
    if "--direct" in flags:
        model = load_model(header_only(MODELS[figures["shape"]].shape()))
        planned = sum(map(DriverCalls.of, model.record(range(model.layer_count)).body.ops), DriverCalls())
        assert planned.matmul_launches == pytest.approx(figures["launches"], rel=0.1)


@pytest.mark.parametrize("flags", ["llama3-8b --rows 0", "llama3-8b --pooled 1", "gpt"])
def test_bad_flags_are_refused(flags):
    done = host_time(flags)
    assert done.returncode == 2 and "Traceback" not in done.stderr
