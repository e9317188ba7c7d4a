import threading
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from pipe.backends.backend import NeedsExpertReply, NeedsPool, Pause
from pipe.engine.local import run_locally
from pipe.errors import PipelineError
from pipe.planning.planner import make_plan
from pipe.program.batch import StateCopy
from pipe.program.program import ALL_LAYERS
from pipe.protocol.messages import BatchFailed, ExpertReply, MicroBatch, PoolHello, encode, receive, send
from pipe.settings import Settings
from pipe.settings.sampling import SamplingParams
from pipe.transport.link import LinkClosed, LinkSize, MalformedMessage
from pipe.transport.ring import RingListener, RingSender
from pipe.worker.expert_pool import RingExpertClient
from pipe.worker.interleaver import Interleaver
from tests.support.pipelines import PROMPT, answer, answer_all, start

LAYERS = 3  # of the work on a Bench
GREEDY = {"sampling": SamplingParams(temperature=0), "max_tokens": 6, "logprobs": 5}


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("cache", [None, 300 << 10])
def test_the_pool_changes_no_bit(moe, stages, cache):
    with start(moe, 1, micro_batch=8) as alone:
        expected = answer(alone, prompt=PROMPT, **GREEDY)
    with start(moe, stages, micro_batch=8, experts="pool", expert_cache=cache) as pooled:
        assert answer(pooled, prompt=PROMPT, **GREEDY) == expected
        assert bool(pooled.experts.stats().misses) == bool(cache)


def test_sequences_that_overlap_in_the_stages_keep_their_answers(moe):
    requests = [{"prompt": PROMPT[first:], **GREEDY} for first in range(0, 60, 10)]
    with start(moe, 2, micro_batch=8, backend="torch") as plain:
        expected = [answer(plain, **request) for request in requests]
    with start(moe, 2, micro_batch=8, backend="torch", experts="pool") as pooled:
        got = answer_all(pooled, requests)
    np.testing.assert_allclose(*([tokens[0][1] for tokens in each] for each in (got, expected)), atol=0.1)


def test_a_stage_and_the_pool_can_share_a_layer(moe):
    plan = make_plan(moe, Settings(devices="cpu", experts="pool", runtime="local", backend="torch"))
    with run_locally(plan) as whole:
        expected = answer(whole, prompt=PROMPT, **GREEDY)
    (stage,) = plan.stages
    shared = replace(stage, offloaded=(replace(stage.offloaded[1], resident=(3, 1)), *stage.offloaded[2:]))
    with run_locally(replace(plan, stages=(shared,))) as mixed:
        got = answer(mixed, prompt=PROMPT, **GREEDY)
        assert [bool(uses) for uses in mixed.experts.uses()[1][:4]] == [True, False, True, False]
    assert got[0][0] == expected[0][0]
    assert got[0][1] == pytest.approx(expected[0][1], abs=0.05)


def test_a_read_that_fails_in_the_pool_fails_only_its_request(moe, monkeypatch):
    from pipe.backends.cpu.pooled import PooledExperts

    with start(moe, 2, micro_batch=8, experts="pool") as pooled:
        expected = answer(pooled, prompt=PROMPT, **GREEDY)
        with monkeypatch.context() as patch:
            patch.setattr(PooledExperts, "compute", lambda *_: (_ for _ in ()).throw(OSError("bad sector")))
            with pytest.raises(PipelineError, match="bad sector"):
                answer(pooled, prompt=PROMPT[1:], **GREEDY)
        assert [token[0] for token in answer(pooled, prompt=PROMPT, **GREEDY)] == [t[0] for t in expected]


@pytest.mark.parametrize(
    ("header", "cause"),
    [(b"\xc1", "it is of no known kind"), (encode(PoolHello("a"))[0], "this link carries no PoolHello")],
)
def test_a_malformed_request_fails_the_pipeline_with_its_cause(moe, monkeypatch, header, cause):
    with start(moe, 1, micro_batch=8, experts="pool") as pooled:
        monkeypatch.setattr(RingExpertClient, "submit", lambda client, *_: client.requests.send(header))
        with pytest.raises(PipelineError, match=f"the expert pool got a malformed message: {cause}"):
            answer(pooled, prompt=PROMPT, **GREEDY)


def test_a_malformed_reply_is_not_taken_for_the_pools_end():
    (requests, _), (replies, received) = link(), link()
    replies.send(b"\xc1")
    with pytest.raises(MalformedMessage):
        RingExpertClient(requests, received).collect()


def link():
    listener = RingListener()
    return RingSender(listener.address, LinkSize(8, 4096, 4096)), listener.accept()


class Bench:
    """An interleaver whose work only notes its steps, with this test as the pool."""

    def __init__(self):
        self.log = []
        (requests, self.submitted), (self.replies, replies) = link(), link()
        (downstream, self.results), (self.wake, self.upstream) = link(), link()
        self.interleaver = Interleaver(3, downstream, RingExpertClient(requests, replies), lambda: 0.0)

    def add(self, name, sends=range(LAYERS), copies=()):
        self.interleaver.add(MicroBatch([], copies), lambda frame: self.work(name, sends))

    def work(self, name, sends):
        rows, need = np.zeros((1, 2), np.float32), None
        for layer in range(LAYERS):
            yield Pause(layer + 1, need)
            self.log.append(f"{name}{layer}")
            need = None
            if layer in sends:
                yield Pause(layer + 1, NeedsPool(layer, rows, rows))
                need = NeedsExpertReply()
        yield Pause(ALL_LAYERS, need)
        return BatchFailed(name)  # the one result that carries text

    def run(self, count):
        thread = threading.Thread(
            target=self.interleaver.work_until_readable, args=(self.upstream,), daemon=True
        )
        thread.start()
        pool = threading.Thread(target=self.be_the_pool, daemon=True)
        pool.start()
        names = [receive(self.results).cause for _ in range(count)]
        self.wake.send(b"")
        thread.join()
        self.submitted.close()
        pool.join()
        return names

    def be_the_pool(self):
        with suppress(LinkClosed):
            while True:
                request = receive(self.submitted)
                time.sleep(0.02)
                send(self.replies, ExpertReply(0.0, request.x))


@pytest.mark.parametrize("sends", [(0, 1, 2), (), (0,), (1,), (0, 2)])
def test_a_micro_batch_that_skips_exchanges_works_meanwhile_and_keeps_its_place(sends):
    bench = Bench()
    bench.add("a")
    bench.add("b", sends)
    bench.add("c")
    assert bench.run(3) == ["a", "b", "c"]
    assert bench.log == [f"{name}{layer}" for layer in range(LAYERS) for name in "abc"]


def test_a_step_through_all_layers_waits_until_the_one_ahead_has_reached_them():
    def all_at_once(frame):
        yield Pause(ALL_LAYERS)
        bench.log.append("b")
        return BatchFailed("b")

    bench = Bench()
    bench.add("a")
    bench.interleaver.add(MicroBatch([]), all_at_once)
    bench.add("c")
    assert bench.run(3) == ["a", "b", "c"]
    assert bench.log == ["a0", "a1", "a2", "b", "c0", "c1", "c2"]


def test_a_read_that_fails_while_a_request_is_open_stops_the_stage_rather_than_hang_it():
    def work(frame):
        yield Pause(1, NeedsPool(0, *np.zeros((2, 1, 2), np.float32)))
        raise OSError("bad sector")

    bench = Bench()
    bench.interleaver.add(MicroBatch([]), work)
    threading.Thread(target=lambda: bench.wake.send(bench.results.receive()[0]), daemon=True).start()
    with pytest.raises(OSError, match="bad sector"):
        bench.interleaver.work_until_readable(bench.upstream)


def test_a_copy_of_state_waits_for_all_earlier_micro_batches():
    bench = Bench()
    bench.add("a")
    bench.add("b", copies=[StateCopy("recurrent", 0, 1)])
    assert bench.run(2) == ["a", "b"]
    assert bench.log == ["a0", "a1", "a2", "b0", "b1", "b2"]
