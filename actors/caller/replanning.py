"""These functions plan for the hosts that are there: at first on a cluster, and again after a failure.

They run in the caller's process.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from actors.cluster.address import answers_to
from actors.protocol import ClusterSurvey, Supervision, SurveyRequest
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.locate import open_model
from pipe.planning.hardware.devices import named_gpus, parse_devices, wants_gpus
from pipe.planning.hardware.host import Host, probe_host
from pipe.planning.plan import Plan
from pipe.planning.planner import make_plan
from pipe.settings import Settings
from pipe.settings.manual import Manual


def cluster_planner(
    supervision: Supervision, checkpoint: Checkpoint, model: str, settings: Settings
) -> Callable[[Settings], Plan]:
    """Surveys the cluster once, and returns a function that plans on these settings' devices.

    `model` is the model's name on the other nodes.
    """
    found = supervision.survey(_survey_request(str(checkpoint.path), model, settings, lenient=False))
    return lambda asked: _plan(checkpoint, model, replace(asked, address=settings.address), found)


def plan_around_others(supervision: Supervision, plan: Plan) -> Plan:
    """Returns a new plan, for when another job has taken a part of what was free at planning."""
    checkpoint, settings = open_model(Path(plan.home.model)), _with_same_context(plan)
    return _fitting(cluster_planner(supervision, checkpoint, plan.model_name, settings), settings, plan)


def plan_after_failure(supervision: Supervision, plan: Plan, anew: bool) -> Plan:
    """Returns the same plan if it still fits and `anew` is false, or else a new one.

    No worker may be running.
    """
    settings = replace(_with_same_context(plan), plan=None)
    if plan.address:
        found = supervision.survey(_survey_request(plan.home.model, plan.model_name, settings, lenient=True))
    else:
        found = ClusterSurvey([_this_host(plan)], "")
    if not anew and _still_fits(plan, found.hosts):
        return plan
    settings = _on_what_remains(settings, plan, found.hosts)
    checkpoint = open_model(Path(plan.home.model))
    fresh = _fitting(partial(_plan, checkpoint, plan.model_name, found=found), settings, plan)
    return replace(fresh, settings=plan.settings)  # a node that comes back can then be used again


def _fitting(planner: Callable[[Settings], Plan], settings: Settings, before: Plan) -> Plan:
    """Returns a plan that fits, or raises. A default context took what was spare, so it may shrink now."""
    plan = planner(settings)
    if not plan.fits and before.settings.context is None:
        plan = planner(replace(settings, context=None))
    plan.require_fit()
    return plan


def _plan(checkpoint: Checkpoint, model: str, settings: Settings, found: ClusterSurvey) -> Plan:
    context = f"\nAsked for: --devices {settings.devices}. {found.inventory}" if found.inventory else ""
    try:
        plan = make_plan(checkpoint, settings, found.hosts)
    except InputError as error:
        raise InputError(f"{error}{context}") from None
    return replace(plan, model_name=model, shortfall=plan.shortfall and plan.shortfall + context)


def _survey_request(own_model: str, model: str, settings: Settings, lenient: bool) -> SurveyRequest:
    devices = parse_devices(settings.devices)
    nodes = tuple(device.node for device in devices if device.node) if devices else None
    return SurveyRequest(own_model, model, nodes, wants_gpus(settings.devices), lenient)


def _this_host(plan: Plan) -> Host:
    """Probes this host. The memory of Ray's running processes counts as free, since a plan includes them."""
    shards = [Path(stamp.path) for stamp in plan.home.reads.stamps]
    gpus = named_gpus(plan.settings.devices) if any(stage.gpu_uuid for stage in plan.stages) else ()
    host, in_use = probe_host(shards, gpus), 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            in_use += memory.rss - memory.shared
    return replace(
        host, free_bytes=host.free_bytes + min(in_use, plan.home.process_bytes) + plan.draft_bytes(0)
    )


def _with_same_context(plan: Plan) -> Settings:
    """Returns the plan's settings with its context fixed, since requests were accepted against it."""
    return replace(plan.settings, context=plan.context, runtime="ray")


def _still_fits(plan: Plan, hosts: Sequence[Host]) -> bool:
    present = {host.node: host for host in hosts}
    for number, own in enumerate(plan.hosts):
        host = present.get(own.node)
        if not host or plan.bytes_on("cpu", number) > host.free_bytes:
            return False
        free = {gpu.uuid: gpu.free_bytes for gpu in host.survey.gpus}
        on_gpus = [stage for stage in plan.stages if stage.host == number and stage.gpu_uuid]
        if any(plan.bytes_on(stage.device, number) > free.get(stage.gpu_uuid, 0) for stage in on_gpus):
            return False
    return True


def _on_what_remains(settings: Settings, plan: Plan, hosts: Sequence[Host]) -> Settings:
    """Returns the settings without lost nodes' devices, or a manual placement that counted on them."""
    devices = _remaining_devices(settings.devices, hosts)
    lost = {own.node for own in plan.hosts} - {host.node for host in hosts}
    if not lost and len(parse_devices(devices)) == len(parse_devices(settings.devices)):
        return settings
    return replace(settings, devices=devices, manual=Manual(), fit_target=settings.fit_target[:1])


def _remaining_devices(devices: str, hosts: Sequence[Host]) -> str:
    kept = [
        device.entry
        for device in parse_devices(devices)
        if not device.node or any(answers_to(device.node, host) for host in hosts)
    ]
    return ",".join(kept) or "auto"
