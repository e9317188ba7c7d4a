"""Constraints run beside the pipeline: a slow or failing one concerns its own request alone."""

import queue
import threading

import pytest

from pipe.errors import PipelineError
from pipe.protocol.request import Request
from tests.support.constraints import Spelling
from tests.support.pipelines import answer, start


@pytest.fixture(scope="module")
def coordinator(moe):
    with start(moe) as running:
        yield running


def test_a_constraint_picks_the_tokens_and_ends_the_request(coordinator):
    tokens = answer(coordinator, prompt=[1, 2], constraint=Spelling([100, 0, 8]))
    assert [(token[0], token[3]) for token in tokens] == [(100, None), (0, None), (8, "complete")]


def test_a_stop_token_or_the_limit_may_come_first(coordinator):
    spelling = Spelling([5, 6, 7])
    assert answer(coordinator, prompt=[1], constraint=spelling, stop_tokens=frozenset([6]))[-1][3] == "stop"
    assert spelling.left == [6, 7]
    assert answer(coordinator, prompt=[1], constraint=Spelling([5, 6, 7]), max_tokens=2)[-1][3] == "length"


def test_a_slow_constraint_stalls_nobody(coordinator):
    entered, may_go_on, events = threading.Event(), threading.Event(), queue.SimpleQueue()
    slow = Spelling([3], lambda: (entered.set(), may_go_on.wait(120)))
    coordinator.submit(Request(prompt=[1], constraint=slow), events.put)
    assert entered.wait(120)
    assert len(answer(coordinator, prompt=[1], max_tokens=9)) == 9
    assert len(answer(coordinator, prompt=[1], constraint=Spelling([1, 2]))) == 2
    assert events.empty()
    may_go_on.set()
    assert events.get(timeout=120).id == 3


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [(Spelling([1], lambda: 1 / 0), "constraint failed: division by zero"), (Spelling([1, 999]), "no token")],
)
def test_a_failing_constraint_fails_its_request_alone(coordinator, constraint, cause):
    with pytest.raises(PipelineError, match=cause):
        answer(coordinator, prompt=[1], constraint=constraint)
    assert len(answer(coordinator, prompt=[1], max_tokens=2)) == 2
    assert coordinator.stats().held_blocks == 0
