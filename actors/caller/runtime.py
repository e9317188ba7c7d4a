"""The Ray runtime runs a plan's workers as actors, on the same links as in the local runtime.

This is its entry point, in the caller's process.
"""

import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from actors.caller.recovery import LinkedWorkers, Recovery, described
from actors.caller.replanning import Replanner
from actors.caller.supervisor_client import SupervisorClient
from actors.protocol import ResourcesUnavailable, Supervision, SupervisorConfig, WorkerFailure
from pipe.engine.coordinator import Coordinator
from pipe.engine.speculation.draft_model import load_draft
from pipe.errors import InputError, PipelineError
from pipe.formats.checkpoint import Checkpoint
from pipe.planning.plan import Plan
from pipe.transport.network import Network

_LEAST_DESCRIPTORS = 64


@contextmanager
def run_on_ray(
    plan: Plan, announce: Callable[[Plan], None] = lambda plan: None, checkpoint: Checkpoint | None = None
) -> Iterator[Coordinator]:
    """Starts the workers, and yields their coordinator. `announce` gets each plan that replaces this one."""
    plan.require_fit()
    network, draft = Network(), load_draft(plan)
    with supervise(plan.address, plan.workers + bool(plan.cache_on(0))) as supervision:
        replanner = Replanner(supervision, plan, checkpoint)
        try:
            workers = _start_workers(supervision, replanner, network, announce)
        except WorkerFailure as failure:
            raise PipelineError(described(supervision.dismiss(failure))) from None
        recovery = Recovery(supervision, replanner, network, workers, announce, draft)

        def recover() -> None:
            with closing(supervision):  # a pipeline that has failed for good holds no GPU
                recovery.run()

        with closing(recovery.coordinator) as coordinator:
            threading.Thread(target=recover, name="pipe-recovery", daemon=True).start()
            yield coordinator


def supervise(address: str | None, workers: int = 0) -> closing[Supervision]:
    """Returns a supervisor: in this process if it has initialised Ray, or else in a process of its own."""
    _require_descriptors()
    config, ray = SupervisorConfig.from_this_process(address, workers), sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return closing(SupervisorClient(config, _show))
    from actors.supervisor.supervisor import Supervisor

    return closing(Supervisor(config, _show))


def _start_workers(
    supervision: Supervision, replanner: Replanner, network: Network, announce: Callable[[Plan], None]
) -> LinkedWorkers:
    try:
        return LinkedWorkers(supervision, replanner.at_first(), network)
    except ResourcesUnavailable:
        announce(plan := replanner.around_others())
    return LinkedWorkers(supervision, plan, network)


def _require_descriptors() -> None:
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < _LEAST_DESCRIPTORS:
        raise InputError(
            f"Ray needs {_LEAST_DESCRIPTORS} open files, and `ulimit -n` allows {limit}; raise it"
        )


def _show(text: str) -> None:
    with suppress(OSError, ValueError):  # a closed log must not end a pipeline that serves
        print(text, end="", file=sys.stderr, flush=True)
