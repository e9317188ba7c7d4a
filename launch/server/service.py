"""This holds the state that all routes share."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from launch.frontend.options import GenerationOptions
from launch.frontend.processor import Processor
from launch.server.fields import UnknownFields
from launch.server.heap import Trimmer
from launch.server.metrics import Tally
from pipe.engine.coordinator import Coordinator

MAX_WAITING = 256  # answers beyond those that the plan runs at once

_DRAIN_POLL_SECONDS = 0.02


class Service:
    """The service holds the model, its pipeline, and the count of open requests.

    `coordinator` is set once the model is loaded. Only `drain` is for another thread than the server's.
    """

    def __init__(self, model: Processor, name: str, defaults: GenerationOptions) -> None:
        self.model, self.name, self.defaults = model, name, defaults
        self.coordinator: Coordinator | None = None
        self.started = int(time.time())
        self.tally = Tally()
        self.unknown_fields = UnknownFields()
        self.open_answers = 0
        self._draining = False
        self._trimmer = Trimmer(lambda: not self.open_answers)

    def ready_coordinator(self) -> Coordinator:
        if self._draining:
            raise HTTPException(503, "the server is shutting down")
        if self.coordinator is None:
            raise HTTPException(503, "the model is still loading", {"Retry-After": "1"})
        if self.coordinator.failure:
            raise HTTPException(503, str(self.coordinator.failure))
        return self.coordinator

    @contextmanager
    def admitted(self, answers: int = 1) -> Iterator[None]:
        if self.open_answers + answers > self.model.plan.parallel + MAX_WAITING:
            raise HTTPException(
                429, f"the queue is full; its limit is {MAX_WAITING} answers", {"Retry-After": "1"}
            )
        self.open_answers += answers
        try:
            yield
        finally:
            self.open_answers -= answers
            if not self.open_answers:
                self._trimmer.trim_later()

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
