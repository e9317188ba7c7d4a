"""The expert cache is one arena per host. Its owner fills it from disk, and all compute on it in place.

The page table is in the arena too (pipe/native/paging/page_table.h), so a hit costs a stage no message.
"""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from itertools import accumulate
from typing import Any, NamedTuple

from pipe.experts.arena import SharedArena, map_arena, private_arena
from pipe.experts.page_map import PagedLayer, PageMap
from pipe.formats.io.direct import Bytes, OpenFile, ReadPolicy
from pipe.native.loader import load_kernels
from pipe.progress import progress

# Enough reads in flight to saturate an SSD; few enough that a wrong prediction can be dropped unread.
READER_THREADS = 6

Uses = dict[int, list[int]]  # for each layer, and each of its experts


class CacheStats(NamedTuple):
    """These are the cache's counters, for all of its users together."""

    hits: int
    misses: int
    predicted_misses: int  # those whose read began a layer early
    missed_bytes: int
    bytes_read: int  # also counts wrong predictions and pre-warming
    stall_seconds: float  # summed over the stages


def added(*uses: Uses) -> Uses:
    return {layer: list(map(sum, zip(*(each[layer] for each in uses), strict=True))) for layer in uses[0]}


class ExpertCache:
    """This is one process's view of the arena."""

    def __init__(self, pages: PageMap, cache_bytes: int, arena: Bytes) -> None:
        kernels = load_kernels()
        self.pages, self.slots, self.arena = pages, pages.slots(cache_bytes), arena
        stacks = [stack for layer in pages.layers.values() for stack in layer.stacks]
        self.paths = sorted({path for stack in stacks for path in stack.paths})
        unpaged = kernels.PagedLayer(0, 0, [kernels.Part(0, 0, 0, 0)] * 3)
        layers = [unpaged] * (max(pages.layers) + 1)
        for number, layer in pages.layers.items():
            layers[number] = kernels.PagedLayer(
                layer.experts, list(self.slots).index(layer.slot_bytes), list(self._parts(layer))
            )
        classes = [kernels.SizeClass(*size_class) for size_class in self.slots.items()]
        self.table = kernels.PageTable(arena, pages.table_bytes, layers, classes)
        self.epoch = 0
        self.ended: dict[int, Uses] = {}  # by epoch; the caches that follow each other in a run share it

    @classmethod
    def attach(cls, pages: PageMap, cache_bytes: int, address: str) -> "ExpertCache":
        return cls(pages, cache_bytes, map_arena(address))

    def stats(self) -> CacheStats:
        hits, misses, predicted, missed_bytes, bytes_read, stall_ns = self.table.counters()
        return CacheStats(hits, misses, predicted, missed_bytes, bytes_read, stall_ns / 1e9)

    def uses(self) -> Uses:
        """Returns how many tokens have chosen each expert of each layer."""
        return {
            number: self.table.uses(number) if number in self.pages.layers else [0] * layer.experts
            for number, layer in self.pages.all_layers.items()
        }

    def uses_of_run(self) -> Uses:
        """Returns `uses`, with those of the caches that recoveries have ended."""
        return added(*(self.ended | {self.epoch: self.uses()}).values())

    def resident(self) -> dict[int, list[bool]]:
        """Returns which experts of each of the cache's layers are in RAM now."""
        return {number: self.table.resident(number) for number in self.pages.layers}

    @property
    def holds_all(self) -> bool:
        """Tells whether every offloaded expert has a slot. A page that is in use then stays where it is."""
        return self.slots == self.pages.pages

    def demote(self, layer: int, expert: int) -> None:
        """Puts the page of an expert that a stage has taken over first in line for eviction.

        The expert that the stage gave up for it is read at its next use, and so finds a slot.
        """
        if self.table.resident(layer)[expert]:
            self.table.preload(layer, expert, 0.0, False)

    def pieces(self, layers: Collection[int], most_bytes: int) -> list[Bytes]:
        """Cuts the slots that these layers' experts can lie in into runs of whole slots.

        Once every expert is in place, those are the layers' own slots. Until then they are all.
        """
        origin = self.arena.ctypes.data
        if sum(map(sum, self.resident().values())) == self.pages.pages.total():
            slots = sorted(
                (address - origin, self.pages.layers[layer].slot_bytes)
                for layer in layers
                for address in filter(None, self.table.slot_addresses(layer))
            )
        else:
            sizes = [size for size, count in self.slots.items() for _ in range(count)]
            slots = list(zip(accumulate(sizes, initial=self.pages.table_bytes), sizes, strict=False))
        runs: list[slice] = []
        for start, size in slots:
            joins = runs and runs[-1].stop == start and start + size - runs[-1].start <= most_bytes
            runs.append(slice(runs.pop().start if joins else start, start + size))
        return [self.arena[run] for run in runs]

    def fill(self) -> None:
        """Reads every expert, into a cache that has room for all."""
        with progress("loading the pool's experts", self.pages.whole_bytes) as advance:
            for number, layer in self.pages.layers.items():
                for expert in layer.offloaded:
                    self.table.preload(number, expert, layer.used / layer.experts, False)
                self.table.wait_for_loads()
                advance(len(layer.offloaded) * layer.slot_bytes)

    def waves(
        self, layer: int, uses: list[int], tokens: int
    ) -> Generator[dict[int, list[Bytes]], None, None]:
        """Yields the used experts as they become ready, each as views of its gate, up and down bytes.

        Asking for the next wave gives up the pages of this one, and so does closing the generator.
        """
        lease = load_kernels().Lease(self.table, layer, uses, tokens)
        origin, sizes = self.arena.ctypes.data, self.pages.layers[layer].part_bytes

        def parts(expert: int) -> list[Bytes]:
            starts = (lease.address(expert, number) - origin for number in range(len(sizes)))
            return [self.arena[start : start + size] for start, size in zip(starts, sizes, strict=True)]

        try:
            while wave := lease.next_wave():
                yield {expert: parts(expert) for expert in wave}
        finally:
            lease.release_all()

    def copies(self, layer: int, uses: list[int], tokens: int) -> Iterator[tuple[int, list[Bytes]]]:
        """Yields the experts of `waves` one by one, in memory of their own."""
        with closing(self.waves(layer, uses, tokens)) as waves:
            for wave in waves:
                for expert, parts in wave.items():
                    yield expert, [part.copy() for part in parts]

    def _parts(self, layer: PagedLayer) -> Iterator[Any]:
        files = {path: number for number, path in enumerate(self.paths)}
        places = accumulate(layer.part_room, initial=0)
        for stack, size, place in zip(layer.stacks, layer.part_bytes, places, strict=False):
            part = load_kernels().Part(files[stack.path], stack.offset, size, place)
            if stack.apart:
                part.apart = [(files[path], offset) for path, offset, _ in stack.extents(0, stack.nbytes)]
            yield part


class CacheOwner:
    """The owner takes the arena's memory and runs the readers. With `shared`, others can map `address`."""

    def __init__(self, pages: PageMap, cache_bytes: int, policy: ReadPolicy, shared: bool = False) -> None:
        size = pages.arena_bytes(cache_bytes)
        self._shared = SharedArena(size) if shared else None
        self.address = self._shared.address if self._shared else ""
        arena = map_arena(self.address) if shared else private_arena(size)
        self.cache = ExpertCache(pages, cache_bytes, arena)
        self.cache.table.initialize()
        self._files = [OpenFile(path, policy) for path in self.cache.paths]
        self._readers = load_kernels().Readers(
            self.cache.table, [file.native for file in self._files], READER_THREADS
        )

    def close(self) -> None:
        """Stops the readers. Stages that wait for a page get an error."""
        self._readers.stop()
