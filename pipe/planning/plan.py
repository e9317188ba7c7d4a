"""The plan: plain data, from which everything that runs is built."""

from dataclasses import asdict, dataclass
from typing import Any

from pipe.backends.backend import Footprint
from pipe.errors import InputError
from pipe.formats.direct import ReadPolicy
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
    rows_on_demand: bool  # the embedding table stays in the file
    memory: Footprint
    limit_bytes: int  # stages on one device also share its free memory

    @property
    def bytes(self) -> int:
        return self.memory.total


@dataclass(frozen=True)
class CachePlan:
    slot_budget: int  # the bytes that are divided into slots
    bytes: int  # of the arena
    share: float  # of all experts, that it holds
    prefetch: str
    profile: str | None
    save_profile: str | None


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
    cache: CachePlan | None
    reads: ReadPolicy
    check_tensors: bool
    process_bytes: int  # interpreters, tokenizer, rings and Ray
    ram_bytes: int  # the budget for everything on the host
    warnings: tuple[str, ...] = ()
    shortfall: str | None = None  # why it does not fit, and what would

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    def bytes_on(self, device: str) -> int:
        beside = self.process_bytes + (self.cache.bytes if self.cache else 0) if device == "cpu" else 0
        return beside + sum(stage.bytes for stage in self.stages if stage.device == device)

    def require_fit(self) -> None:
        if self.shortfall:
            raise InputError(self.shortfall)

    def stage_name(self, index: int) -> str:
        stage = self.stages[index]
        return f"stage {index} ({stage.device}, layers {stage.layers[0]}-{stage.layers[1]})"

    def to_json(self) -> dict[str, Any]:
        stages = [asdict(stage) | {"bytes": stage.bytes} for stage in self.stages]
        return {"version": FORMAT_VERSION, "fits": self.fits} | asdict(self) | {"stages": stages}
