"""The workers of one epoch: a plan's stages, and each host's expert cache and pool."""

from collections.abc import Callable, Sequence

from actors.cluster.nodes import Node
from actors.protocol import Breakdown, Loaded
from actors.supervisor.actor_group import Member, Team
from actors.worker import actor, roles
from pipe.planning.plan import Plan
from pipe.transport.network import Network
from pipe.worker.links import downstream_addresses

_DEATH_NEWS_SECONDS = 2.5  # a dead worker's neighbours stop before Ray tells of it
_LATEST_NEWS_SECONDS = 15.0  # on a busy machine, for as long as some worker is silent


class Crew:
    def __init__(
        self, team: Team, plan: Plan, nodes: Sequence[Node], strategy: Callable[[Node], object]
    ) -> None:
        """`nodes` go with the plan's hosts. All processes start now, in parallel."""
        self._team, self._plan = team, plan

        def add(kind: type, name: str, host: int, card: str = "") -> Member:
            return team.add(kind, name, nodes[host], strategy(nodes[host]), card)

        on = [f" on {host.name}" if host.name else "" for host in plan.hosts]
        self._caches = {
            number: add(actor.CacheActor, f"the expert cache{on[number]}", number)
            for number, host in enumerate(plan.hosts)
            if host.cache
        }
        self._pools = {
            number: add(actor.PoolActor, f"the expert pool{on[number]}", number)
            for number, host in enumerate(plan.hosts)
            if host.pool
        }
        self._stages = [
            add(actor.StageActor, plan.stage_name(index), stage.host, stage.card)
            for index, stage in enumerate(plan.stages)
        ]

    def load(self, network: Network) -> Loaded:
        team, plan = self._team, self._plan
        # The check of a GPU's kernels takes RAM, so it comes before the cache has taken the budget.
        checking = {
            index: self._stages[index]
            for index, stage in enumerate(plan.stages)
            if stage.backend == "cuda" and stage.host in self._caches
        }
        for index, stage in checking.items():
            team.load(stage, roles.check_kernels, plan, index)
        team.until(lambda: all(stage.result for stage in checking.values()))
        for host, cache in self._caches.items():
            team.load(cache, roles.load_cache, plan, host)
        waiting = set(range(len(plan.hosts)))

        def with_cache_ready() -> set[int]:
            return {host for host in waiting if host not in self._caches or self._caches[host].result}

        while waiting:
            team.until(with_cache_ready)
            for host in with_cache_ready():
                waiting.remove(host)
                self._load_host(host, network)
        team.until(lambda: all(member.result is not None for member in team.members))
        return Loaded(self._stages[0].result, self._cache_address(0))

    def link(self, results_address: str) -> None:
        downstream = downstream_addresses([stage.result for stage in self._stages], results_address)
        for index, stage in enumerate(self._stages):
            pool = self._pools.get(self._plan.stages[index].host)
            stage.next_call = ("serve", downstream[index], pool.result.get(index) if pool else None)
        for member in (*self._pools.values(), *self._caches.values()):
            member.next_call = ("serve",)
        self._serve_until(lambda: all(each.pulse and each.pulse.progress for each in self._team.members))

    def watch(self) -> Breakdown:
        try:
            self._serve_until(lambda: False)
        except Breakdown as breakdown:
            return breakdown
        raise AssertionError("only a breakdown ends the watch")

    def _load_host(self, host: int, network: Network) -> None:
        plan, cache_address = self._plan, self._cache_address(host)
        if host in self._pools:
            self._team.load(self._pools[host], roles.load_pool, plan, host, cache_address)
        for index, stage in enumerate(self._stages):
            if plan.stages[index].host == host:
                self._team.load(stage, roles.load_stage, plan, index, network, cache_address)

    def _cache_address(self, host: int) -> str:
        return self._caches[host].result if host in self._caches else ""

    def _serve_until(self, condition: Callable[[], bool]) -> None:
        team = self._team
        team.until(lambda: self._ended() or condition())
        if not self._ended():
            return
        began = team.now
        team.until(lambda: team.now > began + _DEATH_NEWS_SECONDS)
        team.until(lambda: team.now > began + _LATEST_NEWS_SECONDS or not team.late())
        for name, reason in self._ended().items():
            if reason:
                raise Breakdown(f"{name} failed: {reason}")
        breakdown = Breakdown(f"{next(iter(self._ended()))} lost a link")
        breakdown.unexplained = True
        raise breakdown

    def _ended(self) -> dict[str, str]:
        members = (*self._stages, *self._pools.values())
        return {
            each.name: each.pulse.ended for each in members if each.pulse and each.pulse.ended is not None
        }
