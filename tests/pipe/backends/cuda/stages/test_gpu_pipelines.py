"""Whole pipelines with stages on GPUs, against the torch back end. The weights are random."""

import sys
from dataclasses import replace

import pytest

from pipe.backends.cuda import sizes
from pipe.backends.cuda.backend import CUT_GRAPHS
from pipe.backends.cuda.device.driver import DRIVER_BYTES
from pipe.engine.local import run_locally
from pipe.errors import PipelineError
from pipe.experts.mailbox import ROWS, Mailbox
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.emulator.driver import EmulatedDriver
from tests.support.emulator.machine import EmulatedGpu
from tests.support.gpu.stages import TOLERANCE, TOLERANCES, distance, paged, plan_on
from tests.support.pipelines import PROMPT, answer

MOE_MODELS = ("granitemoe", "bailingmoe3", "llama4")


def run(checkpoint, gpus, **options):
    with run_locally(plan_on(checkpoint, gpus, **options)) as coordinator:
        return distance(coordinator, checkpoint)


@pytest.fixture
def pool_rows(monkeypatch):
    """How many rows the pool's latest request had, each time that a back end checks its replies."""
    counts, check = [], Mailbox.check

    def counting(mailbox):
        counts.append(int(mailbox.header[ROWS]))
        mailbox.header[ROWS] = 0
        check(mailbox)

    monkeypatch.setattr(Mailbox, "check", counting)
    return counts


@pytest.mark.parametrize("name", TOLERANCES)
def test_two_gpus_hold_a_whole_model(models, gpus, name):
    assert run(models[name], gpus) < TOLERANCES[name]


@pytest.mark.parametrize("name", MOE_MODELS)
def test_prompts_stream_from_the_ssd_cache_and_decodes_ask_the_pool(models, gpus, pool_rows, name):
    checkpoint = models[name]
    with run_locally(
        plan_on(checkpoint, gpus, resident=(3, 1), stream_from=5, **paged(checkpoint))
    ) as coordinator:
        assert distance(coordinator, checkpoint) < TOLERANCES[name]
        assert coordinator.experts.stats().misses > sum(coordinator.experts.slots.values())
    assert 0 < max(pool_rows) < 5


@pytest.mark.parametrize("name", MOE_MODELS)
def test_state_goes_from_vram_to_disk_and_back(models, gpus, name, tmp_path):
    """Both runs end a chunk at 32 tokens, so they round alike."""
    answers, prompt = [], PROMPT[: 40 if name == "bailingmoe3" else 33]
    for restored in (0, 32):
        with run_locally(plan_on(models[name], gpus, cache_dir=tmp_path)) as coordinator:
            answers.append(
                answer(coordinator, prompt=prompt, max_tokens=2, logprobs=3, sampling=SamplingParams(seed=1))
            )
            assert coordinator.stats().restored_tokens == restored
    assert answers[0] == answers[1]


def test_without_streaming_the_pool_computes_prompts_too(models, gpus, pool_rows):
    assert run(models["llama4"], gpus, experts="pool", resident=(2,)) < TOLERANCES["llama4"]
    assert max(pool_rows) > 32


def test_each_layer_is_streamed_or_pooled_as_its_placement_says(models, gpus, pool_rows):
    checkpoint = models["granitemoe"]
    plan = plan_on(checkpoint, gpus[:1], experts="pool", resident=(4, 1))
    first, second = plan.stages[0].offloaded
    stage = replace(plan.stages[0], offloaded=(first, replace(second, stream_from=1)))
    with run_locally(replace(plan, stages=(stage,))) as coordinator:
        assert distance(coordinator, checkpoint, tokens=1) < TOLERANCE
    assert sum(pool_rows) == 45  # the prompt, in one layer


@pytest.mark.every_seed
def test_sequences_overlap_while_some_stream_and_others_ask(models, gpus):
    checkpoint, prompts = models["llama4"], [PROMPT[:3], PROMPT[10:60], PROMPT[50:62]]
    with run_locally(plan_on(checkpoint, gpus, experts="pool", stream_from=8, micro_batch=16)) as coordinator:
        assert distance(coordinator, checkpoint, prompts) < TOLERANCES["llama4"]


@pytest.mark.parametrize("order", [(0, None), (None, 1), (0, 0)], ids=["GPU,CPU", "CPU,GPU", "one GPU twice"])
def test_stages_mix(models, gpus, order):
    stages = [None if position is None else gpus[position] for position in order]
    assert run(models["granitemoe"], stages, experts="pool", stream_from=20) < TOLERANCE


def test_the_planners_own_plan_runs_in_the_memory_that_it_names(models, emulated, drivers):
    checkpoint = models["granitemoe"]
    settings = Settings(devices="cuda:1,cuda:0", runtime="local", context=128, experts="ssd")
    plan = make_plan(checkpoint, settings)
    with run_locally(plan) as coordinator:
        assert distance(coordinator, checkpoint) < TOLERANCE
        assert [driver.identity.uuid for driver in drivers] == emulated[::-1]
        taken = [driver.identity.total_bytes - driver.memory.free_bytes for driver in drivers]
    for stage, size in zip(plan.stages, taken, strict=True):
        assert size == stage.bytes - DRIVER_BYTES - (stage.cost.pooled.bytes // 512 if stage.streamed else 0)


def test_the_embedding_table_can_stay_in_the_file(models, gpus):
    assert run(models["llama"], gpus, rows_on_demand=True) < TOLERANCE


def test_a_later_request_resumes_from_copied_state(models, gpus):
    checkpoint = models["bailingmoe3"]
    with run_locally(plan_on(checkpoint, gpus, snapshots=2)) as coordinator:
        for prompt in (PROMPT[:40], PROMPT[:40]):
            assert distance(coordinator, checkpoint, [prompt], tokens=2) < TOLERANCES["bailingmoe3"]
        assert coordinator.stats().cached_tokens > 0


def test_cut_graphs_interleave_too(models, emulate, unchecked):
    checkpoint, prompts = models["llama4"], [PROMPT[:3], PROMPT[10:60], PROMPT[50:62]]
    cut = emulate(EmulatedGpu(has_flags=False))
    with run_locally(plan_on(checkpoint, cut, experts="pool", resident=(2,), micro_batch=16)) as coordinator:
        assert distance(coordinator, checkpoint, prompts) < TOLERANCES["llama4"]


@pytest.mark.every_seed
def test_a_failed_read_while_streaming_spoils_only_its_request(models, gpus, monkeypatch):
    checkpoint = models["granitemoe"]
    with run_locally(plan_on(checkpoint, gpus, stream_from=5, **paged(checkpoint, 1))) as coordinator:
        waves = coordinator.experts.waves

        def failing(*arguments):
            yield next(waves(*arguments))
            raise OSError("bad sector")

        with monkeypatch.context() as patch:
            patch.setattr(coordinator.experts, "waves", failing)
            with pytest.raises(PipelineError, match="bad sector"):
                distance(coordinator, checkpoint)
        assert distance(coordinator, checkpoint, [PROMPT[20:40]]) < TOLERANCE


def test_where_pinning_is_refused_a_stage_says_so_and_works(models, emulate, unchecked, capsys):
    gpus, checkpoint = emulate(EmulatedGpu(pin_limit=0), EmulatedGpu()), models["granitemoe"]
    assert run(checkpoint, gpus, stream_from=5, **paged(checkpoint)) < TOLERANCE
    printed = capsys.readouterr().err
    assert printed.count("CUDA_ERROR_OUT_OF_MEMORY") == 3 and "WSL" not in printed
    assert CUT_GRAPHS in printed
    assert "a buffer is not pinned" in printed and "of the expert cache is not pinned" in printed


@pytest.mark.parametrize(
    ("method", "caller"),
    [
        (None, None),
        ("await_event", "send"),
        ("wait", "_run_in_subgraphs"),
        ("await_event", "_run_in_subgraphs"),
        ("await_event", "_use_pool"),
        ("await_event", "_run_in_graphs"),
        ("await_event", "_stream_experts"),
        ("await_stream", "_routed_pages"),
        ("await_stream", "logits"),
    ],
)
def test_a_removed_wait_is_caught(models, emulate, unchecked, monkeypatch, method, caller):
    """The graphs are cut. Whole ones have tests of their own."""
    emulated = emulate(EmulatedGpu(has_flags=False))

    def without(driver, *arguments):
        if sys._getframe(2).f_code.co_name != caller:  # past the watchdog's wrapper
            original(driver, *arguments)

    if method:
        original = getattr(EmulatedDriver, method)
        monkeypatch.setattr(EmulatedDriver, method, without)
    monkeypatch.setattr(sizes, "MOST_SLAB_BYTES", 1)
    checkpoint = models["granitemoe"]
    stream_from, prompt = (None, PROMPT[:34]) if caller == "_use_pool" else (5, PROMPT[:12])
    try:
        with run_locally(
            plan_on(checkpoint, emulated, stream_from=stream_from, **paged(checkpoint))
        ) as coordinator:
            agrees = distance(coordinator, checkpoint, [prompt], tokens=3) < TOLERANCE
    except PipelineError:
        agrees = False
    assert agrees == (method is None)
