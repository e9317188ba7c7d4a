"""`Supervision` within a process that is connected to Ray. It owns the actors and the reservation."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ray
import ray.util.client

from actors.cluster.nodes import Node, living_nodes
from actors.cluster.reservation import Reservation
from actors.cluster.survey import inventory, survey
from actors.protocol import Breakdown, Inquiry, Loaded, Orders, Show, Survey, Taken
from actors.supervisor.actor_group import Team
from actors.supervisor.supervisor import Crew
from actors.worker.actor import installation
from pipe.errors import InputError, PipelineError
from pipe.planning.plan import Plan
from pipe.transport.network import Network


class Supervisor:
    def __init__(self, orders: Orders, show: Show) -> None:
        if ray.util.client.ray.is_connected():
            raise InputError(
                "this program is a Ray Client (ray://), and pipe must run on a node of the cluster. "
                "Use --runtime local, or run the program there"
            )
        self._orders, self._show = orders, show
        self._installation = installation() if orders.address else ""
        self._closed, self._busy = threading.Event(), threading.Lock()
        self._reservation = Reservation()
        self._team = self._new_team()

    def survey(self, inquiry: Inquiry) -> Survey:
        with self._working():
            scouts, gone = self._new_team(), self._team.gone
            self._team.gone = set()  # a later attempt tries those nodes again
            try:
                return survey(inquiry, scouts, self._reservation, gone)
            finally:
                scouts.dismiss(wait=False)

    def load(self, plan: Plan, network: Network) -> Loaded:
        with self._working():
            nodes, self._team = _nodes_of(plan), self._new_team()
            if self._orders.address:
                self._reserve(plan, nodes)
                self._crew = Crew(self._team, plan, nodes, self._reservation.strategy)
            else:
                self._crew = Crew(self._team, plan, nodes, lambda node: node.affinity)
            return self._crew.load(network)

    def link(self, results_address: str) -> None:
        with self._working():
            self._crew.link(results_address)

    def watch(self) -> Breakdown:
        with self._working():
            return self._crew.watch()

    def dismiss(self, breakdown: Breakdown) -> Breakdown:
        with self._working():
            breakdown.out_of_memory |= self._team.dismiss()
            return breakdown

    def close(self) -> None:
        self._closed.set()
        with self._busy:
            self._team.dismiss()
            if ray.is_initialized():
                self._reservation.close()

    def _reserve(self, plan: Plan, nodes: list[Node]) -> None:
        try:
            self._reservation.take(plan, nodes)
        except Taken as refusal:
            raise Taken(f"{refusal}. {inventory(living_nodes(), self._reservation.free(), {})}") from None

    def _new_team(self) -> Team:
        return Team(self._orders, self._installation, self._show, self._closed)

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
            raise Taken(f"node {host.name} ({host.address}) has left the cluster")
    return [home, *(by_id[host.node] for host in plan.hosts[1:])]
