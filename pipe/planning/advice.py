"""This finds how much context would fit, and which changes would help most, by planning each of them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from pipe.errors import InputError
from pipe.planning.cost.estimate import estimate
from pipe.planning.hardware.devices import gpu_index, parse_devices
from pipe.planning.hardware.gpu_models import GPU_MODELS
from pipe.planning.hardware.machine import Machine
from pipe.planning.plan import Advice, Estimate, LongestContext, Plan
from pipe.planning.search.grow_context import CONTEXTS
from pipe.progress import progress
from pipe.settings import MAX_CONTEXT, Settings
from pipe.settings.manual import Manual
from pipe.units import format_rate, two_digits

Replan = Callable[[Settings], Plan | None]  # None if it does not fit

_MORE_GIB = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
_ADDED_GPUS, _FASTEST_GPU = ("rtx3060", "rtx3090"), "rtx5090"
_FAST_DISK, _FAST_PCIE = 7e9, 24e9  # NVMe over PCIe 4.0 x4, and PCIe 4.0 x16
_WORTH_NAMING = 1.1
_PROMPT_TOKENS = 4  # for each generated one, as the split is optimized


class Change(NamedTuple):
    """A change is put in words, in flags, and in the settings that those flags give."""

    words: str
    flags: tuple[str, ...]
    settings: dict[str, Any]


class Advisor:
    """An advisor plans variations of one plan's settings."""

    def __init__(self, plan: Plan, machine: Machine, replan: Replan) -> None:
        self._plan, self._machine, self._replan = plan, machine, cache(replan)
        self._settings, self._flags = machine.settings, tuple[str, ...]()
        if (self._settings.threads or 0) > (cores := machine.cores(0)):
            # Once the machine is imagined, -t would give it more cores too.
            self._settings, self._flags = replace(self._settings, threads=cores), ("-t", str(cores))

    def longest_context(self, trained: int) -> LongestContext | None:
        """Returns the longest context that fits, if need be in place of experts."""
        trained = min(trained, MAX_CONTEXT)
        least = self._plan.context if self._plan.fits else 0
        contexts = [each for each in CONTEXTS if least < each < trained] + [trained] * (least < trained)

        def with_context(context: int) -> Plan | None:
            return self._replan(replace(self._machine.settings, context=context))

        def is_too_long(context: int) -> bool:
            advance(1)
            return not with_context(context)

        fitting = len(contexts)
        with progress("finding the longest context", 1 + fitting.bit_length()) as advance:
            if contexts and is_too_long(contexts[-1]):
                fitting = bisect_left(contexts, True, key=is_too_long)
        longest = with_context(contexts[fitting - 1]) if fitting else self._plan
        if not (longest and longest.fits):
            return None
        return LongestContext(longest.context, estimate(longest), estimate(longest, longest.context))

    def advice(self) -> tuple[Advice, ...]:
        """Returns the changes that make the model fit or clearly faster, the best first."""
        changes, found = list(self._changes()), []
        with progress("planning what would help", len(changes)) as advance:
            for change in changes:
                found.append(self._weigh(change))
                advance(1)
        return tuple(sorted(filter(None, found), key=_seconds))

    def _changes(self) -> Iterator[Change]:
        plan, machine, settings = self._plan, self._machine, self._settings
        yield from self._more_ram()
        yield from self._other_gpus()
        if settings.manual.places_anything:
            yield Change("leaving out the flags that place layers and experts", (), {"manual": Manual()})
        if not plan.fits:
            return
        if _pages(plan) and machine.disk_speed(0) < _FAST_DISK:
            yield _faster(f"an SSD that reads {format_rate(_FAST_DISK)}", "disk_speed", _FAST_DISK)
        if plan.pools or any(stage.device == "cpu" for stage in plan.stages):
            twice = 2 * machine.cpu_rates(0).ram_bytes
            yield _faster("RAM and cores that read twice as fast", "ram_speed", twice)
        if any(0 < stage.cost.pcie_bandwidth < _FAST_PCIE / 2 for stage in plan.stages):
            yield _faster("a PCIe 4.0 x16 link", "pcie_speed", _FAST_PCIE)

    def _more_ram(self) -> Iterator[Change]:
        """Yields the least RAM with which the model fits and nothing is paged."""
        if self._plan.fits and not _pages(self._plan):
            return

        def change(more: int) -> Change:
            mib = (self._machine.budget(0) >> 20) + (more << 10)
            size = f"{mib}MiB" if mib % 1024 else f"{mib >> 10}GiB"
            ends = " ends paging" if self._plan.fits else ""
            return Change(f"{more} GiB more RAM{ends}", ("--ram", size), {"ram": mib << 20})

        def is_enough(more: int) -> bool:
            return bool((plan := self._changed(change(more))) and not _pages(plan))

        if (least := bisect_left(_MORE_GIB, True, key=is_enough)) < len(_MORE_GIB):
            yield change(_MORE_GIB[least])

    def _other_gpus(self) -> Iterator[Change]:
        entries = [stage.entry for stage in self._plan.stages if stage.device != "cpu"]
        gpus = parse_devices(",".join(entries)) if entries else []
        index = 1 + max((gpu_index(gpu.name) for gpu in gpus), default=-1)

        def with_gpus(words: str, listed: list[str]) -> Change:
            return Change(words, ("--devices", ",".join(listed)), {"devices": ",".join(listed)})

        def named(model: str) -> str:
            return f"an {model} ({GPU_MODELS[model].gib} GiB)"

        for model in _ADDED_GPUS:
            yield with_gpus(f"adding {named(model)}", [*entries, f"cuda:{index}={model}"])
        if gpus:
            words = f"{named(_FASTEST_GPU)} in place of {gpus[-1].label}"
            yield with_gpus(words, [*entries[:-1], f"{gpus[-1].label}={_FASTEST_GPU}"])

    def _changed(self, change: Change) -> Plan | None:
        with suppress(InputError):  # as when -ts has no share for another GPU
            return self._replan(replace(self._settings, **change.settings))
        return None

    def _weigh(self, change: Change) -> Advice | None:
        if not (plan := self._changed(change)):
            return None
        new, old = estimate(plan), self._plan.estimate
        decode, prefill = new.decode_tokens_per_second, new.prefill_tokens_per_second
        effects = [f"it fits, at {two_digits(decode)} tokens/s"]
        if old:
            pairs = {
                "": (old.decode_tokens_per_second, decode),
                "prompts ": (old.prefill_tokens_per_second, prefill),
            }
            if _seconds(new) >= _seconds(old) or all(
                now < _WORTH_NAMING * was for was, now in pairs.values()
            ):
                return None
            effects = [
                f"{label}{two_digits(was)} to {two_digits(now)} tokens/s"
                for label, (was, now) in pairs.items()
                if max(now / was, was / now) >= _WORTH_NAMING
            ]
        return Advice(f"{change.words}: {', '.join(effects)}", (*change.flags, *self._flags), decode, prefill)


def _faster(words: str, setting: str, rate: float) -> Change:
    rate = float(f"{rate:.3g}")  # as the flag spells it
    flags = f"--{setting.replace('_', '-')}", format_rate(rate).replace(" ", "")
    return Change(words, flags, {setting: rate})


def _pages(plan: Plan) -> bool:
    return any(each.share < 1 for each in plan.caches)


def _seconds(speeds: Advice | Estimate) -> float:
    return 1 / speeds.decode_tokens_per_second + _PROMPT_TOKENS / speeds.prefill_tokens_per_second
