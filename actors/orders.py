"""What a caller tells the supervisor of its stages, and what it hears back. Needs no Ray."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pipe
from pipe.errors import InputError, PipelineError
from pipe.formats.direct import READ_DELAY
from pipe.native.loader import OVERRIDE
from pipe.planning.plan import Plan

# With the caller's two CUDA variables, cuda:N is the same card in an actor as it was to the planner.
_INHERITED = (OVERRIDE, READ_DELAY, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


@dataclass(frozen=True)
class Orders:
    plan: Plan
    results_address: str  # where the last stage sends
    search_path: list[str]
    environment: dict[str, str | None]  # None unsets

    @classmethod
    def from_this_process(cls, plan: Plan, results_address: str) -> "Orders":
        packages = str(Path(pipe.__file__).absolute().parents[1])
        search_path = [packages, *(entry for entry in map(str, sys.path) if Path(entry).is_absolute())]
        return cls(plan, results_address, search_path, {name: os.environ.get(name) for name in _INHERITED})

    def stage_environment(self, index: int) -> dict[str, str | None]:
        """The index after the last stage is the expert cache."""
        on_cpu = index == len(self.plan.stages) or self.plan.stages[index].device == "cpu"
        return self.environment | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})


class Printed(NamedTuple):
    """What a loading stage wrote to stderr."""

    text: str


class Loaded(NamedTuple):
    """Every stage has loaded, and the first one listens at this address."""

    address: str
    cache_address: str  # empty without an expert cache


Failure = InputError | PipelineError
Report = Printed | Loaded | Failure
