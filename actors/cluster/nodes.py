"""This lists the nodes of the Ray instance and runs functions on them, from the supervisor's process."""

import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Result = TypeVar("Result")

REACH_SECONDS = 1.5  # enough for TCP's second try


@dataclass(frozen=True)
class Node:
    """A node is one machine of a Ray instance."""

    id: str
    name: str
    address: str
    port: int  # its raylet's
    resources: Mapping[str, float]
    is_home: bool  # this process runs there

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @property
    def affinity(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)

    def is_reachable(self, seconds: float = REACH_SECONDS) -> bool:
        """Returns whether its raylet's port takes a connection.

        Ray itself is slow to give a node up. The kernel answers this, however busy the node is.
        """
        if not self.is_home:
            try:
                socket.create_connection((self.address, self.port), seconds).close()
            except OSError:
                return False
        return True

    def run(self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        if self.is_home:
            done: Future[Result] = Future()
            done.set_result(function(*arguments))
            return done
        remote: Any = ray.remote
        task = remote(num_cpus=0, max_retries=0, scheduling_strategy=self.affinity)(function)
        return task.remote(*arguments).future()


def living_nodes() -> list[Node]:
    """Returns the nodes that Ray lists as alive, with this process's own first."""
    home = ray.get_runtime_context().get_node_id()
    nodes = [
        Node(
            each["NodeID"],
            each["NodeManagerHostname"],
            each["NodeManagerAddress"],
            each["NodeManagerPort"],
            each["Resources"],
            each["NodeID"] == home,
        )
        for each in ray.nodes()
        if each["Alive"]
    ]
    return sorted(nodes, key=lambda node: (not node.is_home, node.name, node.address))
