"""This says why a model does not fit, and with which flags it would."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipe.errors import InputError
from pipe.planning.cost.model import Catalog
from pipe.planning.hardware.devices import parse_devices
from pipe.planning.hardware.machine import Machine
from pipe.planning.plan import Plan
from pipe.planning.search.choose_devices import Search
from pipe.planning.search.limits import fits, gpu_excess, shortfalls
from pipe.settings.manual import CpuMoe, Manual
from pipe.units import flag_size, format_size, parse_size

_SMALLEST_SUGGESTED_CONTEXT = 256
_MOST_BUDGETS_TRIED = 4
_LAST_ADVICE = "Free some memory, add a device, or use a smaller quantization of the model."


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
