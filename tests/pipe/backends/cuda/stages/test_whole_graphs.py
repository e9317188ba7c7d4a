"""A short micro-batch is one graph, in which the GPU asks the pool by itself. The weights are random."""

import random
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from pipe.backends.backend import Storage, finish, forward
from pipe.backends.cuda.backend import CUT_GRAPHS
from pipe.backends.cuda.batch import share_state
from pipe.backends.registry import open_backend
from pipe.backends.torch.backend import TorchBackend
from pipe.experts.cache import CacheOwner
from pipe.experts.mailbox import LAYER, REPLIED, REQUESTED, ROWS, PoolGone
from pipe.experts.page_map import PageMap
from pipe.formats.io.direct import ReadPolicy
from pipe.program.batch import BLOCK_TOKENS, FULL, RECURRENT, Capacity, Chunk, StateCopy
from pipe.program.rewrites import moe_layers, with_pool
from pipe.protocol.sizes import size_mailboxes
from tests.support.emulator.driver import EmulatedDriver
from tests.support.emulator.machine import EmulatedGpu
from tests.support.gpu.stages import whole_program
from tests.support.pipelines import PROMPT
from tests.support.pools import reply_with_zeros, served_client, unserved_client

CAPACITY = Capacity(micro_batch_tokens=36, head_rows=4, kv_blocks=4, sequences=3, frames=3)
SOME = {0: (4, 1, 2), 1: ()}  # the GPU shares one layer, and leaves the other to the pool
TOLERANCE = 0.03


def chunk(first, last, block=0):
    return [Chunk(PROMPT[first:last], first, {FULL: [block, 3]})]


@pytest.fixture
def whole(models):
    return whole_program(models["granitemoe"])


@contextmanager
def stage(whole, gpu, resident=SOME, served=True):
    """Yields a back end, its pool client, and the pool's end of that if nobody serves it."""
    pages, layers = PageMap([whole], resident), moe_layers(whole, resident)
    with ExitStack() as open_:
        cache = open_.enter_context(closing(CacheOwner(pages, pages.inclusive_bytes, ReadPolicy()))).cache
        program, storage = with_pool(whole, resident), Storage(ReadPolicy(), cache)
        backend = open_backend("cuda", program, CAPACITY, "cuda:0", 1, lambda _: None, storage, gpu)
        open_.callback(backend.close)
        if served:
            client, end = open_.enter_context(served_client(layers, CAPACITY, cache)), None
        else:
            client, end = open_.enter_context(unserved_client(size_mailboxes(layers[0], CAPACITY)))
        backend.connect(client)
        yield backend, client, end


@contextmanager
def answering(mailboxes, answer):
    """Has a thread play the pool for these mailboxes."""

    def serve():
        while not done.wait(0.001):
            for mailbox in mailboxes:
                if mailbox.header[REQUESTED]:
                    answer(mailbox)

    done = threading.Event()
    (pool := threading.Thread(target=serve)).start()
    try:
        yield
    finally:
        done.set()
        pool.join()


@contextmanager
def slow_pool(whole, client):
    """Relays requests to a real pool, late. That would otherwise be quicker than the emulated kernels."""

    def relay(mailbox):
        (own, *_), rows = real.mailboxes, int(mailbox.header[ROWS])
        mailbox.header[REQUESTED], own.x[:rows], own.route[:rows] = 0, mailbox.x[:rows], mailbox.route[:rows]
        own.submit(int(mailbox.header[LAYER]), rows)
        own.await_reply()
        time.sleep(0.02)
        mailbox.out[:rows] = own.out[:rows]
        mailbox.header[REPLIED] = 1

    pages = PageMap([whole])
    with (
        closing(CacheOwner(pages, pages.whole_bytes, ReadPolicy())) as owner,
        served_client(moe_layers(whole, SOME), CAPACITY, owner.cache) as real,
        answering(client.mailboxes, relay),
    ):
        yield


def launched(backend, frame, chunks):
    """Returns a micro-batch's steps, of which all but the last have been taken."""
    steps = backend.steps(frame, chunks, [])
    _, last = next(steps), next(steps)
    assert last.need.wait
    return steps


def error(got, expected):
    """Goes by the median row, since rounding now and then tips a close choice of experts."""
    return np.median(np.abs(got - expected).max(1)) / np.abs(expected).max()


def worst_error(whole, backend):
    oracle, errors = TorchBackend(whole, CAPACITY), []
    for first, last in ((0, 3), (3, 4), (4, 8), (8, 9)):
        got, expected = (each.logits(forward(each, chunk(first, last), [])) for each in (backend, oracle))
        errors.append(error(got, expected))
    return np.max(errors)


@pytest.mark.every_seed
def test_logits_match_torch(whole, gpus):
    with stage(whole, gpus[0]) as (backend, _, _):
        assert worst_error(whole, backend) < TOLERANCE


def test_a_token_is_one_replay_with_its_head(whole, emulated, drivers):
    with stage(whole, emulated[0]) as (backend, _, _):
        for first, last, has_head in ((0, 1, True), (1, 4, True), (4, 9, False)):
            forward(backend, chunk(first, last), [])
            drivers[0].calls.clear()
            streams = forward(backend, chunk(first, last), [])
            assert (drivers[0].calls["replay"], drivers[0].calls["launch"]) == (1, 0)
            assert (backend.scored(0) is not None) == has_head
            if has_head:
                np.testing.assert_array_equal(backend.scored(0), backend.logits(streams))


def test_the_pool_gets_only_the_misses_and_never_hears_of_a_layer_without_one(whole, emulated):
    def note(mailbox):
        asked.append((mailbox.header[LAYER], mailbox.route[: mailbox.header[ROWS], :2].tolist()))
        reply_with_zeros(mailbox)

    asked, tokens = [], 12
    with (
        stage(whole, emulated[0], {0: (0, 1, 2, 3, 4)}, served=False) as (backend, client, _),
        answering(client.mailboxes, note),
    ):
        for first in range(tokens):
            forward(backend, chunk(first, first + 1), [])
    assert 0 < len(asked) < tokens
    assert all(layer == 0 and sorted(route) == [-1, 5] for layer, (route,) in asked)


def test_a_graph_that_waits_for_the_pool_holds_up_no_other(whole, gpus):
    with stage(whole, gpus[0], served=False) as (backend, client, _):
        held = launched(backend, 0, [Chunk([1], 0, {FULL: [0]})])
        with answering(client.mailboxes[1:], reply_with_zeros):
            (rows,) = finish(launched(backend, 1, [Chunk([2], 0, {FULL: [1]})]))
        assert np.isfinite(rows).all()
        client.close()
        with pytest.raises(PoolGone):
            finish(held)


def in_flight_together(whole, backend):
    """Returns how far one sequence's micro-batches stray from running one by one, if all begin at once."""
    spans = (0, 3), (3, 6), (6, 9)
    expected = [forward(backend, chunk(*span, block=2), [])[0].copy() for span in (*spans, (9, 12))]
    steps = [launched(backend, frame, chunk(*span)) for frame, span in enumerate(spans)]
    got = [finish(each)[0].copy() for each in steps[::-1]][::-1]
    backend.copy_state(StateCopy(FULL, 0, 1))
    got += forward(backend, chunk(9, 12, block=1), [])
    return np.max([error(*pair) for pair in zip(got, expected, strict=True)])


@pytest.mark.every_seed
def test_graphs_that_share_state_keep_their_order(whole, gpus):
    with stage(whole, gpus[0]) as (backend, _, _):
        assert in_flight_together(whole, backend) == 0


@pytest.mark.parametrize(
    ("method", "caller", "check"),
    [
        (None, None, worst_error),
        ("wait_for_flag", "enqueue_body", worst_error),
        ("wait", "_follow_earlier_work", in_flight_together),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_removed_wait_is_caught(whole, emulate, unchecked, monkeypatch, method, caller, check, seed):
    def without(driver, *arguments):
        if sys._getframe(2).f_code.co_name != caller:  # past the watchdog's wrapper
            original(driver, *arguments)

    if method:
        original = getattr(EmulatedDriver, method)
        monkeypatch.setattr(EmulatedDriver, method, without)
    with (
        stage(whole, emulate(EmulatedGpu(seed=seed))[0], served=False) as (backend, client, _),
        slow_pool(whole, client),
    ):
        assert (check(whole, backend) < TOLERANCE) == (method is None)


def test_a_dead_pool_releases_the_gpu(whole, gpus):
    with stage(whole, gpus[0], served=False) as (backend, _, end):
        steps = launched(backend, 0, chunk(0, 2))
        threading.Timer(0.05, end.close).start()
        with pytest.raises(PoolGone, match="died"):
            finish(steps)


def test_a_hung_pool_releases_the_gpu_and_takes_the_blame(whole, gpus, monkeypatch):
    monkeypatch.setenv("PIPE_GPU_TIMEOUT", "0.6")
    with stage(whole, gpus[0], served=False) as (backend, _, _), pytest.raises(PoolGone, match="hung"):
        forward(backend, chunk(0, 2), [])


@pytest.mark.parametrize(
    "gpu", [EmulatedGpu(has_flags=False), EmulatedGpu(pin_limit=8192), EmulatedGpu(pin_limit=0)]
)
def test_without_flags_the_graph_is_cut_and_the_stage_says_so(whole, emulate, unchecked, capsys, gpu):
    with stage(whole, emulate(gpu)[0]) as (backend, _, _):
        assert worst_error(whole, backend) < TOLERANCE
    assert capsys.readouterr().err.count(CUT_GRAPHS) == 1


def test_micro_batches_share_state_exactly_when_one_writes_what_the_other_touches():
    def some_chunk():
        start, count = rng.randrange(3 * BLOCK_TOKENS), rng.randint(1, 8)
        table = rng.sample(range(40), (start + count - 1) // BLOCK_TOKENS + 1)
        return Chunk([0] * count, start, {FULL: table, RECURRENT: [rng.randrange(40)]})

    def blocks(chunks, written):
        found = {(RECURRENT, each.tables[RECURRENT][0]) for each in chunks}
        for tokens, start, tables, *_ in chunks:
            positions = range(start if written else 0, start + len(tokens))
            found |= {(FULL, tables[FULL][position // BLOCK_TOKENS]) for position in positions}
        return found

    rng, verdicts = random.Random(0), set()
    for _ in range(300):
        some, others = ([some_chunk() for _ in range(rng.randint(1, 3))] for _ in range(2))
        clash = blocks(some, True) & blocks(others, False) | blocks(others, True) & blocks(some, False)
        assert share_state(some, others) == bool(clash)
        verdicts.add(bool(clash))
    assert verdicts == {False, True}
