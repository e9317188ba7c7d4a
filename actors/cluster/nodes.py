"""This lists the nodes of the Ray instance and runs functions on them, from the supervisor's process."""

import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Result = TypeVar("Result")

_REACH_SECONDS = 1.5  # enough for TCP's second try


@dataclass(frozen=True)
class Node:
    """A node is one machine of a Ray instance."""

    id: str
    name: str
    address: str
    port: int  # its raylet's
    resources: Mapping[str, float] = field(compare=False)
    is_home: bool  # this process runs there

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @property
    def affinity(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)

    def is_reachable(self) -> bool:
        return self.probe() == "answered"

    def probe(self) -> Literal["answered", "refused", "silent"]:
        """Returns what becomes of a connection to its raylet's port.

        Ray itself is slow to give a node up. The kernel answers this, however busy the node is.
        """
        if not self.is_home:
            try:
                socket.create_connection((self.address, self.port), _REACH_SECONDS).close()
            except OSError as error:
                return "refused" if isinstance(error, ConnectionRefusedError) else "silent"
        return "answered"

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
