import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest

from pipe.engine.local import run_locally
from pipe.errors import PipelineError
from pipe.experts.mailbox import Mailbox
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from tests.support.models.random_weights import random_moe
from tests.support.pipelines import PROMPT, answer, answer_all, start
from tests.support.pools import falls_asleep

GREEDY = {"sampling": SamplingParams(temperature=0), "max_tokens": 6, "logprobs": 5}


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("cache", [None, 300 << 10])
def test_the_pool_changes_no_bit(moe, stages, cache):
    with start(moe, 1, micro_batch=8) as alone:
        expected = answer(alone, prompt=PROMPT, **GREEDY)
    with start(moe, stages, micro_batch=8, experts="pool", expert_cache=cache) as pooled:
        assert answer(pooled, prompt=PROMPT, **GREEDY) == expected
        assert bool(pooled.experts.stats().misses) == bool(cache)


def test_sequences_that_overlap_in_the_stages_keep_their_answers(moe):
    requests = [{"prompt": PROMPT[first:], **GREEDY} for first in range(0, 60, 10)]
    with start(moe, 2, micro_batch=8, backend="torch") as plain:
        expected = [answer(plain, **request) for request in requests]
    with start(moe, 2, micro_batch=8, backend="torch", experts="pool") as pooled:
        got = answer_all(pooled, requests)
    np.testing.assert_allclose(*([tokens[0][1] for tokens in each] for each in (got, expected)), atol=0.1)


def test_a_stage_and_the_pool_can_share_a_layer(moe):
    plan = make_plan(moe, Settings(devices="cpu", experts="pool", runtime="local", backend="torch"))
    with run_locally(plan) as whole:
        expected = answer(whole, prompt=PROMPT, **GREEDY)
    (stage,) = plan.stages
    shared = replace(stage, offloaded=(replace(stage.offloaded[1], resident=(3, 1)), *stage.offloaded[2:]))
    with run_locally(replace(plan, stages=(shared,))) as mixed:
        got = answer(mixed, prompt=PROMPT, **GREEDY)
        assert [bool(uses) for uses in mixed.experts.uses()[1][:4]] == [True, False, True, False]
    assert got[0][0] == expected[0][0]
    assert got[0][1] == pytest.approx(expected[0][1], abs=0.05)


def test_a_read_that_fails_in_the_pool_fails_only_its_request(tmp_path):
    checkpoint = random_moe(tmp_path / "model.gguf")
    with start(checkpoint, 2, micro_batch=8, experts="pool", expert_cache=300 << 10) as pooled:
        expected = answer(pooled, prompt=PROMPT, **GREEDY)
        content = checkpoint.path.read_bytes()
        checkpoint.path.write_bytes(b"")
        with pytest.raises(PipelineError, match=r"model\.gguf was changed while in use"):
            answer(pooled, prompt=PROMPT[1:], **GREEDY)
        checkpoint.path.write_bytes(content)
        assert [token[0] for token in answer(pooled, prompt=PROMPT, **GREEDY)] == [t[0] for t in expected]


def test_a_bad_request_fails_the_pipeline_with_its_cause(moe, monkeypatch):
    monkeypatch.setattr(Mailbox, "submit", lambda mailbox, _, rows: mailbox.native.submit(77, rows))
    with (
        start(moe, 1, experts="pool", backend="torch") as pooled,
        pytest.raises(PipelineError, match="the expert pool failed: it was asked for layer 77"),
    ):
        answer(pooled, prompt=PROMPT, **GREEDY)


def test_an_idle_pipeline_uses_no_cpu(moe):
    before = {thread.id for thread in psutil.Process().threads()}
    with start(moe, 2, experts="pool", threads=2) as pooled:
        answer(pooled, prompt=PROMPT, **GREEDY)
        own = {thread.id for thread in psutil.Process().threads()} - before
        workers = {thread.native_id for thread in threading.enumerate() if thread.name == "pipe-worker"}
        assert len(own & workers) >= 3 and falls_asleep(own, seconds=1.1)  # longer than any timed sleep
