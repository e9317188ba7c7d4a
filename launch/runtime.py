"""Starts a plan on the runtime that it names, and says what is starting."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from launch.paging_report import reporting
from pipe.engine.coordinator import Coordinator
from pipe.engine.local import run_locally
from pipe.formats.check import check_tensors
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf_reader import open_gguf
from pipe.planning.plan import Plan
from pipe.planning.sizes import format_size

log = logging.getLogger("pipe")


@contextmanager
def run_plan(plan: Plan, checkpoint: Checkpoint | None = None) -> Iterator[Coordinator]:
    plan.require_fit()
    log.info("%s", summary(plan))
    for index, stage in enumerate(plan.stages):
        size = format_size(stage.bytes)
        log.info(
            "%s: %s, %s back end, %d thread(s)", plan.stage_name(index), size, stage.backend, stage.threads
        )
    log.info("%s", memory_split(plan))
    for warning in plan.warnings:
        log.warning("%s", warning)
    if plan.check_tensors:
        check_tensors(open_gguf(Path(plan.model)), plan.reads)
    with _start(plan, checkpoint) as coordinator, reporting(coordinator):
        yield coordinator


def _start(plan: Plan, checkpoint: Checkpoint | None) -> AbstractContextManager[Coordinator]:
    if plan.runtime == "local":
        return run_locally(plan, checkpoint)
    from actors.pipeline import run_on_ray  # slow to import

    return run_on_ray(plan)


def memory_split(plan: Plan) -> str:
    on_host = [stage.memory for stage in plan.stages if stage.device == "cpu"]
    shares = {
        "weights": sum(memory.weights for memory in on_host),
        "KV and state": sum(memory.kv for memory in on_host),
        "buffers": sum(memory.buffers for memory in on_host),
        "processes": plan.process_bytes,
    }
    parts = [f"{name} {format_size(size)}" for name, size in shares.items()]
    if plan.cache:
        parts.append(f"expert cache {format_size(plan.cache.bytes)} ({plan.cache.share:.0%} of the experts)")
    return f"RAM: {format_size(plan.bytes_on('cpu'))} of {format_size(plan.ram_bytes)}: {', '.join(parts)}"


def summary(plan: Plan) -> str:
    return (
        f"{plan.architecture}: context {plan.context}, {plan.parallel} sequence(s), micro-batches of "
        f"{plan.capacity.tokens}, {plan.runtime} runtime, instruction set {plan.instruction_set}"
    )
