"""This puts a plan into words, for the log at start-up and for `pipe plan`."""

import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from launch.frontend.quants import ComparedQuant
from launch.output.terminal import printable, table
from pipe.planning.manual.layers import describe_numbers, describe_runs
from pipe.planning.plan import CachePlan, Hits, Plan, StagePlan
from pipe.units import format_rate, format_size, two_digits

log = logging.getLogger("pipe")

_COLUMNS = ("stage", "device", "back end", "layers", "threads", "weights", "KV", "buffers", "total", "limit")
_QUANT_COLUMNS = ("quant", "size", "experts in VRAM", "in RAM", "on disk", "context", "prompt/s", "answer/s")
_BAR_WIDTH = 40
_MARKS = {
    "weights": "#",
    "KV and state": "=",
    "buffers": "+",
    "expert cache": "%",
    "draft model": "*",
    "parked state": "~",
    "processes": ":",
    "CUDA": ":",
}
_HOMES = {"stage": "in their stages", "pool": "in the CPU pool", "ssd": "paged from disk"}


def announce(plan: Plan) -> None:
    log.info("%s", _summary(plan))
    if plan.context_note:
        log.info("%s", plan.context_note)
    for index, stage in enumerate(plan.stages):
        size = format_size(stage.bytes)
        log.info(
            "%s: %s, %s back end, %d thread(s)", plan.stage_name(index), size, stage.backend, stage.threads
        )
    for line in (*_links(plan), *_parking(plan), *(_experts(plan) if plan.caches else ())):
        log.info("%s", line)
    for name, shares, limit in memories(plan):
        log.info("%s: %s", name, _usage(shares, limit))
    for warning in plan.warnings:
        log.warning("%s", warning)


def describe(plan: Plan) -> str:
    rows: list[tuple[object, ...]] = [_COLUMNS]
    for index, stage in enumerate(plan.stages):
        sizes = (stage.memory.weights, stage.memory.kv, stage.memory.buffers, stage.bytes, stage.limit_bytes)
        device, layers = plan.device_name(stage.device, stage.host), "{}-{}".format(*stage.layers)
        rows.append((index, device, stage.backend, layers, stage.threads, *map(format_size, sizes)))
    bars = [(name, _bar(shares, limit), _usage(shares, limit)) for name, shares, limit in memories(plan)]
    unnamed = ("CUDA",) if plan.draft else ("CUDA", "draft model")
    legend = "  ".join(f"{mark} {name}" for name, mark in _MARKS.items() if name not in unnamed)
    paragraphs = [
        f"{_summary(plan)}\n{plan.context_note}".strip(),
        table(rows),
        printable("\n".join([*_links(plan), *_parking(plan), *_experts(plan)]), keep="\n"),
        f"{table(bars)}\n{legend}",
        printable(_speed(plan), keep="\n"),
        _longest_context(plan),
        printable(_advice(plan), keep="\n"),
    ]
    return "\n\n".join(filter(None, paragraphs))


def describe_quants(quants: Sequence[ComparedQuant]) -> str:
    rows: list[tuple[object, ...]] = [_QUANT_COLUMNS]
    for each in quants:
        size = format_size(each.bytes) if each.bytes else ""
        if speed := each.estimate:
            speeds = map(two_digits, (speed.prefill_tokens_per_second, speed.decode_tokens_per_second))
            shares = [each.experts[place] for place in ("vram", "ram", "disk")] if each.experts else [0] * 3
            rows.append(
                (each.name, size, *(_percent(s) if s > 1e-9 else "-" for s in shares), each.context, *speeds)
            )
        else:
            rows.append((each.name, size, *["-"] * (len(_QUANT_COLUMNS) - 2)))
    refusals = [printable(f"{each.name}: {each.refusal}") for each in quants if each.refusal]
    return "\n".join([table(rows), *refusals])


def _summary(plan: Plan) -> str:
    sequences = f", shared by up to {plan.parallel} sequences" if plan.parallel > 1 else " for 1 sequence"
    return (
        f"{plan.architecture}: context {plan.context}{sequences}, micro-batches of "
        f"{plan.capacity.micro_batch_tokens}, {plan.runtime} runtime, "
        f"instruction set {plan.home.instruction_set}, "
        f"{_drafts(plan)}"
    )


def _drafts(plan: Plan) -> str:
    if not plan.speculation:
        return "no drafts"
    sources = ["the context", *["the MTP head"] * bool(plan.mtp)]
    sources += [f"a model on {plan.draft.threads} thread(s)"] if plan.draft else []
    return f"drafts from {' and '.join(sources)}"


def _links(plan: Plan) -> Iterator[str]:
    ends = pairwise(plan.hosts[host].name for host in (0, *(stage.host for stage in plan.stages), 0))
    speeds = {tuple(sorted(pair)): speed for pair, speed in zip(ends, plan.link_speeds, strict=True) if speed}
    for (one, other), speed in speeds.items():
        latency, rate = two_digits(2000 * speed.latency_seconds), two_digits(8e-6 * speed.bytes_per_second)
        yield f"link between {one} and {other}: {latency} ms round trip, {rate} Mbit/s"


def _parking(plan: Plan) -> Iterator[str]:
    if (parking := plan.parking) and parking.folder:
        yield f"conversations are saved in {parking.folder}, up to {format_size(parking.folder_bytes)}"


def _experts(plan: Plan) -> Iterator[str]:
    for home, words in _HOMES.items():
        if layers := [layer for layer, own in enumerate(plan.experts) if own == home]:
            yield f"experts of {len(layers)} layer(s) {words}: {describe_runs(layers)}"
    for stage in plan.stages:
        if slots := {layer: len(resident) for layer, resident in stage.resident.items() if resident}:
            yield _slots(slots, plan.device_name(stage.device, stage.host))
    if adaptive := {stage.host for stage in plan.stages if stage.adaptive}:
        yield "hot experts take over VRAM's slots, so rounding depends on history; see --freeze-experts"
        yield from (_copies(plan, cache) for cache in plan.caches if cache.host in adaptive)
    for stage in plan.stages:
        if rows := min(stage.streamed.values(), default=0):
            device = plan.device_name(stage.device, stage.host)
            yield f"from {rows} tokens at once, the host's experts are streamed to {device}"
    for number, host in enumerate(plan.hosts):
        where = f" on {host.name}" if len(plan.hosts) > 1 else ""
        if pool := plan.pool_on(number):
            yield f"the pool{where} has {pool.threads} thread(s)"
        if (cache := plan.cache_on(number)) and not cache.filled:
            yield f"the cache{where} holds {_percent(cache.share)} of the experts that it serves"


def _slots(slots: dict[int, int], device: str) -> str:
    fewest, most = min(slots.values()), max(slots.values())
    counts = f"{fewest}" if fewest == most else f"{fewest} to {most}"
    each = " of each" if len(slots) > 1 else ""
    return (
        f"experts of {describe_numbers('layer', slots)}: {counts}{each} on {device}, the others on the host"
    )


def _copies(plan: Plan, cache: CachePlan) -> str:
    ram = plan.device_name("RAM", cache.host)
    if cache.copied_share == 1:
        return f"{ram} also has the slots' experts, so a swap reads nothing from disk"
    share = _percent(cache.copied_share) if cache.copy_bytes else "none"
    return f"{ram} has room for {share} of the slots' experts, so a swap may read from disk"


def _percent(share: float) -> str:
    """Formats a share, so that only all is 100%, and nothing is 0%."""
    return "under 1%" if share < 0.01 else f"{math.floor(100 * share + 1e-7)}%"


def memories(plan: Plan) -> Iterator[tuple[str, dict[str, int], int]]:
    """Yields each GPU's VRAM and each host's RAM, with its shares and its limit."""
    for number, host in enumerate(plan.hosts):
        stages = [stage for stage in plan.stages if stage.host == number]
        for gpu in host.gpus:
            own = [stage for stage in stages if stage.device == gpu.device]
            shares = _shares(own) | {"CUDA": sum(stage.context_bytes for stage in own)}
            yield plan.device_name(gpu.device, number), shares, gpu.limit_bytes
        shares = _shares([stage for stage in stages if stage.device == "cpu"])
        if pool := plan.pool_on(number):
            shares["weights"] += pool.memory.weights
            shares["buffers"] += pool.memory.buffers
        shares["buffers"] += sum(stage.memory.on_host for stage in stages)
        shares["expert cache"] = 0
        if cache := plan.cache_on(number):
            shares["weights" if cache.filled else "expert cache"] += cache.bytes - cache.copy_bytes
            shares["expert cache"] += cache.copy_bytes
        shares["draft model"] = plan.draft_bytes(number)
        shares["parked state"] = host.parking_bytes + host.spare_parking_bytes
        shares["processes"] = host.process_bytes
        yield plan.device_name("RAM", number), shares, host.ram_bytes


def _shares(stages: list[StagePlan]) -> dict[str, int]:
    return {
        "weights": sum(stage.memory.weights for stage in stages),
        "KV and state": sum(stage.memory.kv for stage in stages),
        "buffers": sum(stage.memory.buffers for stage in stages),
    }


def _usage(shares: dict[str, int], limit: int) -> str:
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in shares.items() if size)
    return f"{format_size(sum(shares.values()))} of {format_size(limit)}: {parts}"


def _bar(shares: dict[str, int], limit: int) -> str:
    whole = max(limit, sum(shares.values()), 1)
    ends = [round(_BAR_WIDTH * size / whole) for size in accumulate(shares.values(), initial=0)]
    marks = "".join(
        _MARKS[name] * (end - start) for name, (start, end) in zip(shares, pairwise(ends), strict=True)
    )
    return f"[{marks.ljust(_BAR_WIDTH, '.')}{'!' if whole > limit else ']'}"


def _speed(plan: Plan) -> str:
    if not (speed := plan.estimate):
        return ""
    prompt, answer = map(two_digits, (speed.prefill_tokens_per_second, speed.decode_tokens_per_second))
    rates = (f"{each.name} {format_rate(each.bytes_per_second)} ({each.source})" for each in plan.rates)
    return (
        f"estimate for one sequence (not measured), at a depth of {speed.depth} tokens:\n"
        f"  prompt: {prompt} tokens/s, bound by {speed.prefill_bottleneck}\n"
        f"  answer: {answer} tokens/s, bound by {speed.decode_bottleneck}"
        f"{_hits(speed.hits) if speed.hits and plan.caches else ''}\n"
        f"  it rests on: {', '.join(rates)}"
    )


def _longest_context(plan: Plan) -> str:
    if not (longest := plan.longest_context):
        return ""
    speeds = {each.depth: each.decode_tokens_per_second for each in (longest.estimate, longest.when_full)}
    at_depths = (f"{two_digits(speed)} tokens/s at a depth of {depth}" for depth, speed in speeds.items())
    return f"up to -c {longest.context} fits, and then answers with {', and '.join(at_depths)}"


def _advice(plan: Plan) -> str:
    lines = [f"  {each.text}" + f"  [{shlex.join(each.flags)}]" * bool(each.flags) for each in plan.advice]
    return "\n".join(["what would help most, by the same estimate:", *lines]) if lines else ""


def _hits(hits: Hits) -> str:
    shares = {"VRAM hits": hits.vram, "RAM hits": hits.ram, "disk reads": hits.disk}
    parts = (
        f"{share:.{1 if 0 < min(share, 1 - share) < 0.01 else 0}%} {name}" for name, share in shares.items()
    )
    return f"\n  its experts: {', '.join(parts)}"
