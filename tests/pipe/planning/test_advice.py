"""Described hardware, measured speeds, and the advice that a plan gives."""

import json
import re
from dataclasses import replace
from functools import partial
from itertools import chain, repeat

import psutil
import pytest

from launch.cli.flags.settings import settings_from
from launch.cli.parser import parse_arguments
from pipe.errors import InputError
from pipe.planning.cost.time import CpuRates
from pipe.planning.hardware import measured
from pipe.planning.hardware.devices import parse_devices
from pipe.planning.hardware.gpu_models import GPU_MODELS
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.hardware import GIB, host

HERE = host(ram=16 * GIB, cores=2, total_bytes=16 * GIB, rates=CpuRates(5e9, 10e9, 50e9, 20e9))


@pytest.fixture
def plan(short_moe):
    def plan(flags, advises=False, machine=HERE):
        settings = settings_from(parse_arguments(["plan", *flags.split()]))
        return make_plan(short_moe, replace(settings, imagine=True, advises=advises), [machine])

    return plan


def speeds(of):
    return of.decode_tokens_per_second, of.prefill_tokens_per_second


def rates(plan):
    return {each.name: (round(each.bytes_per_second / 1e9, 2), each.source) for each in plan.rates}


@pytest.mark.parametrize(
    ("text", "model"),
    [
        *(("rtx3090", "rtx3090"), ("3090", "rtx3090"), ("NVIDIA GeForce RTX 3090 Ti", "rtx3090ti")),
        *(("CMP 50HX", "cmp50hx"), ("4060ti 16GB", "rtx4060ti-16gb"), ("rtx3060-12gb", "rtx3060")),
    ],
)
def test_a_gpu_goes_by_its_name(text, model):
    (device,) = parse_devices(f"cuda:0={text}")
    assert (device.model, device.cap_bytes) == (model, GPU_MODELS[model].gib * GIB)
    assert parse_devices(device.entry) == [device]


@pytest.mark.parametrize("text", ["rtx9999", "rx7900", "rtx3060-8gb", "12"])
def test_an_unknown_gpu_lists_the_known_ones(text):
    with pytest.raises(InputError, match=f"'{text}' is not a size.*{', '.join(GPU_MODELS)}$"):
        parse_devices(f"cuda:0={text}")


@pytest.mark.parametrize(
    ("text", "rate"), [("50GB/s", 50e9), ("550 mb/s", 550e6), ("1.5G", 1.5e9), ("1GiB/s", GIB)]
)
def test_a_speed_is_decimal(text, rate):
    assert Settings.from_keywords(disk_speed=text).disk_speed == rate


@pytest.mark.parametrize("text", ["3200", "6Gb/s", "0GB/s", "fast", "-1GB/s"])
def test_a_bad_speed_is_refused(text):
    with pytest.raises(InputError, match="--ram-speed"):
        Settings.from_keywords(ram_speed=text)


def test_described_hardware_sets_the_estimate(plan):
    fast, slow = (plan(f"--devices cuda:0={name}", machine=host(24 * GIB)) for name in ("rtx3090", "cmp50hx"))
    assert rates(slow)["PCIe to cuda:0"] == (0.8, "data sheet") and slow.home.gpus[0].limit_bytes == 9.5 * GIB
    assert all(one > other for one, other in zip(speeds(fast.estimate), speeds(slow.estimate), strict=True))
    paged = "--devices cuda:0=3GiB --ram 2GiB --ram-speed 50GB/s --pcie-speed 3GB/s --disk-speed {}GB/s"
    one, two = (plan(paged.format(rate)) for rate in (0.1, 0.2))
    assert rates(one) == {
        "cuda:0": (500, "assumed"),
        "PCIe to cuda:0": (3, "given"),
        "RAM": (50, "given"),
        "disk": (0.1, "given"),
    }
    assert two.estimate.decode_tokens_per_second == pytest.approx(
        2 * one.estimate.decode_tokens_per_second, rel=0.05
    )


def test_threads_count_whenever_the_machine_is_imagined(plan):
    small, large = (plan(f"--devices cuda:0=3GiB -t 8 --ram {ram}GiB") for ram in (12, 32))
    assert speeds(small.estimate) == speeds(large.estimate) and rates(small)["RAM"] == (45, "assumed")
    assert not [warning for warning in small.warnings if "threads share" in warning]
    assert (
        rates(plan("--devices cuda:0=3GiB"))["RAM"] == rates(here := plan("-t 8"))["RAM"] == (10, "measured")
    )
    assert speeds(here.estimate) == speeds(plan("").estimate)
    assert speeds(plan("-t 8 --ram 12GiB").estimate) == speeds(plan("-t 8 --ram 32GiB").estimate)
    many = replace(HERE, cores=16)
    assert speeds(plan(flags := "-t 2 --ram-speed 100GB/s", machine=many).estimate) == speeds(
        plan(flags).estimate
    )


@pytest.mark.parametrize("flags", ["--ram 2GiB -t 8", "--devices cuda:0=3GiB --ram 2GiB", "--ram 200MiB"])
def test_each_advice_is_what_its_flags_give(plan, flags):
    first = plan(flags, advises=True)
    for advice in first.advice:
        assert speeds(plan(f"{flags} {' '.join(advice.flags)}").estimate) == speeds(advice)
    (ram,) = [each for each in first.advice if "more RAM" in each.text]
    assert "ssd" not in plan(f"{flags} {' '.join(ram.flags)}").experts
    was = f"{first.estimate.decode_tokens_per_second:.2g}" if first.fits else ""
    assert re.match(rf"[248] GiB more RAM( ends paging: {was} to|: it fits, at) [\d.]+ tokens/s", ram.text)
    half = (first.home.ram_bytes >> 20) + 512 * int(ram.text[0])
    assert any(cache.share < 1 for cache in plan(f"{flags} --ram {half}MiB").caches)


def test_a_model_that_lacks_nothing_is_told_of_no_ram_or_disk(plan):
    assert plan("--devices cuda:0=rtx5090", advises=True).advice == ()


@pytest.mark.parametrize("asked", [2048, 1 << 20])
def test_the_longest_context_fits_and_the_next_does_not(plan, asked):
    flags = "--ram 5400MiB --experts stage -c"
    longest = plan(f"{flags} {asked}", advises=True).longest_context
    assert plan(f"{flags} {longest.context}").estimate == longest.estimate
    assert not plan(f"{flags} {longest.context * 9 // 8}").fits
    assert (longest.estimate.depth, longest.when_full.depth) == (1024, longest.context)
    assert longest.when_full.decode_tokens_per_second < longest.estimate.decode_tokens_per_second


def test_a_refused_n_cpu_moe_names_the_number_that_fits(plan):
    flags = "--devices cuda:0=3GiB -ngl 99 --n-cpu-moe"
    least = int(re.search(r"It fits with --n-cpu-moe (\d+)\.", plan(f"{flags} 1").shortfall)[1])
    assert (plan(f"{flags} {least}").fits, plan(f"{flags} {least - 1}").fits) == (True, False)


def test_speeds_are_measured_once_unless_the_machine_is_busy(moe, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path))
    monkeypatch.delenv(measured.SWITCH)
    monkeypatch.setattr(measured, "READ_BYTES", 1 << 20)
    monkeypatch.setattr(measured, "_SCRATCH_BYTES", 2 << 20)
    monkeypatch.setattr(measured, "read_speed", partial(measured.read_speed, seconds=0.01))

    def rates_at(load, imagine=True):
        monkeypatch.setattr(psutil, "cpu_percent", lambda _: load)
        return make_plan(moe, Settings(devices="cpu", imagine=imagine)).rates

    assert {each.source for each in rates_at(0, imagine=False)} == {"assumed"}
    busy = rates_at(100)
    assert rates_at(100) == busy and not list(tmp_path.glob("speeds-v1/*"))
    measured.forget_speeds()
    first = rates_at(0)
    assert busy[0] != first[0] and first[0].source == "measured"
    assert rates_at(100) == rates_at(0, imagine=False) == first
    for kept in (tmp_path / "speeds-v1").iterdir():
        kept.write_text(json.dumps([0, 0, 0, 0]))
    assert rates_at(0)[0] != first[0]


@pytest.mark.parametrize("slow_from", range(5))
def test_a_short_slow_spell_does_not_lower_the_kept_matmul_rates(slow_from, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path))
    monkeypatch.delenv(measured.SWITCH)
    monkeypatch.setattr(psutil, "cpu_percent", lambda _: 0)
    slowdowns = chain([1] * slow_from, [2, 2], repeat(1))
    rates = {1: 5e9, 2: 10e9, "Q4_K": 50e9, "F16": 20e9}
    for probe in "memory_bandwidth", "multiply_adds_per_second":
        monkeypatch.setattr(measured, probe, lambda which, _: rates[which] / next(slowdowns))
    kept = measured.cpu_rates(2, 16 * GIB, GIB)
    assert (kept.multiply_adds, kept.float_multiply_adds) == (50e9, 20e9)
