"""The local runtime runs a plan's stages as threads of this process, on the same links as under Ray."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TypeVar

from pipe.backends.watchdog import join_unless_hung, run_unless_hung
from pipe.engine.coordinator import Coordinator
from pipe.engine.speculation.draft_model import load_draft
from pipe.formats.checkpoint import Checkpoint
from pipe.planning.plan import Plan
from pipe.transport.network import Network
from pipe.worker.links import LinkedPool, LinkedStage, coordinator_links, listen, stage_peers
from pipe.worker.loading import open_planned, stages_to_check_first, start_cache
from pipe.worker.stage import check_stage

_Result = TypeVar("_Result")


@contextmanager
def run_locally(plan: Plan, checkpoint: Checkpoint | None = None) -> Iterator[Coordinator]:
    """Loads a plan's workers and yields their coordinator. They stop when the block ends."""
    plan.require_fit()
    network, draft, indices = Network(), load_draft(plan), range(len(plan.stages))
    with ExitStack() as running:
        model = open_planned(plan, checkpoint)
        for index in stages_to_check_first(plan):
            _load(plan, index, partial(check_stage, plan, index, model))
        owner = running.enter_context(closing(start_cache(plan, model))) if plan.cache_on(0) else None
        cache = owner.cache if owner else None
        pool = LinkedPool(plan, 0, model, cache) if cache and plan.pool_on(0) else None
        stages = [
            _load(plan, index, partial(LinkedStage, plan, index, model, cache, network)) for index in indices
        ]
        del model  # its header is megabytes
        with closing(listen(plan, len(stages), network)) as results:
            pools = [pool.addresses] if pool else []
            peers = stage_peers([stage.address for stage in stages], pools, results.address)
            stopped = threading.Barrier(len(stages))

            def serve(index: int) -> None:
                try:
                    stages[index].serve(*peers[index])
                finally:
                    stopped.wait()
                    stages[index].stage.close()

            threads = [_start(partial(serve, index)) for index in indices]
            if pool:
                threads.append(_start(pool.serve))
            coordinator = Coordinator(
                plan, *coordinator_links(plan, stages[0].address, results, network), cache, draft=draft
            )
        on_gpus = {plan.stage_name(index): threads[index] for index in indices if _is_on_a_gpu(plan, index)}

        def watch() -> None:
            if trouble := join_unless_hung(on_gpus):
                coordinator.fail(f"{trouble}. With --runtime ray, such a stage is restarted")
            else:
                for thread in threads:
                    thread.join()

        running.callback(_start(watch).join)
        if owner:
            running.callback(owner.close)  # before the joins, so that no stage reads on through its chunk
        yield running.enter_context(closing(coordinator))


def _is_on_a_gpu(plan: Plan, index: int) -> bool:
    return plan.stages[index].device != "cpu"


def _start(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name="pipe-worker", daemon=True)
    thread.start()
    return thread


def _load(plan: Plan, index: int, load: Callable[[], _Result]) -> _Result:
    return run_unless_hung(plan.stage_name(index), load) if _is_on_a_gpu(plan, index) else load()
