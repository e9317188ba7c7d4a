"""A survey finds what each node has free and how fast its links are, and checks its pipe and its model.

It runs in the supervisor's process, and starts a short-lived actor on each node.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress
from typing import Any

from actors.cluster.address import answers_to
from actors.cluster.nodes import Node, living_nodes
from actors.cluster.reservation import Reservation
from actors.protocol import (
    ClusterSurvey,
    Fetched,
    FetchRequest,
    ResourcesUnavailable,
    SurveyRequest,
    differing_copy,
)
from actors.supervisor.actor_group import ActorGroup, Member
from actors.worker import actor, node_survey
from pipe.errors import InputError
from pipe.planning.hardware.host import Host
from pipe.transport.network import Network
from pipe.transport.speed import LinkSpeed
from pipe.units import format_size

_FULLY_MEASURED_NODES = 8  # each further one measures only its link to the caller's


def survey(request: SurveyRequest, group: ActorGroup, reservation: Reservation) -> ClusterSurvey:
    everyone, free = living_nodes(), reservation.free()
    nodes = _chosen(request, everyone, inventory(everyone, free, {}))
    left_out = {node.name: request.banned[node.id] for node in nodes if node.id in request.banned}
    nodes, gpus = [node for node in nodes if node.id not in request.banned], {}
    # Before the actors start: Ray may fail either of two runtime environments that unpack one wheel at once.
    for node in [node for node in nodes if request.gpus and node.id not in request.in_use]:
        try:
            gpus[node.id] = reservation.free_gpus(node, int(free[node.id]["GPU"]))
        except ResourcesUnavailable as refusal:
            if node.is_home or not request.lenient:
                raise
            left_out[node.name] = str(refusal)
            nodes.remove(node)
    members = [_add_actor(group, "the survey", node, request.lenient and not node.is_home) for node in nodes]
    earlier, secret = {host.node: host for host in request.earlier}, Network().secret
    for node, member in zip(nodes, members, strict=True):
        model = request.model and (request.own_model if node.is_home else request.model)
        peers = (node.address, secret) if len(nodes) > 1 else None
        stamps = request.stamps.get(node.name, ())
        group.load(member, node_survey.survey_node, model, stamps, gpus.get(node.id, {}), peers)
    group.until(lambda: all(member.result or member.failure for member in members))
    found = _with_the_same_model(members, request)
    for member in set(members) - found.keys():
        left_out[member.node.name] = str(member.failure or "its copy of the model differs")
    hosts = {}
    for member, links in _measure_links(group, found, earlier, secret).items():
        node = member.node
        host = _what_is_free(node, found[member].host, free[node.id])
        hosts[node.id] = replace(earlier[node.id] if node.id in request.in_use else host, links=links)
    listed = {node.name for node in everyone}
    return ClusterSurvey(list(hosts.values()), inventory(everyone, free, hosts), listed, left_out)


def fetch(requests: Mapping[Node, FetchRequest], group: ActorGroup) -> list[Fetched]:
    members = [_add_actor(group, "the download", node, optional=False) for node in requests]
    for member, request in zip(members, requests.values(), strict=True):
        group.load(member, node_survey.fetch_here, request)
    group.until(lambda: all(member.result for member in members))
    return [member.result for member in members]


def answering_nodes(names: Collection[str] | None, trusted: Collection[str]) -> frozenset[str]:
    nodes = _named(living_nodes(), names)
    doubted = [node for node in nodes if node.id not in trusted]
    return frozenset(node.id for node in {*nodes} - {*doubted} | {*_reachable(doubted)})


def inventory(nodes: Sequence[Node], free: dict[str, Counter[str]], hosts: dict[str, Host]) -> str:
    lines = ["The cluster has free:"]
    for node in nodes:
        own, host = free[node.id], hosts.get(node.id)
        cores, gpus = (f"{own[name]:g} of {node.resources.get(name, 0):g}" for name in ("CPU", "GPU"))
        memory = format_size(host.free_bytes if host else int(own["memory"]))
        lines.append(f"  {node}: {cores} cores, {memory} of RAM, {gpus} GPUs")
        if host and host.survey.gpus:
            named = (f"cuda:{gpu.index} {format_size(gpu.free_bytes)}" for gpu in host.survey.gpus)
            lines[-1] += f" ({', '.join(named)})"
    return "\n".join(lines)


def _add_actor(group: ActorGroup, task: str, node: Node, optional: bool) -> Member:
    return group.add(actor.SurveyActor, f"{task} on node {node}", node, node.affinity, None, optional)


def _with_the_same_model(
    members: Sequence[Member], request: SurveyRequest
) -> dict[Member, node_survey.Findings]:
    home, found = members[0], {}
    if (digest := home.result.host.files.digest) != (request.digest or digest):
        raise InputError(f"{request.own_model} was changed while in use; restart pipe")
    for member in members:
        if member.result and member.result.host.files.digest == digest:
            found[member] = member.result
        elif not request.lenient:
            raise differing_copy(str(member.node), request.model, str(home.node))
    return found


def _measure_links(
    group: ActorGroup,
    found: Mapping[Member, node_survey.Findings],
    earlier: Mapping[str, Host],
    secret: bytes,
) -> dict[Member, dict[str, LinkSpeed]]:
    """Returns each node's links to those before it. One node measures at a time, and no link twice."""
    links, members = {}, list(found)
    for number, member in enumerate(members):
        known = dict(earlier[member.node.id].links) if member.node.id in earlier else {}
        peers = members[: number if number < _FULLY_MEASURED_NODES else 1]
        if addresses := {peer.node.id: found[peer].address for peer in peers if peer.node.id not in known}:
            group.load(member, node_survey.measure_links, addresses, secret)
            known |= _result(group, member) or {}
        if not member.failure:
            links[member] = known
    return links


def _result(group: ActorGroup, member: Member) -> Any:
    group.until(lambda: member.result is not None or member.failure)
    return member.result


def _chosen(request: SurveyRequest, nodes: list[Node], listing: str) -> list[Node]:
    names = request.nodes
    unknown = [name for name in names or () if not any(answers_to(name, node) for node in nodes)]
    if unknown and not request.lenient:
        raise InputError(f"--devices names the node {unknown[0][:80]!r}, which is not there. {listing}")
    reachable = _reachable(nodes := _named(nodes, names))
    for name in () if request.lenient else names or ():
        if not any(answers_to(name, node) for node in reachable):
            silent = next(node for node in nodes if answers_to(name, node))
            raise InputError(f"node {silent} does not answer. {listing}")
    return reachable


def _named(nodes: list[Node], names: Collection[str] | None) -> list[Node]:
    return [
        node
        for node in nodes
        if names is None or node.is_home or any(answers_to(name, node) for name in names)
    ]


def _reachable(nodes: list[Node]) -> list[Node]:
    """Returns those that answer. Ray goes on listing a lost node for a while."""
    with ThreadPoolExecutor(len(nodes) or 1) as threads:
        return list(compress(nodes, threads.map(Node.is_reachable, nodes)))


def _what_is_free(node: Node, host: Host, free: Counter[str]) -> Host:
    """Returns the host with the lesser of what the node itself sees and what Ray has left."""
    cores, free_bytes = min(host.cores, int(free["CPU"])), min(host.free_bytes, int(free["memory"]))
    hidden = min(host.most_bytes, int(free["memory"])) - free_bytes
    named = replace(host, name=node.name, address=node.address, node=node.id)
    return replace(named, cores=cores, free_bytes=free_bytes, hidden_bytes=hidden)
