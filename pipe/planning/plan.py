"""The plan: plain data, from which everything that runs is built."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pipe.backends.backend import Footprint
from pipe.errors import InputError
from pipe.formats.io.direct import ReadPolicy
from pipe.planning.cost.time import StageCost
from pipe.program.batch import Capacity, Window
from pipe.settings import Settings
from pipe.settings.overrides import Overrides
from pipe.settings.rope import RopeOverrides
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
    cost: StageCost = field(repr=False)
    host: int = 0
    card: str = ""  # the UUID of a CUDA device
    # The layers whose experts the host's cache holds, each with the number of them that the stage keeps.
    outside: tuple[tuple[int, int], ...] = ()
    pooled: bool = False  # the pool computes those; otherwise the stage does, on the cache's pages
    stream_from: int | None = None  # a GPU computes them itself, for micro-batches of so many tokens
    stream_from_unpinned: int | None = None  # the same, if none of the cache can be pinned
    pin_bytes: int | None = None  # the most of the cache that it may pin, if its host has a limit
    entry: str = ""  # the device as --devices would name it
    context_bytes: int = 0  # what CUDA itself takes on the GPU

    @property
    def bytes(self) -> int:
        return self.memory.total + self.context_bytes


@dataclass(frozen=True)
class CachePlan:
    slot_budget: int  # the bytes that are divided into slots
    bytes: int  # of the arena
    share: float  # of all experts, that it holds
    prefetch: str
    profile: str | None
    save_profile: str | None
    filled: bool = False  # it holds all of its experts, and reads them at load


@dataclass(frozen=True)
class PoolPlan:
    threads: int
    memory: Footprint  # without the experts, which are in the cache
    link: LinkSize  # each way, for each stage that it serves


@dataclass(frozen=True)
class GpuPlan:
    device: str
    name: str
    limit_bytes: int  # for all of its stages together
    margin_bytes: int  # left free beyond that


@dataclass(frozen=True)
class DraftPlan:
    """A whole model on the coordinator's CPU, for one sequence."""

    model: str  # its path
    threads: int
    capacity: Capacity
    memory: Footprint


@dataclass(frozen=True)
class SpeculationPlan:
    rows: int  # the most in a micro-batch that holds drafts
    least_drafts: int = 1
    spare_states: int = 0  # those of the capacity's snapshots that are for going back on wrong drafts
    draft: DraftPlan | None = None


@dataclass(frozen=True)
class Estimate:
    """Predicted for one sequence. Nothing was run."""

    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    prefill_bottleneck: str
    decode_bottleneck: str


@dataclass(frozen=True)
class HostPlan:
    name: str  # empty without a cluster
    model: str  # the path there of the GGUF file, or of its first shard
    instruction_set: str
    reads: ReadPolicy
    cache: CachePlan | None
    pool: PoolPlan | None
    process_bytes: int  # interpreters, tokenizer, rings and Ray
    ram_bytes: int  # the budget for everything on the host
    address: str = ""
    node: str = ""  # the cluster's own handle
    cards: tuple[GpuPlan, ...] = ()


@dataclass(frozen=True)
class Plan:
    architecture: str
    vocab_size: int
    rope: RopeOverrides
    runtime: str  # "ray" or "local"
    context: int
    parallel: int
    capacity: Capacity
    state_groups: tuple[str, ...]  # each has its own block table
    window: Window | None
    hosts: tuple[HostPlan, ...]  # the first is the coordinator's, and may have no stage
    stages: tuple[StagePlan, ...]
    links: tuple[LinkSize, ...]  # into each stage, then back to the coordinator
    experts: tuple[str | None, ...]  # per layer, where its routed experts live
    check_tensors: bool
    address: str | None = None  # of the Ray cluster that was asked for
    cache_prompt: bool = True  # requests may reuse the prefixes of earlier ones
    mlock: bool = False
    speculation: SpeculationPlan | None = None
    estimate: Estimate | None = None
    settings: Settings | None = None  # what was asked for, to plan again with
    model_name: str = ""  # as the user typed it
    warnings: tuple[str, ...] = ()
    context_note: str = ""  # what a longer context would cost, if the model is trained for one
    shortfall: str | None = None  # why it does not fit, and what would

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    @property
    def overrides(self) -> Overrides:
        """Whoever opens the model applies these."""
        return self.settings.overrides if self.settings else ()

    @property
    def home(self) -> HostPlan:
        return self.hosts[0]

    @property
    def workers(self) -> int:
        """How many micro-batches can be computed on at once."""
        return len(self.stages) + sum(bool(host.pool) for host in self.hosts)

    @property
    def draft(self) -> DraftPlan | None:
        return self.speculation.draft if self.speculation else None

    @property
    def snapshots(self) -> int:
        """Of recurrent state, for prefix reuse."""
        return self.capacity.snapshots - (self.speculation.spare_states if self.speculation else 0)

    def draft_bytes(self, host: int) -> int:
        return self.draft.memory.total if self.draft and not host else 0

    def outside(self, host: int) -> dict[int, int]:
        """The layers of a host's cache, each with its first expert there."""
        return {layer: first for stage in self.stages if stage.host == host for layer, first in stage.outside}

    def pooled_stages(self, host: int) -> list[int]:
        return [index for index, stage in enumerate(self.stages) if stage.host == host and stage.pooled]

    @property
    def stages_by_pool(self) -> list[list[int]]:
        return [self.pooled_stages(index) for index, host in enumerate(self.hosts) if host.pool]

    def bytes_on(self, device: str, host: int = 0) -> int:
        own, stages = self.hosts[host], [stage for stage in self.stages if stage.host == host]
        total = sum(stage.bytes for stage in stages if stage.device == device)
        if device != "cpu":
            return total
        total += own.process_bytes + self.draft_bytes(host) + sum(stage.memory.on_host for stage in stages)
        return total + (own.cache.bytes if own.cache else 0) + (own.pool.memory.total if own.pool else 0)

    def require_fit(self) -> None:
        if self.shortfall:
            raise InputError(self.shortfall)

    def device_name(self, device: str, host: int) -> str:
        return f"{self.hosts[host].name}/{device}" if len(self.hosts) > 1 else device

    def stage_name(self, index: int) -> str:
        stage = self.stages[index]
        first, last = stage.layers
        return f"stage {index} ({self.device_name(stage.device, stage.host)}, layers {first}-{last})"

    def to_json(self) -> dict[str, Any]:
        data = asdict(replace(self, settings=None))
        del data["settings"], data["model_name"]
        for entry, stage in zip(data["stages"], self.stages, strict=True):
            del entry["cost"]
            entry["bytes"] = stage.bytes
        for number, entry in enumerate(data["hosts"]):
            entry["bytes"] = self.bytes_on("cpu", number)
        data["override_kv"] = dict(self.overrides)
        data["warnings"] = list(self.warnings)
        return {"version": FORMAT_VERSION, "fits": self.fits} | data
