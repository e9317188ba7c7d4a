"""Plans for GPUs that hold some of the experts, on sparse files and made-up machines."""

import json

import pytest

from launch.output.plan_text import describe
from pipe.backends.registry import footprint
from pipe.models.registry import load_model
from pipe.planning.cost.hit_curve import ADAPTIVE, PROFILED
from pipe.planning.planner import make_plan
from pipe.program.rewrites import moe_layers, stage_program
from pipe.settings import Settings
from pipe.settings.manual import CpuMoe, Manual
from tests.pipe.planning.conftest import write_profile
from tests.support.hardware import GIB, MIB, gpu, host

LAYERS, EXPERTS = 12, 128
LARGEST_EXPERT = 3 * MIB


@pytest.fixture
def plan(short_moe):
    def plan(*gpus, **options):
        sizes = {"context": 2048, "micro_batch": 512, "fit_target": (0,)}
        found = make_plan(short_moe, Settings(**sizes | options), [host(*gpus)])
        assert found.fits
        return found

    return plan


def slots(stage):
    return [len(experts) for experts in stage.resident.values()]


def share(stage):
    return sum(slots(stage)) / (EXPERTS * len(stage.offloaded))


def test_spare_vram_becomes_slots_in_every_layer(plan):
    found = plan(2 * GIB)
    (stage,) = found.stages
    assert stage.adaptive and found.experts == ("mixed",) * LAYERS
    assert max(slots(stage)) - min(slots(stage)) <= 1
    assert 0 <= stage.limit_bytes - stage.bytes < LARGEST_EXPERT
    assert len(json.loads(json.dumps(found.to_json()))["stages"][0]["offloaded"]) <= 4


@pytest.mark.parametrize("size", [2 * GIB, 5 * GIB])
def test_the_planned_memory_is_that_of_the_program_which_runs(plan, short_moe, tmp_path, size):
    found = plan(size, profile=write_profile(tmp_path / "profile.json", short_moe, seed=0)[0])
    (stage,), whole = found.stages, load_model(short_moe).record(range(LAYERS))
    program, streamed = stage_program(whole, stage.resident, True, False), moe_layers(whole, stage.streamed)
    assert stage.adaptive and stage.memory == footprint("cuda", program, found.capacity, streamed)


def test_vram_for_a_few_slots_gives_those_and_for_less_than_one_gives_none(plan):
    bare = plan(2 * GIB, experts="pool").stages[0].bytes
    none, few = (plan(bare + more).stages[0] for more in (2 * MIB, 20 * MIB))
    assert (slots(none), none.adaptive) == ([0] * LAYERS, False)
    assert (set(slots(few)), few.adaptive) == ({0, 1}, True)


def test_a_gpu_that_holds_nearly_all_shares_few_layers_and_is_nearly_as_fast(plan):
    whole = plan(8 * GIB)
    nearly = plan(whole.stages[0].bytes - MIB)
    (stage,), cache = nearly.stages, nearly.cache_on(0)
    assert 0 < len(stage.offloaded) <= LAYERS // 2 and share(stage) >= 0.74
    assert cache.copied_share == 1 and cache.bytes < 5 * stage.cost.pooled.bytes
    assert nearly.estimate.decode_tokens_per_second > 0.85 * whole.estimate.decode_tokens_per_second


@pytest.mark.parametrize("options", [{}, {"freeze_experts": True}, {"backend": "torch"}])
def test_a_profile_fills_the_slots_with_each_layers_hottest(plan, short_moe, tmp_path, options):
    path, uses = write_profile(tmp_path / "profile.json", short_moe, seed=0)
    (stage,), (plain,) = (plan(2 * GIB, profile=each, **options).stages for each in (path, None))
    assert slots(stage) == slots(plain) and any(slots(stage))
    for layer, experts in stage.resident.items():
        assert sorted(uses[layer][expert] for expert in experts) == list(
            range(EXPERTS - len(experts), EXPERTS)
        )


def test_torch_and_placement_by_hand_keep_whole_layers(plan):
    (on_torch,) = plan(2 * GIB, backend="torch").stages
    assert len(on_torch.offloaded) < LAYERS and sum(map(bool, slots(on_torch))) == 1 and not on_torch.adaptive
    by_hand = plan(4 * GIB, manual=Manual(overrides=(CpuMoe(10),)))
    assert by_hand.experts == ("pool",) * 10 + ("stage",) * 2 and not by_hand.stages[0].adaptive


def test_copies_of_the_experts_in_vram_take_only_ram_that_is_left_over(plan):
    sizes = {"context": None, "micro_batch": None}
    frozen = plan(3 * GIB, freeze_experts=True, **sizes)
    needed = frozen.bytes_on("cpu")
    assert not frozen.cache_on(0).copy_bytes
    copied = []
    for more in (120 * MIB, 260 * MIB, 4 * GIB):
        found = plan(3 * GIB, ram=needed + more, **sizes)
        cache = found.cache_on(0)
        assert (found.capacity, found.context, cache.filled) == (frozen.capacity, frozen.context, True)
        assert (found.estimate.hits.disk, found.warnings[-1]) == (0, frozen.warnings[-1])
        copied.append(cache.copied_share)
    assert 0 <= copied[0] < copied[1] < copied[2] == 1


@pytest.mark.parametrize("more", [-GIB, 100 * MIB])
def test_a_given_cache_size_bounds_the_copies_too(plan, more):
    size = plan(2 * GIB, freeze_experts=True).cache_on(0).slot_budget + more
    cache = plan(2 * GIB, expert_cache=size).cache_on(0)
    assert (cache.slot_budget, cache.copy_bytes > 0) == (size, more > 0)


@pytest.mark.parametrize(
    ("curve", "measured"),
    [
        (ADAPTIVE, {0.05: 0.151, 0.1: 0.265, 0.2: 0.445, 0.33: 0.631, 0.5: 0.808, 0.7: 0.932}),
        (PROFILED, {0.1: 0.20, 0.2: 0.34, 0.33: 0.49, 0.5: 0.67}),
    ],
)
def test_the_hit_curves_promise_no_more_than_granite_gave(curve, measured):
    for held, hits in measured.items():
        assert hits - 0.08 < 1 - curve.misses(held) < hits + 0.005


def test_decode_gains_from_hot_experts_and_prefill_does_not(plan, short_moe, tmp_path):
    path, _ = write_profile(tmp_path / "profile.json", short_moe, seed=0)
    plans = (
        plan(2 * GIB, freeze_experts=True),
        plan(2 * GIB, freeze_experts=True, profile=path),
        plan(2 * GIB),
    )
    held, estimates = share(plans[0].stages[0]), [each.estimate for each in plans]
    expected = [held, 1 - PROFILED.misses(held), 1 - ADAPTIVE.misses(held)]
    assert [each.hits.vram for each in estimates] == pytest.approx(expected, abs=0.005)
    frozen, profiled, adaptive = (each.decode_tokens_per_second for each in estimates)
    assert frozen < profiled < adaptive
    assert len({each.prefill_tokens_per_second for each in estimates}) == 1


def test_the_text_and_the_json_tell_vram_hits_ram_hits_and_disk_reads_apart(plan):
    found = plan(2 * GIB, ram=3 * GIB)
    hits, text = found.to_json()["estimate"]["hits"], describe(found)
    assert min(hits.values()) > 0.05 and sum(hits.values()) == pytest.approx(1)
    assert hits["disk"] == pytest.approx((1 - hits["vram"]) * ADAPTIVE.misses(found.cache_on(0).share))
    assert f"{hits['vram']:.0%} VRAM hits, {hits['ram']:.0%} RAM hits, {hits['disk']:.0%} disk reads" in text
    assert text.count("experts of layer") == 1 and "--freeze-experts" in text
    assert "--freeze-experts" not in describe(plan(2 * GIB, freeze_experts=True))


def test_the_shared_expert_is_computed_while_the_pool_works(shaped):
    (stage,) = make_plan(shaped("scout"), Settings(experts="pool", context=2048), [host(24 * GIB)]).stages
    shared = sum(each.nbytes for name, each in shaped("scout").tensors.items() if "_shexp" in name)
    assert stage.cost.times(1, 1, 0).overlap == pytest.approx(shared / (0.9 * 900e9), rel=0.01)


def test_streaming_begins_sooner_where_ram_lets_its_copies_run_ahead(plan):
    needed = plan(2 * GIB, freeze_experts=True).bytes_on("cpu")
    (ample,), (tight,) = (plan(2 * GIB, ram=ram).stages for ram in (None, needed + 50 * MIB))
    assert ample.streamed[0] < tight.streamed[0]
    ahead, in_turn = (stage.cost.times(512, 1, 0) for stage in (ample, tight))
    assert ahead.seconds == pytest.approx(max(ahead.device, ahead.pcie))
    assert in_turn.seconds == pytest.approx(ahead.device + ahead.pcie)
    assert ahead.pcie == pytest.approx(ample.cost.pooled.bytes / 20e9)


def test_unequal_gpus_get_equally_good_caches(shaped):
    small, large = make_plan(shaped("30b-a3b"), Settings(context=2048), [host(4 * GIB, 9 * GIB)]).stages
    assert len(large.offloaded) > 2 * len(small.offloaded)
    assert share(small) == pytest.approx(share(large), abs=0.05)


@pytest.mark.parametrize(
    ("size", "bandwidth", "is_used"),
    [(5 * GIB, 150e9, True), (5 * GIB, 70e9, False), (1100 * MIB, 70e9, False)],
)
def test_a_slow_second_gpu_is_worth_the_experts_that_it_adds(plan, size, bandwidth, is_used):
    gpus = gpu(0, size, bandwidth, pcie=6e9), gpu(1, 2 * GIB)
    alone, both, chosen = (plan(*gpus, devices=each) for each in ("cuda:1", "cuda:0,cuda:1", "auto"))
    assert (both.estimate.decode_tokens_per_second > alone.estimate.decode_tokens_per_second) == is_used
    assert chosen.stages == (both if is_used else alone).stages


@pytest.mark.parametrize("options", [{"experts": "pool"}, {"manual": Manual(overrides=(CpuMoe(),))}])
def test_a_second_gpu_stays_where_the_user_keeps_all_experts_on_the_host(plan, options):
    assert len(plan(2 * GIB, 2 * GIB, **options).stages) == 2
