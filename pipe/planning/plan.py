"""A plan is plain data, from which everything that runs is built."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any

from pipe.backends.backend import Footprint
from pipe.errors import InputError
from pipe.formats.io.direct import ReadPolicy
from pipe.planning.cost.time import StageCost
from pipe.planning.hardware.host import Host
from pipe.program.batch import RECURRENT, Capacity, Window
from pipe.protocol.sizes import MailboxSize
from pipe.settings import Settings
from pipe.settings.overrides import Overrides
from pipe.settings.rope import RopeOverrides
from pipe.transport.link import LinkSize
from pipe.transport.speed import LinkSpeed

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExpertPlacement:
    """This says where the experts of one MoE layer are, if its stage does not hold them all."""

    layer: int
    resident: tuple[int, ...] = ()  # any experts, held by the stage; the host's cache has the others
    pool: int | None = None  # of the plan's pools, the one that computes the others; None: the stage does
    stream_from: int | None = None  # from so many rows on, a GPU copies the others and computes them


@dataclass(frozen=True)
class StagePlan:
    """This says which layers one stage runs, on which device, and in how much memory."""

    device: str
    backend: str
    layers: tuple[int, int]  # the first and the last
    threads: int
    rows_on_demand: bool  # the embedding table stays in the file
    memory: Footprint
    limit_bytes: int  # stages on one device also share its free memory
    cost: StageCost = field(repr=False)
    host: int = 0
    gpu_uuid: str = ""  # empty on a CPU
    offloaded: tuple[ExpertPlacement, ...] = ()
    adaptive: bool = False  # the resident experts are only the first set: hotter ones take their slots
    stream_from_unpinned: int | None = None  # replaces each `stream_from` if none of the cache can be pinned
    pin_bytes: int | None = None  # the most of the cache that it may pin, if its host has a limit
    entry: str = ""  # the device as --devices would name it
    context_bytes: int = 0  # what CUDA itself takes on the GPU

    @property
    def bytes(self) -> int:
        return self.memory.total + self.context_bytes

    @property
    def pool(self) -> int | None:
        """Returns the pool that all its offloaded layers name, since a stage has one link to a pool."""
        (pool,) = {each.pool for each in self.offloaded} or {None}
        return pool

    @property
    def resident(self) -> dict[int, tuple[int, ...]]:
        """Returns the experts that it holds of each offloaded layer."""
        return {each.layer: each.resident for each in self.offloaded}

    @property
    def streamed(self) -> dict[int, int]:
        """Returns the layers that it may stream, each with its `stream_from`."""
        return {each.layer: each.stream_from for each in self.offloaded if each.stream_from}


@dataclass(frozen=True)
class CachePlan:
    """This gives the size and the policy of one host's expert cache."""

    host: int
    slot_budget: int  # the bytes that are divided into slots
    bytes: int  # of the arena
    share: float  # of the offloaded experts, that it holds
    prefetch: str
    profile: str | None
    save_profile: str | None
    filled: bool = False  # it holds all of its experts, and reads them at load
    copy_bytes: int = 0  # of `bytes`, for experts that are in VRAM too, so that one that leaves it is in RAM
    copied_share: float = 0  # of those in slots


@dataclass(frozen=True)
class PoolPlan:
    """This gives the threads and the buffers of one host's expert pool."""

    host: int
    threads: int
    memory: Footprint  # without the experts, which are in the cache
    mailboxes: MailboxSize  # for each stage that it serves


@dataclass(frozen=True)
class GpuPlan:
    """This says how much of one GPU's VRAM the plan may use."""

    device: str
    name: str
    limit_bytes: int  # for all of its stages together
    margin_bytes: int  # left free beyond that


@dataclass(frozen=True)
class DraftPlan:
    """This places a draft model: whole, on the coordinator's CPU, for one sequence."""

    model: str  # its path
    threads: int
    capacity: Capacity
    memory: Footprint


@dataclass(frozen=True)
class MtpPlan:
    """This sizes the MTP head. It runs on the last stage, whose memory and cost include it."""

    file: str | None  # if it has one of its own
    vocabulary: int  # drafts are among so many first tokens
    capacity: Capacity
    carried_group: str  # the state group whose blocks hold the model's latest hidden states
    carried_rows: int  # in each
    draft_seconds: float  # for each draft


@dataclass(frozen=True)
class SpeculationPlan:
    """This is what the plan sets aside for speculative decoding."""

    rows: int  # the most in a micro-batch that holds drafts
    least_drafts: int = 1
    rollback_rows: int = 0  # the most rows with drafts that a sequence with recurrent state has in flight
    draft: DraftPlan | None = None
    mtp: MtpPlan | None = None


@dataclass(frozen=True)
class ParkingPlan:
    """This says where state goes that leaves the KV cache, and how much of it."""

    block_bytes: dict[str, int]  # per state group, in all stages together
    ram_bytes: tuple[int, ...]  # for each stage
    keys: int  # the most that the coordinator remembers
    folder: str | None = None
    folder_bytes: int = 0  # on each host
    saved_blocks: int = 0  # of one sequence, that fit there


@dataclass(frozen=True)
class Hits:
    """These are the shares of decoded tokens' routed experts that are found in each place."""

    vram: float
    ram: float
    disk: float


@dataclass(frozen=True)
class Estimate:
    """An estimate is the predicted speed of one sequence, with its bottlenecks. Nothing was run."""

    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    prefill_bottleneck: str
    decode_bottleneck: str
    depth: int  # the tokens that the sequence already has
    hits: Hits | None = None  # None without routed experts


@dataclass(frozen=True)
class HardwareRate:
    """This is a speed that an estimate rests on."""

    name: str
    bytes_per_second: float
    source: str  # "measured", "given", "assumed" or "data sheet"


@dataclass(frozen=True)
class LongestContext:
    """This is the longest context that would fit, and the speeds of the plan that has it."""

    context: int
    estimate: Estimate
    when_full: Estimate


@dataclass(frozen=True)
class Advice:
    """This is a change that would help, with the speeds of the plan that has it."""

    text: str
    flags: tuple[str, ...]  # with these added, `pipe plan` shows that plan
    decode_tokens_per_second: float
    prefill_tokens_per_second: float


@dataclass(frozen=True)
class HostPlan:
    """This gives one host's budget of RAM, its GPUs, and how it reads the model."""

    name: str  # empty without a cluster
    model: str  # the path there of the GGUF file, or of its first shard
    instruction_set: str
    reads: ReadPolicy
    process_bytes: int  # interpreters, tokenizer, rings and Ray
    ram_bytes: int  # the budget for everything on the host
    address: str = ""
    node: str = ""  # the cluster's own handle
    gpus: tuple[GpuPlan, ...] = ()
    parking_bytes: int = 0  # that --cache-ram and --cache-dir ask for
    spare_parking_bytes: int = 0  # without --cache-ram, what parked state may take of the RAM that is left

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


@dataclass(frozen=True)
class Plan:
    """A plan says where every layer and expert runs, and how large every buffer, cache and link is."""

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
    moe_layers: tuple[int, ...]
    caches: tuple[CachePlan, ...]  # at most one on a host
    pools: tuple[PoolPlan, ...]  # likewise
    check_tensors: bool
    settings: Settings  # what was asked for
    address: str | None = None  # of the Ray cluster that was asked for
    cache_prompt: bool = True  # requests may reuse the prefixes of earlier ones
    mlock: bool = False
    speculation: SpeculationPlan | None = None
    parking: ParkingPlan | None = None
    estimate: Estimate | None = None
    rates: tuple[HardwareRate, ...] = ()
    longest_context: LongestContext | None = None  # this and the advice only if the settings ask
    advice: tuple[Advice, ...] = ()
    model_name: str = ""  # as the user typed it
    link_speeds: tuple[LinkSpeed | None, ...] = ()  # of each link; None within a host
    row_bytes: int = 0  # of a token's hidden states
    surveyed: tuple[Host, ...] = field(default=(), repr=False)  # the nodes that it was chosen from
    warnings: tuple[str, ...] = ()
    context_note: str = ""  # what a longer context would cost, if the model is trained for one
    shortfall: str | None = None  # why it does not fit, and what would

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    @property
    def overrides(self) -> Overrides:
        """Returns the --override-kv entries, which whoever opens the model applies."""
        return self.settings.overrides

    @property
    def home(self) -> HostPlan:
        return self.hosts[0]

    @property
    def workers(self) -> int:
        """Returns the number of stages and pools: so many micro-batches can be computed on at once."""
        return len(self.stages) + len(self.pools)

    @property
    def draft(self) -> DraftPlan | None:
        return self.speculation.draft if self.speculation else None

    @property
    def mtp(self) -> MtpPlan | None:
        return self.speculation.mtp if self.speculation else None

    @property
    def most_tentative(self) -> int:
        """Returns how many rows of a sequence can be rolled back. Only recurrent state limits that."""
        return self.capacity.rollback_rows if RECURRENT in self.state_groups else sys.maxsize

    def draft_bytes(self, host: int) -> int:
        return self.draft.memory.total if self.draft and not host else 0

    @property
    def experts(self) -> tuple[str | None, ...]:
        """Returns where each layer's routed experts live, or None for a dense layer."""
        homes = dict.fromkeys(self.moe_layers, "stage")
        for stage in self.stages:
            cache = self.cache_on(stage.host)
            for each in stage.offloaded:
                homes[each.layer] = "mixed" if each.resident else "pool" if cache and cache.filled else "ssd"
        return tuple(map(homes.get, range(self.stages[-1].layers[1] + 1)))

    def cache_on(self, host: int) -> CachePlan | None:
        return next((cache for cache in self.caches if cache.host == host), None)

    def pool_on(self, host: int) -> PoolPlan | None:
        return next((pool for pool in self.pools if pool.host == host), None)

    def cached_layers(self, host: int) -> dict[int, tuple[int, ...]]:
        """Returns the layers that a host's cache serves, each with the experts that its stage holds."""
        stages = (stage for stage in self.stages if stage.host == host)
        return {each.layer: each.resident for stage in stages for each in stage.offloaded}

    def pooled_stages(self, host: int) -> list[int]:
        pools = {number for number, pool in enumerate(self.pools) if pool.host == host}
        return [index for index, stage in enumerate(self.stages) if stage.pool in pools]

    @property
    def stages_by_pool(self) -> list[list[int]]:
        return [self.pooled_stages(pool.host) for pool in self.pools]

    def bytes_on(self, device: str, host: int = 0) -> int:
        own, stages = self.hosts[host], [stage for stage in self.stages if stage.host == host]
        total = sum(stage.bytes for stage in stages if stage.device == device)
        if device != "cpu":
            return total
        total += own.process_bytes + own.parking_bytes + self.draft_bytes(host)
        total += sum(stage.memory.on_host for stage in stages)
        total += sum(cache.bytes for cache in self.caches if cache.host == host)
        return total + sum(pool.memory.total for pool in self.pools if pool.host == host)

    def most_ram(self, host: int = 0) -> int:
        """Returns what it needs of a host's RAM, and what it may take besides."""
        return self.bytes_on("cpu", host) + self.hosts[host].spare_parking_bytes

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
        data = asdict(replace(self, surveyed=()))
        del data["settings"], data["model_name"], data["moe_layers"], data["surveyed"], data["row_bytes"]
        data["link_speeds"] = [speed and speed._asdict() for speed in self.link_speeds]
        data["experts"] = self.experts
        for entry, stage in zip(data["stages"], self.stages, strict=True):
            del entry["cost"]
            entry["bytes"] = stage.bytes
            entry["offloaded"] = _grouped(stage.offloaded)
        for number, entry in enumerate(data["hosts"]):
            entry["bytes"] = self.bytes_on("cpu", number)
        data["override_kv"] = dict(self.overrides)
        data["warnings"] = list(self.warnings)
        return {"version": FORMAT_VERSION, "fits": self.fits} | data


def _grouped(placements: tuple[ExpertPlacement, ...]) -> list[dict[str, Any]]:
    """Returns one JSON entry for each run of layers that are placed alike."""
    runs = groupby(placements, lambda each: (each.resident, each.pool, each.stream_from))
    return [
        {
            "layers": _ranges(each.layer for each in run),
            "resident": _ranges(resident),
            "pool": pool,
            "stream_from": stream_from,
        }
        for (resident, pool, stream_from), run in runs
    ]


def _ranges(numbers: Iterable[int]) -> str:
    """Returns text such as "0-3,7"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
