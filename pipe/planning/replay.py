"""Builds a saved plan again, for the machine as it is now."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.planning.cost.estimate import estimate
from pipe.planning.cost.model import Catalog, open_catalog
from pipe.planning.explain import remarks
from pipe.planning.hardware.devices import named_cards, parse_devices
from pipe.planning.hardware.host import Host, probe_host
from pipe.planning.hardware.machine import Machine, Site
from pipe.planning.plan import Plan
from pipe.planning.saved import SavedPlan, read_plan, tensor_digest, with_saved_overrides
from pipe.planning.search.build_plan import Part, Sizes
from pipe.planning.search.grow_context import cost_of_more
from pipe.planning.search.limits import shortfalls
from pipe.planning.search.place_layers import Placement, assemble
from pipe.settings import MAX_CONTEXT, Settings


def follow_saved(path: Path, checkpoint: Checkpoint, asked: Settings, hosts: Sequence[Host]) -> Plan:
    saved = read_plan(path)
    asked = with_saved_overrides(path, asked)
    checkpoint = checkpoint.overridden(asked.overrides)
    if saved.tensors != tensor_digest(checkpoint):
        raise InputError(
            f"{path} is a plan for other tensors ({saved.model!r}) than those of {checkpoint.path}"
        )
    if (
        asked.devices not in ("auto", saved.devices)
        or asked.experts not in ("auto", saved.settings.experts)
        or asked.manual.places_anything
    ):
        raise InputError(
            "--plan settles the placement, so leave out --devices, --experts and placement by hand"
        )
    try:
        settings = _merged(saved, asked)
        devices = parse_devices(settings.devices)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    catalog = open_catalog(checkpoint, settings)
    machine = Machine(hosts or [probe_host(cards=named_cards(settings.devices))], settings, checkpoint.shards)
    sites = machine.sites(devices)
    if list(settings.fit_target) == saved.fit_target:
        sites = tuple(map(_with_half_margin, sites))
    parts = _parts(path, saved, catalog, sites)
    assert settings.context is not None and settings.parallel and settings.micro_batch
    context = settings.context or min(catalog.model.trained_context, MAX_CONTEXT)
    snapshots = saved.snapshots if asked.snapshots is None else asked.snapshots * settings.parallel
    snapshots *= settings.cache_prompt and bool(catalog.whole.states)
    sizes = Sizes(context, settings.parallel, snapshots, settings.micro_batch, saved.rows_on_demand)
    paging = {site.host for site, stage in zip(sites, saved.stages, strict=True) if stage.paged}
    plan = replace(assemble(catalog, machine, sites, sizes, parts, paging), settings=settings)
    if short := "; ".join(map(str, shortfalls(plan))):
        if plan.speculation and not asked.asks_for_drafts:  # it may have been made without room for them
            return follow_saved(path, checkpoint, replace(asked, speculation="off"), hosts)
        return replace(
            plan, shortfall=f"the plan in {path} does not fit now: {short}. Leave out --plan to plan anew"
        )
    placement = Placement(catalog, machine, sites)
    warnings = (*asked.manual.notes, *remarks(plan, placement))
    note = cost_of_more(placement, sizes, plan)
    return replace(plan, estimate=estimate(plan), warnings=warnings, context_note=note)


def _merged(saved: SavedPlan, asked: Settings) -> Settings:
    """What the command line gives comes first."""
    stored: dict[str, Any] = saved.settings.model_dump() | {
        "devices": saved.devices,
        "micro_batch": saved.micro_batch,
        "fit_target": tuple(saved.fit_target),
    }
    unset = Settings()
    open_names = [
        name for name in stored.keys() - asked.given if getattr(asked, name) == getattr(unset, name)
    ]
    if asked.micro_batch and not asked.asks_for_drafts:  # later on, a saved -ub looks like a given one
        asked = replace(asked, speculation="off")
    return replace(asked, **{name: stored[name] for name in open_names})


def _with_half_margin(site: Site) -> Site:
    """A plan fills a card to its margin, and what is free drifts from day to day."""
    half = site.margin_bytes // 2
    return replace(
        site,
        limit_bytes=site.limit_bytes + half,
        device_bytes=site.device_bytes + half,
        margin_bytes=site.margin_bytes - half,
    )


def _parts(path: Path, saved: SavedPlan, catalog: Catalog, sites: Sequence[Site]) -> list[Part]:
    if len(sites) != len(saved.stages):
        raise InputError(f"{path}: each stage must name one device")
    parts, start, count = [], 0, catalog.model.layer_count
    for index, (stage, site) in enumerate(zip(saved.stages, sites, strict=True)):
        first, last = stage.layers
        if not first == start <= last < count or (index == len(sites) - 1 and last != count - 1):
            raise InputError(
                f"{path}: stage {index} breaks the order; layers 0 to {count - 1} must each appear once"
            )
        outside = {pair[0]: pair[1] for pair in stage.outside}
        for layer, kept in outside.items():
            if not (first <= layer <= last and layer in catalog.mixtures):
                raise InputError(f"{path}: stage {index} has no experts in layer {layer}")
            if kept >= (catalog.expert_count(layer) if site.card else 1):
                raise InputError(f"{path}: stage {index} cannot keep {kept} of the experts of layer {layer}")
        parts.append(Part(range(first, start := last + 1), tuple(sorted(outside.items()))))
    return parts
