"""MTP heads give transformers' logits and change no bit of an answer, on small random models."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from pipe.engine.speculation import speculator
from pipe.engine.speculation.mtp import MtpProposer
from pipe.settings.sampling import SamplingParams
from tests.support.constraints import Fickle
from tests.support.models.mtp import MTP_CASES, model_and_head
from tests.support.mtp import SAMPLED, SteeredHead
from tests.support.pipelines import PROMPT, answer, answer_all, start

KINDS = ("qwen35moe", "glm4moe", "deepseek4")  # recurrent state, none, and a window


def started(case, stages=1, **settings):
    model, head = model_and_head(case)
    usual = {"context": 256, "parallel": 1, "micro_batch": 24, "threads": 1, "mtp": "on", "draft": head}
    return start(model, stages, **usual | settings)


@pytest.mark.parametrize("case", MTP_CASES)
@pytest.mark.parametrize(("stages", "backend"), [(1, "auto"), (3, "auto"), (2, "torch")])
def test_chained_logits_match_transformers_after_rollbacks_and_prefix_reuse(
    monkeypatch, case, stages, backend
):
    head = SteeredHead(monkeypatch)
    with started(case, stages, backend=backend) as coordinator:
        for prompt in (lambda: PROMPT[:45], lambda: head.text + PROMPT[50:53]):
            plain, drafted = head.ask(coordinator, prompt(), 22)
            assert (
                drafted == plain
                if backend == "auto"
                else [each[0] for each in drafted] == [each[0] for each in plain]
            )
            head.check(case)
        stats = coordinator.stats()
    assert 20 < stats.accepted_tokens < stats.drafted_tokens - 5
    assert stats.cached_tokens >= 64


@pytest.mark.parametrize("shared", [32, 33, 50, 64])
def test_a_prompt_may_part_from_a_cached_one_at_any_token(monkeypatch, shared):
    head = SteeredHead(monkeypatch)
    with started("glm4moe") as coordinator:
        head.ask(coordinator, PROMPT, 4)
        head.ask(coordinator, [*PROMPT[:shared], 95, 96], 4)
        head.check("glm4moe")
        assert coordinator.stats().cached_tokens == shared - bool(shared % 32)


@pytest.mark.parametrize("case", KINDS)
def test_the_head_s_state_is_parked_with_the_model_s(monkeypatch, tmp_path, case):
    head = SteeredHead(monkeypatch)
    with started(case, 2, cache_dir=tmp_path) as coordinator:
        head.ask(coordinator, PROMPT[:50], 20)
    with started(case, 2, cache_dir=tmp_path) as coordinator:
        plain, drafted = head.ask(coordinator, [*head.text, 7, 8], 6)
        assert drafted == plain and coordinator.stats().restored_tokens >= 64
    head.check(case)


@pytest.mark.parametrize("case", KINDS)
def test_no_right_row_is_computed_twice(monkeypatch, case):
    head, rows = SteeredHead(monkeypatch), []
    with started(case) as coordinator:
        monkeypatch.setattr(
            speculator.Speculator, "observe", lambda _, timing, *rest: rows.append(timing.decode_tokens)
        )
        head.ask(coordinator, PROMPT[:9], 60, wrong=range(0, 99, 2))
        stats = coordinator.stats()
    assert stats.drafted_tokens - stats.accepted_tokens > 25
    assert sum(rows) == 2 * 59 + stats.drafted_tokens - stats.accepted_tokens


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize(("stages", "experts"), [(1, "stage"), (2, "pool"), (2, "ssd")])
def test_streams_that_share_too_few_blocks_keep_their_bits(monkeypatch, case, stages, experts):
    monkeypatch.setattr(
        speculator, "best_stride", lambda chance, costs, room: speculator.PLAIN._replace(rows=3)
    )
    # Few tokens are in the running, so that the head's own drafts are often right and often wrong.
    few = {"logit_bias": dict.fromkeys((3, 4), 30.0), "max_tokens": 50, "logprobs": 2}
    scored = {"prompt": PROMPT[:30], "prompt_logprobs": 1, "max_tokens": 1, "sampling": SAMPLED}
    requests = [
        few | {"prompt": PROMPT[:length], "sampling": sampling}
        for length, sampling in (
            (20, SAMPLED),
            (41, SamplingParams(temperature=0)),
            (1, SamplingParams(seed=1)),
        )
    ]
    with started(case, stages, experts=experts, context=128, parallel=3) as coordinator:
        plain = [answer(coordinator, **each, speculate=False, cache_prompt=False) for each in requests]
        assert answer_all(coordinator, [*requests, scored])[:-1] == plain
        constrained = requests[0] | {"cache_prompt": False}
        assert answer(coordinator, **constrained, constraint=Fickle(40)) == answer(
            coordinator, **constrained, constraint=Fickle(40), speculate=False
        )
        stats = coordinator.stats()
    assert 10 < stats.accepted_tokens < stats.drafted_tokens - 10


def test_drafts_may_score_only_the_first_tokens(monkeypatch):
    head = SteeredHead(monkeypatch)
    with started("qwen35", draft_vocab=40) as coordinator:
        plain, drafted = head.ask(
            coordinator, PROMPT[:9], 9, logit_bias={90: 1.0}, ignore_eos=True, stop_tokens=frozenset([91])
        )
    assert drafted == plain and len(head.chains[0][2][0]) == 40
    head.check("qwen35")


def test_a_chain_ends_with_a_draft_that_the_head_is_unsure_of(monkeypatch):
    head = SteeredHead(monkeypatch, rows=6)
    head.confidence = lambda position: 0.1 if position % 4 == 0 else 0.9
    with started("qwen35") as coordinator:
        head.ask(coordinator, PROMPT[:9], 20, wrong=())
    assert {position + len(tokens) for position, tokens, _ in head.chains} == {12, 16, 20, 24, 28, 32}


@pytest.mark.parametrize("case", KINDS)
def test_a_head_that_was_idle_has_missed_nothing(monkeypatch, case):
    head, passes = SteeredHead(monkeypatch), itertools.count()
    monkeypatch.setattr(MtpProposer, "order", lambda *_: 2 * (next(passes) % 21 == 20))
    with started(case, 2) as coordinator:
        head.ask(coordinator, PROMPT[:9], 62)
        head.check(case)
        passes = itertools.repeat(20)
        head.ask(coordinator, [*head.text, 5], 4)
        head.check(case)
        assert coordinator.stats().cached_tokens >= 69


def test_the_next_guess_keeps_the_earlier_stage_busy(monkeypatch):
    head, timings = SteeredHead(monkeypatch), []
    with started("qwen35", 2) as coordinator:
        monkeypatch.setattr(speculator.Speculator, "observe", lambda _, timing, *rest: timings.append(timing))
        head.ask(coordinator, PROMPT[:5], 25, wrong=())
    drafted = [each for each in timings if each.decode_tokens > 1]
    assert len(drafted) == 8 and all(later.sent < one.returned for one, later in itertools.pairwise(drafted))


def test_a_rejected_chunk_that_has_already_begun_leaves_the_head_alone(monkeypatch):
    head = SteeredHead(monkeypatch)
    with started("glm4moe", experts="pool") as coordinator:
        coordinator.fix_micro_batches(2)
        head.ask(coordinator, PROMPT[:9], 40, wrong=range(0, 99, 3))
    head.check("glm4moe")


def test_touching_a_head_s_own_file_harms_nothing(monkeypatch, tmp_path):
    head, path = SteeredHead(monkeypatch), Path(shutil.copy(model_and_head("glm4moe")[1], tmp_path))
    with started("glm4moe", draft=str(path)) as coordinator:
        os.utime(path, (1, 1))
        plain, drafted = head.ask(coordinator, PROMPT[:9], 9)
    assert drafted == plain and head.chains


def test_a_replay_fills_the_head_again(monkeypatch):
    head = SteeredHead(monkeypatch)
    with started("qwen35", context=96, parallel=2) as coordinator:
        plain, _ = head.ask(coordinator, PROMPT[:20], 70, cache_prompt=False)
        request = {
            "prompt": PROMPT[:20],
            "max_tokens": 70,
            "logprobs": 2,
            "sampling": SAMPLED,
            "cache_prompt": False,
        }
        assert answer_all(coordinator, [request | {"speculate": False}, request]) == [plain] * 2
        assert coordinator.stats().preemptions
    head.check("qwen35")
