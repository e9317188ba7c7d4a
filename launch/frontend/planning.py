"""This opens a model by its name, and plans it for this machine or for a cluster."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from actors.cluster.address import cluster_address
from launch.frontend.overrides import check_overrides
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.hub.store import is_partial, pin
from pipe.formats.locate import DEFAULT_MODEL, open_model, pinned_name
from pipe.formats.preview import preview_model
from pipe.formats.sources import HubRepo, parse_source
from pipe.planning.plan import Plan
from pipe.planning.planner import make_plan
from pipe.planning.runnable import check_runnable
from pipe.settings import Settings
from pipe.settings.overrides import Overrides

ModelName = str | os.PathLike[str] | None
Planner = Callable[[Settings], Plan]


def open_or_default(model: ModelName, overrides: Overrides = (), whole: bool = True) -> Checkpoint:
    """Opens the model as its file has it. A hub model is fetched only if it can run with the `overrides`."""
    name = DEFAULT_MODEL if model is None else model
    return open_model(
        name, lambda header: check_runnable(header.overridden(overrides)), None if whole else ()
    )


def plan_model(model: ModelName, settings: Settings) -> tuple[Checkpoint, Plan]:
    """Returns the model's checkpoint and its plan, which may be one that does not fit."""
    checkpoint, planner = open_planner(model, settings)
    return checkpoint, planner(settings)


def open_planner(model: ModelName, settings: Settings) -> tuple[Checkpoint, Planner]:
    """Returns the checkpoint, with its metadata overridden, and a function that plans it.

    That can make several plans on these settings' devices, or on some of them, with one survey of a cluster.
    """
    address = cluster_address(settings)
    if settings.plan:
        from pipe.planning.saved import planned_model, with_saved_overrides  # pydantic is slow to import

        if model is None:
            model = planned_model(settings.plan)
            if isinstance(model, Path) and (name := pin(model)) and (address or is_partial(model)):
                model = name  # each node has a cache of its own
        settings = with_saved_overrides(settings.plan, settings)
    checkpoint = _open_for(settings, DEFAULT_MODEL if model is None else model, bool(address))
    check_overrides(checkpoint, settings)
    checkpoint = checkpoint.overridden(settings.overrides)
    if not address:
        return checkpoint, partial(make_plan, checkpoint)
    from actors.caller.replanning import cluster_planner
    from actors.caller.runtime import supervise  # slow to import

    with supervise(address) as supervision:
        settings = replace(settings, address=address)
        name = pinned_name(_name_for_other_nodes(model), checkpoint)
        return checkpoint, cluster_planner(supervision, checkpoint, name, settings)


def _open_for(settings: Settings, model: str | os.PathLike[str], on_cluster: bool) -> Checkpoint:
    reads_routers = settings.profile or settings.save_profile  # a profile knows its model by them
    # A cluster's nodes compare their copies of a path.
    if (
        settings.imagine
        and not reads_routers
        and (not on_cluster or isinstance(parse_source(model)[0], HubRepo))
    ):
        return preview_model(model)
    # On a cluster, this host too fetches its shards after planning, unless it reads other hosts' tensors.
    whole = reads_routers or settings.check_tensors or not on_cluster
    return open_or_default(model, settings.overrides, bool(whole))


def _name_for_other_nodes(model: ModelName) -> str:
    """Returns a name that holds on every node. Each has its own ~, working directory and hub cache."""
    name = os.fspath(DEFAULT_MODEL if model is None else model)
    if name.startswith("~") or (isinstance(model, str | None) and isinstance(parse_source(name)[0], HubRepo)):
        return name
    return str(Path(name).absolute())
