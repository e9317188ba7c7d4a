"""Real shapes on clocked GPUs, in virtual time. Figures are simulated, without the host's time."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench.gpu.vram_share import VramShares
from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import MODELS, TINY
from launch.benchmark.throughput import decode_speed, timed_run
from pipe.backends.cuda import costs, sizes
from pipe.backends.cuda.device.autotune import Arithmetic
from pipe.backends.cuda.device.flags import flag_obstacle
from pipe.backends.cuda.device.measure import Rates
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.emulator.clock import COMPUTE, FLAG_SECONDS, QUEUE_DEPTH, UPLOAD, ClockedDriver
from tests.support.emulator.driver import TURING
from tests.support.emulator.dry import DryDriver
from tests.support.emulator.machine import CLOCKED
from tests.support.gpu.virtual_time import VirtualTime, simulated


@pytest.fixture
def plan_for(emulate, tmp_path):
    def plan_for(name, devices, gpu=CLOCKED, **settings):
        """The shape has its real widths, and twelve layers."""
        emulate(gpu, gpu)
        shape = replace(replace(MODELS[name], layers=12).shape(), vocabulary=None)
        write_shaped(path := tmp_path / "short.gguf", shape, sparse=True)
        usual = {"context": 8448, "parallel": 1, "speculation": "off", "runtime": "local"}
        return make_plan(open_gguf(path), Settings(devices=devices, **usual | settings))

    return plan_for


@pytest.mark.parametrize("shape", ["30b-a3b", "llama3-8b"])
def test_two_gpus_overlap_on_a_prompt(plan_for, monkeypatch, shape):
    speeds = []
    for devices in ("cuda:0", "cuda:0,cuda:1"):
        with simulated(plan_for(shape, devices), monkeypatch) as (coordinator, _):
            speeds.append([timed_run(coordinator, tokens).prefill_speed for tokens in (2048, 8192)])
    short, long = (two / one for one, two in zip(*speeds, strict=True))
    assert 1.55 <= short <= 1.65 and 1.8 <= long <= 1.95


@pytest.mark.parametrize("tensor_cores", [True, False])
@pytest.mark.parametrize("shape", ["30b-a3b", "llama3-8b"])
def test_the_planner_charges_what_the_kernels_do(plan_for, monkeypatch, shape, tensor_cores):
    for name in ("MICRO_BATCH_SECONDS", "HEAD_SECONDS"):
        monkeypatch.setattr(costs, name, 0)
    gpu = CLOCKED if tensor_cores else CLOCKED._replace(arithmetic=(1e12, 70e12, 35e12))
    plan = plan_for(shape, "cuda:0", gpu)
    cost = plan.stages[0].cost
    with simulated(plan, monkeypatch) as (coordinator, _):
        for tokens, steps in ((16, 0), (100, 0), (512, 0), (2048, 2)):
            run = timed_run(coordinator, tokens, steps)
            rows = min(tokens, plan.capacity.micro_batch_tokens)
            planned = rows / cost.seconds(rows, 1, tokens // 2)
            assert planned == pytest.approx(run.prefill_speed, rel=0.1)
    assert 1 / cost.seconds(1, 1, 2048) == pytest.approx(run.decode_speed, rel=0.1)


def test_streamed_prompts_overlap_on_two_gpus(emulate, monkeypatch, tmp_path):
    shape = replace(MODELS["30b-a3b"], layers=4, experts=32).shape()
    write_shaped(tmp_path / "short.gguf", replace(shape, vocabulary=None), sparse=True)
    emulate(CLOCKED, CLOCKED)
    settings = Settings(
        devices="cuda:0,cuda:1", experts="pool", micro_batch=2048, context=8448, runtime="local"
    )
    with simulated(make_plan(open_gguf(tmp_path / "short.gguf"), settings), monkeypatch) as (
        coordinator,
        gpus,
    ):
        coordinator.watch((trips := []).append)
        run = timed_run(coordinator, 8192)
    assert len(trips) == 4 and trips[0].stages[1].started < trips[2].stages[0].started + 1e-9
    uploading = sum(end - start for start, end in gpus[0].spans[UPLOAD] if start >= run.submitted)
    assert uploading == pytest.approx(4 * coordinator.plan.stages[0].cost.pooled.bytes / 24e9, rel=0.15)


def test_borrowed_slots_keep_pcie_busy_during_attention(emulate, monkeypatch, tmp_path):
    widths = dict.fromkeys(("width", "hidden", "expert_hidden"), 1024)
    shape = replace(TINY, layers=6, heads=16, context=2048, experts=16, used=1, **widths)
    write_shaped(model := tmp_path / "moe.gguf", shape.shape(), sparse=True)
    emulate(CLOCKED._replace(rates=(900e9, 18e9, 4e9)))
    monkeypatch.setattr(sizes, "MOST_SLAB_BYTES", 1)  # as where experts are large
    settings = Settings(
        devices="cuda:0", context=2048, micro_batch=1000, parallel=1, speculation="off", runtime="local"
    )
    shares = VramShares(model, settings)
    cached = shares.capped(shares.bytes_for(0.3))

    def prefill(settings):
        """Returns the seconds for two chunks, and the share of them in which PCIe works."""
        with simulated(shares.plan(settings), monkeypatch) as (coordinator, (gpu,)):
            run = timed_run(coordinator, 2000)
        uploading = sum(end - start for start, end in gpu.spans[UPLOAD] if start >= run.submitted)
        return (seconds := run.ended - run.submitted), uploading / seconds

    borrowing, frozen = map(prefill, (cached, replace(cached, freeze_experts=True)))
    assert borrowing[1] > 0.9 and frozen[1] < 0.8 and borrowing[0] < 0.9 * frozen[0]


def test_the_planner_charges_what_a_shared_layer_does(emulate, monkeypatch, tmp_path):
    """Routes are even, and the pool is so quick that the hand-off shows."""
    for name in ("MICRO_BATCH_SECONDS", "HEAD_SECONDS"):
        monkeypatch.setattr(costs, name, 0)
    monkeypatch.setattr(costs, "MISS_SECONDS", FLAG_SECONDS)
    shape = replace(TINY, layers=6, experts=8, used=2, expert_hidden=256).shape()
    write_shaped(model := tmp_path / "moe.gguf", shape)
    emulate(CLOCKED)
    settings = Settings(devices="cuda:0", context=256, parallel=1, speculation="off", runtime="local")
    shares = VramShares(model, replace(settings, freeze_experts=True))
    plan = shares.plan(shares.capped(shares.bytes_for(0.5)))
    cost = plan.stages[0].cost
    miss_seconds = cost.pooling.speed.seconds(cost.pooled.per_token) / (6 * 2 * cost.pooling.misses)
    with simulated(plan, monkeypatch, seconds_per_miss=miss_seconds) as (coordinator, _):
        speed = decode_speed(coordinator, 60)
    assert 1 / cost.seconds(1, 1, 30) == pytest.approx(speed, rel=0.1)


def test_the_vram_cache_beats_whole_layers_when_routes_are_skewed(emulate, monkeypatch, tmp_path):
    layers, experts, used, tokens, miss_seconds = 5, 20, 2, 60, 1e-3
    shape = replace(TINY, layers=layers, experts=experts, used=used, expert_hidden=256).shape()
    write_shaped(model := tmp_path / "moe.gguf", shape)
    emulate(CLOCKED)
    # Zipf's law, with the favourites last, where no plan starts.
    noise = np.random.default_rng(0).gumbel(size=(1000, layers, experts))
    routes = np.argsort(noise - 1.5 * np.log(experts - np.arange(experts)))[..., -used:]
    settings = Settings(devices="cuda:0", context=512, parallel=1, speculation="off", runtime="local")
    shares = VramShares(model, settings)
    cached = shares.capped(shares.bytes_for(0.2))

    def decode(settings):
        """Returns the seconds, misses and requests of a token, once the cache has settled."""
        plan = shares.plan(settings)
        assert shares.share(plan) == 0.2
        with simulated(plan, monkeypatch, routes, miss_seconds) as (coordinator, (gpu,)):
            timed_run(coordinator, 400)
            decode_speed(coordinator, tokens)
            hits, requests = coordinator.experts.stats().hits, gpu.pool_requests
            seconds = 1 / decode_speed(coordinator, tokens)
            return (
                seconds,
                (coordinator.experts.stats().hits - hits) / tokens,
                (gpu.pool_requests - requests) / tokens,
            )

    whole, frozen, adaptive = map(
        decode, (shares.whole_layers(settings, 1), replace(cached, freeze_experts=True), cached)
    )
    for seconds, misses, _ in (whole, frozen, adaptive):
        assert seconds == pytest.approx(misses * miss_seconds, rel=0.15)
    assert adaptive[0] < whole[0] / 1.5 and whole[0] < frozen[0]
    assert adaptive[2] < 0.75 * layers < frozen[2]  # a layer without a miss skips the pool


@pytest.mark.parametrize("has_flags", [True, False])
def test_the_probe_finds_a_clocked_gpus_flags(has_flags):
    gpu = ClockedDriver(
        DryDriver(TURING, has_flags=has_flags), Rates(*CLOCKED.rates), Arithmetic(*CLOCKED.arithmetic)
    )
    assert (flag_obstacle(gpu) is None) == has_flags


def test_the_clock_overlaps_engines_and_blocks_on_a_full_queue():
    clock = VirtualTime()
    gpu = ClockedDriver(
        DryDriver(TURING), Rates(1e6 / costs.MEMORY_SHARE, 1e6, 5e5), Arithmetic(1, 1, 1), clock
    )
    kernels, copies, buffer = gpu.new_stream(), gpu.new_stream(), gpu.allocate(1_000_000)
    gpu.pin(pinned := np.zeros(buffer.size, np.uint8))
    gpu.upload(copies, buffer, pinned)
    gpu.zero(kernels, buffer)
    gpu.record(kernels, zeroed := gpu.new_event())
    assert clock.now() == 0 and not gpu.is_done(zeroed)
    gpu.upload(copies, buffer, pinned.copy())  # slower, and the host waits
    assert clock.now() == 3 and gpu.is_done(zeroed)
    for _ in range(QUEUE_DEPTH + 2):
        gpu.zero(kernels, buffer)
    assert clock.now() == pytest.approx(5, abs=1e-3)
    assert gpu.spans[UPLOAD] == [(0, 3)] and [start for start, _ in gpu.spans[COMPUTE]] == [0, 3]


def test_pipe_bench_traces_clocked_gpus_and_calls_its_figures_simulated(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path))
    write_shaped(model := tmp_path / "tiny.gguf", TINY.shape())
    flags = (
        f"--devices cuda:0,cuda:1 --stages 2 --runtime local -p 40 -n 0 -r 1 --trace {tmp_path}/trace.json"
    )
    command = [sys.executable, "-m", "tests.support.emulator", "--clock", "bench", model, *flags.split()]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[5], text=True).startswith("Simulation")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert {f"simulated GPU {number}: {engine}" for number in (0, 1) for engine in (COMPUTE, UPLOAD)} < tracks
