"""The expert pool computes routed experts on the CPU for all stages of one host. Each has a client of it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from pipe.backends.backend import Rows, Storage
from pipe.backends.cpu.pooled import PooledExperts
from pipe.errors import PipelineError
from pipe.experts.cache import ExpertCache
from pipe.models.model import Model
from pipe.planning.plan import Plan
from pipe.program.rewrites import moe_layers, pool_program
from pipe.protocol.messages import (
    BatchFailed,
    ExpertReply,
    ExpertRequest,
    PipelineFailed,
    fit_cause,
    receive,
    send,
    unexpected,
)
from pipe.transport.link import LinkClosed, MalformedMessage, Receiver, Sender, wait_for
from pipe.worker.loading import named_failures


class PoolGone(Exception):
    """The pool has ended, so no reply will come."""


class ExpertClient(Protocol):
    """This is a stage's way to its pool. Replies come in the order of the requests."""

    @property
    def replies(self) -> Receiver:
        """Returns the link that the results lie in. It is readable once `collect` would not wait."""

    def submit(self, layer: int, rows: Rows, route: Rows) -> None:
        """Hands over a layer's rows without waiting. Both matrices are read before it returns."""

    def collect(self) -> ExpertReply:
        """Returns the oldest reply, whose rows hold until the next call.

        Raises OSError if the pool could not read its weights. Both methods may raise PoolGone.
        """


@dataclass(frozen=True)
class RingExpertClient:
    """This client reaches the pool through a ring in shared memory each way."""

    requests: Sender
    replies: Receiver

    def submit(self, layer: int, rows: Rows, route: Rows) -> None:
        try:
            send(self.requests, ExpertRequest(layer, rows, route))
        except LinkClosed as error:
            raise PoolGone from error

    def collect(self) -> ExpertReply:
        try:
            reply = receive(self.replies)
        except MalformedMessage:
            raise
        except LinkClosed as error:
            raise PoolGone from error
        match reply:
            case ExpertReply():
                return reply
            case BatchFailed():
                raise OSError(reply.cause)
            case PipelineFailed():
                raise PipelineError(reply.cause)
            case _:
                raise unexpected(reply)


class ExpertPool:
    """The pool computes one layer at a time, on the pages of its host's expert cache."""

    def __init__(self, plan: Plan, host: int, model: Model, cache: ExpertCache) -> None:
        self.turns = 0  # grows for as long as the pool makes progress
        self.computing = False  # within a turn
        own, reads = plan.pool_on(host), plan.hosts[host].reads
        assert own
        layers = [layer for stage in plan.pooled_stages(host) for layer in plan.stages[stage].resident]
        program = pool_program(moe_layers(model.record(range(model.layer_count)), layers))
        with named_failures("the expert pool"):
            self._experts = PooledExperts(
                program, replace(plan.capacity, frames=1), own.threads, Storage(reads, cache)
            )

    def serve(self, stages: Mapping[Receiver, Sender]) -> None:
        """Answers each stage's requests in order, taking the stages in turn, until all have gone."""
        present = list(stages)
        while present:
            for requests in wait_for(present):
                try:
                    send(stages[requests], self._reply(requests))
                except LinkClosed:  # its neighbours report that, so the others must not blame the pool
                    present.remove(requests)

    def _reply(self, requests: Receiver) -> ExpertReply | BatchFailed | PipelineFailed:
        """Takes one request, and returns what its stage is told."""
        try:
            if not isinstance(request := receive(requests), ExpertRequest):
                raise unexpected(request)
        except MalformedMessage as error:  # its stage is still there, and waits for a reply
            return PipelineFailed(fit_cause(f"the expert pool got a malformed message: {error}"))
        self.turns, self.computing, began = self.turns + 1, True, time.monotonic()
        try:
            rows = self._experts.compute(request.layer, request.x, request.route)
        except OSError as error:
            return BatchFailed(fit_cause(str(error)))
        except Exception as error:
            return PipelineFailed(fit_cause(f"the expert pool failed: {type(error).__name__}: {error}"))
        finally:
            self.computing = False
        return ExpertReply(time.monotonic() - began, rows)
