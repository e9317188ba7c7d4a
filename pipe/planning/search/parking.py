"""This plans the RAM and the disk for parked state: what the KV cache has given up, but may need again."""

from dataclasses import replace

from pipe.backends.cpu.sizes import kv_bytes
from pipe.planning.cost.model import Catalog
from pipe.planning.cost.process_memory import MOST_QUEUE_BYTES
from pipe.planning.plan import MtpPlan, ParkingPlan, Plan
from pipe.planning.search.limits import spare_ram
from pipe.program.batch import FULL, STATE_GROUPS, Capacity
from pipe.protocol.parking import RESTORE_BYTES
from pipe.settings import Settings

LEAST_FILE_BYTES = 256 << 10  # a smaller file counts as this large, which bounds their number
WRITE_QUEUE_BYTES = 2 * RESTORE_BYTES  # for all stages of a host
_BYTES_PER_KEY = 512  # in the coordinator's index, and in a stage's
_SHARE_OF_SPARE_RAM = 1 / 2
_MOST_OF_A_DISK_FOR_ONE = 3 / 4  # a longer sequence would displace its own start at every turn


def reserved_for_parking(
    settings: Settings, catalog: Catalog, capacity: Capacity, mtp: MtpPlan | None, stages: int
) -> int:
    """Returns the RAM that the settings ask of a host with so many stages. The rest of a plan gives way."""
    if not (settings.cache_prompt and stages):
        return 0
    for_disk = _for_the_disk(settings, _block_bytes(catalog, capacity, mtp)) if settings.cache_dir else 0
    return (settings.cache_ram or 0) + for_disk


def with_parking(plan: Plan, catalog: Catalog) -> Plan:
    """Returns the plan with its parking. Without --cache-ram, that takes some of the RAM that is left."""
    settings, sizes = plan.settings, _block_bytes(catalog, plan.capacity, plan.mtp)
    if not plan.cache_prompt:
        return plan
    hosts, ram_bytes = list(plan.hosts), [0] * len(plan.stages)
    saved_blocks, all_kv = [], max(sum(stage.memory.kv for stage in plan.stages), 1)
    for number in {stage.host for stage in plan.stages}:
        own = {index: stage.memory.kv for index, stage in enumerate(plan.stages) if stage.host == number}
        if (room := settings.cache_ram) is None:
            room = int(_SHARE_OF_SPARE_RAM * max(spare_ram(plan, number) - MOST_QUEUE_BYTES, 0))
            hosts[number] = replace(hosts[number], spare_parking_bytes=room)
        for index, kv in own.items():
            ram_bytes[index] = room * kv // max(sum(own.values()), 1)
        block = max(sizes[FULL] * sum(own.values()) // all_kv, len(own) * LEAST_FILE_BYTES)
        saved_blocks.append(max(int(_MOST_OF_A_DISK_FOR_ONE * settings.cache_dir_size) // block, 1))
    if not (any(ram_bytes) or settings.cache_dir):
        return plan
    in_ram = sum(ram_bytes) // (min(filter(None, sizes.values())) + _BYTES_PER_KEY)
    keys = min(in_ram, sum(ram_bytes) // (16 * _BYTES_PER_KEY)) + sum(map(plan.capacity.blocks, sizes))
    parking = ParkingPlan(sizes, tuple(ram_bytes), 2 * keys)
    if settings.cache_dir:
        parking = replace(
            parking,
            keys=parking.keys + _most_files(settings, sizes) * len(saved_blocks),
            folder=str(settings.cache_dir.absolute()),
            folder_bytes=settings.cache_dir_size,
            saved_blocks=min(saved_blocks),
        )
    return replace(plan, hosts=tuple(hosts), parking=parking)


def _block_bytes(catalog: Catalog, capacity: Capacity, mtp: MtpPlan | None) -> dict[str, int]:
    """Returns a block's size in each state group. Other back ends pad a little differently."""
    sizes, programs = dict.fromkeys(STATE_GROUPS, 0), [(catalog.whole, capacity)]
    if mtp and catalog.mtp:
        programs.append((catalog.mtp.program, mtp.capacity))
        sizes[mtp.carried_group] += catalog.mtp.carried_bytes(mtp)
    for program, own in programs:
        for cache in program.caches:
            sizes[cache.group] += kv_bytes(cache, own) // own.blocks(cache.group)
        for state in program.states:
            sizes[state.group] += 4 * state.block_floats(own.rollback_rows)
    return sizes


def _most_files(settings: Settings, sizes: dict[str, int]) -> int:
    return settings.cache_dir_size // max(min(filter(None, sizes.values())), LEAST_FILE_BYTES)


def _for_the_disk(settings: Settings, sizes: dict[str, int]) -> int:
    """Returns the RAM for the queue of writes, two pieces of a restore, and the index of the files."""
    largest = max(sizes.values())
    moving = 2 * WRITE_QUEUE_BYTES + largest + 2 * max(RESTORE_BYTES, largest)
    return moving + _BYTES_PER_KEY * _most_files(settings, sizes)
