"""This turns the planner's decisions into a plan, with the exact memory of everything in it."""

import math
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import replace
from typing import NamedTuple

from pipe.backends.backend import Footprint
from pipe.backends.cuda import costs
from pipe.backends.cuda.sizes import SLABS, slab_bytes
from pipe.formats.io.direct import ReadPolicy
from pipe.planning.cost.model import Catalog, Outside, Shape
from pipe.planning.cost.process_memory import (
    coordinator_bytes,
    grammar_bytes,
    prefix_cache_bytes,
    queue_bytes,
    request_bytes,
    sdnq_bytes,
    worker_bytes,
)
from pipe.planning.cost.time import (
    GpuSpeed,
    Speed,
    StageCost,
    streaming_break_even,
    upload_bandwidth,
)
from pipe.planning.cost.work import ExpertWork
from pipe.planning.hardware.machine import Machine, Site, hosts_of
from pipe.planning.plan import CachePlan, ExpertPlacement, GpuPlan, HostPlan, Plan, PoolPlan, StagePlan
from pipe.planning.search.limits import spare_ram
from pipe.planning.search.parking import reserved_for_parking
from pipe.planning.search.speculation import plan_speculation
from pipe.program.batch import Capacity, blocks_for, window_blocks
from pipe.protocol.sizes import distribution_bytes, micro_batches_in_flight, size_links, size_mailboxes
from pipe.transport.link import LinkSize
from pipe.transport.ring import ring_bytes

HEAD_ROWS = 16
_MOST_FOR_GRAMMARS = 1 / 4  # of what could be cache on the coordinator's host
_PINNED_FOR_WEIGHTS_AND_LOGITS = 64 << 20  # at most, by a GPU's stage
_PINNED_COPIES_OF_A_FRAME = 3  # the embedded rows, the requests to the pool, and its replies


class Sizes(NamedTuple):
    """These are the sizes that can give way when memory is short."""

    context: int
    parallel: int
    snapshots: int
    micro_batch_tokens: int
    rows_on_demand: bool = False  # the embedding table stays in the file


class StageShare(NamedTuple):
    """A share is the layers of one stage, and those of them whose experts it offloads."""

    layers: range
    outside: Outside = ()

    @classmethod
    def of(cls, stage: StagePlan) -> "StageShare":
        outside = tuple((each.layer, len(each.resident)) for each in stage.offloaded)
        return cls(range(stage.layers[0], stage.layers[1] + 1), outside)


class Assembly:
    """An assembly is stages on given sites, with given sizes and with pools on given hosts.

    Their shares of the model are still open: `plan` takes them.
    """

    def __init__(
        self, catalog: Catalog, machine: Machine, sites: Sequence[Site], sizes: Sizes, pools: Collection[int]
    ) -> None:
        self.catalog, self.machine, self.sites, self.sizes, self.pools = catalog, machine, sites, sizes, pools
        self.settings = settings = machine.settings
        self.hosts = hosts_of(sites)
        several = machine.is_cluster or len(sites) > 1
        self.runtime = settings.runtime if settings.runtime != "auto" else "ray" if several else "local"
        self._micro_batch_tokens = min(
            sizes.micro_batch_tokens, sizes.context, settings.batch or sizes.micro_batch_tokens
        )
        self._speculation = plan_speculation(
            catalog, machine, sites, sizes.context, self._micro_batch_tokens, sizes.rows_on_demand
        )
        self._draft = self._speculation.draft if self._speculation else None
        self._scored_rows = max(sizes.parallel, self._speculation.rows if self._speculation else 1)
        self.capacity, self._row_bytes = self._capacity(), 4 * sum(catalog.model.stream_widths)
        self._links = size_links(
            len(sites) + len(pools),
            len(sites),
            catalog.model.stream_widths,
            self.capacity,
            self._scored_rows,
            catalog.model.vocab_size,
            settings.distribution_rows,
        )
        self.threads, self.pool_threads = self._divide_cores()
        self.mtp = None
        if self._speculation and catalog.mtp and settings.mtp != "off":
            self.mtp = catalog.mtp.plan(self.capacity, self.speed(len(sites) - 1))
            self._speculation = replace(self._speculation, mtp=self.mtp)
        self._pin_bytes = [self._pin_budget(index) for index in range(len(sites))]
        # The parts are still open, so any share of the experts may be outside.
        self._stream_from = [
            self._break_even(index, catalog.all_experts, self._pinned_share(index, catalog.all_experts.bytes))
            for index in range(len(sites))
        ]

    def speed(self, index: int) -> Speed | GpuSpeed:
        site = self.sites[index]
        if site.gpu:
            return GpuSpeed.of(site.gpu).on(site.backend)
        return self.machine.cpu_speed(site.host, self.threads[index]).on(site.backend)

    def pool_speed(self, host: int) -> Speed:
        return self.machine.cpu_speed(host, self.pool_threads.get(host) or self.machine.cores(host))

    def uses_pool(self, index: int) -> bool:
        """Returns whether the pool computes the experts that this stage offloads."""
        return self.sites[index].gpu is not None or self.settings.experts == "pool"

    def can_adapt(self, index: int) -> bool:
        """Returns whether this stage would swap the experts in its slots as it runs."""
        return self.sites[index].backend == "cuda" and not self.settings.freeze_experts

    def memory(self, index: int, part: StageShare) -> Footprint:
        site, streams = self.sites[index], bool(part.outside and self._stream_from[index])
        memory = self.catalog.footprint(site.backend, self._shape(index, part), self.capacity, streams)
        return memory + self.mtp_memory(index, part.layers) if self.mtp else memory

    def mtp_memory(self, index: int, layers: range) -> Footprint:
        """Returns the part of a stage's memory that is the MTP head's."""
        if not (self.catalog.mtp and self.has_mtp(layers)):
            return Footprint(0, 0, 0)
        return self.catalog.mtp.footprint(self.sites[index].backend, bool(self.sites[index].gpu), self.mtp)

    def has_mtp(self, layers: range) -> bool:
        return bool(self.mtp) and layers.stop == self.catalog.model.layer_count

    def room(self, index: int) -> int:
        """Returns the bytes for a stage's footprint, if all on its device take their shares."""
        site = self.sites[index]
        device = site.device_bytes - (0 if site.gpu else self._process_bytes(site.host, helpers=0))
        device -= 0 if site.gpu else self._parking_bytes(site.host)
        if self._draft and not (site.gpu or site.host):
            device -= self._draft.memory.total
        claimed = sum(other.limit_bytes for other in self.sites if other.place == site.place)
        share = min(site.limit_bytes, site.limit_bytes * device // max(claimed, 1))
        return share - (site.gpu.context_bytes if site.gpu else 0)

    def plan(self, parts: Sequence[StageShare], paging: Collection[int], inclusive: bool) -> Plan:
        """Returns the plan for these shares.

        The caches of the `paging` hosts take what their budgets leave. Others hold all their experts.
        With `inclusive`, RAM that is still spare then takes copies of the experts in adaptive stages' slots.
        """
        caches = {}
        for host in self.hosts:
            if (outside := self._outside(parts, host)) or self._profiles_vram(parts, host):
                pages = self.catalog.pages(outside)
                usual = pages.smallest_bytes if host in paging else pages.whole_bytes
                caches[host] = self.settings.expert_cache or usual
        plan = self._plan(parts, caches, {})
        spare = {
            host: self.machine.budget(host) - plan.bytes_on("cpu", number)
            for number, host in enumerate(self.hosts)
            if host in caches and host in paging and not self.settings.expert_cache
        }
        for_grammars = grammar_bytes(self.catalog.model.vocab_size)
        if _MOST_FOR_GRAMMARS * spare.get(0, 0) >= for_grammars:
            spare[0] -= for_grammars + queue_bytes(spare[0])
        if grown := {host: caches[host] + more for host, more in spare.items() if more > 0}:
            plan = self._plan(parts, caches := caches | grown, {})
        if inclusive and (copies := self._room_for_copies(plan)):
            plan = self._plan(parts, caches, copies)
        hosts = [self._sparing_page_cache(plan, number) for number in range(len(plan.hosts))]
        return replace(plan, hosts=tuple(hosts))

    def _profiles_vram(self, parts: Sequence[StageShare], host: int) -> bool:
        """Tells whether a host's GPUs count for --save-profile, which takes a cache, even an empty one."""
        on_gpus = (
            part for part, site in zip(parts, self.sites, strict=True) if site.gpu and site.host == host
        )
        saves = self.settings.save_profile is not None and not host
        return saves and any(self.catalog.moe_layers.keys() & part.layers for part in on_gpus)

    def _room_for_copies(self, plan: Plan) -> dict[int, int]:
        """Returns the bytes by which the caches beside adaptive stages may grow, on each host."""
        adaptive, bound = {stage.host for stage in plan.stages if stage.adaptive}, self.settings.expert_cache
        room = {}
        for cache in plan.caches:
            if cache.host in adaptive and cache.share == 1:
                spare = spare_ram(plan, cache.host)
                room[self.hosts[cache.host]] = min(spare, bound - cache.slot_budget) if bound else spare
        return room

    def _capacity(self) -> Capacity:
        sizes, settings, whole = self.sizes, self.settings, self.catalog.whole
        in_flight = micro_batches_in_flight(len(self.sites) + len(self.pools))
        tokens = self._micro_batch_tokens
        kv_blocks = blocks_for(sizes.context) + sizes.parallel - 1  # each may end in a part-filled block
        window = whole.window
        return Capacity(
            micro_batch_tokens=tokens,
            head_rows=min(self._scored_rows, HEAD_ROWS),
            kv_blocks=kv_blocks,
            sequences=sizes.parallel,
            window_blocks=window_blocks(window, kv_blocks, sizes.parallel, in_flight * tokens)
            if window
            else 0,
            snapshots=sizes.snapshots,
            key_type=settings.key_type,
            value_type=settings.value_type,
            frames=in_flight if self.pools or any(site.gpu for site in self.sites) else 1,
            rollback_rows=self._speculation.rollback_rows if self._speculation else 0,
        )

    def _divide_cores(self) -> tuple[list[int], dict[int, int]]:
        """Returns the threads of each stage, and of each pool."""
        threads, pool_threads = [1] * len(self.sites), {}
        for host in self.hosts:
            own = [index for index, site in enumerate(self.sites) if site.host == host]
            on_cpu = [index for index in own if not self.sites[index].gpu]
            cores, workers = self.machine.cores(host), len(on_cpu) + (host in self.pools)
            cores -= min(len(own) - len(on_cpu), cores // 4)  # each GPU needs some of a core to drive it
            if self._draft and not host:
                cores -= min(self._draft.threads, cores // 2 - 1 if cores > 2 else 0)
            shares = [self.settings.threads or max((cores + rank) // workers, 1) for rank in range(workers)]
            for index, share in zip(on_cpu, shares, strict=False):
                threads[index] = share
            if host in self.pools:
                pool_threads[host] = shares[-1]
        return threads, pool_threads

    def _pin_budget(self, index: int) -> int | None:
        """Returns how much of the expert cache a stage may pin.

        The buffers that every token needs are pinned first. The host's GPU stages share the rest.
        """
        site = self.sites[index]
        if not site.gpu or site.gpu.pin_bytes is None:
            return None
        own = [number for number, other in enumerate(self.sites) if other.gpu and other.host == site.host]
        rows_bytes = self.capacity.frames * self.capacity.micro_batch_tokens * self._row_bytes
        buffers = _PINNED_FOR_WEIGHTS_AND_LOGITS + _PINNED_COPIES_OF_A_FRAME * rows_bytes
        rings = sum(ring_bytes(link) for number in own for link in self._links[number : number + 2])
        return max((site.gpu.pin_bytes - rings) // len(own) - buffers, 0)

    def _pinned_share(self, index: int, cached_bytes: float) -> float:
        budget = self._pin_bytes[index]
        return 1.0 if budget is None or budget >= cached_bytes else budget / cached_bytes

    def _break_even(
        self, index: int, outside: ExpertWork, pinned_share: float, copies_ahead: bool = False
    ) -> int | None:
        site = self.sites[index]
        if not (site.gpu and site.backend == "cuda" and site.host in self.pools):
            return None
        speeds = self.pool_speed(site.host), self.speed(index), upload_bandwidth(site.gpu, pinned_share)
        return streaming_break_even(outside, *speeds, self.capacity.micro_batch_tokens, copies_ahead)

    def _shape(self, index: int, part: StageShare) -> Shape:
        on_demand = self.sizes.rows_on_demand and self.sites[index].backend != "torch" and 0 in part.layers
        return *part, bool(part.outside) and self.uses_pool(index), on_demand

    def _outside(self, parts: Sequence[StageShare], host: int) -> Outside:
        own = (part for part, site in zip(parts, self.sites, strict=True) if site.host == host)
        return tuple(layer for part in own for layer in part.outside)

    def _plan(
        self, parts: Sequence[StageShare], cache_bytes: Mapping[int, int], copy_bytes: Mapping[int, int]
    ) -> Plan:
        catalog, settings = self.catalog, self.settings
        caches = {
            host: self._cache(parts, host, size, copy_bytes.get(host, 0))
            for host, size in cache_bytes.items()
        }
        pooled: dict[int, list[int]] = {host: [] for host in self.hosts}
        for index, (part, site) in enumerate(zip(parts, self.sites, strict=True)):
            pooled[site.host] += [layer for layer, _ in part.outside if self.uses_pool(index)]
        pools = {host: self._pool(host, layers) for host, layers in pooled.items() if layers}
        stages = tuple(
            self._stage(index, part, caches.get(self.sites[index].host), list(pools))
            for index, part in enumerate(parts)
        )
        return Plan(
            architecture=catalog.model.checkpoint.architecture,
            vocab_size=catalog.model.vocab_size,
            rope=settings.rope,
            runtime=self.runtime,
            context=self.sizes.context,
            parallel=self.sizes.parallel,
            capacity=self.capacity,
            state_groups=tuple(catalog.whole.state_groups),
            window=catalog.whole.window,
            hosts=tuple(self._host(host, stages, host in caches, pools.get(host)) for host in self.hosts),
            stages=stages,
            links=self._links,
            link_speeds=self.machine.link_speeds(self.sites),
            row_bytes=self._row_bytes,
            moe_layers=tuple(catalog.moe_layers),
            caches=tuple(caches.values()),
            pools=tuple(pools.values()),
            check_tensors=settings.check_tensors,
            settings=settings,
            address=settings.address,
            cache_prompt=settings.cache_prompt,
            mlock=settings.mlock,
            speculation=self._speculation,
        )

    def _cache(self, parts: Sequence[StageShare], host: int, size: int, for_copies: int) -> CachePlan:
        settings, pages = self.settings, self.catalog.pages(self._outside(parts, host))
        size = min(max(size, pages.smallest_bytes), pages.whole_bytes)
        share = sum(pages.slots(size).values()) / pages.pages.total() if pages.layers else 1.0
        needed, in_slots = pages.arena_bytes(size), pages.inclusive_bytes - pages.whole_bytes
        size += min(for_copies, in_slots)
        copy_bytes = pages.arena_bytes(size) - needed
        return CachePlan(
            host=self.hosts.index(host),
            slot_budget=size,
            bytes=needed + copy_bytes,
            copy_bytes=copy_bytes,
            copied_share=copy_bytes / max(in_slots, 1),
            share=share,
            filled=not pages.layers or (share == 1 and host in self.pools and settings.experts != "ssd"),
            # A cache that holds everything soon has nothing left to read.
            prefetch="off" if settings.prefetch == "auto" and share == 1 else settings.prefetch,
            profile=str(settings.profile.absolute()) if settings.profile else None,
            save_profile=str(settings.save_profile.absolute()) if settings.save_profile else None,
        )

    def _stage(self, index: int, part: StageShare, cache: CachePlan | None, pools: list[int]) -> StagePlan:
        """Returns the plan of one stage. `pools` lists their hosts."""
        site, shape = self.sites[index], self._shape(index, part)
        others = self.catalog.divide_experts(*part)[1]
        copies = cache.copied_share * self.catalog.in_slots(part.outside).bytes if cache else 0
        pinned_share = self._pinned_share(index, others.bytes + copies)
        streams = part.outside and self._stream_from[index]
        adaptive = self.can_adapt(index) and any(kept for _, kept in part.outside)
        ahead_bytes = (
            self._ahead_bytes(part, cache, adaptive) if streams and cache and pinned_share == 1 else 0
        )
        stream_from = self._break_even(index, others, pinned_share, bool(ahead_bytes)) if streams else None
        cost = self._cost(index, part, cache, stream_from, pinned_share)
        pool = pools.index(site.host) if shape[2] else None
        return StagePlan(
            device=site.device.name,
            backend=site.backend,
            layers=(part.layers[0], part.layers[-1]),
            threads=self.threads[index],
            rows_on_demand=any(not op.ngrams for op in self.catalog.program(*shape).lookups_on_demand),
            memory=self.memory(index, part),
            limit_bytes=site.limit_bytes,
            cost=replace(cost, ahead_bytes=ahead_bytes),
            host=self.hosts.index(site.host),
            gpu_uuid=site.gpu.uuid if site.gpu else "",
            offloaded=tuple(
                ExpertPlacement(layer, self.catalog.resident(layer, kept), pool, stream_from)
                for layer, kept in part.outside
            ),
            adaptive=adaptive,
            stream_from_unpinned=self._break_even(index, others, 0) if streams else None,
            pin_bytes=self._pin_bytes[index],
            entry=site.device.entry,
            context_bytes=site.gpu.context_bytes if site.gpu else 0,
        )

    def _ahead_bytes(self, part: StageShare, cache: CachePlan, adaptive: bool) -> float:
        """Returns the VRAM for a streaming stage's copies ahead, which need pages that never move."""
        if adaptive:  # it borrows as many slots as it needs
            return math.inf if cache.copied_share == 1 else 0
        streamed = [self.catalog.moe_layers[layer] for layer, _ in part.outside]
        return SLABS * slab_bytes(streamed) if cache.share == 1 else 0

    def _cost(
        self,
        index: int,
        part: StageShare,
        cache: CachePlan | None,
        stream_from: int | None,
        pinned_share: float,
    ) -> StageCost:
        site, (own, others) = self.sites[index], self.catalog.divide_experts(*part)
        host_seconds = costs.MICRO_BATCH_SECONDS
        host_seconds += costs.HEAD_SECONDS if part.layers.stop == self.catalog.model.layer_count else 0
        cost = StageCost(
            self.speed(index),
            self.catalog.work(part.layers, self.has_mtp(part.layers)),
            own + others,
            paged=others,
            cache_share=cache.share if cache else 1,
            disk_bandwidth=self.machine.disk_speed(site.host),
            host_seconds=host_seconds if site.gpu else 0,
        )
        if not (part.outside and self.uses_pool(index)):
            return cost
        return replace(
            cost,
            experts=own,
            pooled=others,
            pooling=self.catalog.pooling(
                part.outside, self.pool_speed(site.host), site.backend, self.can_adapt(index)
            ),
            stream_from=stream_from,
            pcie_bandwidth=upload_bandwidth(site.gpu, pinned_share) if site.gpu else 0,
        )

    def _host(
        self, host: int, stages: Sequence[StagePlan], has_cache: bool, pool: PoolPlan | None
    ) -> HostPlan:
        own, files = self.machine.hosts[host], self.machine.files[host]
        pooled = [stage for stage in stages if self.hosts[stage.host] == host and stage.pool is not None]
        mailboxes = len(pooled) * pool.mailboxes.bytes if pool else 0
        return HostPlan(
            name=own.name,
            model=files.stamps[0].path,
            instruction_set=own.instruction_set,
            reads=ReadPolicy(
                direct=self.settings.direct_io and not files.direct_refusal, stamps=files.stamps
            ),
            process_bytes=self._process_bytes(host, helpers=has_cache + bool(pool)) + mailboxes,
            ram_bytes=self.machine.budget(host),
            address=own.address,
            node=own.node,
            gpus=self._gpus(host),
            parking_bytes=self._parking_bytes(host),
        )

    def _parking_bytes(self, host: int) -> int:
        stages = sum(site.host == host for site in self.sites)
        return reserved_for_parking(self.settings, self.catalog, self.capacity, self.mtp, stages)

    def _pool(self, host: int, layers: Sequence[int]) -> PoolPlan:
        mailboxes = size_mailboxes(self.catalog.moe_layers[layers[0]], self.capacity)
        memory = self.catalog.pool_footprint(layers, self.capacity)
        return PoolPlan(self.hosts.index(host), self.pool_threads[host], memory, mailboxes)

    def _gpus(self, host: int) -> tuple[GpuPlan, ...]:
        gpus = {}
        for site in self.sites:
            if site.gpu and site.host == host:
                claimed = sum(other.limit_bytes for other in self.sites if other.place == site.place)
                limit = min(claimed, site.device_bytes)
                gpus[site.place] = GpuPlan(site.device.name, site.gpu.name, limit, site.margin_bytes)
        return tuple(gpus.values())

    def _process_bytes(self, host: int, helpers: int) -> int:
        backends, model = [site.backend for site in self.sites if site.host == host], self.catalog.model
        total = worker_bytes(self.runtime, backends, helpers)
        if "sdnq.version" in model.checkpoint.metadata:
            actors = 0 if self.runtime == "local" else len(backends) + helpers
            total += (actors + (not host)) * sdnq_bytes(model.vocab_size)
        if not host:
            merges = model.checkpoint.metadata.get("tokenizer.ggml.merges")
            count = len(merges) if isinstance(merges, Sized) else 0
            total += coordinator_bytes(model.vocab_size, count, self.runtime, self.machine.is_cluster)
            total += prefix_cache_bytes(self.sizes.context) + request_bytes(self.sizes.context)
        if rows := self.settings.distribution_rows:  # a request's, and copies of a result on their way
            total += (rows + 3 * min(rows, self._micro_batch_tokens)) * distribution_bytes(model.vocab_size)
        return total + sum(map(ring_bytes, self._links_on(host)))

    def _links_on(self, host: int) -> list[LinkSize]:
        """Returns the links with an end on a host. One between two hosts has a buffer on each."""
        ends = [0, *(site.host for site in self.sites), 0]
        return [link for number, link in enumerate(self._links) if host in ends[number : number + 2]]

    @staticmethod
    def _sparing_page_cache(plan: Plan, number: int) -> HostPlan:
        """Marks a host's reads as tight if the page cache, which counts against the budget, has no room.

        Direct reads add nothing to it, and end before KV is written.
        """
        host = plan.hosts[number]
        files = sum(stamp.size for stamp in host.reads.stamps)
        kv = sum(stage.memory.kv for stage in plan.stages if (stage.host, stage.device) == (number, "cpu"))
        held = plan.bytes_on("cpu", number) - (kv if host.reads.direct else 0)
        tight = held + files > host.ram_bytes or bool((cache := plan.cache_on(number)) and cache.share < 1)
        return replace(host, reads=replace(host.reads, tight=tight))
