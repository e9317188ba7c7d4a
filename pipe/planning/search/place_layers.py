"""For given devices and sizes, this decides which layers each stage takes, and which of their experts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipe.planning.cost.estimate import TYPICAL_CONTEXT
from pipe.planning.cost.hit_curve import ARBITRARY, HitCurve
from pipe.planning.cost.model import Catalog
from pipe.planning.cost.time import Pooling, StageCost
from pipe.planning.cost.work import NO_EXPERTS
from pipe.planning.hardware.machine import Machine, Site, hosts_of
from pipe.planning.plan import Plan
from pipe.planning.search.build_plan import Assembly, Sizes, StageShare
from pipe.planning.search.fill_vram import fill_vram
from pipe.planning.search.limits import fits, gpu_excess

# [start, stop] is the cost of that range of layers to one stage, and infinite if it is ruled out.
Costs = NDArray[np.float64]

_MIB = 1 << 20


# One split must serve prompts and answers, so it is balanced for a typical request.
_PROMPT_PER_ANSWER, _PROMPT_CHUNK = 4, 128
# GPUs that hold everything decode one stream equally fast however they split it, so prompts decide.
_PROMPT_PER_ANSWER_IN_VRAM = 256
_DRAFTS_PER_PASS = 3  # of an MTP head, on several stages
_LAST_RESORT = 1000  # how much dearer the time of a stage is that nobody asked for
_BUFFER_SLACK = 1.125  # a range's frame may be a little wider than any one layer's


@dataclass(frozen=True)
class LayerCosts:
    """This is what each layer of the model would cost one stage, in time and in memory."""

    seconds: Sequence[float]
    needed: Sequence[float] = ()  # bytes that must lie in its room
    wanted: Sequence[float] = ()  # bytes that may lie elsewhere
    room: float = np.inf
    seconds_per_byte_elsewhere: float = 0
    room_is_ram: bool = False
    hit_curve: HitCurve = ARBITRARY  # of the wanted bytes that find room

    def range_seconds(self) -> Costs:
        seconds = _range_sums(self.seconds)
        if self.wanted:
            spare = np.maximum(self.room - _range_sums(self.needed), 0)
            wanted = np.maximum(_range_sums(self.wanted), 1)
            misses = np.maximum(1 - spare / wanted, 0) ** self.hit_curve.exponent
            seconds += self.seconds_per_byte_elsewhere * wanted * misses
        return seconds

    def overfill(self, of_ram: bool) -> Costs | float:
        """Returns how far each range overfills the room.

        It is squared, so that it is spread evenly, and in whole MiB, so that sums are exact.
        """
        if not self.needed or of_ram != self.room_is_ram:
            return 0
        return np.ceil(np.maximum(_range_sums(self.needed) - self.room, 0) / _MIB) ** 2


def split_layers(stages: Sequence[LayerCosts], least_sum: bool = False) -> list[range]:
    """Returns a contiguous range of at least one layer for each stage.

    Each criterion chooses among the splits that are best by those before it: VRAM is overfilled least,
    then RAM, the slowest stage is as quick as can be, and the others are even. With `least_sum`, the sum of
    the stages' times takes the place of the last two.
    """
    layers = len(stages[0].seconds)
    barred = [np.where(np.tri(layers + 1, dtype=bool), np.inf, 0)] * len(stages)
    for of_ram in (False, True):
        overfills = [bars + stage.overfill(of_ram) for bars, stage in zip(barred, stages, strict=True)]
        barred = _bar_all_but_the_cheapest(overfills)
    times = [bars + stage.range_seconds() for bars, stage in zip(barred, stages, strict=True)]
    if not least_sum:
        slowest = _least_totals(times, np.maximum)[-1][layers]
        # Squares over each stage's time for the whole model are least where the times are equal.
        times = [
            np.where(seconds <= slowest, seconds**2 / sum(stage.seconds), np.inf)
            for seconds, stage in zip(times, stages, strict=True)
        ]
    ranges, stop = list[range](), layers
    for before, costs in zip(_least_totals(times)[-2::-1], times[::-1], strict=True):
        start = int(np.argmin(before + costs[:, stop]))
        ranges.insert(0, range(start, stop))
        stop = start
    return ranges


def _least_totals(stages: Sequence[Costs], combine: Callable[[Costs, Costs], Costs] = np.add) -> list[Costs]:
    """Returns, at [count][stop], the least cost at which `count` stages hold the layers before `stop`."""
    totals = [np.array([0, *[np.inf] * (len(stages[0]) - 1)])]
    for costs in stages:
        totals.append(combine(totals[-1][:, None], costs).min(axis=0))
    return totals


def _bar_all_but_the_cheapest(stages: Sequence[Costs]) -> list[Costs]:
    """Returns zero for each range that is part of a split with the least sum, and infinity for the others."""
    before = _least_totals(stages)
    mirrored = _least_totals([costs[::-1, ::-1].T for costs in reversed(stages)])
    after = [totals[::-1] for totals in reversed(mirrored)]
    return [
        np.where(before[index][:, None] + costs + after[index + 1] == before[-1][-1], 0, np.inf)
        for index, costs in enumerate(stages)
    ]


def _range_sums(values: Sequence[float]) -> Costs:
    before = np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])
    return before[None, :] - before[:, None]


@dataclass(frozen=True)
class Placement:
    """A placement is a choice of devices, with whatever the user placed by hand. It plans for any sizes."""

    catalog: Catalog
    machine: Machine
    sites: tuple[Site, ...]
    ranges: tuple[range, ...] | None = None  # if the user settled them
    host_experts: frozenset[int] | None = None
    overflow: int = 0  # so many last stages take only what the others cannot hold

    @cached_property
    def has_gpus(self) -> bool:
        return any(site.gpu for site in self.sites)

    @cached_property
    def hosts(self) -> list[int]:
        """Returns the machine's numbers of the hosts in use, in the order of a plan's hosts."""
        return hosts_of(self.sites)

    def plan(self, sizes: Sizes, paging: bool) -> Plan:
        """Returns the plan for these sizes.

        With `paging`, hosts keep in their caches only as many experts as their budgets allow.
        """
        hosts = {site.host for site in self.sites}
        if not paging:
            return self._plan(sizes, ())
        plan = self._plan(sizes, hosts)
        if len(hosts) > 1 and fits(plan):
            short = self.paging_hosts(plan)
            if short != hosts and fits(leaner := self._plan(sizes, short)):
                return leaner
        return plan

    def again(self, sizes: Sizes, plan: Plan, inclusive: bool = False) -> Plan:
        """Returns the same layers and experts in the same places, with other sizes or inclusive caches."""
        parts, paging = [StageShare.of(stage) for stage in plan.stages], self.paging_hosts(plan)
        return assemble(self.catalog, self.machine, self.sites, sizes, parts, paging, inclusive)

    def paging_hosts(self, plan: Plan) -> set[int]:
        return {self.hosts[cache.host] for cache in plan.caches if cache.share < 1}

    def _plan(self, sizes: Sizes, paging: Collection[int]) -> Plan:
        """Returns a plan in which GPUs hold all experts if they can, since a pool costs them frames and
        buffers.
        """
        settings, catalog = self.machine.settings, self.catalog
        if self.has_gpus and catalog.moe_layers and settings.experts == "auto" and self.host_experts is None:
            if not self.overflow and catalog.all_experts.bytes < sum(site.limit_bytes for site in self.sites):
                plan = self._place(sizes, paging, spilling=False)
                if not gpu_excess(plan):
                    return plan
            return self._place(sizes, paging, spilling=True)
        return self._place(sizes, paging, spilling=False)

    def _place(self, sizes: Sizes, paging: Collection[int], spilling: bool) -> Plan:
        offloaded = [self._always_offloaded(site, paging) for site in self.sites]
        pools = {
            site.host
            for site, layers in zip(self.sites, offloaded, strict=True)
            if (site.gpu and (layers or spilling)) or self.machine.settings.experts == "pool"
        }
        assembly = Assembly(self.catalog, self.machine, self.sites, sizes, pools)
        parts = []
        for index, layers in enumerate(self.ranges or self._split(assembly, offloaded, paging, spilling)):
            if spilling and self.sites[index].gpu:
                parts.append(fill_vram(assembly, index, layers))
            else:
                parts.append(
                    StageShare(
                        layers, self.catalog.all_outside(each for each in layers if each in offloaded[index])
                    )
                )
        return assemble(self.catalog, self.machine, self.sites, sizes, parts, paging)

    def _always_offloaded(self, site: Site, paging: Collection[int]) -> Collection[int]:
        """Returns the layers whose experts this site does not hold, however much room it has."""
        settings = self.machine.settings
        if settings.experts in ("pool", "ssd"):
            return self.catalog.moe_layers
        if site.gpu:
            return self.catalog.moe_layers.keys() & (self.host_experts or ())
        return self.catalog.moe_layers if settings.asks_for_cache or site.host in paging else ()

    def _split(
        self,
        assembly: Assembly,
        offloaded: Sequence[Collection[int]],
        paging: Collection[int],
        spilling: bool,
    ) -> list[range]:
        if len(self.sites) == 1:
            return [range(self.catalog.model.layer_count)]
        shared = len({site.place for site in self.sites}) == 1
        in_vram = all(site.gpu for site in self.sites) and not (spilling or any(offloaded))
        stages = []
        for index, site in enumerate(self.sites):
            seconds = self._layer_seconds(assembly, index, offloaded[index], in_vram)
            if shared and not site.gpu and not site.device.cap_bytes:  # then the split moves no memory
                stages.append(LayerCosts(seconds))
            else:
                optional = spilling if site.gpu else site.host in paging
                stages.append(self._bounded_costs(assembly, index, seconds, offloaded[index], optional))
        # GPUs that share one pool all wait for it, so what counts is their misses together. Those are
        # fewest where their caches are equally good.
        cached = stages[: len(stages) - self.overflow]
        one_pool = len({site.host for site in self.sites}) == 1
        return split_layers(stages, one_pool and all(stage.hit_curve != ARBITRARY for stage in cached))

    def _layer_seconds(
        self, assembly: Assembly, index: int, offloaded: Collection[int], in_vram: bool
    ) -> list[float]:
        site, speed, catalog = self.sites[index], assembly.speed(index), self.catalog
        weight = _LAST_RESORT if index >= len(self.sites) - self.overflow else 1
        chunk = assembly.capacity.micro_batch_tokens if in_vram else _PROMPT_CHUNK
        prompt_tokens = _PROMPT_PER_ANSWER_IN_VRAM if in_vram else _PROMPT_PER_ANSWER
        seconds = []
        for layer in range(catalog.model.layer_count):
            has_mtp = assembly.has_mtp(own := range(layer, layer + 1))
            work, experts = catalog.work(own, has_mtp), catalog.expert_work.get(layer, NO_EXPERTS)
            cost = StageCost(speed, work, experts)
            if layer in offloaded and assembly.uses_pool(index):
                # Stages that share a pool gain nothing from dividing its work in one way or another.
                share = experts if len({each.host for each in self.sites}) > 1 else NO_EXPERTS
                cost = StageCost(speed, work, NO_EXPERTS, share, Pooling(assembly.pool_speed(site.host)))
            prompt = cost.seconds(chunk, 1, TYPICAL_CONTEXT) / chunk
            drafting = _DRAFTS_PER_PASS * assembly.mtp.draft_seconds if assembly.mtp and has_mtp else 0
            seconds.append(weight * (cost.seconds(1, 1, TYPICAL_CONTEXT) + drafting + prompt_tokens * prompt))
        return seconds

    def _bounded_costs(
        self, assembly: Assembly, index: int, seconds: list[float], offloaded: Collection[int], optional: bool
    ) -> LayerCosts:
        """Returns the costs with the memory.

        If they are `optional`, experts that find no room go to the pool, or from a CPU to the disk.
        """
        site, catalog = self.sites[index], self.catalog
        needed, wanted, buffers = [], [], 0
        for layer in range(catalog.model.layer_count):
            outside = catalog.all_outside([layer] if optional or layer in offloaded else [])
            own = range(layer, layer + 1)
            memory = assembly.memory(index, StageShare(own, outside))
            of_mtp = assembly.mtp_memory(index, own).buffers  # only its own stage has them
            needed.append(memory.weights + memory.kv + of_mtp)
            may_stay = outside and optional
            wanted.append(catalog.expert_work[layer].bytes if may_stay else 0)
            buffers = max(buffers, memory.buffers - of_mtp)
        experts = catalog.all_experts
        disk = self.machine.disk_speed(site.host)
        rate = assembly.pool_speed(site.host).bytes_per_second if site.gpu else disk
        per_byte = experts.per_token.bytes / max(experts.bytes, 1) / rate
        room, is_ram = (
            assembly.room(index) - _BUFFER_SLACK * buffers,
            not (site.gpu or site.device.cap_bytes),
        )
        curve = ARBITRARY
        if optional and site.backend == "cuda":
            curve = min(catalog.hit_curve(layer, assembly.can_adapt(index)) for layer in catalog.moe_layers)
        return LayerCosts(seconds, needed, wanted, room, per_byte, is_ram, curve)


def assemble(
    catalog: Catalog,
    machine: Machine,
    sites: Sequence[Site],
    sizes: Sizes,
    parts: Sequence[StageShare],
    paging: Collection[int],
    inclusive: bool = False,
) -> Plan:
    """Returns the plan for these shares, with a pool on each host that needs one."""
    pools = {
        site.host
        for site, part in zip(sites, parts, strict=True)
        if part.outside and (site.gpu or machine.settings.experts == "pool")
    }
    return Assembly(catalog, machine, sites, sizes, pools).plan(parts, paging, inclusive)
