"""A survey finds what each node has free, and checks that it has the same pipe and the same model.

It runs in the supervisor's process, and starts a short-lived actor on each node.
"""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress

from actors.cluster.address import answers_to
from actors.cluster.nodes import Node, living_nodes
from actors.cluster.reservation import Reservation
from actors.protocol import ClusterSurvey, SurveyRequest
from actors.supervisor.actor_group import ActorGroup
from actors.worker import actor, runner
from pipe.errors import InputError
from pipe.planning.hardware.host import Host
from pipe.units import format_size


def survey(
    request: SurveyRequest, group: ActorGroup, reservation: Reservation, gone: set[str]
) -> ClusterSurvey:
    everyone, free = [node for node in living_nodes() if node.id not in gone], reservation.free()
    nodes = _chosen(request, everyone, inventory(everyone, free, {}))
    members = [
        group.add(
            actor.ScoutActor,
            f"the survey of node {node}",
            node,
            node.affinity,
            gpu=None,
            optional=request.lenient and not node.is_home,
        )
        for node in nodes
    ]
    for node, member in zip(nodes, members, strict=True):
        gpus = reservation.free_gpus(node, int(free[node.id]["GPU"])) if request.gpus else []
        model = request.own_model if node.is_home else request.model
        group.load(member, runner.survey_node, model, gpus, len(nodes) > 1)
    group.until(lambda: all(member.result or member.failure for member in members))
    hosts = {}
    for node, member in zip(nodes, members, strict=True):
        host, digest = member.result or (None, None)
        if host and digest == members[0].result[1]:
            hosts[node.id] = _what_is_free(node, host, free[node.id])
        elif not request.lenient:
            raise InputError(
                f"node {node}: its copy of {request.model} differs from the one on {nodes[0]}. "
                "Copy the same file to every node"
            )
    return ClusterSurvey(list(hosts.values()), inventory(everyone, free, hosts))


def inventory(nodes: Sequence[Node], free: dict[str, Counter[str]], hosts: dict[str, Host]) -> str:
    lines = ["The cluster has free:"]
    for node in nodes:
        own, host = free[node.id], hosts.get(node.id)
        cores, gpus = (f"{own[name]:g} of {node.resources.get(name, 0):g}" for name in ("CPU", "GPU"))
        memory = format_size(host.free_bytes if host else int(own["memory"]))
        lines.append(f"  {node}: {cores} cores, {memory} of RAM, {gpus} cards")
        if host and host.survey.gpus:
            named = (f"cuda:{gpu.index} {format_size(gpu.free_bytes)}" for gpu in host.survey.gpus)
            lines[-1] += f" ({', '.join(named)})"
    return "\n".join(lines)


def _chosen(request: SurveyRequest, nodes: list[Node], listing: str) -> list[Node]:
    if (names := request.nodes) is not None:
        unknown = [name for name in names if not any(answers_to(name, node) for node in nodes)]
        if unknown and not request.lenient:
            raise InputError(f"--devices names the node {unknown[0][:80]!r}, which is not there. {listing}")
        nodes = [node for node in nodes if node.is_home or any(answers_to(name, node) for name in names)]
    # Ray goes on listing a lost node for a while.
    with ThreadPoolExecutor(len(nodes)) as threads:
        reachable = list(threads.map(Node.is_reachable, nodes))
    if names and not (request.lenient or all(reachable)):
        raise InputError(f"node {nodes[reachable.index(False)]} does not answer. {listing}")
    return list(compress(nodes, reachable))


def _what_is_free(node: Node, host: Host, free: Counter[str]) -> Host:
    """Returns the host with the lesser of what the node itself sees and what Ray has left."""
    cores, free_bytes = min(host.cores, int(free["CPU"])), min(host.free_bytes, int(free["memory"]))
    return replace(
        host, name=node.name, address=node.address, node=node.id, cores=cores, free_bytes=free_bytes
    )
