"""This decides whether a plan uses speculative decoding, and what it sets aside for that."""

from collections.abc import Sequence

from pipe.errors import InputError
from pipe.planning.cost.model import Catalog
from pipe.planning.hardware.machine import Machine, Site
from pipe.planning.plan import SpeculationPlan
from pipe.protocol.sizes import micro_batches_in_flight

_USUAL_ROWS = 16  # as many as one call of the head takes


def plan_speculation(
    catalog: Catalog,
    machine: Machine,
    sites: Sequence[Site],
    workers: int,
    context: int,
    chunk: int,
    tight: bool,
) -> SpeculationPlan | None:
    """Returns what drafts need, or None without them.

    Where memory is `tight`, copies of recurrent state are planned only on request.
    """
    settings, is_recurrent = machine.settings, bool(catalog.whole.states)
    # Drafts change the micro-batches, and only the cpu back end rounds alike in all of those.
    on_gpu = any(site.gpu for site in sites)
    fixed = (on_gpu and settings.micro_batch and not settings.plan) or settings.backend == "torch"
    if settings.forbids_drafts or (not settings.asks_for_drafts and (fixed or (tight and is_recurrent))):
        return None
    least = settings.draft_min or 1
    rows = min(settings.draft_max + 1 if settings.draft_max else max(_USUAL_ROWS, least + 1), chunk)
    if least > rows:
        raise InputError(f"--draft-min {least} does not fit a micro-batch of {chunk} tokens")
    threads = settings.draft_threads or max(machine.cores(0) // 4, 1)
    return SpeculationPlan(
        rows,
        least,
        spare_states=micro_batches_in_flight(workers) if is_recurrent else 0,
        draft=catalog.draft.plan(context, threads) if catalog.draft else None,
    )
