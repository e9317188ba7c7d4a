"""A split changes nothing, and neither does the runtime."""

import pytest

from actors.pipeline import run_on_ray
from pipe.engine.local import run_locally
from pipe.engine.requests import Request, Sampling
from tests.support.random_weights import random_moe

TOP = 128


def answer(runtime, plan):
    assert {stage.backend for stage in plan.stages} == {"cpu"}
    prompt = [(37 * position + 11) % plan.vocab_size for position in range(3 * plan.capacity.tokens + 5)]
    request = Request(prompt=prompt, max_tokens=6, sampling=Sampling(temperature=0), logprobs=TOP)
    with runtime(plan) as coordinator:
        tokens = list(coordinator.generate(request))
    assert [len(token.top_logprobs) for token in tokens] == [TOP] * 6
    return [(token.id, [(best, logprob.hex()) for best, logprob in token.top_logprobs]) for token in tokens]


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_log_probabilities_are_bit_identical(stages, plan_for, tree):
    whole = answer(run_locally, plan_for(1))
    assert answer(run_locally, plan_for(stages)) == whole
    assert answer(run_on_ray, plan_for(stages)) == whole


def test_every_log_probability_of_a_random_moe_is_bit_identical(plan_for, tree, tmp_path):
    moe = random_moe(tmp_path / "moe.gguf", vocab=TOP)
    assert answer(run_on_ray, plan_for(3, moe)) == answer(run_locally, plan_for(1, moe))
