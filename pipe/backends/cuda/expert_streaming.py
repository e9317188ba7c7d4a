"""Streaming copies a layer's experts from the host's cache to the GPU, where prefill is slow in the pool.

They come a slab at a time, on a stream of their own, while earlier slabs are computed on. A long micro-batch
uses nearly every expert, so its copies do not wait for its routes. Experts in pinned pieces of the cache go
straight over PCIe, and the others through staging buffers.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from pipe.backends.backend import Rows, Streaming
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device import pinning
from pipe.backends.cuda.device.driver import Buffer, Driver, Stream
from pipe.backends.cuda.device.pinning import NOT_PINNED, Pins, Warn
from pipe.backends.cuda.executor import Executor
from pipe.backends.cuda.slab_ring import Slab, SlabRing
from pipe.backends.cuda.upload import StagingBuffers
from pipe.backends.cuda.vram_cache import VramCache
from pipe.experts.cache import ExpertCache
from pipe.formats.io.direct import Bytes
from pipe.program.batch import Capacity
from pipe.program.ops import Experts
from pipe.units import format_size

_Page = tuple[int, list[Bytes]]  # an expert's number, and its gate, up and down


class _Prompt(NamedTuple):
    """This is a micro-batch with enough of a prompt to stream."""

    rows: int
    layers: list[int]  # that it has still to stream
    is_long: bool  # its copies run ahead of its routes


class ExpertStreamer:
    """A streamer stands in for the pool, and computes one layer's offloaded experts at a time on the GPU."""

    def __init__(
        self,
        driver: Driver,
        pins: Pins,
        executor: Executor,
        streaming: Streaming,
        cache: ExpertCache,
        lender: VramCache | None,
        capacity: Capacity,
        warn: Warn,
    ) -> None:
        """Pins as much of the cache as it may, so the stage's small buffers must be pinned by now."""
        streamed = streaming.layers
        self._driver, self._pins, self._executor, self._cache = driver, pins, executor, cache
        self._layers = {op.layer: op for op in streamed}
        self._copies = driver.new_stream()
        self._ring = SlabRing(driver, self._copies, streamed, executor.tables)
        self._sums = driver.allocate(sizes.sums_bytes(streamed, capacity))
        self._staging = StagingBuffers(driver, self._copies, pins.take(sizes.staging_bytes(streamed)))
        self._batches: dict[int, _Prompt] = {}  # by frame, the oldest first
        self._in_ram: dict[int, dict[int, list[Bytes] | None]] = {layer: {} for layer in self._layers}
        self._frames, self._ended_since_prompt = capacity.frames, 0

        pieces = cache.pieces(self._layers, pinning.PIECE_BYTES)
        pinned, refusal = pins.hold_most(_within(pieces, streaming.pin_bytes))
        self._all_pinned = len(pinned) == len(pieces)
        self._lender = lender if self._all_pinned else None  # or the host could not fill a deeper ring
        self._from_rows = streaming.from_rows
        if refusal:
            rows, rest = streaming.from_rows_unpinned, format_size(sum(map(len, pieces[len(pinned) :])))
            self._from_rows = dict.fromkeys(self._layers, rows) if rows else {}
            outcome = f"streamed from {rows} tokens on" if rows else "left to the pool"
            warn(
                f"the system refuses to pin memory ({refusal}), so {rest} of the expert cache "
                f"{NOT_PINNED}. Prompts are slower than planned, and experts are {outcome}"
            )
        self._least_rows = min(self._from_rows.values(), default=capacity.micro_batch_tokens + 1)

    def takes(self, layer: int, rows: int) -> bool:
        return layer in self._from_rows and rows >= self._from_rows[layer]

    def begin(self, frame: int, rows: int) -> None:
        """Notes a micro-batch, just before it takes its pointer tables."""
        if rows >= self._least_rows:
            layers = [layer for layer in sorted(self._layers) if self.takes(layer, rows)]
            op = self._layers[layers[0]]
            is_long = self._cache.holds_all and rows * op.used >= sizes.USES_TO_COPY_AHEAD * op.count
            self._batches[frame] = _Prompt(rows, layers, is_long)
            self._borrow()

    def end(self, frame: int) -> None:
        """Notes that a micro-batch has ended or failed. None of its kernels may be still to run."""
        if self._batches.pop(frame, None):
            self._ring.abandon(frame)
        self._ended_since_prompt += 1
        self._borrow()  # slots that this micro-batch could read are free now
        # A prompt's next chunk would have come before so many others.
        if self._lender and self._ended_since_prompt > self._frames:
            self._ring.give_back(self._lender)

    def has_turn(self, frame: int) -> bool:
        """Tells whether a frame can stream a layer without pushing another's experts out of the ring."""
        return all(slab.frame == frame for slab in self._ring.filled()[:1])

    def copy_ahead(self) -> None:
        """Fills the free slabs with the experts that are needed next, whatever their routes will be."""
        for frame, batch in self._batches.items():
            for layer in batch.layers:
                if not (batch.is_long and self._copy_layer_ahead(frame, layer)):
                    return

    def compute(self, stream: Stream, frame: int, layer: int, route: Rows) -> Buffer:
        """Queues what the pool would compute. The result holds until the stream reaches the next call.

        The route names the experts in VRAM too.
        """
        driver, op = self._driver, self._layers[layer]
        self._batches[frame].layers.remove(layer)
        sums = self._sums.part(0, 4 * len(route) * op.out.width)
        driver.zero(stream, sums)
        with closing(self._slabs(frame, op, route)) as slabs:
            for slab in slabs:
                driver.wait(stream, slab.filled)
                self._executor.run_experts(stream, frame, op, slab.experts, sums, add=True)
                self._ring.release(slab, stream)
        return sums

    def close(self) -> None:
        self._staging.close()

    def _borrow(self) -> None:
        if self._lender and (rows := [batch.rows for batch in self._batches.values() if batch.is_long]):
            self._ended_since_prompt = -1  # the prompt's own end does not count
            self._ring.borrow(self._lender, max(rows))

    def _slabs(self, frame: int, op: Experts, route: Rows) -> Generator[Slab, None, None]:
        """Yields the slabs with a layer's experts. Each must be released before the next is asked for."""
        ready = deque(self._filled_for(frame, op.layer))
        copied = [expert for slab in ready for expert in slab.experts]
        with closing(self._routed_pages(frame, op, route, copied)) as pages:
            while True:
                # Pinned copies are only queued, so they go before the many launches for a slab.
                while ready and not (self._all_pinned and self._ring.has_room(op.layer)):
                    yield ready.popleft()
                if not (slab := self._fill(frame, op.layer, pages)):
                    break
                ready.append(slab)
        while self._all_pinned:
            self.copy_ahead()
            if not ready:
                break
            yield ready.popleft()

    def _in_vram(self, frame: int, layer: int) -> list[int]:
        tables = self._executor.tables
        return tables.present(frame, layer) if layer in tables.layers else []

    def _filled_for(self, frame: int, layer: int) -> list[Slab]:
        return [slab for slab in self._ring.filled() if (slab.frame, slab.layer) == (frame, layer)]

    def _copy_layer_ahead(self, frame: int, layer: int) -> bool:
        """Returns whether all experts that the frame lacks of a layer are on their way."""
        if not self._ring.has_room(layer):
            return False
        there = {expert for slab in self._filled_for(frame, layer) for expert in slab.experts}
        there.update(self._in_vram(frame, layer))
        wanted = [expert for expert in range(self._layers[layer].count) if expert not in there]
        pages, left = self._pages_in_ram(layer, wanted), len(wanted)
        while self._ring.has_room(layer) and (slab := self._fill(frame, layer, pages)):
            left -= len(slab.experts)
        return not left

    def _fill(self, frame: int, layer: int, pages: Iterator[_Page]) -> Slab | None:
        """Queues the copies of the next pages into a slab, if any are left."""
        if not (first := next(pages, None)):
            return None
        slab = self._ring.take(frame, layer)
        for places, (expert, matrices) in zip(slab.places[layer], chain([first], pages), strict=False):
            slab.experts[expert] = places
            for place, matrix in zip(places, matrices, strict=True):
                if self._all_pinned or self._pins.covers(matrix):
                    self._driver.upload(self._copies, place, matrix)
                else:
                    self._staging.upload(place, matrix)
        self._staging.flush()
        self._driver.record(self._copies, slab.filled)
        return slab

    def _pages_in_ram(self, layer: int, experts: Sequence[int]) -> Iterator[_Page]:
        """Yields those that need no read. They stay where they are, since the cache holds all."""
        known = self._in_ram[layer]
        for expert in experts:
            if not known.get(expert):
                with self._cache.peek(layer, expert) as matrices:
                    known[expert] = matrices
            if matrices := known[expert]:
                yield expert, matrices

    def _routed_pages(
        self, frame: int, op: Experts, route: Rows, copied: Collection[int]
    ) -> Generator[_Page, None, None]:
        """Counts a route's uses outside VRAM, and yields the experts that are still to be copied.

        Each is held in the cache until its copies have run.
        """
        count, chosen = op.count, route[:, : op.used]
        uses = np.bincount(chosen[(chosen >= 0) & (chosen < count)].astype(np.intp), minlength=count)
        uses[self._in_vram(frame, op.layer)] = 0
        with closing(self._cache.waves(op.layer, uses.tolist(), len(route), copied)) as waves:
            for wave in waves:
                try:
                    yield from wave.items()
                finally:
                    self._staging.flush()
                    if not self._cache.holds_all:
                        self._driver.await_stream(self._copies)


def _within(pieces: Sequence[Bytes], most_bytes: int | None) -> Sequence[Bytes]:
    if most_bytes is None:
        return pieces
    return pieces[: bisect_right(list(accumulate(map(len, pieces))), most_bytes)]
