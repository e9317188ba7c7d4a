"""Requests of different scopes share no state. The stages are modelled."""

import pytest

from pipe.engine.speculation.draft_model import load_draft
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from tests.support.modelled_stages import KINDS, Client, ask, modelled, text


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_same_scope_finds_a_prefix(base, kind):
    pipeline = modelled(base, context=1024, **KINDS[kind])
    secret = text(0, 99)  # whole blocks, a part of one, and a snapshot

    def cached(scope):
        return ask(pipeline, secret, cache_scope=scope).prefills[0].cached_tokens

    hit = 91 if kind == "recurrent" else 98
    assert [cached(scope) for scope in ("a", "a", "b", "", "b")] == [0, hit, 0, 0, hit]


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_does_not_wait_for_the_same_prompt_of_another_scope(base, kind):
    pipeline = modelled(base, context=512, **KINDS[kind])
    clients = [Client(pipeline.dispatcher, text(0, 200), 5, cache_scope=scope) for scope in "ab"]
    sequences = [client.state.sequence for client in clients]
    pipeline.drain()
    assert [sequence.leaders_followed for sequence in sequences] == [0, 0]
    assert pipeline.dispatcher.stats().prompt_tokens == 400


def test_scopes_go_with_their_last_block(base):
    pipeline = modelled(base, context=128)
    for number in range(20):
        ask(pipeline, text(0, 40), cache_scope=str(number))
    assert ask(pipeline, text(0, 40), cache_scope="19").prefills[0].cached_tokens == 39
    assert len(pipeline.dispatcher._scheduler.tables._cache._roots) <= 4


def test_the_draft_model_reads_another_scopes_prompt_anew(moe):
    plan = make_plan(moe, Settings(draft=str(moe.path)))
    model, prompt = load_draft(plan), [1] * (plan.draft.capacity.micro_batch_tokens + 5)
    finished = [model.step(prompt, scope) is not None for scope in "aaab"]
    assert finished == [False, True, True, False]
