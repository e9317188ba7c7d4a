"""These tests send drafts that are known to be right or wrong to modelled stages."""

import pytest

from pipe.engine.speculation.speculator import verify
from pipe.protocol.messages import Sample
from tests.support.modelled_stages import (
    KINDS,
    VOCABULARY,
    Client,
    KnownDrafts,
    ask,
    modelled,
    shapes,
    text,
    true_text,
)

PROMPT = text(0, 40)


@pytest.mark.parametrize(
    ("drafts", "sampled", "kept"),
    [
        ([1, 2], [1, 2, 3], [1, 2, 3]),
        ([1, 2], [1, 4, 3], [1, 4]),
        ([1, 2], [4, 2, 3], [4]),
        ([1, 2, 3, 4], [1, 2], [1, 2]),
        ([1, 2], [1, 2, None], []),
    ],
)
def test_samples_hold_up_to_the_first_that_differs_from_its_draft(drafts, sampled, kept):
    samples = [token and Sample(token, None, []) for token in sampled]
    assert [sample.token for sample in verify(drafts, samples)] == kept


def drafted(pipeline, new_tokens, wrong=(), **request):
    client = Client(pipeline.dispatcher, PROMPT, new_tokens, **request)
    client.state.ngram = KnownDrafts(true_text(pipeline.plan, PROMPT, 200), wrong, chance=0.99)
    return client


def until_drafts_are_sent(pipeline):
    pipeline.feed()
    while not pipeline.dispatcher.stats().drafted_tokens:
        pipeline.step(pipeline.occupied[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_all_stages_work_on_one_stream(base, kind):
    pipeline = modelled(base, stages=4, rows=3, **KINDS[kind])
    client = drafted(pipeline, 61)
    until_drafts_are_sent(pipeline)
    assert shapes(pipeline.stages[0].queue) == [[(start, 3)] for start in (40, 43, 46, 49)]
    pipeline.drain()
    client.check(pipeline.plan)
    assert (len(client.tokens), client.tokens[-1].drafted, client.tokens[-1].accepted) == (61, 59, 59)


@pytest.mark.parametrize("wrong", [42, 43], ids=["within a chunk", "between chunks"])
def test_the_last_stage_skips_what_follows_a_wrong_draft_before_it_is_told(base, wrong):
    pipeline = modelled(base, stages=2, rows=3)
    client = drafted(pipeline, 20, wrong={wrong})
    until_drafts_are_sent(pipeline)
    for stage in (0, 1, 0):
        pipeline.step(stage)
    assert [queued.mark.skipped for queued in pipeline.stages[1].queue] == [True]
    assert shapes(pipeline.stages[0].queue)[0] == [(wrong, 3)]
    pipeline.drain()
    client.check(pipeline.plan)


def test_the_right_token_does_not_queue_behind_rejected_work(base):
    pipeline = modelled(base, stages=3, rows=3)
    drafted(pipeline, 20, wrong={41})
    until_drafts_are_sent(pipeline)
    for stage in range(3):
        pipeline.step(stage)
    assert [queued.mark.skipped for queued in pipeline.stages[0].queue][:3] == [True, True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_a_next_turn_reuses_only_what_was_right(base, kind):
    pipeline = modelled(base, context=512, parallel=1, rows=3, **KINDS[kind])
    first = drafted(pipeline, 90, wrong=range(45, 200, 7))
    pipeline.drain()
    first.check(pipeline.plan)
    assert 127 <= ask(pipeline, first.text + text(1, 11)).prefills[0].cached_tokens <= 129


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_drafts_leave_the_snapshots_that_were_planned(base, stages):
    pipeline = modelled(base, stages=stages, parallel=1, rows=3, snapshots=1)
    drafted(pipeline, 90, wrong=range(45, 200, 7))
    pipeline.drain()
    assert ask(pipeline, PROMPT).prefills[0].cached_tokens == 32


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", range(VOCABULARY))
def test_an_answer_ends_at_its_stop_token(base, kind, stop):
    pipeline = modelled(base, rows=8, **KINDS[kind])
    client = drafted(pipeline, 100, stop_tokens=frozenset([stop]))
    pipeline.drain()
    whole = true_text(pipeline.plan, PROMPT, 100)
    assert (client.text, client.tokens[-1].finish) == (whole[: whole.index(stop, 40) + 1], "stop")
    assert pipeline.dispatcher.stats().held_blocks == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_that_gives_no_numbers_does_not_fail_its_request(base, kind):
    pipeline = modelled(base, rows=3, **KINDS[kind])
    client = drafted(pipeline, 20)
    until_drafts_are_sent(pipeline)
    pipeline.step(0, "nan")
    pipeline.drain()
    client.check(pipeline.plan)
    assert (len(client.tokens), client.tokens[-1].accepted) == (20, 0)


def test_a_request_can_refuse_drafts(base):
    pipeline = modelled(base, rows=3)
    drafted(pipeline, 20, speculate=False)
    pipeline.drain()
    assert pipeline.dispatcher.stats().drafted_tokens == 0


@pytest.mark.parametrize(("streams", "rows", "drafts"), [(4, 3, False), (4, 16, True)])
def test_streams_that_fill_the_rows_get_no_drafts(base, streams, rows, drafts):
    pipeline = modelled(base, stages=1, context=1024, chunk=256, rows=rows)
    clients = [drafted(pipeline, 20, cache_prompt=False) for _ in range(streams)]
    pipeline.drain()
    for client in clients:
        client.check(pipeline.plan)
        assert bool(client.tokens[-1].accepted) == drafts
