"""Experts stream to a GPU whose system pins only so much. The weights are random."""

from dataclasses import replace

import pytest

from pipe.backends.cuda.device import pinning
from pipe.backends.cuda.device.pinning import NOT_PINNED, Pins
from pipe.backends.cuda.upload import StagingBuffers
from pipe.engine.local import run_locally
from pipe.formats.io.direct import aligned_bytes
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.emulator.driver import EmulatedDriver
from tests.support.gpu.stages import TOLERANCE, distance, paged, plan_on
from tests.support.hardware import GIB, MIB, gpu, header_of, host
from tests.support.pipelines import PROMPT


@pytest.fixture(autouse=True)
def a_piece_for_each_expert(monkeypatch):
    monkeypatch.setattr(pinning, "PIECE_BYTES", 1)


@pytest.fixture
def staged(monkeypatch):
    """The matrices that went through staging buffers."""
    sources, upload = [], StagingBuffers.upload
    monkeypatch.setattr(StagingBuffers, "upload", lambda *given: sources.append(given[2]) or upload(*given))
    return sources


def pinned_slots(driver, cache):
    start = cache.arena.ctypes.data
    return {address for address in driver.pinned if 0 <= address - start < len(cache.arena)}


def test_each_stage_pins_only_its_own_layers(models, emulated, drivers, staged):
    with run_locally(plan_on(models["granitemoe"], emulated, experts="pool", stream_from=5)) as coordinator:
        for layer, driver in enumerate(drivers):
            assert pinned_slots(driver, coordinator.experts) == set(
                coordinator.experts.table.slot_addresses(layer)
            )
        assert distance(coordinator, models["granitemoe"]) < TOLERANCE and not staged


@pytest.mark.parametrize("paging", [False, True])
@pytest.mark.every_seed
def test_what_the_plan_does_not_pin_is_staged(models, gpus, staged, paging):
    checkpoint = models["granitemoe"]
    plan = plan_on(
        checkpoint, gpus[:1], stream_from=5, **paged(checkpoint, 4) if paging else {"experts": "pool"}
    )
    plan = replace(plan, stages=(replace(plan.stages[0], pin_bytes=plan.cache_on(0).slot_budget // 2),))
    with run_locally(plan) as coordinator:
        assert distance(coordinator, checkpoint) < TOLERANCE
        arena = coordinator.experts.arena
    assert staged and min(each.ctypes.data for each in staged) > arena.ctypes.data + len(arena) // 3


def test_after_a_refusal_some_is_given_back_for_the_buffers_that_come_later(monkeypatch):
    monkeypatch.setattr(pinning, "_GIVEN_BACK_BYTES", 2 * MIB)
    pins = Pins(EmulatedDriver(pin_limit=5 * MIB), (warnings := []).append)
    held, refusal = pins.hold_most(list(aligned_bytes(8 * MIB).reshape(8, -1)))
    assert (len(held), refusal) == (3, "CUDA_ERROR_OUT_OF_MEMORY after 5.0 MiB")
    pins.take(2 * MIB)
    assert not warnings


@pytest.mark.parametrize("unpinned_from", [20, None])
def test_a_refusal_that_the_plan_did_not_expect_moves_the_break_even(
    models, emulated, staged, monkeypatch, capsys, unpinned_from
):
    checkpoint = models["granitemoe"]
    plan = plan_on(checkpoint, emulated[:1], experts="pool", stream_from=5)
    plan = replace(plan, stages=(replace(plan.stages[0], stream_from_unpinned=unpinned_from),))
    monkeypatch.setattr(Pins, "hold_most", lambda *_: ([], "SOME_ERROR after 0 MiB"))
    with run_locally(plan) as coordinator:
        assert distance(coordinator, checkpoint, [PROMPT[:12]]) < TOLERANCE and not staged
        assert distance(coordinator, checkpoint, [PROMPT[20:45]]) < TOLERANCE
    assert bool(staged) == bool(unpinned_from)
    printed = capsys.readouterr().err
    assert "SOME_ERROR" in printed and printed.count(NOT_PINNED) == 1


def test_the_plan_counts_on_the_slower_rate_and_says_why(tmp_path):
    def plan_for(**limit):
        gpus = [gpu(index, 6 * GIB, **limit) for index in range(2)]
        hosts = [host(*gpus, cores=4)]  # with more, the pool would be faster than the slower upload
        return make_plan(header_of("30b-a3b", tmp_path), Settings(devices="cuda:0,cuda:1"), hosts)

    free, limited = plan_for(), plan_for(pin_bytes=GIB, pin_reason="it is so")
    for usual, stage in zip(free.stages, limited.stages, strict=True):
        assert usual.pin_bytes is None and usual.cost.pcie_bandwidth == 20e9
        assert stage.pin_bytes < GIB / 2 and 20e9 / 3 <= stage.cost.pcie_bandwidth < 7.5e9
        assert usual.offloaded[0].stream_from < stage.offloaded[0].stream_from <= usual.stream_from_unpinned
    assert limited.estimate.prefill_tokens_per_second < free.estimate.prefill_tokens_per_second
    assert not any(NOT_PINNED in warning for warning in free.warnings)
    assert sum("GiB of RAM can be pinned (it is so)" in each for each in limited.warnings) == 2
