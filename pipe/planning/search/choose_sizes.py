"""This chooses the sizes that the user left open, and whether experts are paged, so that the model fits."""

from collections.abc import Iterator
from typing import NamedTuple

from pipe.planning.cost.estimate import estimate
from pipe.planning.plan import Plan
from pipe.planning.search.build_plan import Sizes
from pipe.planning.search.limits import fits, gpu_excess, ram_excess
from pipe.planning.search.place_layers import Placement
from pipe.settings import MAX_CONTEXT

State = tuple[int, int, int]  # -c, -np, and snapshots of recurrent state

# From the roomiest down. The cramped ones are only for when nothing else fits. The context may grow later.
_COMFORTABLE = ((8192, 16, 16), (8192, 4, 4), (4096, 2, 2), (4096, 1, 2), (2048, 1, 2))
_FRUGAL = (2048, 1, 0)
_CRAMPED = ((1024, 1, 0), (512, 1, 0), (256, 1, 0))
# Larger chunks run a little faster, but a pipeline of CPUs fills only once a prompt is several chunks long.
_USUAL_CHUNK, _SHORT_CHUNK = 512, 128
# Paging and streaming move nearly all experts once per chunk, so there the largest is best.
_CHUNKS = (2048, 1024, 512, 256, 128, 64, 32, 16)
# Of the memory that the dense weights leave, the most that is taken from the cache unless it must be.
_MOST_FOR_STATE, _MOST_FOR_BUFFERS = 1 / 6, 1 / 4
_MOST_OF_A_GPU_FOR_BUFFERS = 1 / 8
_WORTH_LONGER_CHUNKS = 1.1  # in the speed of prefill


class Fit(NamedTuple):
    """This is a plan, with the sizes that it was made from."""

    sizes: Sizes
    plan: Plan


def default_sizes(placement: Placement) -> Sizes:
    chunk = _USUAL_CHUNK if placement.has_gpus or len(placement.sites) == 1 else _SHORT_CHUNK
    return Sizes(*_states(placement, _COMFORTABLE)[0], placement.machine.settings.micro_batch or chunk)


def fit(placement: Placement, cramped: bool = True) -> Fit | None:
    """Returns the roomiest plan that fits. Sizes give way before any expert has to be read twice."""
    if _might_hold_all(placement) and fits((usual := _resident(placement, default_sizes(placement))).plan):
        return with_longer_chunks(placement, usual)
    if not fits((least := smallest(placement)).plan):
        return None
    tighter = (each for each in _tighter_plans(placement, cramped) if fits(each.plan))
    return next(tighter, least if cramped else None)


def smallest(placement: Placement) -> Fit:
    """Returns the plan that takes the least memory. If it does not fit, nothing does."""
    chunk = placement.machine.settings.micro_batch or _CHUNKS[-1]
    sizes = Sizes(*_states(placement, _CRAMPED)[-1], chunk, rows_on_demand=True)
    modes = [False] * _may_hold_all(placement) + [True] * _may_page(placement)
    plans = [placement.plan(sizes, paging) for paging in modes]
    return Fit(sizes, min(plans, key=lambda plan: (gpu_excess(plan), ram_excess(plan))))


def with_longer_chunks(placement: Placement, usual: Fit) -> Fit:
    """Returns the plan with the longest chunks that a GPU has room for, if the pool's experts gain by it."""
    if placement.machine.settings.micro_batch or not (placement.has_gpus and usual.plan.pools):
        return usual
    for chunk in (chunk for chunk in _CHUNKS if chunk > usual.sizes.micro_batch_tokens):
        _, plan = longer = _resident(placement, usual.sizes._replace(micro_batch_tokens=chunk))
        if fits(plan) and _spares_gpus(plan) and _gains_by_length(plan, usual.plan):
            return longer
    return usual


def _gains_by_length(longer: Plan, usual: Plan) -> bool:
    """Says whether the experts are streamed, or else the pool is bound by reading them for each chunk."""
    if any(stage.streamed for stage in longer.stages):
        return True
    speeds = [estimate(plan).prefill_tokens_per_second for plan in (longer, usual)]
    return speeds[0] > _WORTH_LONGER_CHUNKS * speeds[1]


def _resident(placement: Placement, sizes: Sizes) -> Fit:
    return Fit(sizes, placement.plan(sizes, paging=False))


def _may_page(placement: Placement) -> bool:
    return bool(placement.catalog.moe_layers) and placement.machine.settings.experts != "stage"


def _may_hold_all(placement: Placement) -> bool:
    size, catalog = placement.machine.settings.expert_cache, placement.catalog
    if size is None or placement.has_gpus:
        return True
    return size >= catalog.pages(catalog.all_outside(catalog.moe_layers)).whole_bytes


def _might_hold_all(placement: Placement) -> bool:
    """Returns false where the experts' bytes alone rule out holding them all, which spares a search."""
    room = _vram_bytes(placement) + sum(map(placement.machine.budget, placement.hosts))
    pages_anyway = placement.machine.settings.expert_cache is not None
    return _may_hold_all(placement) and (pages_anyway or placement.catalog.all_experts.bytes <= room)


def _tighter_plans(placement: Placement, cramped: bool) -> Iterator[Fit]:
    roomy = (*_COMFORTABLE, _FRUGAL)
    rungs = _resident_sizes(placement, roomy, _SHORT_CHUNK)
    tightest = placement.plan(rungs[-1], paging=False) if rungs else None
    if tightest and fits(tightest):
        yield from (_resident(placement, sizes) for sizes in rungs)
    # Paging frees nothing on a GPU.
    if not (tightest and placement.has_gpus and gpu_excess(tightest)):
        yield from _paging(placement, roomy)
    if cramped:
        if not (tightest and placement.has_gpus) or ram_excess(tightest):
            yield from _paging(placement, _CRAMPED)
        rungs = _resident_sizes(placement, _CRAMPED, _CHUNKS[-1])
        yield from (_resident(placement, sizes) for sizes in rungs)


def _resident_sizes(placement: Placement, ladder: tuple[State, ...], least_chunk: int) -> list[Sizes]:
    if not _might_hold_all(placement):
        return []
    usual = default_sizes(placement).micro_batch_tokens
    rungs = [Sizes(*state, usual, rows_on_demand=True) for state in _states(placement, ladder)]
    chunks = () if placement.machine.settings.micro_batch else _CHUNKS
    return rungs + [
        rungs[-1]._replace(micro_batch_tokens=chunk) for chunk in chunks if least_chunk <= chunk < usual
    ]


def _paging(placement: Placement, ladder: tuple[State, ...]) -> Iterator[Fit]:
    if not _may_page(placement):
        return
    asked = placement.machine.settings.micro_batch
    chunks = (asked,) if asked else _CHUNKS
    generous, last_resorts = _states(placement, _COMFORTABLE)[:-1], _states(placement, _CRAMPED)[-1:]
    for state in _states(placement, ladder):
        if state in generous and _crowds_gpus(placement, state):
            continue
        if placement.has_gpus and state not in last_resorts:
            modest = Sizes(*state, asked or _SHORT_CHUNK, rows_on_demand=True)
            if gpu_excess(placement.plan(modest, paging=True)):
                continue
        for chunk in chunks:
            sizes = Sizes(*state, chunk, rows_on_demand=True)
            plan = placement.plan(sizes, paging=True)
            kv, buffers = _shares_of_room(plan)
            if kv > _MOST_FOR_STATE and state in generous:
                break
            if chunk <= max(_SHORT_CHUNK, chunks[-1]) or (
                buffers <= _MOST_FOR_BUFFERS and _spares_gpus(plan)
            ):
                yield Fit(sizes, plan)


def _crowds_gpus(placement: Placement, state: State) -> bool:
    """Says whether the recurrent state of many sequences would take too much of the VRAM from experts."""
    _, parallel, snapshots = state
    size = 4 * (parallel + snapshots) * sum(each.floats for each in placement.catalog.whole.states)
    return placement.has_gpus and size > _MOST_FOR_STATE * _vram_bytes(placement)


def _vram_bytes(placement: Placement) -> int:
    return sum({site.place: site.device_bytes for site in placement.sites if site.gpu}.values())


def _shares_of_room(plan: Plan) -> tuple[float, float]:
    """Returns what KV and buffers take of the RAM that could be cache, on the host where that is most."""
    shares = [(0.0, 0.0)]
    for number, host in enumerate(plan.hosts):
        if cache := plan.cache_on(number):
            own = [stage.memory for stage in plan.stages if stage.host == number and stage.device == "cpu"]
            kv = sum(memory.kv for memory in own)
            pool = plan.pool_on(number)
            buffers = sum(memory.buffers for memory in own) + (pool.memory.total if pool else 0)
            room = max(host.ram_bytes - plan.bytes_on("cpu", number) + cache.bytes + kv + buffers, 1)
            shares.append((kv / room, buffers / room))
    return max(kv for kv, _ in shares), max(buffers for _, buffers in shares)


def _spares_gpus(plan: Plan) -> bool:
    on_gpus = [stage for stage in plan.stages if stage.device != "cpu"]
    return plan.capacity.micro_batch_tokens <= _USUAL_CHUNK or all(
        stage.memory.buffers <= _MOST_OF_A_GPU_FOR_BUFFERS * stage.limit_bytes for stage in on_gpus
    )


def _states(placement: Placement, ladder: tuple[State, ...]) -> list[State]:
    settings, trained = placement.machine.settings, placement.catalog.model.trained_context
    asked = min(trained, MAX_CONTEXT) if settings.context == 0 else settings.context
    states = []
    for rung in ladder:
        context, parallel, snapshots = asked or min(rung[0], trained), settings.parallel or rung[1], rung[2]
        if not (settings.cache_prompt and placement.catalog.whole.states):
            snapshots = 0
        elif settings.snapshots is None:
            snapshots = min(snapshots, max(parallel, 2))
        else:
            most = settings.snapshots * parallel
            snapshots = most if rung == _COMFORTABLE[0] else min(snapshots, most)
        states.append((context, parallel, snapshots))
    return list(dict.fromkeys(states))
