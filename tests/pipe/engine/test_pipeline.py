"""The coordinator and its stages as threads, on a small MoE with random weights."""

import queue
import threading

import gguf
import numpy as np
import pytest

from bench.support.logits import Evaluator, log_softmax
from pipe.backends.cpu.backend import CpuBackend
from pipe.engine.dispatcher import Dispatcher
from pipe.errors import InputError, PipelineError
from pipe.models.registry import load_model
from pipe.protocol.request import Request
from pipe.settings.sampling import MAX_PENALTY_WINDOW, SamplingParams
from tests.support.models.random_weights import random_moe
from tests.support.pipelines import PROMPT, answer, answer_all, start

GREEDY = SamplingParams(temperature=0)


def test_one_two_and_three_stages_give_the_same_bits(moe):
    answers = []
    for stages in (1, 2, 3):
        with start(moe, stages, micro_batch=16, cache_prompt=False) as coordinator:
            answers.append(
                answer(
                    coordinator, prompt=PROMPT, max_tokens=40, sampling=SamplingParams(seed=5), logprobs=101
                )
            )
    assert answers[0] == answers[1] == answers[2]
    first = dict(answers[0][0][2])
    expected = log_softmax(Evaluator(load_model(moe), CpuBackend, 70).logits(PROMPT, 16)[-1])
    np.testing.assert_allclose([first[token] for token in range(101)], expected, atol=1e-5)


def test_the_torch_back_end_serves_too(moe):
    tops = []
    for backend in ("auto", "torch"):
        with start(moe, backend=backend) as coordinator:
            tops.append(dict(answer(coordinator, prompt=PROMPT[:9], max_tokens=2, logprobs=101)[0][2]))
    assert tops[0] == pytest.approx(tops[1], abs=0.2)


def test_concurrent_requests_get_their_own_answers_even_when_kv_runs_out(moe):
    requests = [
        {
            "prompt": PROMPT[n : 8 * n + 1],
            "max_tokens": 60,
            "sampling": SamplingParams(seed=n, repeat_penalty=1.3),
            "logprobs": 0,
        }
        for n in range(7)
    ]
    with start(moe, context=128, parallel=4) as coordinator:
        alone = [answer(coordinator, **request) for request in requests]
        assert answer_all(coordinator, requests) == alone


def test_the_largest_messages_fit_their_slots(moe):
    sampling = SamplingParams(repeat_penalty=1.1, repeat_last_n=MAX_PENALTY_WINDOW, seed=2**64 - 1)
    request = {"prompt": [1], "max_tokens": 20, "sampling": sampling, "logprobs": 128}
    with start(moe, parallel=40) as coordinator:
        assert all(tokens[-1][3] == "length" for tokens in answer_all(coordinator, [request] * 50))


def test_endings(moe):
    with start(moe, context=80) as coordinator:
        full = answer(coordinator, prompt=PROMPT, sampling=GREEDY)
        assert [token[3] for token in full] == [None] * 9 + ["length"]
        stop = frozenset([full[0][0]])
        assert answer(coordinator, prompt=PROMPT, sampling=GREEDY, stop_tokens=stop) == [
            (*full[0][:3], "stop")
        ]
        ignoring = answer(coordinator, prompt=PROMPT, sampling=GREEDY, stop_tokens=stop, ignore_eos=True)
        assert len(ignoring) == 10
        assert not stop & {token[0] for token in ignoring}


def test_a_cancelled_request_makes_room_for_the_next(moe):
    with start(moe, parallel=1, context=100_000) as coordinator:
        endless = coordinator.generate(Request(prompt=PROMPT))
        next(endless)
        endless.close()
        assert len(answer_all(coordinator, [{"prompt": PROMPT, "max_tokens": 3}])[0]) == 3


def test_an_abandoned_answer_may_be_collected_on_the_coordinators_own_thread(moe, monkeypatch):
    absorb, abandoned = Dispatcher.absorb, []

    def collect_and_absorb(*arguments):
        abandoned.clear()  # as the collector of cycles may, at any allocation
        absorb(*arguments)

    monkeypatch.setattr(Dispatcher, "absorb", collect_and_absorb)
    with start(moe, parallel=1, context=100_000) as coordinator:
        endless = [coordinator.generate(Request(prompt=PROMPT))]
        next(endless[0])
        abandoned.append(endless.pop())
        assert len(answer(coordinator, prompt=PROMPT, max_tokens=3)) == 3


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1] * 64}, "64 tokens.*context of 64"),
        ({"prompt": [101]}, "token id.*0 to 100"),
        ({"prompt": [1], "max_tokens": -1}, "max_tokens"),
        ({"prompt": [1], "logprobs": 129}, "logprobs"),
        ({"prompt": [1], "prompt_logprobs": 21}, "logprobs for the prompt"),
        ({"prompt": [1], "logit_bias": {101: 1}}, "token id"),
        ({"prompt": [1], "logit_bias": {1: float("nan")}}, "logit bias"),
    ],
)
def test_bad_requests(moe, request_, cause):
    with start(moe, context=64) as coordinator, pytest.raises(InputError, match=cause):
        answer(coordinator, **request_)


def test_nan_logits_fail_that_request_alone(tmp_path):
    table = np.random.default_rng(0).standard_normal((101, 256), np.float32)
    table[100] = np.nan
    damaged = random_moe(
        tmp_path / "nan.gguf", tensors={"token_embd.weight": (table, gguf.GGMLQuantizationType.F32)}
    )
    healthy = {
        "prompt": PROMPT[:45],
        "max_tokens": 9,
        "sampling": GREEDY,
        "logprobs": 0,
        "logit_bias": {100: -np.inf},
    }
    with start(damaged, context=96, parallel=1, micro_batch=3) as coordinator:
        expected = answer(coordinator, **healthy, cache_prompt=False)
        for max_tokens in (0, 1):
            with pytest.raises(PipelineError, match="not numbers"):
                list(coordinator.generate(Request(prompt=[*PROMPT[:40], *[100] * 50], max_tokens=max_tokens)))
        assert answer(coordinator, **healthy) == expected
        assert coordinator.stats().cached_tokens >= 39


def test_a_failing_stage_is_named_and_all_threads_end(moe, monkeypatch):
    before = set(threading.enumerate())
    with start(moe, stages=3) as coordinator:
        monkeypatch.setattr(CpuBackend, "steps", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(PipelineError, match=r"stage 0 \(cpu, layers 0-0\) failed: ZeroDivisionError"):
                answer(coordinator, prompt=PROMPT)
    assert set(threading.enumerate()) <= before


def test_a_prompt_reports_its_start_before_its_only_chunk_returns(moe, monkeypatch):
    events, may_go_on, steps = queue.SimpleQueue(), threading.Event(), CpuBackend.steps
    with start(moe, stages=1) as coordinator:
        monkeypatch.setattr(CpuBackend, "steps", lambda *given: may_go_on.wait(60) and steps(*given))
        coordinator.submit(Request(prompt=PROMPT, max_tokens=1), events.put, on_progress=events.put)
        assert events.get(timeout=30)[:3] == (len(PROMPT), 0, 0)
        may_go_on.set()
        assert events.get(timeout=30)[:3] == (len(PROMPT), 0, len(PROMPT))


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_the_prompt_is_rated_even_when_it_is_cached(moe, max_tokens):
    expected = log_softmax(Evaluator(load_model(moe), CpuBackend, 70).logits(PROMPT, 1))[:-1]
    prefills = []
    with start(moe, micro_batch=3, parallel=1) as coordinator:
        answer(coordinator, prompt=PROMPT, max_tokens=1)
        request = Request(prompt=PROMPT, max_tokens=max_tokens, prompt_logprobs=2)
        assert len(list(coordinator.generate(request, prefills.append))) == max_tokens
    ((cached_tokens, began, ended, rated),) = prefills
    assert cached_tokens == 0
    assert began < ended
    np.testing.assert_allclose([each.logprob for each in rated], expected[range(69), PROMPT[1:]], atol=1e-4)
    assert [each.top_logprobs[0][0] for each in rated] == expected.argmax(1).tolist()


def test_timings_and_stats_count_the_same_work(moe):
    timings = []
    with start(moe, micro_batch=32, speculation="off") as coordinator:
        stop_watching = coordinator.watch(timings.append)
        answer(coordinator, prompt=PROMPT, max_tokens=3)
        stats = coordinator.stats()
        stop_watching()
        answer(coordinator, prompt=PROMPT, max_tokens=1)
    assert [(timing.prompt_tokens, timing.decode_tokens) for timing in timings] == [
        (32, 0),
        (32, 0),
        (6, 0),
        (0, 1),
        (0, 1),
    ]
    assert all(
        timing.sent < timing.stages[0].started < timing.stages[1].ended < timing.returned
        for timing in timings
    )
    assert (stats.prompt_tokens, stats.generated_tokens, stats.micro_batches) == (70, 3, 5)
    assert (stats.running, stats.waiting, stats.outstanding, stats.held_blocks, stats.cached_blocks) == (
        0,
        0,
        0,
        0,
        3,
    )
    assert stats.busy_seconds[1] == pytest.approx(sum(timing.stages[1].busy for timing in timings))
