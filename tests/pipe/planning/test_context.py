"""The default context, on sparse files with the shapes of real models and on made-up machines."""

from dataclasses import replace

import pytest

from bench.support.models.random_files import write_shaped
from bench.support.models.shaped import MODELS
from launch.output.plan_text import describe
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.cost.process_memory import QUEUE_BYTES, grammar_bytes
from pipe.planning.planner import make_plan
from pipe.planning.saved import save_plan
from pipe.settings import Settings
from tests.support.hardware import GIB, MIB, host

TRAINED = 262_144
LAYERS = 12
KV_PER_TOKEN = LAYERS * 2 * 4 * 128 * 2  # keys and values of 4 heads, as float16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A quarter of Qwen3-30B-A3B: 4.1 GiB of experts, and 0.75 GiB of KV for 32,768 tokens."""
    shape = replace(MODELS["30b-a3b"], layers=LAYERS, context=TRAINED).shape()
    path = tmp_path_factory.mktemp("long") / "model.gguf"
    write_shaped(path, replace(shape, vocabulary=None), sparse=True)
    return open_gguf(path)


def plan(checkpoint, machine, **options):
    found = make_plan(checkpoint, Settings(**options), [machine])
    assert found.fits
    return found


def places(plan):
    return [(stage.device, stage.layers, stage.resident) for stage in plan.stages]


def cost_of_context(plan):
    return [warning for warning in plan.warnings if "takes the VRAM of" in warning]


@pytest.mark.parametrize("machine", [host(), host(24 * GIB)], ids=["cpu", "gpu"])
def test_it_is_the_trained_length_where_that_fits_and_its_kv_is_planned(model, machine):
    found = plan(model, machine)
    assert (found.context, found.context_note, found.warnings) == (TRAINED, "", ())
    assert found.stages[0].memory.kv == pytest.approx(TRAINED * KV_PER_TOKEN, rel=0.01)


@pytest.mark.parametrize("options", [{}, {"devices": "cpu,cpu"}, {"experts": "pool"}, {"backend": "torch"}])
def test_on_cpus_it_takes_the_spare_budget_and_nothing_else_gives_way(model, options):
    found, short = (plan(model, host(), ram=8 * GIB, context=each, **options) for each in (None, 8192))
    assert 65536 < found.context < TRAINED
    assert (places(found), found.cache_on(0), found.warnings) == (
        places(short),
        short.cache_on(0),
        short.warnings,
    )
    assert (found.parallel, found.capacity.micro_batch_tokens) == (
        short.parallel,
        short.capacity.micro_batch_tokens,
    )
    assert grammar_bytes(found.vocab_size) <= 8 * GIB - found.bytes_on("cpu") < 0.4 * GIB


def test_it_leaves_room_for_grammars_and_a_queue_even_where_one_more_step_would_fit(model):
    given = plan(model, host(), context=65536)
    exact, room = given.bytes_on("cpu"), grammar_bytes(given.vocab_size) + QUEUE_BYTES
    assert [plan(model, host(), ram=exact + more).context for more in (room - 1, room)] == [61440, 65536]


def test_a_saved_plan_keeps_its_context_with_more_memory_and_with_a_little_less(model, tmp_path):
    found = plan(model, host(ram=9 * GIB))
    save_plan(path := tmp_path / "plan.json", found, model)
    for ram in (8 * GIB, 64 * GIB):
        assert 8192 < plan(model, host(ram=ram), plan=path).context == found.context < TRAINED


def test_under_paging_the_expert_cache_keeps_all_of_its_memory(shaped, model):
    assert plan(shaped("ling"), host(), ram=GIB).context == 2048
    found = plan(model, host(), ram=4 * GIB)
    assert found.cache_on(0).share < 1
    assert found.cache_on(0) == plan(model, host(), ram=4 * GIB, context=8192).cache_on(0)
    assert "-c 16384 takes 196." in found.context_note
    assert "more RAM, out of the expert cache" in found.context_note


def test_it_grows_beside_an_expert_cache_of_a_given_size(model):
    found = plan(model, host(), expert_cache=GIB)
    assert (found.context, found.cache_on(0).slot_budget) == (TRAINED, GIB)


def test_a_gpu_gives_a_few_experts_for_32768_tokens_and_says_so(model):
    found, short = (plan(model, host(4 * GIB), context=each) for each in (None, 8192))
    assert (found.context, found.parallel, found.capacity.micro_batch_tokens) == (
        32768,
        16,
        short.capacity.micro_batch_tokens,
    )
    moved = found.stages[0].cost.pooled.bytes - short.stages[0].cost.pooled.bytes
    assert moved == pytest.approx((32768 - 8192) * KV_PER_TOKEN, rel=0.02)
    (warning,) = cost_of_context(found)
    assert "-c 8192 would keep those on the GPU" in warning
    assert not cost_of_context(short)
    assert "-c 65536 takes 768." in found.context_note
    assert "more VRAM, in place of experts" in found.context_note


def test_beyond_that_it_takes_only_spare_vram(model):
    found = plan(model, host(8 * GIB))
    assert 65536 < found.context < TRAINED
    assert (set(found.experts), found.warnings) == ({"stage"}, ())


def test_no_paging_begins_for_it(model):
    ram = plan(model, host(4 * GIB), context=8192, freeze_experts=True).bytes_on("cpu") + 300 * MIB
    found = plan(model, host(4 * GIB), ram=ram)
    assert (found.context, found.cache_on(0).share) == (16384, 1)


def test_a_gpu_keeps_most_of_its_experts(tmp_path):
    """With q8_0 the same context takes about half as much, and so is worth it."""
    shape = replace(MODELS["30b-a3b"], layers=LAYERS, context=TRAINED, experts=64).shape()
    write_shaped(path := tmp_path / "few.gguf", replace(shape, vocabulary=None), sparse=True)
    contexts = [
        plan(open_gguf(path), host(2560 * MIB), key_type=kind, value_type=kind).context
        for kind in ("f16", "q8_0")
    ]
    assert contexts == [24576, 32768]


def test_no_layer_leaves_a_small_gpu_for_it(model):
    size = plan(model, host(4 * GIB), experts="pool", context=8192, micro_batch=512).stages[0].bytes
    found = plan(model, host(size + 100 * MIB), fit_target=(0,), micro_batch=512)
    assert [stage.device for stage in found.stages] == ["cuda:0"]
    assert 8192 <= found.context < 16384


def test_the_text_says_that_it_is_shared_and_what_more_would_cost(model):
    text = describe(plan(model, host(ram=9 * GIB), context=65536))
    assert "context 65536, shared by up to 16 sequences" in text
    assert "trained length is 262144: -c 131072 takes 1.54 GiB more RAM, which is free; " in text
    assert "-c 262144 takes 4.61 GiB more RAM, which is not free" in text
