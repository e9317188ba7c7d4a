"""These tests run the dispatcher, the scheduler and the prefix cache together, against modelled stages."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from pipe.engine.dispatcher import Dispatcher
from pipe.engine.request_state import RequestState
from pipe.program.batch import Window
from pipe.protocol import sizes
from pipe.protocol.messages import BatchResult, Sample, StageTimes, encode
from pipe.protocol.request import Request
from pipe.scheduler import prefix_cache
from pipe.settings.sampling import SamplingParams
from tests.support.modelled_stages import (
    KINDS,
    VOCABULARY,
    Client,
    KnownDrafts,
    ModelledPipeline,
    ask,
    modelled,
    modelled_plan,
    shapes,
    text,
    true_text,
)


def random_plan(base, rng, kind):
    shape = {
        "stages": rng.randint(1, 4),
        "context": rng.choice([128, 160, 224]),
        "parallel": rng.randint(1, 6),
        "rows": rng.choice([0, 3, 3, 16]),
        "mtp": rng.random() < 0.4,
    }
    plan = modelled_plan(base, **shape, chunk=rng.choice([3, 16, 33, 70]), **kind)
    first, *others = plan.links
    spare = rng.choice([0, 0, sizes.room_for_sequences(first, plan.capacity) - 1200])  # leaves room for two
    return replace(plan, links=(replace(first, header_bytes=first.header_bytes - spare), *others))


def random_client(dispatcher, rng, earlier):
    """Returns a new client. Most go on from some point of an earlier conversation."""
    start = rng.choice(earlier).text if earlier and rng.random() < 0.8 else []
    start = start[: rng.choice([len(start), len(start), len(start) - 5, rng.randint(0, len(start))])]
    prompt = (start + text(rng.random(), rng.choice([0, 1, 9, 40, 70])))[:120] or [1]
    client = Client(
        dispatcher,
        prompt,
        rng.choice([0, 1, 5, 40, 90]),
        cache_prompt=rng.random() < 0.9,
        prompt_logprobs=0 if rng.random() < 0.15 else None,
        constraint=object() if rng.random() < 0.2 else None,
    )
    whole = true_text(dispatcher.plan, prompt, client.state.request.max_tokens)
    wrong = {position for position in range(len(whole)) if rng.random() < 0.2}
    client.state.ngram = KnownDrafts(whole, wrong, chance=rng.choice([0.4, 0.9]))
    return client


def live_a_random_life(base, seed, parks):
    rng = random.Random(seed)
    kind = {
        "window": rng.choice([None, None, Window(rng.choice([1, 20, 32, 40, 64]), rng.random() < 0.5)]),
        "snapshots": rng.choice([None, None, None, 0, 1, 4]),
    }
    if parks:
        kind |= {"parked": rng.choice([0, 3, 12, 100]), "disk": rng.random() < 0.6}
    clients, cancelled = [], set()
    dispatcher = Dispatcher(random_plan(base, rng, kind))
    constraining = dispatcher.masks_due
    disk = {"disk": {}, "rng": rng, "trouble": rng.choice([0, 0.3]) if parks else 0}
    pipeline, faults = ModelledPipeline(dispatcher, **disk), rng.choice([0, 0.005, 0.03])
    for _ in range(100_000):
        if len(clients) < 14 and (not dispatcher.states or rng.random() < 0.05):
            clients += [random_client(dispatcher, rng, clients) for _ in range(rng.choice([1, 1, 3]))]
        if dispatcher.states and rng.random() < faults:
            cancelled.add(state := rng.choice(list(dispatcher.states)))
            dispatcher.end(state)
        if constraining and (rng.random() < 0.3 or not pipeline.occupied):
            constraining.remove(work := constraining[rng.randrange(len(constraining))])
            dispatcher.resume(*work, b"\xff")
        if rng.random() < faults / 4:
            dispatcher.lose_state("a stage died")
            dispatcher.replay(random_plan(base, rng, kind))
            pipeline = ModelledPipeline(dispatcher, **disk)
        pipeline.feed()
        if pipeline.occupied:
            fault = rng.choice(["read", "nan"]) if rng.random() < faults / 2 else None
            pipeline.step(rng.choice(pipeline.occupied), fault)
        elif not constraining:
            assert not dispatcher.states, "deadlock"
            if len(clients) >= 14:
                break
    else:
        pytest.fail("livelock")

    for client in clients:
        client.check(dispatcher.plan)
        if client.state not in cancelled and not (faults and client.error):
            assert client.tokens[-1].finish if client.state.request.max_tokens else client.prefills
    stats = dispatcher.stats()
    assert (stats.held_blocks, stats.free_blocks + stats.cached_blocks) == (0, stats.kv_blocks)
    errors = sum(bool(client.error) for client in clients)
    return Counter(
        cached=stats.cached_tokens,
        restored=stats.restored_tokens,
        preempted=stats.preemptions,
        breaks=stats.breaks,
        errors=errors,
        accepted=stats.accepted_tokens,
        rejected=stats.drafted_tokens - stats.accepted_tokens,
        skipped=pipeline.skipped,
    )


@pytest.mark.parametrize("parks", [False, True])
def test_every_row_sees_its_own_tokens_and_nothing_leaks_or_hangs(base, parks, monkeypatch):
    monkeypatch.setattr(prefix_cache, "LEAST_FOR_A_TAIL", 64)
    totals = Counter()
    for seed in range(50):
        try:
            totals += live_a_random_life(base, seed, parks)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(totals[name] for name in ("cached", "preempted", "breaks", "errors")) > 25
    assert min(totals[name] for name in ("accepted", "rejected", "skipped")) > 100
    assert totals["restored"] > 1000 if parks else not totals["restored"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_short_request_waits_only_for_the_start_that_it_shares(base, kind, steps):
    pipeline = modelled(base, context=1024, stages=1, chunk=64, **KINDS[kind])
    long = Client(pipeline.dispatcher, text(0, 900), 1)
    pipeline.feed()
    for _ in range(steps):
        pipeline.step(0)
    short = Client(pipeline.dispatcher, long.prompt[:40] + text(1, 20), 1)
    while not short.tokens:
        pipeline.step(0)
    assert long.state.sequence.done <= (steps + 1) * 64


@pytest.mark.parametrize("kind", KINDS)
def test_a_next_turn_computes_only_what_is_new(base, kind):
    pipeline = modelled(base, context=512, parallel=1, **KINDS[kind])
    first = ask(pipeline, text(0, 201), 20)
    assert first.prefills[0].cached_tokens == 0
    assert ask(pipeline, first.text + text(1, 11)).prefills[0].cached_tokens == 220


@pytest.mark.parametrize("kind", KINDS)
def test_a_next_turn_may_render_the_end_of_the_last_prompt_otherwise(base, kind):
    pipeline = modelled(base, context=512, parallel=1, **KINDS[kind])
    first = ask(pipeline, text(0, 201), 20)
    second = ask(pipeline, [*first.prompt[:197], VOCABULARY, *text(1, 30)])
    assert second.prefills[0].cached_tokens == (193 if kind == "recurrent" else 197)


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeated_request_computes_only_the_end_of_its_prompt(base, kind):
    pipeline = modelled(base, **KINDS[kind])
    ask(pipeline, text(0, 100))
    pipeline.sent = []
    ask(pipeline, text(0, 100))
    assert shapes(pipeline.sent) == [[(92, 8) if kind == "recurrent" else (99, 1)], [(100, 1)], [(101, 1)]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_lone_prompt_is_cut_alike_for_any_stages_and_snapshots(base, kind):
    cuts = []
    for stages in (1, 2, 5):
        spare = {"snapshots": stages - 1} if kind == "recurrent" else {}
        pipeline = modelled(base, stages=stages, parallel=1, chunk=64, **KINDS[kind] | spare)
        ask(pipeline, text(0, 250))
        cuts.append(shapes(pipeline.sent))
    assert cuts[0] == cuts[1] == cuts[2]


@pytest.mark.parametrize("kind", KINDS)
def test_concurrent_requests_compute_their_prompt_once(base, kind):
    pipeline = modelled(base, context=512, **KINDS[kind])
    clients = [Client(pipeline.dispatcher, text(0, 200), 5) for _ in range(4)]
    pipeline.drain()
    for client in clients:
        client.check(pipeline.plan)
    assert pipeline.dispatcher.stats().prompt_tokens == 200 + 3 * (8 if kind == "recurrent" else 1)


def test_recurrent_state_is_kept_where_prompts_part(base):
    pipeline = modelled(base, context=1024, snapshots=4)
    clients = [ask(pipeline, [*text(0, 150), VOCABULARY + n, *text(n, 40)]) for n in range(3)]
    assert [client.prefills[0].cached_tokens for client in clients] == [0, 0, 150]


def test_reuse_can_be_refused_by_the_request_or_the_plan(base):
    pipeline = modelled(base)
    ask(pipeline, text(0, 100), cache_prompt=False)
    assert ask(pipeline, text(0, 100)).prefills[0].cached_tokens == 0
    assert ask(pipeline, text(0, 100), cache_prompt=False).prefills[0].cached_tokens == 0
    pipeline.dispatcher.replay(replace(pipeline.plan, cache_prompt=False))
    assert [ask(pipeline, text(0, 100)).prefills[0].cached_tokens for _ in range(2)] == [0, 0]


def test_the_least_recently_used_blocks_go_before_anyone_is_preempted(base):
    pipeline = modelled(base, context=256)
    for seed in (0, 1, 0):
        ask(pipeline, text(seed, 90))
    ask(pipeline, text(2, 90), 60)
    assert pipeline.dispatcher.stats().preemptions == 0
    assert [ask(pipeline, text(seed, 90)).prefills[0].cached_tokens for seed in (0, 1)] == [89, 0]


def test_a_windowed_sequence_holds_only_its_window(base):
    pipeline = modelled(base, context=1024, parallel=1, **KINDS["sliding"])
    assert pipeline.plan.capacity.window_blocks == 4
    assert len(ask(pipeline, text(0, 300), 100).tokens) == 100


def test_a_cancelled_prompt_stops_at_once_and_its_work_is_kept(base):
    pipeline = modelled(base)
    client = Client(pipeline.dispatcher, text(0, 200), 5)
    pipeline.feed()
    pipeline.dispatcher.end(client.state)
    pipeline.drain()
    assert (len(pipeline.sent), client.events, pipeline.dispatcher.stats().held_blocks) == (3, [], 0)
    assert ask(pipeline, text(0, 200)).prefills[0].cached_tokens == 48


def test_a_request_preempted_while_it_awaits_a_mask_is_not_sampled_twice(base):
    dispatcher = Dispatcher(modelled_plan(base, context=64))
    constraining = dispatcher.masks_due
    pipeline = ModelledPipeline(dispatcher)
    Client(dispatcher, text(0, 20), 30)
    slow = Client(dispatcher, text(1, 20), 2, constraint=object())
    for _ in range(3):
        (work,) = constraining
        constraining.clear()
        dispatcher.resume(*work, b"\xff")
        pipeline.drain()
    slow.check(pipeline.plan)
    assert (len(slow.tokens), dispatcher.stats().preemptions) == (2, 1)


def test_a_request_that_keeps_breaking_the_pipeline_fails_alone(base):
    pipeline, deadly = modelled(base, chunk=64), 99
    dispatcher = pipeline.dispatcher
    clients = [Client(dispatcher, prompt, 9) for prompt in (text(0, 9), [1, deadly], text(1, 9))]
    pipeline.feed()
    while pipeline.occupied:
        index = pipeline.occupied[-1]
        if any(deadly in chunk.tokens for chunk in pipeline.stages[index].queue[0].chunks):
            dispatcher.lose_state("stage 0 died")
            pipeline = ModelledPipeline(dispatcher)
            pipeline.feed()
        else:
            pipeline.step(index)
    assert clients[1].error == "this request broke the pipeline 3 times in a row: stage 0 died"
    assert dispatcher.stats().breaks == 3
    for innocent in clients[::2]:
        innocent.check(pipeline.plan)
        assert len(innocent.tokens) == 9


def test_a_request_whose_every_decode_breaks_the_pipeline_fails_though_each_replay_gives_it_a_token(base):
    pipeline = modelled(base, stages=1, context=512, chunk=256)
    dispatcher = pipeline.dispatcher
    innocent, deadly = (
        Client(dispatcher, text(0, 9), 20),
        Client(dispatcher, text(1, 100), 20, cache_prompt=False),
    )
    pipeline.feed()
    while pipeline.occupied:
        if any(chunk.start >= 100 for chunk in pipeline.stages[0].queue[0].chunks):
            dispatcher.lose_state("stage 0 died")
            pipeline = ModelledPipeline(dispatcher)
            pipeline.feed()
        else:
            pipeline.step(0)
    assert deadly.error == "this request broke the pipeline 3 times in a row: stage 0 died"
    innocent.check(pipeline.plan)
    assert (len(innocent.tokens), dispatcher.stats().breaks) == (20, 3)


def test_a_caller_may_go_on_using_its_prompt_list(base):
    pipeline, conversation = modelled(base), text(0, 9)
    request = Request(prompt=conversation, max_tokens=5)
    pipeline.dispatcher.add(RequestState(request, lambda token: conversation.append(token.id), None))
    pipeline.drain()
    assert len(conversation) == 14


def test_a_request_that_gets_further_between_breaks_survives_any_number(base):
    pipeline = modelled(base, stages=1)
    client = Client(pipeline.dispatcher, text(0, 200), 3)
    for chunks in range(8):
        pipeline.feed()
        for _ in range(chunks):
            pipeline.step(0)
        pipeline.dispatcher.lose_state("stage 0 died")
        pipeline = ModelledPipeline(pipeline.dispatcher)
    pipeline.drain()
    assert len(client.tokens) == 3


def test_a_smaller_context_ends_only_what_no_longer_fits(base):
    dispatcher = modelled(base).dispatcher
    short, long = Client(dispatcher, text(0, 50), None), Client(dispatcher, text(1, 100), None)
    dispatcher.replay(modelled_plan(base, context=64))
    ModelledPipeline(dispatcher).drain()
    assert (len(short.text), short.tokens[-1].finish) == (64, "length")
    assert "context of 64" in long.error


@pytest.mark.parametrize("parallel", [1, 64])
def test_the_largest_headers_fit_their_links(base, parallel):
    vocabulary, context = 250_000, 16384
    shape = {"context": context, "parallel": parallel, "chunk": 512, **KINDS["sliding"], **KINDS["recurrent"]}
    plan = modelled_plan(replace(base, vocab_size=vocabulary), **shape)
    dispatcher = Dispatcher(plan)
    last_ids = range(vocabulary - sizes.MAX_BIASES, vocabulary)
    for _ in range(min(parallel, 20)):
        Client(
            dispatcher,
            [vocabulary - 1] * 8300,
            1,
            sampling=SamplingParams(repeat_penalty=1.1, repeat_last_n=-1, seed=2**64 - 1, top_k=2**31 - 1),
            stop_tokens=frozenset(last_ids[: sizes.MAX_BANNED_TOKENS]),
            ignore_eos=True,
            logit_bias=dict.fromkeys(last_ids, 0.1),
            constraint=object(),
        )
        dispatcher.resume(*dispatcher.masks_due.pop(), bytes(sizes.mask_bytes(vocabulary)))
    largest, in_flight = 0, []
    while in_flight := in_flight + list(dispatcher.micro_batches()):
        batch = in_flight.pop(0)
        largest = max(largest, len(encode(batch)[0]))
        samples = [Sample(1, None, [])] * len(batch.sample_requests)
        dispatcher.absorb(BatchResult(samples, times=[StageTimes(0, 0, 1, 1, 0, 0)] * 2), ())
        while dispatcher.masks_due:
            dispatcher.resume(*dispatcher.masks_due.pop(), None)
    assert not dispatcher.states
    assert plan.links[0].header_bytes / 2 < largest <= plan.links[0].header_bytes
