"""Prefix reuse on small models with random weights: full, windowed and recurrent state."""

import numpy as np
import pytest

from pipe.settings.sampling import SamplingParams
from tests.support.models.bailing import bailing_logits
from tests.support.models.tiny_flash import FLASH_KINDS
from tests.support.pipelines import PROMPT, answer, answer_all, start

SETTINGS = {"sampling": SamplingParams(seed=1), "logprobs": 3, "max_tokens": 12}


@pytest.fixture(params=["full", "windowed", "recurrent", *FLASH_KINDS])
def model(request, models):
    return models[request.param]


def ids(tokens):
    return [token[0] for token in tokens]


def test_turns_and_branches_get_the_bits_of_a_fresh_start(model):
    with start(model, context=256, parallel=2) as coordinator:
        first = PROMPT + ids(answer(coordinator, prompt=PROMPT, **SETTINGS))
        prompts = [first + PROMPT[:50], first[:66] + PROMPT[:9], PROMPT]
        reused = [answer(coordinator, prompt=prompt, **SETTINGS) for prompt in prompts]
        assert coordinator.stats().cached_tokens >= 81 + 62 + 62
        assert reused == [
            answer(coordinator, prompt=prompt, cache_prompt=False, **SETTINGS) for prompt in prompts
        ]


@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 1},
        {"stages": 3, "micro_batch": 7},
        {"stages": 2, "micro_batch": 33, "experts": "pool"},
        {"stages": 1, "micro_batch": 64, "experts": "ssd"},
    ],
    ids=str,
)
def test_a_request_has_one_answer_whatever_the_load(model, settings):
    """The longest prompts attend in splits when they run alone."""
    text = PROMPT * 5
    requests = [{"prompt": text[n % 3 :][: 40 * n + 5], **SETTINGS, "logprobs": 20} for n in range(9)] * 2
    with start(model, 1, context=512, speculation="off", cache_prompt=False) as coordinator:
        alone = [answer(coordinator, **request) for request in requests[:9]]
    with start(model, context=2048, parallel=16, **settings) as coordinator:
        assert answer_all(coordinator, requests) == alone * 2
        assert coordinator.stats().cached_tokens


def test_a_repeat_and_another_split_get_the_same_bits(model):
    answers = []
    for stages, micro_batch in ((1, 48), (3, 5)):
        with start(model, stages, context=256, micro_batch=micro_batch) as coordinator:
            answers += [answer(coordinator, prompt=PROMPT, **SETTINGS) for _ in range(2)]
            assert coordinator.stats().cached_tokens >= 62
    assert answers[1:] == answers[:-1]


@pytest.mark.parametrize("experts", ["stage", "pool"])  # with a pool, micro-batches overlap within a stage
def test_preempted_sequences_that_share_a_prompt_get_their_own_answers(model, experts):
    requests = [
        {"prompt": PROMPT[: 40 + n], "sampling": SamplingParams(seed=n), "max_tokens": 100} for n in range(4)
    ]
    with start(model, context=160, parallel=4, experts=experts) as coordinator:
        together = answer_all(coordinator, requests)
        assert coordinator.stats().preemptions
        assert together == [answer(coordinator, cache_prompt=False, **request) for request in requests]
        assert coordinator.stats().held_blocks == 0


def test_a_restored_snapshot_agrees_with_transformers(models, hybrid):
    with start(models["recurrent"], context=256) as coordinator:
        prompt = PROMPT + ids(answer(coordinator, prompt=PROMPT, **SETTINGS)) + PROMPT[:5]
        ((_, _, top, _),) = answer(coordinator, prompt=prompt, max_tokens=1, logprobs=10)
        assert coordinator.stats().cached_tokens == 81
    logits = bailing_logits(hybrid, prompt)[-1]
    tokens, logprobs = zip(*top, strict=True)
    np.testing.assert_allclose(logprobs, logits[list(tokens)] - np.logaddexp.reduce(logits), atol=0.01)
