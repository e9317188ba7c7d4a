"""These texts explain a plan: its warnings, or why a model does not fit and with which flags it would."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipe.backends.cuda.device.pinning import NOT_PINNED
from pipe.errors import InputError
from pipe.planning.cost.model import Catalog
from pipe.planning.hardware.devices import parse_devices
from pipe.planning.hardware.disk import FAST_DISK
from pipe.planning.hardware.machine import Machine
from pipe.planning.plan import HardwareRate, Plan
from pipe.planning.search.choose_devices import Search
from pipe.planning.search.choose_sizes import default_sizes
from pipe.planning.search.limits import fits, gpu_excess, shortfalls
from pipe.planning.search.place_layers import Placement
from pipe.settings.manual import CpuMoe, Manual
from pipe.units import flag_size, format_size, parse_size

_MUCH_LARGER = 2

_SMALLEST_SUGGESTED_CONTEXT = 256
_MOST_BUDGETS_TRIED = 4
_LAST_ADVICE = "Free some memory, add a device, or use a smaller quantization of the model."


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


def refusal(nearest: Plan, catalog: Catalog, machine: Machine) -> str:
    settings, sizes = machine.settings, []
    for flag, asked, least in (
        ("-c", settings.context, nearest.context),
        ("-np", settings.parallel, nearest.parallel),
        ("-ub", settings.micro_batch, nearest.capacity.micro_batch_tokens),
    ):
        sizes += [f"{flag} {least}"] if asked is None else []
    even = f", even with {' '.join(sizes)}" if sizes else ""
    advice = " ".join(_advice(nearest, catalog, machine)) or _LAST_ADVICE
    return f"the model does not fit{even}: {'; '.join(map(str, shortfalls(nearest)))}. {advice}"


def _advice(nearest: Plan, catalog: Catalog, machine: Machine) -> Iterator[str]:
    settings = machine.settings

    def fits_with(**changes: Any) -> bool:
        with suppress(InputError):
            return Search(catalog, machine.asked(replace(settings, **changes))).can_fit()
        return False

    if settings.cache_ram and fits_with(cache_ram=None):
        yield "It would fit without --cache-ram."
    if needed := _budget_that_fits(nearest, catalog, machine):
        free = machine.hosts[0].most_bytes
        is_here = machine.budget(0) <= free
        lacking = f", but only {format_size(free)} is free" if is_here and needed > free else ""
        yield f"The smallest budget that works is --ram {flag_size(needed)}{lacking}."
    powers = range(_SMALLEST_SUGGESTED_CONTEXT.bit_length() - 1, (nearest.context - 1).bit_length())
    if powers and fits_with(context=1 << powers[0]):
        while len(powers) > 1:
            middle = len(powers) // 2
            powers = powers[middle:] if fits_with(context=1 << powers[middle]) else powers[:middle]
        yield f"It fits with -c {1 << powers[0]}."
    if (layers := _fewest_offloaded(settings.manual, catalog.model.layer_count, fits_with)) is not None:
        yield f"It fits with --n-cpu-moe {layers}."
    roomy = _without_full_gpus(nearest, machine)
    others: list[tuple[bool, str, dict[str, Any]]] = [
        (settings.manual.places_anything, "without the flags that place it by hand", {"manual": Manual()}),
        (bool(settings.context), "with -ctk q8_0 -ctv q8_0", {"key_type": "q8_0", "value_type": "q8_0"}),
        (bool(settings.parallel), "with -np 1", {"parallel": 1}),
        (bool(settings.micro_batch), "without -ub", {"micro_batch": None}),
        (settings.experts == "stage", "with --experts auto", {"experts": "auto"}),
        (bool(settings.expert_cache), "without --expert-cache", {"expert_cache": None}),
        (nearest.runtime == "ray", "with --runtime local", {"runtime": "local"}),
        (any(settings.fit_target), "with --fit-target 0", {"fit_target": (0,)}),
        (bool(gpu_excess(nearest)), f"with --devices {roomy}", {"devices": roomy}),
    ]
    if cures := [words for applies, words, changes in others if applies and fits_with(**changes)]:
        yield f"It would fit {', or '.join(cures)}."


def _fewest_offloaded(manual: Manual, layers: int, fits_with: Callable[..., bool]) -> int | None:
    """Returns the least --n-cpu-moe that fits, if that flag is given."""

    def is_the_flag(override: str | CpuMoe) -> bool:
        return isinstance(override, CpuMoe) and override.layers is not None

    def fits_at(count: int) -> bool:
        overrides = tuple(CpuMoe(count) if is_the_flag(each) else each for each in manual.overrides)
        return fits_with(manual=replace(manual, overrides=overrides))

    if not any(map(is_the_flag, manual.overrides)):
        return None
    least = bisect_left(range(layers + 1), True, key=fits_at)
    return least if least <= layers else None


def _budget_that_fits(nearest: Plan, catalog: Catalog, machine: Machine) -> int | None:
    """Returns the smallest --ram that works.

    Each is tried, since a larger budget can move the split, or bring a stage's own cap into play.
    """
    for _ in range(_MOST_BUDGETS_TRIED):
        if gpu_excess(nearest) or len(nearest.hosts) > 1:
            break
        ram = parse_size(flag_size(nearest.bytes_on("cpu")), "--ram")
        roomier = machine.asked(replace(machine.settings, ram=ram))
        roomier.hosts[0] = replace(roomier.hosts[0], free_bytes=ram)
        if fits(nearest := Search(catalog, roomier).nearest().plan):
            return ram
    return None


def _without_full_gpus(nearest: Plan, machine: Machine) -> str:
    """Returns --devices as it was typed but for the GPUs that are too full, or else the CPU."""
    full = {each.who for each in shortfalls(nearest) if not each.is_ram}
    labels = {
        parse_devices(stage.entry)[0].label
        for stage in nearest.stages
        if nearest.device_name(stage.device, stage.host) in full
    }
    typed = zip(machine.settings.devices.split(","), parse_devices(machine.settings.devices), strict=False)
    others = [entry.replace(" ", "") for entry, device in typed if device.label not in labels]
    return ",".join(others) if labels and others else "cpu"
