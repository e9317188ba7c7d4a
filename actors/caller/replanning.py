"""This plans for the hosts that are there: at first on a cluster, and again when they change.

It runs in the caller's process.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from actors.caller.fetching import is_on_hub
from actors.caller.known_nodes import KnownNodes
from actors.cluster.address import answers_to
from actors.protocol import ClusterSurvey, ResourcesUnavailable, Supervision, SurveyRequest
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.locate import open_model
from pipe.planning.cost.estimate import estimate
from pipe.planning.hardware.devices import named_gpus, parse_devices, wants_gpus
from pipe.planning.hardware.host import Host, expected_stamps, probe_files, probe_host
from pipe.planning.plan import HostPlan, Plan
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.manual import Manual

_REMEMBERED_WARNINGS = 64
_WORTH_A_RESTART = 1.1  # in the estimated speed
# A node that has just joined may not offer all that it has yet. The pause doubles after each survey.
_FIRST_PAUSE_SECONDS, _SETTLED_SECONDS, _LONGEST_PAUSE_SECONDS = 4.0, 16.0, 300.0

log = logging.getLogger("pipe")


def cluster_planner(
    supervision: Supervision, checkpoint: Checkpoint, model: str, settings: Settings
) -> Callable[[Settings], Plan]:
    """Surveys the cluster once, and returns a function that plans on these settings' devices.

    `model` is the model's name on the other nodes.
    """
    found = supervision.survey(_survey_request(str(checkpoint.path), model, settings))
    return lambda asked: _plan(checkpoint, model, replace(asked, address=settings.address), found)


class Replanner:
    """This makes all plans that follow a launch's first, each with that one's settings, context and files."""

    def __init__(self, supervision: Supervision, planned: Plan, checkpoint: Checkpoint | None = None) -> None:
        """Takes the planned `checkpoint` if the caller holds it anyway, since a header is megabytes."""
        self._supervision, self._first, self._checkpoint = supervision, planned, checkpoint
        # Requests were accepted against the context.
        self._settings = replace(planned.settings, context=planned.context, runtime="ray")
        request = _survey_request(planned.home.model, planned.model_name, self._settings)
        self.nodes = KnownNodes(supervision, request, planned)
        self._pause, self._next_survey = _FIRST_PAUSE_SECONDS, math.inf
        self._warned: list[str] = []

    def at_first(self) -> Plan:
        return self.nodes.with_files(self._first)

    def around_others(self) -> Plan:
        """Returns a new first plan, for when another job has taken a part of what was free at planning."""
        self._first = self._fitting(self._open(), self._settings, self.nodes.survey(lenient=False))
        return self.at_first()

    def after_failure(self, plan: Plan, anew: bool, least_context: int, settles_for_less: bool) -> Plan:
        """Returns the same plan if it still fits and `anew` is false, or else a new one.

        No worker may be running. ResourcesUnavailable says what to wait for. Dead workers are slow to free
        their memory, so with all nodes there, a worse plan is returned only if it `settles_for_less`.
        """
        self._pause, self._next_survey = _FIRST_PAUSE_SECONDS, time.monotonic() + _FIRST_PAUSE_SECONDS
        here = [] if plan.address else [_this_host(plan)]
        if not anew and _fits_on(plan, here or self._own_hosts(plan)):
            return plan
        found = ClusterSurvey(here, "") if here else self.nodes.survey()
        checkpoint, lost = self._open(), self._lost(found.hosts)
        try:
            fresh = self._fitting(checkpoint, self._on_what_remains(found.hosts), found)
            if fresh.context < least_context:
                raise InputError(f"only a context of {fresh.context} fits, which an open request exceeds")
            if not (anew or lost or settles_for_less) and self._is_better(plan, fresh):
                raise InputError("less is free than before")
        except InputError as error:
            awaited = " and ".join(f"node {host}{_why_absent(host, found)}" for host in lost)
            raise ResourcesUnavailable(str(error), awaited or "free memory") from None
        try:
            return self._fetched(fresh)
        except InputError as error:  # the hub too may come back
            raise ResourcesUnavailable(str(error), "the model's shards") from None

    def improved(self, plan: Plan) -> Plan | None:
        """Returns a better plan than the running one, if a node has come or become free."""
        if self.nodes.have_changed():
            self._pause, self._next_survey = _FIRST_PAUSE_SECONDS, 0
        in_use = frozenset(host.node for host in plan.hosts)
        if time.monotonic() < self._next_survey or self.nodes.present <= in_use:
            return None
        goes_on = self._pause <= _SETTLED_SECONDS or self._is_better(self._first, plan)
        self._next_survey = time.monotonic() + self._pause if goes_on else math.inf
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        try:
            found = self.nodes.survey(in_use=in_use)
            for name, why in found.left_out.items():
                self._warn_once(f"node {name} is left out: {why}")
            fresh = self._fitting(self._open(), self._on_what_remains(found.hosts), found)
            if self._is_better(fresh, plan):
                return self._fetched(fresh, wait=partial(self._supervision.watch, 1.0))
        except InputError as error:
            self._warn_once(f"the plan stays as it is: {error}")
        return None

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            log.warning("%s", warning)
        self._warned = [*self._warned, warning][-_REMEMBERED_WARNINGS:]

    def _own_hosts(self, plan: Plan) -> list[Host]:
        """Surveys only the plan's own nodes, if all are there, so that no other holds a recovery up."""
        addresses = [host.address for host in plan.hosts]
        are_there = self._supervision.nodes(addresses, ()).issuperset(host.node for host in plan.hosts)
        return self.nodes.survey(only=addresses).hosts if are_there else []

    def _open(self) -> Checkpoint:
        return self._checkpoint or open_model(Path(self._first.home.model)).overridden(self._first.overrides)

    def _fitting(self, checkpoint: Checkpoint, settings: Settings, found: ClusterSurvey) -> Plan:
        """Returns a plan that fits, or raises. A default context took what was spare, so it may shrink."""
        first = self._first
        plan = _plan(checkpoint, first.model_name, settings, found)
        if not plan.fits and first.settings.context is None:
            plan = _plan(checkpoint, first.model_name, replace(settings, context=None), found)
        plan.require_fit()
        return replace(plan, settings=first.settings)

    def _fetched(self, plan: Plan, wait: Callable[[], None] | None = None) -> Plan:
        try:
            return self.nodes.with_files(plan, wait)
        except InputError as error:
            self.nodes.ban_newcomers(plan, str(error))
            raise

    def _on_what_remains(self, hosts: Sequence[Host]) -> Settings:
        """Returns the settings without lost nodes' devices, or a manual placement that counted on them."""
        settings = replace(self._settings, plan=None)
        devices = _remaining_devices(settings.devices, hosts)
        if not self._lost(hosts) and len(parse_devices(devices)) == len(parse_devices(settings.devices)):
            return settings
        return replace(settings, devices=devices, manual=Manual(), fit_target=settings.fit_target[:1])

    def _lost(self, hosts: Sequence[Host]) -> list[HostPlan]:
        """Returns the first plan's hosts that are not there. One that has come back has only its old name."""
        return [own for own in self._first.hosts if own.name not in {host.name for host in hosts}]

    def _is_better(self, fresh: Plan, plan: Plan) -> bool:
        if fresh.context != plan.context:
            return fresh.context > plan.context
        if parse_devices(self._settings.devices):  # what was asked for is best
            return len(fresh.stages) > len(plan.stages) or _nodes_in(fresh) > _nodes_in(plan)
        new, old = estimate(fresh), estimate(plan)
        return (
            new.decode_tokens_per_second > _WORTH_A_RESTART * old.decode_tokens_per_second
            or new.prefill_tokens_per_second > _WORTH_A_RESTART * old.prefill_tokens_per_second
        )


def _why_absent(host: HostPlan, found: ClusterSurvey) -> str:
    if why := found.left_out.get(host.name):
        return f", which is left out ({why})"
    return "" if host.name in found.listed else ", which Ray has given up and which needs a new `ray start`"


def _nodes_in(plan: Plan) -> set[str]:
    return {host.name for host in plan.hosts}


def _plan(checkpoint: Checkpoint, model: str, settings: Settings, found: ClusterSurvey) -> Plan:
    context = f"\nAsked for: --devices {settings.devices}. {found.inventory}" if found.inventory else ""
    hosts = found.hosts
    if is_on_hub(model):
        stamps = expected_stamps(checkpoint)
        hosts = [replace(host, files=host.files and replace(host.files, stamps=stamps)) for host in hosts]
    try:
        plan = make_plan(checkpoint, settings, hosts)
    except InputError as error:
        raise InputError(f"{error}{context}") from None
    shortfall = plan.shortfall and plan.shortfall + context
    return replace(plan, model_name=model, shortfall=shortfall, surveyed=tuple(found.hosts))


def _survey_request(own_model: str, model: str, settings: Settings) -> SurveyRequest:
    devices = parse_devices(settings.devices)
    nodes = tuple(device.node for device in devices if device.node) if devices else None
    return SurveyRequest(own_model, "" if is_on_hub(model) else model, nodes, wants_gpus(settings.devices))


def _this_host(plan: Plan) -> Host:
    """Probes this host. The memory of Ray's running processes counts as free, since a plan includes them."""
    stamps = plan.home.reads.stamps
    files = probe_files([Path(stamp.path) for stamp in stamps]).as_before(stamps)
    gpus = named_gpus(plan.settings.devices) if any(stage.gpu_uuid for stage in plan.stages) else ()
    host, in_use = replace(probe_host(gpus=gpus), files=files), 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            in_use += memory.rss - memory.shared
    return replace(
        host, free_bytes=host.free_bytes + min(in_use, plan.home.process_bytes) + plan.draft_bytes(0)
    )


def _fits_on(plan: Plan, hosts: Sequence[Host]) -> bool:
    present = {host.node: host for host in hosts}
    for number, own in enumerate(plan.hosts):
        host = present.get(own.node)
        if not host or plan.most_ram(number) > (host.most_bytes if plan.settings.ram else host.free_bytes):
            return False
        free = {gpu.uuid: gpu.free_bytes for gpu in host.survey.gpus}
        on_gpus = [stage for stage in plan.stages if stage.host == number and stage.gpu_uuid]
        if any(plan.bytes_on(stage.device, number) > free.get(stage.gpu_uuid, 0) for stage in on_gpus):
            return False
    return True


def _remaining_devices(devices: str, hosts: Sequence[Host]) -> str:
    kept = [
        device.entry
        for device in parse_devices(devices)
        if not device.node or any(answers_to(device.node, host) for host in hosts)
    ]
    return ",".join(kept) or "auto"
