"""What a user's flags or rules settle. The planner decides the rest."""

from dataclasses import dataclass

from pipe.planning.hardware.devices import Device


@dataclass(frozen=True)
class Pins:
    stages: tuple[tuple[Device, range], ...] | None = None  # in order, covering every layer once
    # Routed experts of these layers live on the host, and those of all other layers in their stages.
    host_experts: frozenset[int] | None = None
    warnings: tuple[str, ...] = ()
