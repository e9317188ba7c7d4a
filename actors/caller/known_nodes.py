"""This remembers a launch's nodes from one survey to the next, in the caller's process."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from actors.caller.fetching import with_shards
from actors.protocol import ClusterSurvey, Supervision, SurveyRequest
from pipe.errors import InputError
from pipe.formats.io.direct import FileStamp
from pipe.planning.hardware.host import ModelFiles
from pipe.planning.plan import Plan

_FIRST_BAN_SECONDS, _LONGEST_BAN_SECONDS = 10.0, 3600.0


class _Ban(NamedTuple):
    cause: str
    seconds: float
    end: float


class KnownNodes:
    """These are the nodes that a launch has seen: their links, their files, and whether they could serve."""

    def __init__(self, supervision: Supervision, request: SurveyRequest, first: Plan) -> None:
        files = first.surveyed[0].files if first.surveyed else None
        self._supervision, self._request = supervision, request._replace(digest=files.digest if files else "")
        self._hosts = {host.node: host for host in first.surveyed}
        self._stamps: dict[str, tuple[FileStamp, ...]] = {}  # by name, which a node keeps when it comes back
        self._proven: set[str] = set()
        self._bans: dict[str, _Ban] = {}
        self.present = frozenset(self._hosts)

    def have_changed(self) -> bool:
        before, self.present = self.present, self._supervision.nodes(self._request.nodes, self.present)
        return self.present != before

    def survey(
        self, *, lenient: bool = True, only: Collection[str] | None = None, in_use: Collection[str] = ()
    ) -> ClusterSurvey:
        """Surveys the nodes, or `only` those of these addresses. Those `in_use` count as they were before."""
        found = self._supervision.survey(
            self._request._replace(
                nodes=self._request.nodes if only is None else tuple(only),
                lenient=lenient,
                earlier=list(self._hosts.values()),
                in_use=in_use,
                stamps=self._stamps,
                banned={node: ban.cause for node, ban in self._bans.items() if time.monotonic() < ban.end},
            )
        )
        surveyed = frozenset(host.node for host in found.hosts)
        if not surveyed.issuperset(in_use):
            raise InputError("a node that is in use did not answer the survey")
        hosts = [
            replace(host, files=host.files and self._as_first_run(host.files, host.node, host.name))
            for host in found.hosts
        ]
        self._hosts |= {host.node: host for host in hosts}
        if only is None and not in_use:
            self.present = surveyed
        return found._replace(hosts=hosts)

    def with_files(self, plan: Plan, wait: Callable[[], None] | None = None) -> Plan:
        """Returns the plan once its hosts have the shards that they read."""
        plan = with_shards(self._supervision, plan, self._stamps, wait)
        hosts = []
        for host in plan.hosts:
            stamps = self._as_first_run(ModelFiles(host.reads.stamps), host.node, host.name).stamps
            hosts.append(replace(host, reads=replace(host.reads, stamps=stamps)))
            self._stamps[host.name] = stamps
        return replace(plan, hosts=tuple(hosts))

    def note_serving(self, plan: Plan) -> None:
        self._proven.update(host.node for host in plan.hosts)

    def ban_newcomers(self, plan: Plan, cause: str) -> bool:
        """Leaves the plan's nodes that have never served out for a while. Returns whether there are any."""
        newcomers = {host.node for host in plan.hosts[1:]} - self._proven
        for node in newcomers:
            before = self._bans.get(node)
            seconds = min(2 * before.seconds, _LONGEST_BAN_SECONDS) if before else _FIRST_BAN_SECONDS
            self._bans[node] = _Ban(cause, seconds, time.monotonic() + seconds)
        return bool(newcomers)

    def _as_first_run(self, files: ModelFiles, node: str, name: str) -> ModelFiles:
        return files.as_before(self._stamps.get(name, ())) if node in self._proven else files
