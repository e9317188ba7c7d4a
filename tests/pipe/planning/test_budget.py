import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipe.errors import InputError
from pipe.planning.cost.process_memory import grammar_bytes
from pipe.planning.hardware.host import Host
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.units import parse_size
from tests.support.models.random_weights import random_mixed_moe

GIB = 1 << 30
HOST = Host(cores=2, free_bytes=16 * GIB, instruction_set="avx2")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_mixed_moe(
        tmp_path_factory.mktemp("deep") / "random.gguf", layers=16, metadata={"context_length": 2048}
    )


def plan(checkpoint, host=HOST, **options):
    return make_plan(checkpoint, Settings(**options), [host])


@pytest.mark.parametrize("options", [{}, {"context": 700}, {"devices": "cpu,cpu", "micro_batch": 100}])
def test_a_budget_that_is_too_small_names_the_smallest_that_works(model, options):
    refused = plan(model, ram=1 << 20, **options)
    smallest = parse_size(re.search(r"works is --ram (\w+)", refused.shortfall)[1], "--ram")
    assert plan(model, ram=smallest, **options).fits
    assert not plan(model, ram=smallest - (1 << 20), **options).fits


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 50 << 20), st.sampled_from(["auto", "ssd"]))
def test_every_larger_budget_fits_and_is_kept(model, more, experts):
    ram = plan(model, ram=1).bytes_on("cpu") + more
    chosen = plan(model, ram=ram, experts=experts)
    assert chosen.fits
    assert chosen.bytes_on("cpu") <= ram
    if chosen.cache_on(0) and chosen.cache_on(0).share < 0.9:
        assert (
            ram - chosen.bytes_on("cpu") < 300_000
        )  # the cache takes what is left, to within a slot of each size


def test_a_paging_cache_leaves_room_for_grammars_and_a_queue(shaped):
    chosen = plan(shaped("ling"), ram=GIB)
    for_requests = GIB - chosen.bytes_on("cpu") - grammar_bytes(chosen.vocab_size)
    assert 1 / 30 < for_requests / chosen.cache_on(0).bytes < 1 / 16


def test_the_embedding_table_and_then_sequences_give_way_before_experts_are_paged(model):
    roomy = plan(model)
    tighter = plan(model, ram=roomy.bytes_on("cpu") - (1 << 20))
    assert (roomy.cache_on(0), tighter.cache_on(0), tighter.experts) == (None, None, ("stage",) * 16)
    assert [each.stages[0].rows_on_demand for each in (roomy, tighter)] == [False, True]
    assert "shrink to -np 4" in tighter.warnings[0]


def test_the_page_cache_is_spared_only_where_the_budget_has_no_room_for_it(model):
    def is_tight(ram=None, **options):
        return plan(model, ram=ram or plan(model, **options).bytes_on("cpu"), **options).home.reads.tight

    assert [is_tight(context=32, parallel=1), is_tight(8 * GIB)] == [True, False]
    # While direct reads load the weights, the room of the KV cache is still free.
    assert [is_tight(context=65536, direct_io=direct) for direct in (True, False)] == [False, True]


def test_a_small_model_runs_on_a_large_host_that_is_nearly_full(model):
    assert plan(model, Host(2, free_bytes=4 * GIB, instruction_set="avx2", total_bytes=256 * GIB)).fits


def test_a_model_that_does_not_fit_what_is_free_pages_by_itself(model):
    needed = plan(model, parallel=1, micro_batch=128).bytes_on("cpu")
    host = Host(2, free_bytes=needed + (80 << 20), instruction_set="avx2", total_bytes=GIB)
    paged = plan(model, host)
    assert (paged.fits, paged.experts) == (True, ("ssd",) * 16)
    assert paged.bytes_on("cpu") < host.free_bytes - 0.05 * GIB
    assert "paged from disk" in paged.warnings[-1]


def test_a_cache_that_is_too_small_names_the_smallest(model):
    with pytest.raises(InputError, match=r"works is --expert-cache \d+KiB") as refusal:
        plan(model, expert_cache=0)
    assert plan(model, expert_cache=parse_size(str(refusal.value).split()[-1], "")).fits


@pytest.mark.parametrize(
    "options", [{"experts": "disk"}, {"prefetch": "yes"}, {"experts": "stage", "expert_cache": GIB}]
)
def test_bad_settings(options):
    with pytest.raises(InputError, match=r"--(experts|prefetch)"):
        Settings(**options)
