"""Starts a plan on the runtime that it names, and says what is starting."""

import logging
from contextlib import AbstractContextManager

from pipe.engine.coordinator import Coordinator
from pipe.engine.local import run_locally
from pipe.planning.plan import Plan
from pipe.planning.sizes import format_size

log = logging.getLogger("pipe")


def run_plan(plan: Plan) -> AbstractContextManager[Coordinator]:
    plan.require_fit()
    log.info("%s", summary(plan))
    for index, stage in enumerate(plan.stages):
        size = format_size(stage.bytes)
        log.info(
            "%s: %s, %s back end, %d thread(s)", plan.stage_name(index), size, stage.backend, stage.threads
        )
    for warning in plan.warnings:
        log.warning("%s", warning)
    if plan.runtime == "local":
        return run_locally(plan)
    from actors.pipeline import run_on_ray  # slow to import

    return run_on_ray(plan)


def summary(plan: Plan) -> str:
    return (
        f"{plan.architecture}: context {plan.context}, {plan.parallel} sequence(s), micro-batches of "
        f"{plan.capacity.tokens}, {plan.runtime} runtime, instruction set {plan.instruction_set}"
    )
