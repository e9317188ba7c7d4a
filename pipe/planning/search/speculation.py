"""This decides whether a plan uses speculative decoding, and what it sets aside for that."""

from collections.abc import Sequence

from pipe.errors import InputError
from pipe.planning.cost.estimate import TYPICAL_CONTEXT, estimate
from pipe.planning.cost.model import Catalog
from pipe.planning.hardware.machine import Machine, Site
from pipe.planning.plan import Plan, SpeculationPlan
from pipe.protocol.sizes import MAX_CHAIN

_USUAL_ROWS = 16  # as many as one call of the head takes
_USUAL_ROLLBACK = 8  # each row adds 2 to 5% to a block of recurrent state
_ASSUMED_ACCEPTANCE, _LEAST_GAIN = 0.8, 1.05
_LEAST_KEPT = 0.8  # of prefill's speed, and of a context that is less than ample
_AMPLE_CONTEXT = 32768


def plan_speculation(
    catalog: Catalog,
    machine: Machine,
    sites: Sequence[Site],
    context: int,
    chunk: int,
    tight: bool,
) -> SpeculationPlan | None:
    """Returns what drafts need, or None without them.

    Where memory is `tight`, recurrent state can roll back only on request, or for an MTP head.
    """
    settings, is_recurrent = machine.settings, bool(catalog.whole.states)
    has_mtp = bool(catalog.mtp) and settings.mtp != "off"
    # Drafts change the micro-batches, and only the cpu back end rounds alike in all of those.
    on_gpu = any(site.gpu for site in sites)
    fixed = (on_gpu and settings.micro_batch and not settings.plan) or settings.backend == "torch"
    if settings.forbids_drafts or (
        not settings.asks_for_drafts and (fixed or (tight and is_recurrent and not has_mtp))
    ):
        return None
    least = settings.draft_min or 1
    rows = min(settings.draft_max + 1 if settings.draft_max else max(_USUAL_ROWS, least + 1), chunk)
    if least > rows:
        raise InputError(f"--draft-min {least} does not fit a micro-batch of {chunk} tokens")
    rollback_rows = max(_USUAL_ROLLBACK, (settings.draft_max or least) + 1)
    threads = settings.draft_threads or max(machine.cores(0) // 4, 1)
    return SpeculationPlan(
        rows,
        least,
        rollback_rows=rollback_rows if is_recurrent else 0,
        draft=catalog.draft.plan(context, threads) if catalog.draft else None,
    )


def mtp_drawback(plan: Plan, without: Plan) -> str | None:
    """Says why a plan with the MTP head, which fits, is not worth more than the one `without`."""
    assert plan.mtp and plan.speculation
    if not (counts := range(plan.speculation.least_drafts, min(plan.speculation.rows - 1, MAX_CHAIN) + 1)):
        return "-ub or --draft-min leaves no room for its drafts"
    own, other = estimate(plan), estimate(without)
    least_context = _AMPLE_CONTEXT if without.context >= _AMPLE_CONTEXT else _LEAST_KEPT * without.context
    if plan.context < least_context:
        return "its memory would shorten the context"
    if own.prefill_tokens_per_second < _LEAST_KEPT * other.prefill_tokens_per_second:
        return "it would slow prompts down"
    speed = max(_decode_speed(plan, own.decode_tokens_per_second, drafts) for drafts in counts[:3])
    if speed < _LEAST_GAIN * other.decode_tokens_per_second:
        return "it is not expected to make decode faster"
    return None


def _decode_speed(plan: Plan, plain_speed: float, drafts: int) -> float:
    """Returns the expected tokens a second, if the MTP head makes so many drafts for each pass."""
    assert plan.mtp
    one, all_rows = (
        sum(stage.cost.seconds(rows, 1, TYPICAL_CONTEXT) for stage in plan.stages) for rows in (1, drafts + 1)
    )
    tokens = sum(_ASSUMED_ACCEPTANCE**draft for draft in range(drafts + 1))
    return tokens / (1 / plain_speed + all_rows - one + drafts * plan.mtp.draft_seconds)
