"""What a run with GPUs counts and reports, against the same run on the CPU. The weights are random."""

import json
import logging
import re
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from launch.output.paging_report import reporting
from launch.server.metrics import ServerStats, metrics_response
from pipe.engine.local import run_locally
from pipe.experts import vram_policy
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.gpu.stages import paged, plan_on
from tests.support.pipelines import PROMPT, answer_all

SIZES = {"context": 192, "parallel": 1, "micro_batch": 20, "speculation": "off"}


def counted(plan):
    """Returns a run's saved counts, its statistics, and its metrics."""
    request = {"prompt": PROMPT[:20], "sampling": SamplingParams(temperature=0), "max_tokens": 12}
    with run_locally(plan) as coordinator, reporting(coordinator):
        answer_all(coordinator, [request])
        stats, text = coordinator.experts.stats(), metrics_response(ServerStats(), coordinator).body.decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    metrics = {(each.name, *each.labels.values()): each.value for each in samples if "expert" in each.name}
    return json.loads(plan.settings.save_profile.read_text())["uses"], stats, metrics


@pytest.fixture(scope="module")
def on_cpu(models, tmp_path_factory):
    settings = Settings(devices="cpu", save_profile=tmp_path_factory.mktemp("cpu") / "p.json", **SIZES)
    return counted(make_plan(models["llama4"], settings))


@pytest.mark.parametrize(("stream_from", "slots"), [(None, None), (5, 2)], ids=["pooled", "streamed, paged"])
def test_each_use_counts_once_wherever_its_expert_is(
    models, gpus, on_cpu, tmp_path, monkeypatch, stream_from, slots
):
    """The GPU holds some experts of the first MoE layer, all of the last, and none of any other."""
    monkeypatch.setattr(vram_policy, "MARGIN_USES", 0)  # so that even this short run swaps
    monkeypatch.setattr(vram_policy, "CAP_SHARE", 1)
    checkpoint = models["llama4"]
    options = paged(checkpoint, slots) if slots else {"experts": "pool"}
    options |= {"resident": (1, 2), "stream_from": stream_from, "save_profile": tmp_path / "p.json"}
    plan = plan_on(checkpoint, gpus[:1], **options, **SIZES)
    (stage,) = plan.stages
    stage = replace(stage, offloaded=stage.offloaded[:-1], adaptive=True)
    uses, stats, _ = counted(replace(plan, stages=(stage,)))
    assert uses == on_cpu[0]
    assert stats.vram_hits + stats.hits + stats.misses == on_cpu[1].hits + on_cpu[1].misses
    assert min(stats.vram_hits, stats.hits + stats.misses, stats.vram_copies) > 0


def test_a_profile_moves_no_expert_out_of_vram(models, emulated, on_cpu, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pipe")
    settings = Settings(devices="cuda:0", save_profile=tmp_path / "p.json", **SIZES)
    plan = make_plan(models["llama4"], settings)
    uses, stats, metrics = counted(plan)
    total = on_cpu[1].hits + on_cpu[1].misses
    assert (plan.pools, plan.stages[0].offloaded, uses) == ((), (), on_cpu[0])
    assert not any(re.search("cache|profile", warning) for warning in plan.warnings)
    assert f"100.0% VRAM hits ({total}), 0.0% RAM hits (0), 0.0% disk reads (0)" in caplog.text
    assert metrics["pipe_expert_vram_hits_total",] == stats.vram_hits
    assert {key[0] for key in on_cpu[2]} == {"pipe_expert_lookups_total", "pipe_expert_read_bytes_total"}
