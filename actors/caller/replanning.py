"""Plans over the hosts that are there: at first on a cluster, and again when some are lost."""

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
from pipe.planning.manual.request import Manual
from pipe.planning.plan import Plan
from pipe.planning.planner import make_plan
from pipe.settings import Settings


def cluster_planner(
    supervision: Supervision, checkpoint: Checkpoint, model: str, settings: Settings
) -> Callable[[Settings], Plan]:
    """Surveys once, for any plans on these settings' devices. `model` is its name on the other nodes."""
    found = supervision.survey(_inquiry(str(checkpoint.path), model, settings, lenient=False))
    return lambda asked: _plan(checkpoint, model, replace(asked, address=settings.address), found)


def plan_around_others(supervision: Supervision, plan: Plan) -> Plan:
    """Another job has taken a part of what was free at planning."""
    checkpoint, settings = open_model(Path(plan.home.model)), _same_promises(plan)
    return _fitting(cluster_planner(supervision, checkpoint, plan.model_name, settings), settings, plan)


def plan_after_breakdown(supervision: Supervision, plan: Plan, anew: bool) -> Plan:
    """The same plan for as long as it fits, unless `anew`. No worker may be running."""
    if not plan.settings:
        return plan
    settings = replace(_same_promises(plan), plan=None)
    if plan.address:
        found = supervision.survey(_inquiry(plan.home.model, plan.model_name, settings, lenient=True))
    else:
        found = ClusterSurvey([_this_host(plan)], "")
    if not anew and _still_fits(plan, found.hosts):
        return plan
    settings = _on_what_remains(settings, plan, found.hosts)
    checkpoint = open_model(Path(plan.home.model))
    fresh = _fitting(partial(_plan, checkpoint, plan.model_name, found=found), settings, plan)
    return replace(fresh, settings=plan.settings)  # a node that comes back can then be used again


def _fitting(planner: Callable[[Settings], Plan], settings: Settings, before: Plan) -> Plan:
    """A default context took what was spare at the time, so it may shrink now."""
    assert before.settings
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


def _inquiry(own_model: str, model: str, settings: Settings, lenient: bool) -> SurveyRequest:
    devices = parse_devices(settings.devices)
    nodes = tuple(device.node for device in devices if device.node) if devices else None
    return SurveyRequest(own_model, model, nodes, wants_gpus(settings.devices), lenient)


def _this_host(plan: Plan) -> Host:
    """A plan counts Ray's processes, which are running already, so their memory is the plan's to use."""
    shards = [Path(stamp.path) for stamp in plan.home.reads.stamps]
    assert plan.settings
    gpus = named_gpus(plan.settings.devices) if any(stage.card for stage in plan.stages) else ()
    host, in_use = probe_host(shards, gpus), 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            in_use += memory.rss - memory.shared
    return replace(
        host, free_bytes=host.free_bytes + min(in_use, plan.home.process_bytes) + plan.draft_bytes(0)
    )


def _same_promises(plan: Plan) -> Settings:
    """Requests have been accepted against this context."""
    assert plan.settings
    return replace(plan.settings, context=plan.context, runtime="ray")


def _still_fits(plan: Plan, hosts: Sequence[Host]) -> bool:
    present = {host.node: host for host in hosts}
    for number, own in enumerate(plan.hosts):
        host = present.get(own.node)
        if not host or plan.bytes_on("cpu", number) > host.free_bytes:
            return False
        free = {gpu.uuid: gpu.free_bytes for gpu in host.survey.gpus}
        on_gpus = [stage for stage in plan.stages if stage.host == number and stage.card]
        if any(plan.bytes_on(stage.device, number) > free.get(stage.card, 0) for stage in on_gpus):
            return False
    return True


def _on_what_remains(settings: Settings, plan: Plan, hosts: Sequence[Host]) -> Settings:
    """Without the devices of lost nodes. A placement by hand counted on those, so it is given up."""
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
