"""This is the planner's entry point. It turns a model and settings into a plan, and reads no weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pipe.formats.checkpoint import Checkpoint
from pipe.planning.advice import Advisor
from pipe.planning.cost.estimate import estimate
from pipe.planning.cost.model import Catalog, open_catalog
from pipe.planning.explain import rates, remarks
from pipe.planning.hardware.host import Host
from pipe.planning.hardware.machine import Machine
from pipe.planning.plan import Plan
from pipe.planning.refusal import refusal
from pipe.planning.search.choose_devices import Found, Search
from pipe.planning.search.choose_sizes import Fit
from pipe.planning.search.grow_context import cost_of_more, grow_context
from pipe.planning.search.limits import fits
from pipe.planning.search.parking import with_parking
from pipe.planning.search.speculation import mtp_drawback
from pipe.settings import Settings


def make_plan(checkpoint: Checkpoint, settings: Settings, hosts: Sequence[Host] = ()) -> Plan:
    """Returns the best plan for the `hosts`, whose first is the coordinator's, or else for this machine.

    A plan that does not fit is returned too, with its `shortfall`. All else that is wrong raises.
    """
    if settings.plan:
        from pipe.planning.saved import follow_saved  # pydantic is slow to import

        follow = partial(follow_saved, settings.plan, checkpoint, hosts=hosts)
        return _finished(_with_mtp_if_it_pays(follow, settings))
    catalog, machine = open_catalog(checkpoint, settings), Machine(hosts, settings, checkpoint)
    found = _search(catalog, machine)
    if fits(found.plan):
        plan = _finished(found)
    else:
        plan = replace(found.plan, shortfall=refusal(found.plan, catalog, found.placement.machine))
    if not settings.advises:
        return plan

    def replan(changed: Settings) -> Plan | None:
        other = _search(catalog, machine.asked(changed))
        return _with_copies(other) if fits(other.plan) else None

    advisor = Advisor(plan, machine, replan)
    longest = advisor.longest_context(catalog.model.trained_context)
    return replace(plan, advice=advisor.advice(), longest_context=longest)


def _search(catalog: Catalog, machine: Machine) -> Found:
    def find(settings: Settings) -> Found:
        return _best(catalog, machine if settings is machine.settings else machine.asked(settings))

    return _with_mtp_if_it_pays(find, machine.settings)


def _with_mtp_if_it_pays(find: Callable[[Settings], Found], settings: Settings) -> Found:
    found = find(settings)
    catalog = found.placement.catalog
    if not found.plan.mtp or settings.mtp != "auto" or (settings.draft and not catalog.draft):
        return _warning(found, *catalog.warnings)
    without = find(replace(settings, mtp="off"))
    drawback = mtp_drawback(found.plan, without.plan) if fits(found.plan) else "it does not fit"
    if not drawback:
        return found
    if not fits(without.plan):
        return without
    return _warning(without, f"the model's MTP head is not loaded, since {drawback}; --mtp on insists")


def _warning(found: Found, *warnings: str) -> Found:
    return found._replace(plan=replace(found.plan, warnings=(*found.plan.warnings, *warnings)))


def _best(catalog: Catalog, machine: Machine) -> Found:
    search, settings = Search(catalog, machine), machine.settings
    placement, sizes, plan = search.best()
    if not fits(plan) and plan.speculation and not (plan.mtp or settings.asks_for_drafts):
        return _best(catalog, machine.asked(replace(settings, speculation="off")))
    sizes, plan = grow_context(placement, Fit(sizes, plan))
    return Found(placement, sizes, replace(plan, warnings=(*search.manual.warnings, *plan.warnings)))


def _with_copies(found: Found) -> Plan:
    """Gives copies of the experts in VRAM their RAM. They come last, so that nothing gives way to them."""
    placement, sizes, plan = found
    return placement.again(sizes, plan, inclusive=True) if any(s.adaptive for s in plan.stages) else plan


def _finished(found: Found) -> Plan:
    placement, sizes, first = found
    if not first.fits:
        return first
    plan = _with_copies(found)
    return replace(
        with_parking(plan, placement.catalog),
        estimate=estimate(plan),
        rates=tuple(rates(plan, placement)),
        warnings=(*first.warnings, *remarks(plan, placement)),
        context_note=cost_of_more(placement, sizes, first),
    )
