"""Matrices with scales of their own, against the same random weights with the scales multiplied in."""

import numpy as np
import pytest

from pipe.errors import InputError
from pipe.formats.io.direct import ReadPolicy
from pipe.models.registry import load_model
from pipe.planning.hardware.devices import Device
from pipe.planning.manual.resolve import resolve_manual
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.manual import Manual
from pipe.worker.loading import page_map
from pipe.worker.selftest import check_experts
from tests.support.gpu.stages import TOLERANCE, distance
from tests.support.models.scaled import write_multiplied_out, write_scaled
from tests.support.pipelines import start


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return write_scaled(tmp_path_factory.mktemp("scaled") / "model.gguf")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_multiplied_out(tmp_path_factory.mktemp("plain") / "model.gguf")


@pytest.mark.parametrize(
    ("backend", "experts", "paged"),
    [
        *(("auto", "stage", False), ("auto", "pool", False), ("auto", "ssd", True), ("auto", "pool", True)),
        *(("torch", "stage", False), ("torch", "ssd", True)),
    ],
)
def test_scales_apply_wherever_the_experts_are(scaled, plain, backend, experts, paged):
    cache = 2 * page_map(load_model(scaled)).smallest_bytes if paged else None
    with start(scaled, 2, backend=backend, experts=experts, expert_cache=cache) as coordinator:
        assert distance(coordinator, plain) < (1e-3 if backend == "torch" else 2 * TOLERANCE)


def test_the_selftest_takes_each_experts_own_scale(scaled):
    assert [each.passed for each in check_experts(load_model(scaled), ReadPolicy(), None, None)] == [True] * 4


def test_a_table_that_serves_as_the_head_is_scaled_there_too(tmp_path):
    tied = write_scaled(tmp_path / "tied.gguf", {"output.weight": None, "output.scale": None})
    assert load_model(tied).record(range(2)).head.ops[-1].projection.scale.name == "token_embd.scale"


def test_scales_follow_the_weights_that_an_override_moves(scaled):
    manual = Manual(overrides=(r"blk\.1\..*_exps\.weight=CPU",))
    assert resolve_manual(load_model(scaled), manual, [Device("cuda:0")], [10]).host_experts == {1}


def test_a_missing_scale_is_named(tmp_path, scaled):
    def warnings(checkpoint):
        return [each for each in make_plan(checkpoint, Settings(devices="cpu")).warnings if "scale" in each]

    (warning,) = warnings(write_scaled(tmp_path / "model.gguf", {"blk.0.ffn_up_exps.scale": None}))
    assert "1 NVFP4 tensor(s), such as blk.0.ffn_up_exps.scale" in warning
    assert not warnings(scaled)


@pytest.mark.parametrize(
    ("name", "scale", "cause"),
    [
        ("blk.0.attn_q", np.ones(64, "f4"), r"blk.0.attn_q.scale has the shape \(64,\), but .* \(1,\)"),
        ("token_embd", np.ones(101, "f4"), "token_embd.scale has the shape"),
        ("blk.0.ffn_up_exps", np.ones(1, "f4"), r"ffn_up_exps.scale has the shape \(1,\), but .* \(6,\)"),
        ("blk.1.ffn_gate_up_exps", np.ones((6, 2), "f4"), "blk.1.ffn_gate_up_exps.scale has the shape"),
        ("blk.1.ffn_up_exps", np.ones(6, "f4"), "repeats the experts of blk.1.ffn_up_exps.scale"),
        ("output", np.ones(1, "i4"), "output.scale has the unsupported type I32"),
        ("blk.1.attn_q", np.ones(1, "f4"), "no use for, such as 'blk.1.attn_q.scale'"),
    ],
)
def test_a_misshapen_or_stray_scale_is_refused_by_name(tmp_path, name, scale, cause):
    with pytest.raises(InputError, match=cause):
        load_model(write_scaled(tmp_path / "bad.gguf", {f"{name}.scale": (scale, None)}))
