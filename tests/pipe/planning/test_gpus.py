"""Plans for GPUs, on sparse files with the shapes of real models."""

import re
from dataclasses import replace

import pytest

from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import MODELS
from pipe.errors import InputError
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.hardware.host import probe_files
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.manual import CpuMoe, Manual
from pipe.units import parse_size
from tests.support.hardware import GIB, MIB, gpu, host

TWO_SMALL = "cuda:0=10GiB,cuda:1=10GiB"


def plan(checkpoint, machine=None, **options):
    return make_plan(checkpoint, Settings(imagine=machine is None, **options), [machine or host(ram=4 * GIB)])


def devices(plan):
    return [stage.device for stage in plan.stages]


def layer_counts(plan):
    return [stage.layers[1] - stage.layers[0] + 1 for stage in plan.stages]


def warned(plan, words):
    return any(words in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("ram", "context", "home"), [(64, 8192, "pool"), (64, None, "pool"), (16, None, "ssd")]
)
def test_scout_fits_two_small_gpus(shaped, ram, context, home):
    found = plan(shaped("scout"), devices=TWO_SMALL, ram=ram * GIB, context=context)
    assert (found.fits, found.context, devices(found)) == (True, context or 32768, ["cuda:0", "cuda:1"])
    assert sum(layer_counts(found)) == 48
    assert (set(found.experts), found.cache_on(0).filled) == ({"mixed"}, home == "pool")
    assert found.bytes_on("cpu") <= ram * GIB
    for stage in found.stages:
        # Full to within an expert or two of 82 MB.
        assert 9.5 * GIB - 170e6 < stage.bytes <= stage.limit_bytes == 9.5 * GIB
        assert stage.pool == 0
    assert found.estimate.decode_bottleneck == {"pool": "the expert pool", "ssd": "the disk"}[home]


def test_every_weight_of_scout_is_counted_once_and_the_embedding_stays_on_the_host(shaped):
    scout = shaped("scout")
    found = plan(scout, devices=TWO_SMALL, ram=64 * GIB)
    table = scout.tensors["token_embd.weight"].nbytes
    cache = found.cache_on(0)
    placed = sum(stage.memory.weights for stage in found.stages) + cache.bytes - cache.copy_bytes + table
    assert placed == pytest.approx(sum(tensor.nbytes for tensor in scout.tensors.values()), rel=5e-4)
    assert found.stages[0].memory.on_host > table > found.stages[1].memory.on_host


def test_chunked_layers_keep_only_their_window(shaped):
    found = plan(shaped("scout"), devices="cuda:0=80GiB", ram=64 * GIB, context=131072, parallel=1)
    full, chunks = 12 * 4096 * 131072, 36 * 4096 * 8192
    assert full + chunks < found.stages[0].memory.kv < full + 1.25 * chunks


@pytest.mark.parametrize("split", [None, "18,17"])
def test_a_long_context_lies_wholly_on_the_gpus(shaped, split):
    found = plan(
        shaped("tinyllama"), host(24 * GIB, 24 * GIB), context=31232, manual=Manual(tensor_split=split)
    )
    assert devices(found) == ["cuda:0", "cuda:1"]
    needed = 22 * 31232 * 2 * 4 * 64 * 2
    assert needed <= sum(stage.memory.kv for stage in found.stages) < 1.02 * needed
    assert (found.cache_on(0), found.pool_on(0)) == (None, None)


def test_quantized_kv_takes_about_half(shaped):
    sizes = [
        plan(shaped("tinyllama"), host(), key_type=kind, value_type=kind).stages[0].memory.kv
        for kind in ("f16", "q8_0")
    ]
    assert sizes[1] / sizes[0] == pytest.approx(34 / 64, rel=0.01)


def test_unequal_gpus_get_equal_times_unless_memory_forbids(shaped):
    def on(fast_size):
        machine = host(gpu(0, fast_size, 900e9), gpu(1, 24 * GIB, 300e9))
        return plan(shaped("llama3-8b"), machine, devices="cuda:0,cuda:1")

    fast, slow = layer_counts(on(24 * GIB))
    assert 2.5 < fast / slow < 4.5
    tight = on(3 * GIB)
    assert (tight.context, devices(tight)) == (8192, ["cuda:0", "cuda:1"])
    assert layer_counts(tight)[0] < 16


def test_experts_that_fit_only_with_an_uneven_split_need_no_pool(shaped):
    found = plan(shaped("30b-a3b"), host(8 * GIB, 16 * GIB))
    assert (set(found.experts), found.pool_on(0)) == ({"stage"}, None)


def test_the_default_context_shrinks_before_layers_leave_the_gpu(shaped):
    roomy = plan(shaped("llama3-8b"), host(24 * GIB)).stages[0].bytes
    found = plan(shaped("llama3-8b"), host(roomy - 300 * MIB), fit_target=(0,))
    assert (devices(found), found.context) == (["cuda:0"], 6144)
    assert warned(found, "shrink to -c 6144")


def test_a_cpu_stage_takes_only_what_the_gpu_cannot_hold(shaped):
    found = plan(shaped("llama3-8b"), host(4 * GIB), devices="cuda:0", context=8192)
    assert devices(found) == ["cuda:0", "cpu"]
    assert 0 <= found.stages[0].limit_bytes - found.stages[0].bytes < 250 * MIB  # about a layer
    assert warned(found, "run on the CPU")


def test_a_tiny_last_gpu_leaves_the_large_one_its_layers(shaped):
    found = plan(shaped("llama3-8b"), devices="cuda:0=24GiB,cuda:1=1GiB", ram=32 * GIB)
    assert devices(found) == ["cuda:0", "cuda:1", "cpu"]
    assert layer_counts(found)[0] >= 26
    assert warned(found, "try the largest last")
    assert not warned(found, "routed experts")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": "cpu", "fit_target": (GIB,)}, "--fit-target changes nothing"),
        ({"fit_target": (GIB, GIB)}, "2 margins for 1 GPU"),
        ({"devices": "cpu=100GiB"}, "cpu is limited to its host's"),
        ({"prefetch": "on"}, "--prefetch changes nothing"),
        ({"expert_cache": GIB}, "there is no expert cache"),
        ({"experts": "stage", "manual": Manual(overrides=(CpuMoe(),))}, "--experts stage gives way"),
        ({"experts": "pool", "manual": Manual(overrides=(CpuMoe(9),))}, "--experts pool also takes"),
        ({"devices": "cuda:0,cpu", "manual": Manual(gpu_layers=99)}, "no layer on 1 CPU stage"),
    ],
)
def test_a_flag_that_is_not_followed_is_named(shaped, options, words):
    (warning,) = plan(shaped("30b-a3b"), host(24 * GIB), **options).warnings
    assert words in warning


@pytest.mark.parametrize(
    ("gpus", "used"),
    [
        ([], ["cpu"]),
        ([24 * GIB, 24 * GIB], ["cuda:0", "cuda:1"]),
        ([gpu(0, 24 * GIB, 80e9), gpu(1, 24 * GIB)], ["cuda:1"]),
        ([gpu(0, 24 * GIB, 80e9), gpu(1, 4 * GIB)], ["cuda:0", "cuda:1"]),
        ([200 * MIB, 24 * GIB], ["cuda:1"]),
        ([200 * MIB], ["cpu"]),
    ],
    ids=["none", "twins", "slow", "slow but needed", "full", "only a full one"],
)
def test_auto_leaves_out_only_what_would_not_help(shaped, gpus, used):
    found = plan(shaped("llama3-8b"), host(*gpus, cores=2))
    assert devices(found) == used
    assert warned(found, "left out") == (len(set(used) - {"cpu"}) < len(gpus))


def test_two_stages_share_a_gpu(shaped):
    found = plan(shaped("30b-a3b"), host(12 * GIB), devices="cuda:0,cuda:0")
    assert 11 * GIB < found.bytes_on("cuda:0") <= 11.5 * GIB
    assert [stage.gpu_uuid for stage in found.stages] == ["GPU-0"] * 2


def test_margins_go_to_the_gpus_in_turn(shaped):
    found = plan(shaped("tinyllama"), host(8 * GIB, 8 * GIB), fit_target=(GIB, 2 * GIB))
    assert [stage.limit_bytes for stage in found.stages] == [7 * GIB, 6 * GIB]


def test_only_a_plan_that_is_not_for_running_imagines_hardware(shaped):
    model, machine = shaped("tinyllama"), host(8 * GIB, ram=16 * GIB)
    asked = Settings(devices="cuda:0=24GiB", ram=64 * GIB, fit_target=(0,))
    real, imagined = (make_plan(model, replace(asked, imagine=flag), [machine]) for flag in (False, True))
    assert (real.stages[0].limit_bytes, real.home.ram_bytes) == (8 * GIB, 16 * GIB)
    assert (imagined.stages[0].limit_bytes, imagined.home.ram_bytes) == (24 * GIB, 64 * GIB)
    with pytest.raises(InputError, match="cuda:1 is not there"):
        plan(model, machine, devices="cuda:1=24GiB")


def test_experts_are_streamed_sooner_over_a_faster_bus(shaped):
    def streams_from(pcie):
        found = plan(shaped("30b-a3b"), host(gpu(0, 8 * GIB, pcie=pcie), cores=4), micro_batch=512)
        return found.stages[0].offloaded[0].stream_from

    assert streams_from(25e9) < streams_from(8e9)
    assert streams_from(0.25e9) is None


def test_a_refusal_names_each_device_and_flags_that_do_fit(shaped):
    model, machine = shaped("llama3-8b"), host(2 * GIB, 2 * GIB, ram=32 * GIB)
    asked = {"devices": "cuda:0,cuda:1", "context": 32768, "ram": 6 * GIB}
    refused = plan(model, machine, **asked)
    assert not refused.to_json()["fits"]
    ram = parse_size(re.search(r"--ram (\w+)", refused.shortfall)[1], "")
    context = int(re.search(r"-c (\d+)", refused.shortfall)[1])
    assert plan(model, machine, **asked | {"ram": ram}).fits
    assert plan(model, machine, **asked | {"context": context}).fits

    refused = plan(model, host(300 * MIB, 400 * MIB), devices="cuda:0,cuda:1")
    assert re.search(r"cuda:0 needs .* short; cuda:1 needs .* short.*--devices cpu", refused.shortfall)


def test_a_refusal_says_what_has_shrunk_and_which_gpu_to_leave_out(shaped):
    refused = plan(shaped("llama3-8b"), devices="cuda:0=24G, cuda:1=300M, cuda:2=8 GB", parallel=2)
    assert "even with -c 256 -ub 16: cuda:1 needs" in refused.shortfall
    assert refused.shortfall.endswith("with --devices cuda:0=24G,cuda:2=8GB.")


@pytest.mark.parametrize("cpu", ["cpu", "cpu=1GiB"])
def test_the_suggested_budget_fits_where_a_cpu_stage_stands_beside_a_gpu(tmp_path, cpu):
    shape = replace(MODELS["30b-a3b"], layers=8).shape()
    write_shaped(path := tmp_path / "short.gguf", replace(shape, vocabulary=None), sparse=True)

    def within(ram):
        return plan(open_gguf(path), host(2779 * MIB), devices=f"{cpu},cuda:0", context=8192, ram=ram)

    suggested = parse_size(re.search(r"--ram (\w+)", within(700 * MIB).shortfall)[1], "")
    assert [within(suggested + more * MIB).fits for more in (-2, 0, 10)] == [False, True, True]


def test_no_budget_is_suggested_where_a_stages_own_cap_is_too_small(shaped):
    refused = plan(shaped("scout"), host(), devices="cpu=1GiB,cpu", experts="stage", ram=700 * MIB)
    assert (refused.fits, "--ram" in refused.shortfall) == (False, False)


def test_the_cpu_is_not_suggested_where_the_other_flags_name_a_gpu(shaped):
    refused = plan(shaped("llama3-8b"), host(2 * GIB), manual=Manual(overrides=("blk=CUDA0",)))
    assert refused.shortfall.endswith("It would fit without the flags that place it by hand.")


def test_paging_from_a_slow_disk_is_named(shaped):
    ling = shaped("ling")
    files = replace(probe_files(ling.shards), disk="a spinning disk")
    assert warned(plan(ling, host(files=files), ram=GIB), "paged from a spinning disk")
    assert not warned(plan(ling, host(files=files)), "disk")


def test_snapshots_survive_a_small_budget_and_give_way_last(shaped):
    def snapshots(**options):
        return plan(shaped("ling"), host(), **options).capacity.snapshots

    assert [snapshots(), snapshots(ram=GIB), snapshots(cache_prompt=False)] == [16, 2, 0]
    assert snapshots(snapshots=3, parallel=2) == 6
    assert snapshots(ram=plan(shaped("ling"), host(), ram=1).bytes_on("cpu") + 20 * MIB) == 0
    assert plan(shaped("tinyllama"), host()).capacity.snapshots == 0


def test_the_time_model_counts_the_bytes_that_a_token_reads(shaped):
    scout = shaped("scout")
    (stage,) = plan(scout, host(ram=128 * GIB)).stages
    sizes = {name: tensor.nbytes for name, tensor in scout.tensors.items() if name != "token_embd.weight"}
    one_token = sum(size / 16 if "_exps" in name else size for name, size in sizes.items())
    assert stage.cost.bytes_read(1, 1, 1000) == pytest.approx(one_token + 48 * 4096 * 1000, rel=1e-3)
    assert stage.cost.bytes_read(512, 1, 0) == pytest.approx(sum(sizes.values()), rel=1e-3)
