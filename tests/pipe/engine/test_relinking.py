"""These tests take the coordinator through breaks, with stages as threads and random weights."""

import queue
import threading
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from pipe.engine import local
from pipe.engine.coordinator import Coordinator
from pipe.errors import PipelineError
from pipe.protocol.messages import BatchSkipped, encode
from pipe.protocol.request import Request
from pipe.settings.sampling import SamplingParams
from tests.support.constraints import Spelling
from tests.support.models.tiny_flash import FLASH_KINDS
from tests.support.pipelines import PROMPT, answer, start

REQUEST = {
    "prompt": PROMPT,
    "max_tokens": 30,
    "sampling": SamplingParams(seed=3, repeat_penalty=1.2),
    "logprobs": 0,
}


class Links:
    """This takes the coordinator's place in the local runtime."""

    def __init__(self, *arguments, draft):
        self.arguments = arguments

    def close(self):
        for end in self.arguments[1:3]:
            end.close()


@pytest.fixture
def kind():
    return "full"


@pytest.fixture
def new_links(models, kind):
    with ExitStack() as running:

        def make(stages):
            with mock.patch.object(local, "Coordinator", Links):
                return running.enter_context(
                    start(models[kind], stages, micro_batch=16, context=256)
                ).arguments

        yield make


@pytest.fixture
def breaks():
    return queue.SimpleQueue()


@pytest.fixture
def coordinator(new_links, breaks):
    with closing(Coordinator(*new_links(2), on_break=breaks.put)) as running:
        yield running


@pytest.mark.parametrize("kind", ["full", *FLASH_KINDS])
def test_streams_carry_on_with_no_token_lost_or_repeated(coordinator, new_links, breaks):
    expected, events, seen = answer(coordinator, **REQUEST), queue.SimpleQueue(), []

    def listen(token):
        seen.append(token)
        events.put(token)
        if len(seen) in (5, 6, 17):
            coordinator.interrupt("stage 1 hangs")

    coordinator.submit(Request(**REQUEST), listen)
    for epoch, stages in enumerate((1, 3, 2), 1):
        assert breaks.get(timeout=120) == coordinator.outage == "stage 1 hangs"
        coordinator.interrupt("a second cause")
        coordinator.relink(*new_links(stages))
        assert coordinator.epoch == epoch
    assert [events.get(timeout=120)[:4] for _ in expected] == expected
    assert (coordinator.outage, coordinator.stats().breaks, breaks.empty(), events.empty()) == (
        None,
        3,
        True,
        True,
    )


def test_requests_queue_during_an_outage_until_it_is_given_up(new_links, breaks):
    links, events = new_links(2), queue.SimpleQueue()
    with closing(Coordinator(*links, on_break=breaks.put)) as coordinator:
        links[1].close()
        assert breaks.get(timeout=120)
        coordinator.submit(Request(**REQUEST), events.put)
        assert (coordinator.stats().waiting, coordinator.failure) == (1, None)
        coordinator.fail("no host is left")
        assert str(events.get(timeout=120)) == "no host is left"
        coordinator.relink(*new_links(1))
        with pytest.raises(PipelineError, match="no host is left"):
            answer(coordinator, **REQUEST)


def test_a_constraint_that_is_at_work_during_a_break_advances_once(coordinator, new_links):
    entered, may_go_on, events = threading.Event(), threading.Event(), queue.SimpleQueue()
    spelling = Spelling([4, 5, 6], lambda: (entered.set(), may_go_on.wait(120)))
    coordinator.submit(Request(prompt=[1], constraint=spelling), events.put)
    assert entered.wait(120)
    coordinator.interrupt("stage 0 died")
    coordinator.relink(*new_links(1))
    may_go_on.set()
    assert [events.get(timeout=120).id for _ in range(3)] == [4, 5, 6]


@pytest.mark.parametrize(
    ("header", "cause"),
    [(b"\xc1", "it is of no known kind"), (encode(BatchSkipped([]))[0], "this link carries no BatchSkipped")],
)
def test_a_malformed_message_breaks_the_pipeline_with_its_cause(new_links, breaks, header, cause):
    links = new_links(2)
    with closing(Coordinator(*links, on_break=breaks.put)):
        links[1].send(header)
        assert breaks.get(timeout=120).startswith(
            f"{links[0].stage_name(0)} got a malformed message: {cause}"
        )
