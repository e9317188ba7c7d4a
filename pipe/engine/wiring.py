"""How every runtime joins its stages and the coordinator into one loop of links."""

from collections.abc import Sequence

from pipe.engine.coordinator import Coordinator
from pipe.experts.cache import ExpertCache
from pipe.planning.plan import Plan
from pipe.transport.ring import RingListener, RingSender


def downstream_addresses(stage_addresses: Sequence[str], results_address: str) -> list[str]:
    """Where each stage sends its output."""
    return [*stage_addresses[1:], results_address]


def connect_coordinator(
    plan: Plan, first_address: str, results: RingListener, experts: ExpertCache | None
) -> Coordinator:
    first_stage = RingSender(first_address, plan.links[0])
    try:
        return Coordinator(plan, first_stage, results.accept(), experts)
    except BaseException:
        first_stage.close()
        raise
