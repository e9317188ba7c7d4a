"""This starts a plan on the runtime that it names, and says what is starting."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from launch.output.paging_report import reporting
from launch.output.plan_text import announce
from pipe.backends.watchdog import timeout_seconds
from pipe.engine.coordinator import Coordinator
from pipe.engine.local import run_locally
from pipe.formats.check import check_tensors
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.io.virtual import prepare_experts
from pipe.formats.locate import open_model
from pipe.planning.plan import Plan


@contextmanager
def run_plan(
    plan: Plan, checkpoint: Checkpoint | None = None, replanned: Callable[[Plan], None] = lambda plan: None
) -> Iterator[Coordinator]:
    """Loads the model as planned and yields its coordinator. The workers end with the block.

    `replanned` gets each plan that takes this one's place.
    """
    plan.require_fit()
    timeout_seconds()  # refuses a bad value before any worker starts
    announce(plan)
    if plan.cache_on(0) and checkpoint:
        prepare_experts(checkpoint)  # here, where its progress shows
    if plan.check_tensors:
        check_tensors(open_model(Path(plan.home.model)), plan.home.reads)
    with _start(plan, checkpoint, replanned) as coordinator, reporting(coordinator):
        yield coordinator


def _start(
    plan: Plan, checkpoint: Checkpoint | None, replanned: Callable[[Plan], None]
) -> AbstractContextManager[Coordinator]:
    if plan.runtime == "local":
        return run_locally(plan, checkpoint)
    from actors.caller.runtime import run_on_ray  # slow to import

    def follow(fresh: Plan) -> None:
        announce(fresh)
        replanned(fresh)

    return run_on_ray(plan, follow, checkpoint)
