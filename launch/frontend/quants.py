"""This plans each quant of a hub repository from its header, so that they can be compared."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from actors.cluster.address import cluster_address
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.preview import Quant, quants_on_hub
from pipe.formats.sources import HubRepo, parse_source
from pipe.planning.hardware.host import Host
from pipe.planning.hardware.machine import this_host
from pipe.planning.plan import Estimate, Plan
from pipe.planning.planner import make_plan
from pipe.progress import progress
from pipe.settings import Settings

_AT_ONCE = 4  # a header takes some 30 MiB of RAM


@dataclass(frozen=True)
class ComparedQuant:
    """This is what the plan of one quant comes to."""

    name: str  # what follows the colon in MODEL
    bytes: int | None = None
    context: int | None = None
    experts: dict[str, float] | None = None  # the shares of their bytes in "vram", in "ram" and on "disk"
    estimate: Estimate | None = None
    refusal: str | None = None  # why it cannot run, or does not fit


def compare_quants(model: str | None, settings: Settings) -> list[ComparedQuant]:
    """Returns the quants by size, if `model` is a repository that has several and it names none."""
    repo, choice = (None, None) if model is None else parse_source(model)
    if not isinstance(repo, HubRepo) or choice or settings.plan or cluster_address(settings):
        return []
    settings = replace(settings, profile=None, save_profile=None)  # a profile belongs to one file
    hosts: list[Host] = []

    def plan(checkpoint: Checkpoint) -> Plan:
        hosts[:] = hosts or [replace(this_host(settings, checkpoint), files=None)]  # a survey takes seconds
        return make_plan(checkpoint, settings, hosts)

    def compared(quant: Quant, opened: Checkpoint | InputError) -> ComparedQuant:
        if isinstance(opened, InputError):
            return ComparedQuant(quant.name, refusal=str(opened))
        size = sum(tensor.nbytes for tensor in opened.stored.values())
        try:
            (planned := plan(opened)).require_fit()
        except InputError as error:
            return ComparedQuant(quant.name, size, refusal=str(error))
        return ComparedQuant(quant.name, size, planned.context, _expert_shares(planned), planned.estimate)

    try:
        with quants_on_hub(repo) as quants, progress("comparing the quants", len(quants)) as advance:
            rows: list[ComparedQuant] = []
            for first in range(0, len(quants) if quants[1:] else 0, _AT_ONCE):
                with ThreadPoolExecutor(_AT_ONCE) as threads:
                    some = quants[first : first + _AT_ONCE]
                    rows += map(compared, some, threads.map(_open, some))
                advance(len(some))
    except InputError as error:  # a cached model can still be planned
        logging.getLogger("pipe").info("no quants are compared: %s", error)
        return []
    return sorted(rows, key=lambda row: (row.bytes is None, row.bytes or 0))


def _open(quant: Quant) -> Checkpoint | InputError:
    try:
        return quant.open()
    except InputError as error:
        return error


def _expert_shares(plan: Plan) -> dict[str, float] | None:
    in_vram = on_disk = total = 0.0
    for stage in plan.stages:
        own, pooled, read = stage.cost.in_prefill
        in_vram += 0 if stage.device == "cpu" else own.bytes
        on_disk, total = on_disk + read.bytes, total + own.bytes + pooled.bytes
    if not total:
        return None
    return {
        "vram": in_vram / total,
        "ram": max(total - in_vram - on_disk, 0) / total,
        "disk": on_disk / total,
    }
