"""Drafts change no bit of an answer, on real stages with small random models."""

import threading

import numpy as np
import pytest

from pipe.engine.request_state import RequestState
from pipe.engine.speculation import speculator
from pipe.engine.speculation.draft_model import Drafter, DraftModel, load_draft
from pipe.engine.speculation.policy import Stride
from pipe.errors import InputError
from pipe.planning.planner import make_plan
from pipe.protocol.request import Request
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from pipe.worker.stage import Stage
from tests.support.constraints import Fickle
from tests.support.models.random_weights import random_moe
from tests.support.models.tiny_flash import FLASH_KINDS
from tests.support.pipelines import PROMPT, answer, start

# Few tokens are in the running, so that n-gram drafts are often right and often wrong.
FEW = {"logit_bias": dict.fromkeys((3, 4, 5), 30.0), "prompt": PROMPT, "max_tokens": 70, "logprobs": 2}
PENALIZED = SamplingParams(
    seed=2, temperature=1.5, repeat_penalty=1.02, frequency_penalty=0.4, repeat_last_n=5
)


@pytest.fixture
def eager(monkeypatch):
    """Sends as many drafts as there is room for, whatever this machine's times are."""
    monkeypatch.setattr(
        speculator, "best_stride", lambda chance, costs, room: Stride(room.rows[-1], room.chunks)
    )


@pytest.mark.parametrize("kind", ["full", "windowed", "recurrent", *FLASH_KINDS])
@pytest.mark.parametrize(("stages", "experts"), [(1, "stage"), (3, "stage"), (2, "pool")])
def test_drafts_from_the_context_change_no_bit(models, eager, kind, stages, experts):
    requests = [
        FEW | {"sampling": each, "cache_prompt": False} for each in (SamplingParams(temperature=0), PENALIZED)
    ]
    with start(models[kind], stages, experts=experts, context=256, parallel=1, threads=1) as coordinator:
        plain = [answer(coordinator, **request, speculate=False) for request in requests]
        assert [answer(coordinator, **request) for request in requests] == plain
        stats = coordinator.stats()
    assert 10 < stats.accepted_tokens < stats.drafted_tokens - 10


def test_a_split_changes_nothing_whatever_the_times(moe):
    answers = []
    for stages, speculation in ((1, "off"), (1, "auto"), (2, "auto")):
        with start(moe, stages, speculation=speculation, threads=1) as coordinator:
            answers.append(answer(coordinator, **FEW, sampling=SamplingParams(temperature=0)))
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize(("kind", "stages"), [("full", 1), ("full", 3), ("recurrent", 2)])
def test_drafts_change_no_bit_under_a_constraint(models, eager, kind, stages):
    with start(models[kind], stages, context=256, parallel=1, threads=1) as coordinator:
        for sampling in (SamplingParams(temperature=0), PENALIZED):
            request = FEW | {"sampling": sampling, "cache_prompt": False}
            plain = answer(coordinator, **request, constraint=Fickle(60), speculate=False)
            assert answer(coordinator, **request, constraint=Fickle(60)) == plain and len(plain) == 60
        stats = coordinator.stats()
    assert 5 < stats.accepted_tokens < stats.drafted_tokens - 5


@pytest.fixture
def slow_stages(monkeypatch):
    """Each micro-batch waits until the drafter has gone as far as it may."""
    steps, step, active = Stage._steps, DraftModel.step, threading.Event()

    def noted(*arguments):
        active.set()
        return step(*arguments)

    def late(*arguments):
        while active.wait(0.005):
            active.clear()
        return steps(*arguments)

    monkeypatch.setattr(DraftModel, "step", noted)
    monkeypatch.setattr(Stage, "_steps", late)


@pytest.mark.parametrize("kind", ["full", "windowed"])
def test_a_model_drafts_for_itself_at_any_temperature(models, eager, slow_stages, kind):
    request = {"prompt": PROMPT[:3], "max_tokens": 40, "sampling": PENALIZED, "logprobs": 2}
    before = set(threading.enumerate())
    with start(models[kind], draft=str(models[kind].path), threads=1) as coordinator:
        plain = answer(coordinator, **request, speculate=False)
        assert answer(coordinator, **request) == plain
        assert coordinator.stats().accepted_tokens > 10
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("sampling", [SamplingParams(temperature=0), PENALIZED], ids=["greedy", "sampled"])
def test_a_model_s_own_drafts_are_all_right(moe, sampling):
    request = Request(prompt=PROMPT[:3], max_tokens=20, sampling=sampling, speculate=False)
    with start(moe, threads=1) as coordinator:
        plain = [token.id for token in coordinator.generate(request)]
    ready = threading.Semaphore(0)
    drafter = Drafter(
        load_draft(make_plan(moe, Settings(draft=str(moe.path), draft_threads=1))), ready.release
    )
    drafter.follow(RequestState(request, print, None), 23)
    finished = all(ready.acquire(timeout=30) for _ in plain)
    drafter.stop()
    drafter.thread.join()
    assert finished and drafter.drafts(20) == plain


def test_the_draft_model_goes_back_on_its_own_drafts(moe):
    plan = make_plan(moe, Settings(draft=str(moe.path)))
    used, fresh = (DraftModel(plan.draft, 103, plan.home.reads) for _ in range(2))
    assert used.step(PROMPT) is None
    used.step(PROMPT)
    logits = used.step([*PROMPT[:40], 9])
    np.testing.assert_allclose(logits, fresh.step([*PROMPT[:40], 9]), atol=0.05)
    assert np.isfinite(logits).tolist() == [True] * 101 + [False] * 2


def test_no_answer_waits_for_the_draft_model_or_fails_with_it(moe, monkeypatch, caplog):
    answered = threading.Event()
    monkeypatch.setattr(DraftModel, "step", lambda *_: answered.wait() / 0)
    with start(moe, draft=str(moe.path), threads=1) as coordinator:
        request = Request(prompt=PROMPT, max_tokens=20)
        assert len(list(coordinator.generate(request))) == 20
        answered.set()
        assert len(list(coordinator.generate(request))) == 20
    assert "the draft model failed" in caplog.text


def test_what_cannot_draft_is_refused(models, tmp_path):
    def spelled(name, tokens):
        return random_moe(tmp_path / name, vocab=len(tokens), other_keys={"tokenizer.ggml.tokens": tokens})

    words = [f"w{n}" for n in range(101)]
    target = spelled("target.gguf", words)
    assert make_plan(target, Settings(draft=str(spelled("padded.gguf", [*words, "pad"]).path))).draft
    for model, draft, cause in (
        (target, spelled("other.gguf", ["w1", "w0", *words[2:]]).path, "token 0 is 'w1' against 'w0'"),
        (target, random_moe(tmp_path / "small.gguf", vocab=99).path, "99 tokens against 101"),
        (models["recurrent"], models["recurrent"].path, "recurrent layers"),
        (target, 16, "--draft-max takes a number"),
    ):
        with pytest.raises(InputError, match=cause):
            make_plan(model, Settings(draft=str(draft)))
