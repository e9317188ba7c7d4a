"""Runs a program with one call of the C++ executor per segment, with the GIL released."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipe.backends.backend import OnLoaded, Rows
from pipe.backends.cpu import sizes
from pipe.backends.cpu.arena import Arena
from pipe.backends.cpu.lowering import Lowering
from pipe.backends.cpu.weights import load_weights
from pipe.native.loader import load_kernels
from pipe.program.batch import Capacity, Chunk
from pipe.program.ops import KvCache, RecurrentState, Value
from pipe.program.program import Program, Segment


class _Lowered:
    """A segment in the kernels' own form, with a frame to run in."""

    def __init__(self, segment: Segment, rows: int, lowering: Lowering, arena: Arena) -> None:
        self.segment = segment
        self.native = lowering.lower(segment)
        self.frame = arena.take_zeros(sizes.frame_bytes(segment, rows)).view(np.float32)

    def view(self, value: Value, rows: int) -> Rows:
        start = self.segment.layout.offsets[value] * rows
        return self.frame[start : start + rows * value.width].reshape(rows, value.width)


class CpuBackend:
    def __init__(
        self, program: Program, capacity: Capacity, threads: int = 1, on_loaded: OnLoaded = lambda _: None
    ) -> None:
        self._kernels = kernels = load_kernels()
        self._pool = kernels.ThreadPool(threads)
        self._groups = program.state_groups
        arena = Arena(sizes.footprint(program, capacity).total)
        weights = load_weights(program.tensors, arena, threads, on_loaded)
        caches: dict[KvCache | RecurrentState, Any] = {
            cache: kernels.KvCache(
                arena.take_zeros(sizes.kv_bytes(cache, capacity)),
                capacity.kv_blocks,
                cache.heads,
                cache.head_dim,
                cache.latent_dim,
                self._groups.index(cache.group),
            )
            for cache in program.caches
        }
        for state in program.states:
            floats = arena.take_zeros(sizes.state_bytes(state, capacity)).view(np.float32)
            caches[state] = kernels.RecurrentState(
                floats, capacity.sequences, state.floats, self._groups.index(state.group)
            )
        self._lowering = Lowering(kernels, weights, caches)
        self._segments = [
            _Lowered(segment, rows, self._lowering, arena)
            for segment, rows in sizes.segment_rows(program, capacity)
        ]
        self._workspace = arena.take_zeros(sizes.workspace_bytes(program, capacity))

    def forward(self, chunks: Sequence[Chunk], streams: Sequence[Rows]) -> list[Rows]:
        batch = self._kernels.Batch.of_chunks(
            [(tokens, start, [tables[group] for group in self._groups]) for tokens, start, tables in chunks]
        )
        return self._run(self._segments[0], batch, sum(len(chunk.tokens) for chunk in chunks), streams)

    def logits(self, streams: Sequence[Rows]) -> Rows:
        rows = len(streams[0])
        return self._run(self._segments[1], self._kernels.Batch(rows), rows, streams)[0]

    def _run(self, lowered: _Lowered, batch: Any, rows: int, streams: Sequence[Rows]) -> list[Rows]:
        for value, stream in zip(lowered.segment.inputs, streams, strict=True):
            lowered.view(value, rows)[...] = stream
        lowered.native.run(self._pool, batch, lowered.frame, self._workspace)
        return [lowered.view(value, rows) for value in lowered.segment.outputs]
