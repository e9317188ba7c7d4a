"""The mailboxes between a stage and its pool. Where a test writes a header, it stands in for a GPU."""

import itertools
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from pipe.backends import watchdog
from pipe.backends.backend import NeedsPool, Storage, forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.cpu.pooled import PooledExperts
from pipe.backends.pool_client import PoolClient
from pipe.errors import PipelineError
from pipe.experts.cache import CacheOwner
from pipe.experts.mailbox import LAYER, REPLIED, REQUESTED, ROWS, PoolGone
from pipe.experts.page_map import PageMap
from pipe.formats.io.direct import ReadPolicy
from pipe.formats.locate import open_model
from pipe.models.registry import load_model
from pipe.program.batch import FULL, Capacity, Chunk
from pipe.program.rewrites import moe_layers, pool_program, with_pool
from pipe.protocol.sizes import MailboxSize, size_mailboxes
from pipe.transport.ring import RingListener
from tests.support.models.random_weights import random_moe
from tests.support.pools import falls_asleep, served_client, unserved_client, until

CAPACITY = Capacity(4, head_rows=1, kv_blocks=1, frames=2)
SMALL = MailboxSize(frames=2, rows=4, width=8, route_width=4)
CHUNKS = [Chunk([1, 2, 3], 0, {FULL: [0]})]


@contextmanager
def three_layers(checkpoint, fill=True):
    """Yields their program, their `Experts` ops, and a cache of all their experts."""
    whole = load_model(checkpoint).record(range(3))
    pages = PageMap([whole], dict.fromkeys(range(3), ()))
    with closing(CacheOwner(pages, pages.whole_bytes, ReadPolicy())) as owner:
        if fill:
            owner.cache.fill()
        yield whole, moe_layers(whole, range(3)), owner.cache


@pytest.fixture
def client(moe):
    with three_layers(moe) as (_, layers, cache), served_client(layers, CAPACITY, cache) as client:
        yield client


def fill(mailbox, experts=(0, 1)):
    mailbox.x[...] = np.random.default_rng(0).standard_normal(mailbox.x.shape)
    mailbox.route[...] = [*experts, 0.5, 0.5]
    mailbox.out[...] = np.nan


def ask_as_a_gpu(mailbox, layer=0, rows=1):
    mailbox.header[[LAYER, ROWS, REPLIED]] = layer, rows, 0
    mailbox.header[REQUESTED] = 1


def wait_as_a_gpu(mailbox):
    until(lambda: mailbox.header[REPLIED])


def asked(mailbox, layer=0, rows=1):
    mailbox.submit(layer, rows)
    mailbox.await_reply()
    return mailbox.out[:rows].copy()


def test_matrices_are_aligned_and_do_not_overlap():
    with unserved_client(MailboxSize(frames=3, rows=5, width=33, route_width=6)) as (client, _):
        parts = [part for each in client.mailboxes for part in (each.header, each.x, each.route, each.out)]
        assert [part.ctypes.data % 256 for part in parts] == [0] * 12
        assert [part.ctypes.data % 4096 for part in parts[::4]] == [0] * 3
        assert not any(np.shares_memory(*pair) for pair in itertools.combinations(parts, 2))


def test_a_watched_mailbox_is_answered_without_a_ring_and_the_pool_sleeps_afterwards(client):
    mailbox = client.mailboxes[1]
    fill(mailbox)
    expected, pool = asked(mailbox, 1, 3), mailbox.native.pool_thread()
    assert expected.any() and falls_asleep([pool])
    mailbox.watch()
    for quiet in (0, 0.1):  # while it spins, and while it naps
        time.sleep(quiet)
        fill(mailbox)
        ask_as_a_gpu(mailbox, 1, 3)
        wait_as_a_gpu(mailbox)
        mailbox.check()
        np.testing.assert_array_equal(mailbox.out[:3], expected)
    mailbox.unwatch()
    assert falls_asleep([pool])
    assert mailbox.take_seconds()[0] > 0 and mailbox.take_seconds() == (0, 0)


@pytest.mark.parametrize(
    ("layer", "rows", "cause"),
    [
        (3, 1, "layer 3, which it does not hold"),
        (2**32 - 1, 1, "layer 4294967295"),
        (0, 0, "0 rows, and takes 1 to 4"),
        (0, 5, "5 rows"),
        (0, 2**32 - 1, "4294967295 rows"),
    ],
)
def test_a_bad_header_is_answered_with_zeros_and_its_cause(client, layer, rows, cause):
    mailbox = client.mailboxes[0]
    fill(mailbox)
    assert not asked(mailbox, layer, rows).any()
    with pytest.raises(PipelineError, match=f"the expert pool failed: it was asked for {cause}"):
        mailbox.check()
    assert asked(mailbox).any()


def test_a_failed_read_is_remembered_until_it_is_checked_and_only_in_its_mailbox(tmp_path):
    checkpoint = random_moe(tmp_path / "model.gguf")
    with (
        three_layers(checkpoint, fill=False) as (_, layers, cache),
        served_client(layers, CAPACITY, cache) as client,
    ):
        mailbox, other = client.mailboxes
        fill(mailbox), fill(other)
        expected = asked(mailbox)
        checkpoint.path.write_bytes(b"")
        assert not asked(mailbox, layer=1).any()
        np.testing.assert_array_equal(asked(other), expected)
        other.check()
        asked(mailbox)  # as a graph goes on to its next layer
        with pytest.raises(OSError, match=r"model\.gguf was changed"):
            mailbox.check()
        np.testing.assert_array_equal(asked(mailbox), expected)
        mailbox.check()


@contextmanager
def two_stages(checkpoint):
    """Yields their clients, the pool, and a function that starts it."""
    with three_layers(checkpoint) as (_, layers, cache), ExitStack() as stack:
        size = size_mailboxes(layers[0], CAPACITY)
        pool = PooledExperts(pool_program(layers), CAPACITY, 1, Storage(ReadPolicy(), cache))
        clients, ends = zip(*(stack.enter_context(unserved_client(size)) for _ in range(2)), strict=True)
        thread = threading.Thread(target=pool.serve, args=(ends, size), daemon=True)
        yield clients, pool, thread.start
        for each in clients:
            each.close()
        thread.join()


def test_the_pool_takes_the_stages_in_turn_and_the_oldest_request_of_each_first(moe):
    with two_stages(moe) as ((first, second), pool, start):
        order = [first.mailboxes[1], second.mailboxes[0], first.mailboxes[0], second.mailboxes[1]]
        for mailbox in (order[0], order[2], order[1], order[3]):
            mailbox.submit(0, 1)
        start()
        for mailbox in order:
            mailbox.await_reply()
        assert [mailbox.native.pool_turn() for mailbox in order] == [1, 2, 3, 4]
        assert pool.turns == 4 and not pool.computing


def test_a_stage_that_dies_with_a_request_open_does_not_harm_the_other(moe):
    with two_stages(moe) as ((dying, living), _, start):
        dying.mailboxes[0].watch()
        ask_as_a_gpu(dying.mailboxes[0])
        dying.close()
        start()
        fill(mailbox := living.mailboxes[0])
        assert asked(mailbox).any() and falls_asleep([mailbox.native.pool_thread()])
        assert asked(mailbox).any()
        mailbox.check()


def serve_two_stages(path):
    """Runs in a process of its own."""
    with three_layers(open_model(path)) as (_, layers, cache):
        listeners = RingListener(), RingListener()
        print(*(listener.address for listener in listeners), flush=True)
        pool = PooledExperts(pool_program(layers), CAPACITY, 1, Storage(ReadPolicy(), cache))
        pool.serve([listener.accept() for listener in listeners], size_mailboxes(layers[0], CAPACITY))


def assert_released(mailbox, cause):
    for _ in range(3):  # a graph asks for each of its layers
        ask_as_a_gpu(mailbox)
        wait_as_a_gpu(mailbox)
    with pytest.raises(PoolGone, match=cause):
        mailbox.check()
    mailbox.unwatch()


def test_a_pool_whose_process_is_stopped_or_killed_releases_the_gpu(moe, monkeypatch):
    size = size_mailboxes(moe_layers(load_model(moe).record(range(1)), [0])[0], CAPACITY)
    code = f"import runpy; runpy.run_path({__file__!r})['serve_two_stages']({str(moe.path)!r})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        try:
            hasty, patient = (PoolClient(address, size) for address in child.stdout.readline().split())
            with closing(hasty), closing(patient):
                for each in (hasty, patient):
                    asked(each.mailboxes[0])
                    each.mailboxes[0].watch()
                (process := psutil.Process(child.pid)).suspend()
                until(lambda: process.status() == psutil.STATUS_STOPPED)
                patient.guard()
                monkeypatch.setenv(watchdog.TIMEOUT_VARIABLE, "0.2")
                hasty.guard()
                assert_released(hasty.mailboxes[0], "the expert pool hung: it has made no progress for 0.1 s")
                child.kill()
                assert_released(patient.mailboxes[0], "the expert pool died")
        finally:
            child.kill()


def test_a_dead_pool_releases_a_stage_that_sleeps_for_its_reply():
    with unserved_client(SMALL) as (client, end):
        (mailbox := client.mailboxes[0]).submit(0, 1)
        assert not mailbox.has_reply()
        threading.Timer(0.05, end.close).start()
        mailbox.await_reply()
        assert client.mailboxes[1].has_reply()
        with pytest.raises(PoolGone, match="the expert pool died"):
            mailbox.check()


def guards():
    return {thread for thread in threading.enumerate() if thread.name == "pipe-pool-guard"}


def test_the_guard_sleeps_while_idle_and_outlasts_the_client_while_a_gpu_may_wait():
    with unserved_client(SMALL) as (client, _):
        others = guards()
        client.guard()
        (guard,) = guards() - others
        assert falls_asleep([guard.native_id], seconds=0.3)
        client.mailboxes[0].watch()
    assert_released(client.mailboxes[0], "the expert pool died")
    until(lambda: not guard.is_alive())


def test_a_pool_that_waits_for_a_slow_disk_is_not_hung_and_nor_is_the_gpu_that_waits_for_it(monkeypatch):
    monkeypatch.setenv(watchdog.TIMEOUT_VARIABLE, "0.08")
    reads, dog = [], watchdog.Watchdog(threading.get_ident())

    def bytes_read():
        reads.append(dog.trouble())
        return min(len(reads), 20)

    with unserved_client(SMALL, bytes_read=bytes_read) as (client, _):
        client.guard()
        client.mailboxes[0].watch()
        watchdog.watched(assert_released)(client.mailboxes[0], "the expert pool hung")
    assert len(reads) > 20 and not any(reads)


def test_a_lone_micro_batch_takes_one_step_through_all_pooled_layers_unless_it_is_interrupted(moe):
    with three_layers(moe) as (whole, layers, cache), served_client(layers, CAPACITY, cache) as client:
        (expected,) = forward(CpuBackend(whole, CAPACITY), CHUNKS, [])
        backend = CpuBackend(with_pool(whole, dict.fromkeys(range(3), ())), CAPACITY)
        backend.connect(client)
        for client.interruptions, waits in (([], 0), (None, 3)):
            steps, needs = backend.steps(1, CHUNKS, []), []
            with pytest.raises(StopIteration) as end:
                while True:
                    if isinstance(need := next(steps).need, NeedsPool):
                        needs.append(need.mailbox.await_reply())
            assert len(needs) == waits
            np.testing.assert_array_equal(end.value.value[0], expected)

    with (
        unserved_client(size_mailboxes(layers[0], CAPACITY)) as (client, _),
        Path(os.devnull).open() as readable,
    ):
        backend.connect(client)
        client.interruptions = [readable.fileno()]
        pauses = list(itertools.islice(backend.steps(0, CHUNKS, []), 3))
        assert pauses == [(1, None), (1, None), (2, NeedsPool(client.mailboxes[0]))]
