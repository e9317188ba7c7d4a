"""Real actors are killed under a small MoE with random weights. A replay must keep every bit."""

import json
import queue
import signal
from dataclasses import replace

import numpy as np
import pytest

from actors.caller import replanning
from actors.caller.runtime import run_on_ray
from launch.output.paging_report import reporting
from pipe.engine.speculation.mtp import MtpProposer
from pipe.errors import PipelineError
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.hardware.host import probe_files, probe_host
from pipe.planning.planner import make_plan
from pipe.protocol.request import Request
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.models.bailing import random_bailing, write_bailing
from tests.support.models.tiny import write_tiny
from tests.support.pipelines import PROMPT, answer, start
from tests.support.process_tree import DEADLINE_SECONDS, wait_for

REQUEST = {
    "prompt": PROMPT,
    "max_tokens": 20,
    "sampling": SamplingParams(seed=1, temperature=5),
    "logprobs": 128,
}

# Stands in for the kernel's count of out-of-memory kills.
COUNTER_IN_A_FILE = """
import os, pathlib

read_bytes = pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda path: read_bytes(
    pathlib.Path(os.environ["VMSTAT"]) if str(path) == "/proc/vmstat" else path
)
"""


@pytest.fixture(scope="module")
def expected(moe):
    with start(moe, 1) as coordinator:
        return answer(coordinator, **REQUEST)


def answer_with(coordinator, at_fifth_token=lambda: None, after_submitting=lambda: None):
    tokens, events = [], queue.SimpleQueue()

    def listen(event):
        tokens.append(event)
        if len(tokens) == 5:
            at_fifth_token()
        events.put(event)

    coordinator.submit(Request(**REQUEST), listen)
    after_submitting()
    while not isinstance(event := events.get(timeout=DEADLINE_SECONDS), Exception):
        if event.finish:
            return [token[:4] for token in tokens]
    raise event


def test_an_mtp_head_drafts_on_ray_and_after_a_recovery(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(MtpProposer, "order", lambda *_: 2)
    model = write_bailing(tmp_path / "mtp.gguf", random_bailing(num_mtp_layers=1))
    with start(model, 1, speculation="off") as coordinator:
        plain = answer(coordinator, **REQUEST)
    with run_on_ray(make_plan(model, Settings(devices="cpu,cpu", mtp="on", context=256))) as coordinator:
        chains, receive = [], coordinator._dispatcher._receive_chains

        def noted(batch, own):
            chains.extend(each.position for each in own if each.tokens)
            receive(batch, own)

        coordinator._dispatcher._receive_chains = noted
        assert answer_with(coordinator, at_fifth_token=tree.named("ray::StageActor")[-1].kill) == plain
        assert coordinator.stats().breaks == 1
    assert min(chains) == len(PROMPT) + 1 and max(chains) > len(PROMPT) + 6


def test_a_replay_takes_its_prompt_from_the_cache_folder(moe, expected, tree, tmp_path):
    with run_on_ray(make_plan(moe, Settings(devices="cpu,cpu", cache_dir=tmp_path / "kv"))) as coordinator:
        assert answer_with(coordinator) == expected
        wait_for(lambda: not coordinator._dispatcher.is_saving, "the files")
        before = coordinator.stats()
        assert answer_with(coordinator, at_fifth_token=tree.named("ray::StageActor")[0].kill) == expected
        after = coordinator.stats()
    assert (after.breaks, after.restored_tokens) == (1, 64)
    assert after.prompt_tokens - before.prompt_tokens < 32


def test_streams_and_the_profile_outlast_each_kind_of_actor(moe, expected, tree, caplog, tmp_path):
    settings = Settings(devices="cpu,cpu", experts="pool", cache_prompt=False)
    plan, caches = make_plan(moe, replace(settings, save_profile=tmp_path / "profile.json")), []
    with run_on_ray(plan) as coordinator, reporting(coordinator):
        caches.append(coordinator.experts)
        first_epoch = coordinator.epoch
        assert answer_with(coordinator, at_fifth_token=tree.named("ray::StageActor")[0].kill) == expected
        assert any(f"{plan.stage_name(index)} died; restarting" in caplog.text for index in (0, 1))
        caches.append(coordinator.experts)

        (pool,) = tree.named("ray::PoolActor")
        pool.suspend()  # so that it dies in the prompt
        assert answer_with(coordinator, after_submitting=pool.kill) == expected
        assert "the expert pool died; restarting" in caplog.text
        caches.append(coordinator.experts)

        tree.named("ray::CacheActor")[0].kill()
        assert wait_for(lambda: coordinator.outage, "word of the death") == "the expert cache died"
        assert answer_with(coordinator) == expected
        assert coordinator.experts.stats().hits and not coordinator.outage
        caches.append(coordinator.experts)

        stopped = tree.named("ray::StageActor")[1]
        assert (
            answer_with(coordinator, at_fifth_token=lambda: stopped.send_signal(signal.SIGSTOP)) == expected
        )
        assert "hung: its process is stopped" in caplog.text
        assert stopped not in tree.living()
        assert (coordinator.epoch - first_epoch, coordinator.plan) == (4, plan)
        assert [len(tree.named(f"ray::{kind}Actor")) for kind in ("Stage", "Pool", "Cache")] == [2, 1, 1]
        caches.append(coordinator.experts)
    saved = json.loads((tmp_path / "profile.json").read_text())["uses"]
    assert len(set(caches)) == 5 and saved
    for layer, counts in saved.items():
        assert counts == np.sum([cache.uses()[int(layer)] for cache in caches], axis=0).tolist()
        assert sum(counts) >= 4 * (len(PROMPT) + len(expected) - 1)


def test_a_kill_for_memory_leads_to_paging_and_a_second_to_an_error(
    tree, in_every_python, tmp_path, monkeypatch, caplog
):
    # Its experts outweigh the process that paging adds.
    moe = open_gguf(write_tiny(tmp_path, experts=96, used=2, hidden=2048, expert_hidden=2048))
    with start(moe, 1) as coordinator:
        expected = answer(coordinator, **REQUEST)

    def kill_for_memory(count):
        (stage,) = tree.named("ray::StageActor")
        stage.suspend()
        (tmp_path / "vmstat").write_text(f"pgfault 1\noom_kill {count}\n")
        stage.kill()

    (tmp_path / "vmstat").write_text("pgfault 1\noom_kill 7\n")
    monkeypatch.setenv("VMSTAT", str(tmp_path / "vmstat"))
    in_every_python(COUNTER_IN_A_FILE)
    settings = Settings(devices="cpu", runtime="ray", speculation="off", parallel=1, cache_prompt=False)
    plan, announced = make_plan(moe, settings), []
    experts = sum(tensor.nbytes for name, tensor in moe.tensors.items() if "_exps" in name)
    less = replace(
        probe_host(),
        files=probe_files(moe.shards),
        free_bytes=2 * (plan.bytes_on("cpu") - experts // 4),
        total_bytes=1 << 50,
    )
    monkeypatch.setattr(replanning, "_this_host", lambda plan: less)
    with run_on_ray(plan, announced.append) as coordinator:
        assert answer_with(coordinator, at_fifth_token=lambda: kill_for_memory(8)) == expected
        assert f"{plan.stage_name(0)} died: it was killed for want of memory" in caplog.text
        assert announced == [coordinator.plan] and not plan.cache_on(0)
        assert coordinator.plan.cache_on(0).share < 1 and coordinator.experts.stats().misses
        with pytest.raises(PipelineError, match=r"stage 0 .* want of memory.* memory ran out again"):
            answer_with(coordinator, at_fifth_token=lambda: kill_for_memory(9))
        wait_for(lambda: not tree.living(), "a failed pipeline to let go of its processes")
