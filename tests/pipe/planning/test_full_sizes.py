"""Plans for sparse files with the shapes of large published models."""

import math
from dataclasses import replace

import pytest

from bench.support.models.configured import configured_shape
from bench.support.models.flash_shaped import flash_model_shape
from bench.support.models.random_files import header_only, write_shaped
from pipe.backends.registry import footprint
from pipe.formats.gguf.reader import open_gguf
from pipe.models.registry import load_model
from pipe.planning.planner import make_plan
from pipe.program.batch import Capacity
from pipe.settings import Settings
from tests.support.hardware import GIB, host


def sparse(name, folder):
    write_shaped(path := folder / "model.gguf", replace(configured_shape(name), vocabulary=None), sparse=True)
    return open_gguf(path)


@pytest.mark.parametrize(
    ("name", "billions", "home"),
    [
        ("qwen3.5-35b-a3b", 35, "pool"),
        ("gpt-oss-120b", 117, "ssd"),
        ("deepseek-v3", 671, "ssd"),
        ("gemma4-26b-a4b", 25, "pool"),
    ],
)
def test_large_moe_models_find_a_home_beside_a_small_gpu(tmp_path, name, billions, home):
    checkpoint = sparse(name, tmp_path)
    assert round(sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()) / 1e9) == billions
    plan = make_plan(checkpoint, Settings(context=8192), [host(14 * GIB, ram=32 * GIB)])
    assert (plan.fits, plan.stages[0].device) == (True, "cuda:0")
    assert "mixed" in plan.experts and plan.cache_on(0).filled == (home == "pool")


@pytest.mark.parametrize(
    ("name", "billions", "fits_beside_two"),
    [("qwen3.8-flash-next", 177, True), ("glm-5.3-flash", 313, False), ("deepseek-v4-flash", 284, False)],
)
def test_the_flash_models_run_on_two_large_gpus_or_a_small_one(tmp_path, name, billions, fits_beside_two):
    write_shaped(
        path := tmp_path / "model.gguf", replace(flash_model_shape(name), vocabulary=None), sparse=True
    )
    checkpoint = open_gguf(path)
    assert round(sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()) / 1e9) == billions
    large = make_plan(checkpoint, Settings(), [host(24 * GIB, 24 * GIB, ram=64 * GIB)])
    assert large.fits and [stage.device for stage in large.stages] == ["cuda:0", "cuda:1"]
    assert (large.cache_on(0).share == 1) == fits_beside_two
    small = make_plan(checkpoint, Settings(), [host(12 * GIB, ram=32 * GIB)])
    assert small.fits and small.cache_on(0).share < 1 and small.context >= 32_768
    assert small.stages[0].memory.kv < 12 * GIB / 5  # recurrent state leaves the VRAM to experts


@pytest.mark.parametrize("backend", ["cpu", "cuda", "torch"])
def test_the_table_of_ngrams_takes_no_memory(backend):
    footprints = []
    for rows in (100, 20_000_000):
        model = load_model(header_only(flash_model_shape("qwen3.8-flash-next", short=True, ngram_rows=rows)))
        footprints.append(footprint(backend, model.record(range(4)), Capacity(512, 1, 256)))
    assert footprints[0] == footprints[1]


def test_a_stage_of_sharing_layers_keeps_two_caches(tmp_path):
    settings = Settings(devices="cpu,cpu", context=32768, parallel=1)
    first, second = make_plan(sparse("gemma4-e2b", tmp_path), settings, [host()]).stages
    assert second.layers[0] >= 15  # only the first 15 layers have keys of their own
    one_full_layer = 32768 * 2 * 512 * 2
    assert 3 * one_full_layer < first.memory.kv < 4 * one_full_layer
    assert one_full_layer < second.memory.kv < 1.1 * one_full_layer
