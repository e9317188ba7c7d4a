"""Short ways to run a checkpoint through the engine."""

import queue

import numpy as np

from pipe.engine.local import run_locally
from pipe.planning.planner import make_plan
from pipe.protocol.request import Request
from pipe.settings import Settings

PROMPT = np.random.default_rng(0).integers(0, 90, 70).tolist()


def start(checkpoint, stages=2, **settings):
    devices = ",".join(["cpu"] * stages)
    return run_locally(make_plan(checkpoint, Settings(devices=devices, runtime="local", **settings)))


def answer(coordinator, **request):
    """Each token without its time."""
    return answer_all(coordinator, [request])[0]


def answer_all(coordinator, requests):
    """All at once. A deadlock raises queue.Empty."""
    queues = [queue.SimpleQueue() for _ in requests]
    for request, events in zip(requests, queues, strict=True):
        coordinator.submit(Request(**request), events.put)
    return [list(_until_the_end(events)) for events in queues]


def _until_the_end(events):
    finish = None
    while not finish:
        event = events.get(timeout=120)
        if isinstance(event, Exception):
            raise event
        finish = event.finish
        yield event[:4]
