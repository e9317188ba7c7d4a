"""The plan: plain data, from which everything that runs is built."""

from dataclasses import asdict, dataclass
from typing import Any

from pipe.backends.backend import Footprint
from pipe.errors import InputError
from pipe.models.rope import RopeOverrides
from pipe.program.batch import Capacity
from pipe.transport.link import LinkSize

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StagePlan:
    device: str
    backend: str
    layers: tuple[int, int]  # the first and the last
    threads: int
    memory: Footprint
    limit_bytes: int  # stages on one device also share its free memory

    @property
    def bytes(self) -> int:
        return self.memory.total


@dataclass(frozen=True)
class Plan:
    model: str  # the path of the GGUF file, or of its first shard
    architecture: str
    vocab_size: int
    rope: RopeOverrides
    runtime: str  # "ray" or "local"
    instruction_set: str
    context: int
    parallel: int
    capacity: Capacity
    state_groups: tuple[str, ...]  # each has its own block table
    stages: tuple[StagePlan, ...]
    links: tuple[LinkSize, ...]  # into each stage, then back to the coordinator
    experts: tuple[str | None, ...]  # per layer, where its routed experts live
    host_bytes: int  # rings, interpreters and Ray: what the host holds beside its stages
    warnings: tuple[str, ...] = ()
    shortfall: str | None = None  # why it does not fit, and what would

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    def require_fit(self) -> None:
        if self.shortfall:
            raise InputError(self.shortfall)

    def stage_name(self, index: int) -> str:
        stage = self.stages[index]
        return f"stage {index} ({stage.device}, layers {stage.layers[0]}-{stage.layers[1]})"

    def to_json(self) -> dict[str, Any]:
        stages = [asdict(stage) | {"bytes": stage.bytes} for stage in self.stages]
        return {"version": FORMAT_VERSION, "fits": self.fits} | asdict(self) | {"stages": stages}
