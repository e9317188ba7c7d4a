"""This checks a plan against every memory limit that it must keep."""

from collections.abc import Iterator
from typing import NamedTuple

from pipe.planning.cost.process_memory import QUEUE_BYTES, grammar_bytes
from pipe.planning.plan import Plan
from pipe.units import format_size

# What is free drifts, and a saved plan, a rebuilt pipeline or another program must still find room.
_MOST_OF_FREE_RAM = 3 / 4


class Shortfall(NamedTuple):
    """This is what a stage, a GPU or a host needs, beside its limit."""

    who: str
    needed: int
    limit: int
    is_ram: bool  # of a whole host, and not of a GPU or a capped stage

    def __str__(self) -> str:
        needs, has, lacks = map(format_size, (self.needed, self.limit, self.needed - self.limit))
        return f"{self.who} needs {needs} and has {has}, {lacks} short"


def shortfalls(plan: Plan) -> list[Shortfall]:
    return [each for each in _demands(plan) if each.needed > each.limit]


def fits(plan: Plan) -> bool:
    return not shortfalls(plan)


def gpu_excess(plan: Plan) -> int:
    """Returns the bytes too many that no amount of RAM would cure."""
    return sum(each.needed - each.limit for each in shortfalls(plan) if not each.is_ram)


def ram_excess(plan: Plan) -> int:
    return sum(each.needed - each.limit for each in shortfalls(plan) if each.is_ram)


def spare_ram(plan: Plan, host: int) -> int:
    """Returns the bytes of a host's budget that what the plan could do without may still take."""
    budget = plan.hosts[host].ram_bytes
    spare = (
        budget - plan.bytes_on("cpu", host) - (0 if host else grammar_bytes(plan.vocab_size) + QUEUE_BYTES)
    )
    return int(max(spare, 0) * (1 if budget == plan.settings.ram else _MOST_OF_FREE_RAM))


def _demands(plan: Plan) -> Iterator[Shortfall]:
    for number, host in enumerate(plan.hosts):
        limits = {gpu.device: gpu.limit_bytes for gpu in host.gpus} | {"cpu": host.ram_bytes}
        for index, stage in enumerate(plan.stages):
            if stage.host == number and stage.limit_bytes < limits[stage.device]:
                yield Shortfall(plan.stage_name(index), stage.bytes, stage.limit_bytes, is_ram=False)
        for device, limit in limits.items():
            who = plan.device_name(device, number) if device != "cpu" else f"the host {host.name}".strip()
            yield Shortfall(who, plan.bytes_on(device, number), limit, is_ram=device == "cpu")
