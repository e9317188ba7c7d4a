"""Starts the stage actors on this node of a running Ray instance, links them, and tells of their end."""

import queue
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import ray
import ray.util.client
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors import stage_actor
from actors.orders import Loaded, Orders, Printed, Report
from pipe.engine.wiring import downstream_addresses
from pipe.errors import InputError, PipelineError

_KILL_SECONDS = 10.0

cloudpickle.register_pickle_by_value(stage_actor)


class Supervisor:
    def __init__(self, orders: Orders) -> None:
        if ray.util.client.ray.is_connected():
            raise InputError(
                "this program is a Ray Client (ray://), and stages must run on the program's own machine. "
                "Use --runtime local, or run the program on a node of the cluster"
            )
        self._orders = orders
        self._answers: queue.SimpleQueue[tuple[int, Future[Any]] | None] = queue.SimpleQueue()
        # The planner has divided the cores, so the actors reserve none and never queue for one.
        remote: Any = ray.remote(
            num_cpus=0,
            max_concurrency=stage_actor.CONCURRENT_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            ),
        )(stage_actor.StageActor)
        self._actors = [
            remote.remote(orders.search_path, orders.stage_environment(index))
            for index in range(len(orders.plan.stages))
        ]
        self._runs = [
            self._expect(index, actor.run.remote(orders.plan, index))
            for index, actor in enumerate(self._actors)
        ]

    def reports(self) -> Iterator[Report]:
        """Ends after a failure, or when closed. Sleeps between reports."""
        addresses: dict[int, str] = {}
        for index, actor in enumerate(self._actors):
            self._expect(index, actor.news.remote())
        for index, answer in iter(self._answers.get, None):
            try:
                news = answer.result()
            except RayError as error:
                yield self._explain(index, error)
                return
            match news:
                case ("printed", text):
                    yield Printed(text)
                    self._expect(index, self._actors[index].news.remote())
                case ("address", address):
                    addresses[index] = address
                    if len(addresses) == len(self._actors):
                        self._link([addresses[stage] for stage in sorted(addresses)])
                        yield Loaded(addresses[0])

    def close(self) -> None:
        self._answers.put(None)
        if ray.is_initialized():  # any call after the caller's ray.shutdown() would start Ray anew
            for actor in self._actors:
                ray.kill(actor)
            wait(self._runs, _KILL_SECONDS)

    def _expect(self, index: int, call: "ray.ObjectRef[Any]") -> Future[Any]:
        answer = call.future()
        answer.add_done_callback(lambda _: self._answers.put((index, answer)))
        return answer

    def _link(self, addresses: list[str]) -> None:
        downstream = downstream_addresses(addresses, self._orders.results_address)
        for index, address in enumerate(downstream):
            self._expect(index, self._actors[index].connect.remote(address))

    def _explain(self, index: int, error: RayError) -> InputError | PipelineError:
        name = self._orders.plan.stage_name(index)
        if not isinstance(error, RayTaskError):
            return PipelineError(f"{name} died")
        for kind in (InputError, PipelineError):
            if isinstance(error.cause, kind):
                return kind(str(error.cause))
        return PipelineError(f"{name} failed: {type(error.cause).__name__}: {error.cause}")
