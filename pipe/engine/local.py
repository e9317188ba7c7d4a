"""The local runtime: a plan's stages as threads of this process, on the same links as under Ray."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from pipe.engine.coordinator import Coordinator
from pipe.engine.stage import Stage
from pipe.engine.wiring import connect_coordinator, downstream_addresses
from pipe.planning.plan import Plan
from pipe.transport.ring import RingListener


@contextmanager
def run_locally(plan: Plan) -> Iterator[Coordinator]:
    plan.require_fit()
    stages = [Stage(plan, index) for index in range(len(plan.stages))]
    with closing(RingListener()) as results:
        downstream = downstream_addresses([stage.address for stage in stages], results.address)
        threads = [
            threading.Thread(target=stage.serve, args=(address,), name="pipe-stage", daemon=True)
            for stage, address in zip(stages, downstream, strict=True)
        ]
        for thread in threads:
            thread.start()
        coordinator = connect_coordinator(plan, stages[0].address, results)
    try:
        yield coordinator
    finally:
        coordinator.close()
        for thread in threads:
            thread.join()
