"""This is the planner's entry point. It turns a model and settings into a plan, and reads no weights."""

from collections.abc import Sequence
from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.planning.cost.estimate import estimate
from pipe.planning.cost.model import open_catalog
from pipe.planning.explain import refusal, remarks
from pipe.planning.hardware.devices import named_gpus
from pipe.planning.hardware.host import Host, probe_host
from pipe.planning.hardware.machine import Machine
from pipe.planning.plan import Plan
from pipe.planning.search.choose_devices import Found, Search
from pipe.planning.search.choose_sizes import Fit
from pipe.planning.search.grow_context import cost_of_more, grow_context
from pipe.planning.search.limits import fits
from pipe.planning.search.parking import with_parking
from pipe.settings import Settings


def make_plan(checkpoint: Checkpoint, settings: Settings, hosts: Sequence[Host] = ()) -> Plan:
    """Returns the best plan for the `hosts`, whose first is the coordinator's, or else for this machine.

    A plan that does not fit is returned too, with its `shortfall`. All else that is wrong raises.
    """
    if settings.plan:
        from pipe.planning.saved import follow_saved  # pydantic is slow to import

        placement, sizes, plan = follow_saved(settings.plan, checkpoint, settings, hosts)
    else:
        placement, sizes, plan = _search(checkpoint, settings, hosts)
    if not plan.fits:
        return plan
    warnings, note = plan.warnings, cost_of_more(placement, sizes, plan)
    # Copies of the experts in VRAM get their RAM last, so that nothing else gives way to them.
    if any(stage.adaptive for stage in plan.stages):
        plan = placement.again(sizes, plan, inclusive=True)
    warnings = (*warnings, *remarks(plan, placement))
    plan = with_parking(plan, placement.catalog.whole)
    return replace(plan, estimate=estimate(plan), warnings=warnings, context_note=note)


def _search(checkpoint: Checkpoint, settings: Settings, hosts: Sequence[Host]) -> Found:
    catalog = open_catalog(checkpoint, settings)
    machine = Machine(hosts or [probe_host(gpus=named_gpus(settings.devices))], settings, checkpoint.shards)
    search = Search(catalog, machine)
    placement, sizes, plan = search.best()
    if not fits(plan) and plan.speculation and not settings.asks_for_drafts:
        return _search(checkpoint, replace(settings, speculation="off"), machine.hosts)
    sizes, plan = grow_context(placement, Fit(sizes, plan))
    warnings = (*search.manual.warnings, *plan.warnings)
    shortfall = None if fits(plan) else refusal(plan, catalog, machine)
    return Found(placement, sizes, replace(plan, warnings=warnings, shortfall=shortfall))
