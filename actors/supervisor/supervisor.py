"""This starts, links and watches the actors: the stages, and each host's expert cache and pool.

It runs in the process that is connected to Ray: a process of its own, or a caller that has initialised Ray.
"""

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import ray

from actors.cluster.nodes import Node, living_nodes
from actors.cluster.reservation import Reservation
from actors.cluster.survey import answering_nodes, fetch, inventory, survey
from actors.protocol import (
    ClusterSurvey,
    Fetched,
    FetchRequest,
    Loaded,
    ResourcesUnavailable,
    Show,
    SupervisorConfig,
    SurveyRequest,
    WorkerFailure,
)
from actors.supervisor.actor_group import ActorGroup, Member
from actors.supervisor.version import require_ray
from actors.worker import actor, runner
from actors.worker.actor import installation
from pipe.errors import InputError, PipelineError
from pipe.planning.plan import Plan
from pipe.transport.network import Network
from pipe.worker.links import stage_peers
from pipe.worker.loading import stages_to_check_first

_DEATH_NEWS_SECONDS = 2.5  # a dead worker's neighbours stop before Ray tells of it
_LATEST_NEWS_SECONDS = 15.0  # on a busy machine, for as long as some worker is silent


class PlanActors:
    """These are the actors of one start of a plan. A restart makes new ones."""

    def __init__(
        self, group: ActorGroup, plan: Plan, nodes: Sequence[Node], strategy: Callable[[Node], object]
    ) -> None:
        """Starts all their processes, in parallel. `nodes` go with the plan's hosts."""
        self._group, self._plan = group, plan

        def add(kind: type, name: str, host: int, gpu: str = "") -> Member:
            return group.add(kind, name, nodes[host], strategy(nodes[host]), gpu)

        on = [f" on {host.name}" if host.name else "" for host in plan.hosts]
        self._caches = {
            cache.host: add(actor.CacheActor, f"the expert cache{on[cache.host]}", cache.host)
            for cache in plan.caches
        }
        self._pools = {
            pool.host: add(actor.PoolActor, f"the expert pool{on[pool.host]}", pool.host)
            for pool in plan.pools
        }
        self._stages = [
            add(actor.StageActor, plan.stage_name(index), stage.host, stage.gpu_uuid)
            for index, stage in enumerate(plan.stages)
        ]

    def load(self, network: Network) -> Loaded:
        group, plan = self._group, self._plan
        checking = {index: self._stages[index] for index in stages_to_check_first(plan)}
        for index, stage in checking.items():
            group.load(stage, runner.check_kernels, plan, index)
        group.until(lambda: all(stage.result for stage in checking.values()))
        for host, cache in self._caches.items():
            group.load(cache, runner.load_cache, plan, host)
        waiting = set(range(len(plan.hosts)))

        def with_cache_ready() -> set[int]:
            return {host for host in waiting if host not in self._caches or self._caches[host].result}

        while waiting:
            group.until(with_cache_ready)
            for host in with_cache_ready():
                waiting.remove(host)
                self._load_host(host, network)
        group.until(lambda: all(member.result is not None for member in group.members))
        return Loaded(self._stages[0].result, self._cache_address(0))

    def link(self, results_address: str) -> None:
        pools = [pool.result for pool in self._pools.values()]
        peers = stage_peers([stage.result for stage in self._stages], pools, results_address)
        for stage, addresses in zip(self._stages, peers, strict=True):
            stage.next_call = ("serve", *addresses)
        for member in (*self._pools.values(), *self._caches.values()):
            member.next_call = ("serve",)
        self._serve_until(
            lambda: all(each.heartbeat and each.heartbeat.progress for each in self._group.members)
        )

    def watch(self, seconds: float) -> None:
        end = self._group.now + seconds
        self._serve_until(lambda: self._group.now > end)

    def _load_host(self, host: int, network: Network) -> None:
        plan, cache_address = self._plan, self._cache_address(host)
        if host in self._pools:
            self._group.load(self._pools[host], runner.load_pool, plan, host, cache_address)
        for index, stage in enumerate(self._stages):
            if plan.stages[index].host == host:
                self._group.load(stage, runner.load_stage, plan, index, network, cache_address)

    def _cache_address(self, host: int) -> str:
        return self._caches[host].result if host in self._caches else ""

    def _serve_until(self, condition: Callable[[], bool]) -> None:
        group = self._group
        group.until(lambda: self._ended() or condition())
        if not self._ended():
            return
        began = group.now
        group.until(lambda: group.now > began + _DEATH_NEWS_SECONDS)
        group.until(lambda: group.now > began + _LATEST_NEWS_SECONDS or not group.late())
        for name, reason in self._ended().items():
            if reason:
                raise WorkerFailure(f"{name} failed: {reason}")
        failure = WorkerFailure(f"{next(iter(self._ended()))} lost a link")
        failure.unexplained = True
        raise failure

    def _ended(self) -> dict[str, str]:
        members = (*self._stages, *self._pools.values())
        return {
            each.name: each.heartbeat.ended
            for each in members
            if each.heartbeat and each.heartbeat.ended is not None
        }


class Supervisor:
    """The supervisor implements `Supervision`. It owns the reservation and the current actors."""

    def __init__(self, config: SupervisorConfig, show: Show) -> None:
        client = getattr(sys.modules.get("ray.util.client"), "ray", None)
        if client and client.is_connected():
            raise InputError(
                "this program is a Ray Client (ray://), and pipe must run on a node of the cluster. "
                "Use --runtime local, or run the program there"
            )
        require_ray()
        self._config, self._show = config, show
        self._installation = installation() if config.address else ""
        self._closed, self._busy = threading.Event(), threading.Lock()
        self._reservation = Reservation(self._keep_watch)
        self._group, self._is_surveying = self._new_group(), False

    def survey(self, request: SurveyRequest) -> ClusterSurvey:
        with self._survey_actors() as surveying:
            return survey(request, surveying, self._reservation)

    def nodes(self, names: Collection[str] | None, trusted: Collection[str]) -> frozenset[str]:
        with self._working():
            return answering_nodes(names, trusted)

    def fetch(self, plan: Plan, requests: Sequence[FetchRequest]) -> list[Fetched]:
        with self._survey_actors() as surveying:
            return fetch(dict(zip(_nodes_of(plan)[1:], requests, strict=True)), surveying)

    def load(self, plan: Plan, network: Network) -> Loaded:
        with self._working():
            nodes, self._group = _nodes_of(plan), self._new_group()
            if self._config.address:
                self._reserve(plan, nodes)
                self._actors = PlanActors(self._group, plan, nodes, self._reservation.strategy)
            else:
                self._actors = PlanActors(self._group, plan, nodes, lambda node: node.affinity)
            return self._actors.load(network)

    def link(self, results_address: str) -> None:
        with self._working():
            self._actors.link(results_address)

    def watch(self, seconds: float) -> None:
        with self._working():
            self._actors.watch(seconds)

    def dismiss(self, failure: WorkerFailure) -> WorkerFailure:
        with self._working():
            failure.out_of_memory |= self._group.dismiss()
            return failure

    def close(self) -> None:
        self._closed.set()
        with self._busy:
            self._group.dismiss()
            if ray.is_initialized():
                self._reservation.close()

    def _reserve(self, plan: Plan, nodes: list[Node]) -> None:
        try:
            self._reservation.take(plan, nodes)
        except ResourcesUnavailable as refusal:
            raise ResourcesUnavailable(
                f"{refusal}. {inventory(living_nodes(), self._reservation.free(), {})}"
            ) from None

    def _new_group(self) -> ActorGroup:
        return ActorGroup(self._config, self._installation, self._show, self._closed)

    @contextmanager
    def _survey_actors(self) -> Iterator[ActorGroup]:
        with self._working():
            surveying = self._new_group()
            surveying.meanwhile, self._is_surveying = self._keep_watch, True
            try:
                yield surveying
            except PipelineError as error:
                if self._group.members and any(error is member.failure for member in surveying.members):
                    raise InputError(str(error)) from None  # no reason to restart the workers
                raise
            finally:
                self._is_surveying = False
                surveying.dismiss(wait=False)

    def _keep_watch(self) -> None:
        """Gives a sign of life during other work, and raises the failure of any worker that serves."""
        if self._closed.is_set():
            raise PipelineError("the pipeline was closed")
        self._show("")
        if self._is_surveying and self._group.members:
            self._actors.watch(0)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._busy:
            if self._closed.is_set() or not ray.is_initialized():
                raise PipelineError("the pipeline was closed")
            yield


def _nodes_of(plan: Plan) -> list[Node]:
    home, *others = living_nodes()
    by_id = {node.id: node for node in others}
    for host in plan.hosts[1:]:
        if host.node not in by_id:
            raise ResourcesUnavailable(f"node {host} has left the cluster", f"node {host}")
    return [home, *(by_id[host.node] for host in plan.hosts[1:])]
