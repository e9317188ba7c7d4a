"""The CPU expert pool: computes routed experts for all the stages of one host."""

import time
from collections.abc import Mapping
from dataclasses import replace

from pipe.backends.backend import Storage
from pipe.backends.cpu.pooled import PooledExperts
from pipe.experts.cache import ExpertCache
from pipe.models.model import Model
from pipe.planning.plan import Plan
from pipe.program.rewrites import moe_layers, pool_program
from pipe.protocol.messages import (
    BatchFailed,
    ExpertReply,
    ExpertRequest,
    Message,
    PipelineFailed,
    fit_cause,
    receive,
    send,
    unexpected,
)
from pipe.transport.link import LinkClosed, Receiver, Sender, wait_for
from pipe.worker.loading import named_failures


class ExpertPool:
    def __init__(self, plan: Plan, host: int, model: Model, cache: ExpertCache) -> None:
        self.turns = 0  # grows for as long as the pool makes progress
        self.computing = False  # within a turn
        own = plan.hosts[host]
        assert own.pool
        layers = [layer for stage in plan.pooled_stages(host) for layer, _ in plan.stages[stage].outside]
        program = pool_program(moe_layers(model.record(range(model.layer_count)), layers))
        with named_failures("the expert pool"):
            self._experts = PooledExperts(
                program, replace(plan.capacity, frames=1), own.pool.threads, Storage(own.reads, cache)
            )

    def serve(self, stages: Mapping[Receiver, Sender]) -> None:
        """Answers each stage's requests in order, taking the stages in turn, until all have gone."""
        present = list(stages)
        while present:
            for requests in wait_for(present):
                try:
                    send(stages[requests], self._reply(receive(requests)))
                except LinkClosed:  # its neighbours report that, so the others must not blame the pool
                    present.remove(requests)

    def _reply(self, request: Message) -> ExpertReply | BatchFailed | PipelineFailed:
        if not isinstance(request, ExpertRequest):
            raise unexpected(request)
        self.turns, self.computing, began = self.turns + 1, True, time.monotonic()
        try:
            rows = self._experts.compute(request.layer, request.first, request.x, request.route)
        except OSError as error:
            return BatchFailed(fit_cause(str(error)))
        except Exception as error:
            return PipelineFailed(fit_cause(f"the expert pool failed: {type(error).__name__}: {error}"))
        finally:
            self.computing = False
        return ExpertReply(time.monotonic() - began, rows)
