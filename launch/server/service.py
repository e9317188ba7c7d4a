"""This holds the state that all routes share."""

import logging
import resource
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from launch.frontend.health import HealthCheck
from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.server.api.fields import UnknownFields
from launch.server.api.response_store import MOST_BYTES, MOST_OF_THE_BUDGET, ResponseStore
from launch.server.memory import RequestMemory, Share
from launch.server.metrics import ServerStats
from pipe.engine.coordinator import Coordinator
from pipe.errors import InputError
from pipe.planning.plan import Plan

MAX_WAITING = 256  # answers beyond those that the plan runs at once

_IDLE_CONNECTIONS = 256
_CONNECTIONS_FOR_HEALTH = 8  # that no answer may take
# The pipeline's links, the model's files, and what a recovery opens beside them.
_OWN_DESCRIPTORS, _DESCRIPTORS_PER_SHARD, _DESCRIPTORS_PER_THREADED_WORKER = 40, 4, 8
_DRAIN_POLL_SECONDS = 0.02


class Service:
    """The service holds the model, its pipeline, and the count of open requests.

    `coordinator` is set once the model is loaded. Only `drain` is for another thread than the server's.
    """

    def __init__(self, model: Processor, name: str, defaults: GenerationOptions, keys: int = 0) -> None:
        self.model, self.name, self.defaults = model, name, defaults
        self.coordinator: Coordinator | None = None
        self.started = int(time.time())
        self.stats = ServerStats()
        self.unknown_fields = UnknownFields()
        self.open_answers = 0
        self._draining = False
        self.health: HealthCheck | None = None
        each = int(min(MOST_BYTES, MOST_OF_THE_BUDGET * model.budget.bytes)) // max(keys, 1)
        self.responses: dict[str, ResponseStore] = defaultdict(lambda: ResponseStore(each))  # by owner
        self.memory = RequestMemory(model.budget, _most_connections(model.plan), self.responses.values())

    def most_connections(self) -> int:
        return self.memory.most_connections

    def ready_coordinator(self) -> Coordinator:
        if self._draining:
            raise HTTPException(503, "the server is shutting down")
        if self.coordinator is None:
            raise HTTPException(503, "the model is still loading", {"Retry-After": "1"})
        if self.coordinator.failure:
            raise HTTPException(503, str(self.coordinator.failure))
        return self.coordinator

    @contextmanager
    def admitted(self) -> Iterator[Share]:
        if len(self.memory.shares) >= (most := self.most_connections() - _CONNECTIONS_FOR_HEALTH):
            message = f"{most} requests are open, which is all that --ram and `ulimit -n` allow"
            raise HTTPException(429, message, {"Retry-After": "1"})
        with self.counted(1), self.memory.share() as share:
            yield share

    @contextmanager
    def counted(self, answers: int) -> Iterator[None]:
        if self.open_answers + answers > self.model.plan.parallel + MAX_WAITING:
            raise HTTPException(
                429, f"the queue is full; its limit is {MAX_WAITING} answers", {"Retry-After": "1"}
            )
        self.open_answers += answers
        try:
            yield
        finally:
            self.open_answers -= answers

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits for the open ones."""
        self._draining, deadline = True, time.monotonic() + seconds
        log = logging.getLogger("pipe")
        if self.open_answers:
            log.info(
                "waiting up to %g s for %d answer(s); another signal stops now", seconds, self.open_answers
            )
        while self.open_answers and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL_SECONDS)
        if self.open_answers:
            log.warning("%d answer(s) end with an error, since --drain-timeout has passed", self.open_answers)

    def spell(self, tokens: Sequence[int]) -> str:
        tokenizer = self.model.tokenizer
        return tokenizer.decode((token for token in tokens if token < tokenizer.size), special=True)


def _most_connections(plan: Plan) -> int:
    own, limit = _OWN_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if plan.runtime == "local":
        own += _DESCRIPTORS_PER_SHARD * len(plan.home.reads.stamps)
        own += _DESCRIPTORS_PER_THREADED_WORKER * (plan.workers - 1)
    if limit < (least := own + 2 * _CONNECTIONS_FOR_HEALTH):
        raise InputError(f"the server needs {least} open files, and `ulimit -n` allows {limit}; raise it")
    return min(limit - own - (limit - least) // 8, plan.parallel + MAX_WAITING + _IDLE_CONNECTIONS)
