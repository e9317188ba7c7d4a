"""This explains a plan: its warnings, and the speeds that its estimate rests on."""

from collections.abc import Iterator
from dataclasses import replace

from pipe.backends.cuda.device.pinning import NOT_PINNED
from pipe.planning.hardware.disk import FAST_DISK
from pipe.planning.plan import HardwareRate, Plan
from pipe.planning.search.choose_sizes import default_sizes
from pipe.planning.search.place_layers import Placement
from pipe.units import format_size

_MUCH_LARGER = 2


def remarks(plan: Plan, placement: Placement) -> list[str]:
    found = [*_on_devices(plan, placement), *_on_sizes(plan, placement), *_on_idle_flags(plan, placement)]
    found += _on_pinning(plan, placement)
    found += placement.catalog.model.checkpoint.remarks
    for number, host in enumerate(placement.hosts):
        prefix = f"{plan.hosts[number].name}: " if len(plan.hosts) > 1 else ""
        for kind in (_on_processor, _on_memory):
            found += [prefix + remark for remark in kind(plan, number, placement, host)]
    return list(dict.fromkeys(found))


def rates(plan: Plan, placement: Placement) -> Iterator[HardwareRate]:
    """Yields the speeds that the plan's estimate rests on."""
    machine, settings = placement.machine, placement.machine.settings

    def source(given: object, is_measured: object) -> str:
        return "given" if given else "measured" if is_measured else "assumed"

    for site in {site.place: site for site in placement.sites}.values():
        if gpu := site.gpu:
            name = plan.device_name(site.device.name, placement.hosts.index(site.host))
            own = (
                "data sheet"
                if site.imagined and site.device.model
                else source(None, gpu.uuid and not gpu.untimed)
            )
            yield HardwareRate(name, gpu.memory_bytes_per_second, own)
            yield HardwareRate(
                f"PCIe to {name}", gpu.pcie_bytes_per_second, "given" if settings.pcie_speed else own
            )
    for number, host in enumerate(placement.hosts):
        ram, disk = machine.cpu_rates(host).ram_bytes, machine.disk_speed(host)
        yield HardwareRate(
            plan.device_name("RAM", number), ram, source(settings.ram_speed, machine.measured_rates(host))
        )
        yield HardwareRate(
            plan.device_name("disk", number),
            disk,
            source(settings.disk_speed, machine.files[host].disk_speed),
        )


def _on_devices(plan: Plan, placement: Placement) -> Iterator[str]:
    machine = placement.machine
    if absent := [site.device.label for site in placement.sites if site.gpu and not site.gpu.uuid]:
        yield f"this plan imagines {', '.join(dict.fromkeys(absent))}"
    for site in placement.sites:
        if site.gpu and site.gpu.uuid and site.imagined:
            yield f"this plan is for a larger GPU than {site.device.label} is"
        elif site.gpu and (site.device.cap_bytes or 0) > site.gpu.free_bytes:
            yield f"{site.device.label} is limited to the {format_size(site.gpu.free_bytes)} that is free"
        elif not site.gpu and (site.device.cap_bytes or 0) > site.device_bytes:
            yield f"{site.device.label} is limited to its host's {format_size(site.device_bytes)}; see --ram"
    for host in machine.hosts:
        yield from (f"{host.name}: {each}" if host.name else each for each in host.survey.warnings())
    if placement.overflow:
        first, gpus = plan.stages[-placement.overflow].layers[0], plan.stages[: -placement.overflow]
        sheds_experts = placement.catalog.moe_layers and not machine.settings.manual.places_anything
        even = " even without routed experts" if sheds_experts else ""
        hint = ""
        if max(stage.limit_bytes for stage in gpus) > _MUCH_LARGER * gpus[-1].limit_bytes:
            hint = ". The last GPU also needs room for the output, so try the largest last in --devices"
        yield (
            f"the GPUs cannot hold all layers{even}, so those from {first} on run on the CPU, "
            f"which is much slower{hint}"
        )
    if machine.settings.devices.strip().lower() == "auto" and not placement.ranges:
        used = {site.device for site in placement.sites}
        if unused := [device.label for device in machine.gpus() if device not in used]:
            yield f"left out, as too slow or too full to help: {', '.join(unused)}"
    if any(stage.backend == "torch" for stage in plan.stages):
        yield "the torch back end is the readable reference, and many times slower than the kernels"


def _on_pinning(plan: Plan, placement: Placement) -> Iterator[str]:
    for stage, site in zip(plan.stages, placement.sites, strict=True):
        gpu, cost, cache = site.gpu, stage.cost, plan.cache_on(stage.host)
        if not (gpu and gpu.pin_bytes is not None and cache and cost.pooling):
            continue
        cached = cost.pooled.bytes + cache.copied_share * cost.pooling.slots.bytes
        if (share := 1 - (stage.pin_bytes or 0) / cached) > 0:
            rates = (f"{rate / 1e9:.1f} GB/s" for rate in (cost.pcie_bandwidth, gpu.pcie_bytes_per_second))
            yield (
                f"only {format_size(gpu.pin_bytes)} of RAM can be pinned ({gpu.pin_reason}), so "
                f"{share:.0%} of {site.device.label}'s part of the expert cache {NOT_PINNED}. "
                f"The plan counts on streaming it at {' instead of '.join(rates)}"
            )


def _on_sizes(plan: Plan, placement: Placement) -> Iterator[str]:
    usual, trained = default_sizes(placement), placement.catalog.model.trained_context
    if plan.context > trained + 1:  # the last token is never fed to the model
        yield f"-c {plan.context} is past the trained length of {trained}; text may degrade"
    usual_tokens = min(
        usual.micro_batch_tokens, plan.context, placement.machine.settings.batch or usual.micro_batch_tokens
    )
    sizes = (
        ("-c", plan.context, usual.context),
        ("-np", plan.parallel, usual.parallel),
        ("-ub", plan.capacity.micro_batch_tokens, usual_tokens),
    )
    if shrunk := [f"{flag} {chosen}" for flag, chosen, default in sizes if chosen < default]:
        yield f"memory is short, so the defaults shrink to {' '.join(shrunk)}"
    if (parked := placement.machine.settings.cache_ram) and any(cache.share < 1 for cache in plan.caches):
        yield f"--cache-ram takes {format_size(parked)} that could hold experts; --cache-dir takes little"
    asked = placement.machine.settings.snapshots or 0
    if usual.snapshots and plan.capacity.snapshots < max(asked * plan.parallel, 1):
        yield f"memory is short, so {plan.capacity.snapshots} snapshots of recurrent state are kept for reuse"


def _on_idle_flags(plan: Plan, placement: Placement) -> Iterator[str]:
    settings, gpus = placement.machine.settings, {site.place for site in placement.sites if site.gpu}
    if settings.fit_target and not gpus:
        yield "--fit-target changes nothing: no GPU is in use"
    elif (margins := len(settings.fit_target)) > len(gpus):
        yield f"--fit-target has {margins} margins for {len(gpus)} GPU(s); the rest are left out"
    on_gpus = {
        layer
        for stage in plan.stages
        for layer in placement.catalog.moe_layers
        if stage.device != "cpu" and stage.layers[0] <= layer <= stage.layers[1]
    }
    if sent_away := on_gpus & (placement.host_experts or set()):
        if settings.experts == "stage":
            yield "--experts stage gives way to placement by hand, which keeps routed experts on the host"
        elif settings.experts != "auto" and sent_away != on_gpus:
            yield f"--experts {settings.experts} also takes the experts that were placed on GPUs by hand"
    if not any(stage.offloaded for stage in plan.stages):
        if plan.caches:  # it has no slots, and only counts for --save-profile
            settings = replace(settings, profile=None, save_profile=None)
        if settings.asks_for_cache and settings.plan:
            yield "--expert-cache and profiles change nothing: the saved plan has no expert cache"
        elif settings.asks_for_cache:
            yield "all experts are on the GPUs, so there is no expert cache; --experts pool asks for one"
        elif settings.prefetch == "on":
            yield "--prefetch changes nothing: no expert is paged"


def _on_processor(plan: Plan, number: int, placement: Placement, host: int) -> Iterator[str]:
    own, pool, cores = plan.hosts[number], plan.pool_on(number), placement.machine.cores(host)
    stages = [stage for stage in plan.stages if stage.host == number and stage.device == "cpu"]
    threads = [stage.threads for stage in stages]
    if len(threads) > 1 and max(threads) < cores:
        yield (
            f"{len(threads)} stages share this machine's {cores} cores, so a single stream is slower "
            "than with --devices cpu; long prompts and concurrent requests keep all stages busy"
        )
    if (total := sum(threads) + (pool.threads if pool else 0)) > cores:
        yield f"{total} threads share {cores} physical core(s), which is slower than one on each"
    if own.instruction_set == "portable" and (pool or any(stage.backend == "cpu" for stage in stages)):
        yield "this CPU runs the portable kernels, which are several times slower than those for AVX2"


def _on_memory(plan: Plan, number: int, placement: Placement, host: int) -> Iterator[str]:
    cache, machine = plan.cache_on(number), placement.machine
    settings, files, free = machine.settings, machine.files[host], machine.hosts[host].free_bytes
    most = machine.hosts[host].most_bytes
    if (budget := machine.budget(host)) > free and budget <= most:
        yield f"only {format_size(free)} is free, so the budget counts on ZFS to shrink its cache"
    if settings.ram is not None and settings.ram > most:
        outcome = "so this plan is for another machine" if settings.imagine else "so that is the budget"
        if settings.imagine and not settings.threads:
            outcome += f", with this one's {machine.cores(host)} core(s) unless -t gives its own"
        yield f"--ram is more than the {format_size(most)} free, {outcome}"
    if settings.direct_io and files.direct_refusal:
        yield f"the file system refuses direct reads ({files.direct_refusal}), so buffered reads are used"
    if reads := sum(stage.cost.work.disk_reads for stage in plan.stages if stage.host == number):
        size = format_size(sum(op.table.nbytes for op in placement.catalog.whole.lookups_on_demand))
        slow = (
            ""
            if files.disk == FAST_DISK
            else f". That is slow on {files.disk}; move the model to an NVMe SSD"
        )
        yield f"{size} of n-grams stay on disk, and each token reads {reads} rows of them{slow}"
    if not cache:
        return
    chose_pool = settings.experts == "auto" and placement.host_experts is None
    if chose_pool and (costs := [plan.stages[index].cost for index in plan.pooled_stages(number)]):
        sizes = sum(cost.pooled.bytes for cost in costs), placement.catalog.all_experts.bytes
        pooled, whole = (format_size(round(size)) for size in sizes)
        yield f"the GPUs cannot hold {pooled} of the {whole} of routed experts, so the CPU computes those"
    if cache.share < 1 and settings.experts != "ssd" and settings.expert_cache is None:
        yield "the experts do not fit in memory, so they are paged from disk, which is slower"
    if cache.share < 1 and files.disk != FAST_DISK and not settings.disk_speed:
        yield f"experts are paged from {files.disk}, which is slow; move the model to an NVMe SSD"
