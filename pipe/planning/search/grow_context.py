"""This grows the default context towards the trained length, and says what a longer one would cost."""

from bisect import bisect_left
from dataclasses import replace

from pipe.planning.cost.estimate import estimate
from pipe.planning.plan import Plan
from pipe.planning.search.build_plan import Sizes
from pipe.planning.search.choose_sizes import Fit, with_longer_chunks
from pipe.planning.search.limits import fits, gpu_excess, spare_ram
from pipe.planning.search.place_layers import Placement
from pipe.settings import MAX_CONTEXT
from pipe.units import format_size

# Eight to each doubling: a short search, whose result stays the same while free memory drifts a little.
CONTEXTS = (
    *range(1024, 8192, 1024),
    *(eighths << power for power in range(10, 21) for eighths in range(8, 16)),
)
# These are worth some VRAM that experts could use: a coding agent's first request has up to 24,000 tokens.
_WANTED_ON_GPUS = (32768, 24576, 16384)
_FEW_EXPERTS = 1 / 5
_MOST_OF_A_CACHE_FOR_TABLES = 1 / 100  # KV in VRAM still needs block tables and longer messages in RAM


def grow_context(placement: Placement, start: Fit) -> Fit:
    """Returns `start` with the longest context that takes only spare memory, or a few experts' VRAM."""
    if placement.machine.settings.context is not None or not fits(start.plan):
        return start
    trained = min(placement.catalog.model.trained_context, MAX_CONTEXT)
    grown = _into_spare_memory(placement, start, start.plan, trained)
    for wanted in dict.fromkeys(min(each, trained) for each in _WANTED_ON_GPUS if placement.has_gpus):
        if wanted <= grown.plan.context:
            break
        if roomier := _into_vram_of_experts(placement, start, wanted):
            longest = _into_spare_memory(placement, roomier, start.plan, trained)
            return longest._replace(plan=_naming_the_cost(grown.plan, longest.plan))
    return grown


def cost_of_more(placement: Placement, sizes: Sizes, plan: Plan) -> str:
    """Says what twice the context and the trained length would take. It is empty at the trained length."""
    trained = placement.catalog.model.trained_context
    longest = min(trained, MAX_CONTEXT)
    if plan.context >= longest:
        return ""
    costs = []
    for context in dict.fromkeys([min(2 * plan.context, longest), longest]):
        longer = placement.again(sizes._replace(context=context), plan)
        more = {kind: _held(longer, kind) - _held(plan, kind) for kind in _memories_with_kv(plan)}
        amounts = " and ".join(f"{format_size(size)} more {kind}" for kind, size in more.items())
        costs.append(f"-c {context} takes {amounts}{_source(plan, longer)}")
    return f"the model's trained length is {trained}: {'; '.join(costs)}"


def _into_spare_memory(placement: Placement, start: Fit, least: Plan, trained: int) -> Fit:
    """Grows the context without moving a layer or an expert. RAM counts as spare if `least` left it so."""

    def at(context: int) -> Fit:
        sizes = start.sizes._replace(context=context)
        return Fit(sizes, placement.again(sizes, start.plan))

    def is_too_long(context: int) -> bool:
        return not _has_room(placement, least, at(context).plan)

    if start.plan.context >= trained:
        return start
    if _has_room(placement, least, (longest := at(trained)).plan):
        return longest
    contexts = [each for each in CONTEXTS if start.plan.context < each < trained]
    if not contexts or is_too_long(contexts[0]):  # as under paging, whose start-up a search would only slow
        return start
    return at(contexts[bisect_left(contexts, True, lo=1, key=is_too_long) - 1])


def _into_vram_of_experts(placement: Placement, start: Fit, context: int) -> Fit | None:
    """Places the model anew, unless that sends a layer to a CPU, or many experts to RAM or to the disk."""
    before, sizes = start.plan, start.sizes._replace(context=context)
    paging = bool(placement.paging_hosts(before))

    def is_worth_it(plan: Plan) -> bool:
        return (
            _has_room(placement, before, plan)
            and _layers_on_cpus(plan) <= _layers_on_cpus(before)
            and _on_disk(plan) <= (1 + _FEW_EXPERTS) * _on_disk(before)
        )

    found = Fit(sizes, placement.plan(sizes, paging))
    moved = _outside(found.plan) - _outside(before)
    if moved > _FEW_EXPERTS * placement.catalog.all_experts.bytes or not is_worth_it(found.plan):
        return None
    if before.pools or paging:  # its chunks were chosen for streaming already
        return found
    streaming = with_longer_chunks(placement, found)
    return streaming if is_worth_it(streaming.plan) else found


def _naming_the_cost(before: Plan, plan: Plan) -> Plan:
    if (moved := _outside(plan) - _outside(before)) <= 0:
        return plan
    slower, faster = (f"{estimate(each).decode_tokens_per_second:.3g}" for each in (plan, before))
    warning = (
        f"a context of {plan.context} takes the VRAM of {format_size(moved)} of experts. -c {before.context} "
        f"would keep those on the GPU, for an estimated {faster} instead of {slower} tokens/s"
    )
    return replace(plan, warnings=(warning,))


def _has_room(placement: Placement, before: Plan, plan: Plan) -> bool:
    """Tells whether it fits, with no smaller cache, and with some of the RAM that `before` left."""
    for number in range(len(before.hosts)):
        old, new = before.cache_on(number), plan.cache_on(number)
        if old and old.share < 1 and placement.machine.settings.expert_cache is None:
            allowed = 0 if _has_kv_in_ram(plan, number) else _MOST_OF_A_CACHE_FOR_TABLES
            if not new or new.slot_budget < (1 - allowed) * old.slot_budget:
                return False
            continue
        if plan.bytes_on("cpu", number) - before.bytes_on("cpu", number) > spare_ram(before, number):
            return False
    return fits(plan)


def _source(plan: Plan, longer: Plan) -> str:
    """Says where the memory for the longer context would come from."""
    if not fits(longer):
        in_vram = sum(stage.cost.experts.bytes for stage in plan.stages if stage.device != "cpu")
        return ", in place of experts" if 0 < gpu_excess(longer) <= in_vram else ", which is not free"
    pages = any(
        other.share < cache.share and _has_kv_in_ram(plan, cache.host)
        for cache in plan.caches
        if (other := longer.cache_on(cache.host))
    )
    return ", out of the expert cache" if pages else ", which is free"


def _has_kv_in_ram(plan: Plan, host: int) -> bool:
    on_cpu = any((stage.host, stage.device) == (host, "cpu") for stage in plan.stages)
    return on_cpu or bool(plan.draft_bytes(host))


def _memories_with_kv(plan: Plan) -> list[str]:
    in_vram = any(stage.device != "cpu" for stage in plan.stages)
    return ["VRAM"] * in_vram + ["RAM"] * any(_has_kv_in_ram(plan, host) for host in range(len(plan.hosts)))


def _held(plan: Plan, kind: str) -> int:
    """Returns the bytes of VRAM, or of RAM outside the expert caches."""
    if kind == "VRAM":
        return sum(stage.bytes for stage in plan.stages if stage.device != "cpu")
    caches = sum(cache.bytes for cache in plan.caches)
    return sum(plan.bytes_on("cpu", host) for host in range(len(plan.hosts))) - caches


def _layers_on_cpus(plan: Plan) -> int:
    return sum(stage.layers[1] - stage.layers[0] + 1 for stage in plan.stages if stage.device == "cpu")


def _outside(plan: Plan) -> int:
    """Returns the bytes of the experts that no stage holds."""
    return round(sum(stage.cost.paged.bytes for stage in plan.stages))


def _on_disk(plan: Plan) -> float:
    """Returns the bytes of the experts that no cache has room for."""
    return sum(
        (1 - cache.share) * stage.cost.paged.bytes
        for stage in plan.stages
        if (cache := plan.cache_on(stage.host))
    )
