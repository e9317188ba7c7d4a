"""Runs a program with one call of the C++ executor per segment, with the GIL released."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipe.backends.backend import RESIDENT, OnLoaded, Rows, Storage
from pipe.backends.cpu import sizes
from pipe.backends.cpu.arena import Arena
from pipe.backends.cpu.lowering import Lowering
from pipe.backends.cpu.weights import EmbeddingRows, load_weights
from pipe.experts.prefetch import PrefetchChoice
from pipe.native.loader import load_kernels
from pipe.program.batch import Capacity, Chunk
from pipe.program.ops import KvCache, RecurrentState, Value
from pipe.program.program import Program, Segment


class _Lowered:
    """A segment in the kernels' own form, with a frame to run in."""

    def __init__(self, segment: Segment, lowering: Lowering, frame: Rows) -> None:
        self.segment, self.native, self.frame = segment, lowering.lower(segment), frame

    def view(self, value: Value, rows: int) -> Rows:
        start = self.segment.layout.offsets[value] * rows
        return self.frame[start : start + rows * value.width].reshape(rows, value.width)


class CpuBackend:
    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        threads: int = 1,
        on_loaded: OnLoaded = lambda _: None,
        storage: Storage = RESIDENT,
    ) -> None:
        self._kernels = load_kernels()
        self._pool = self._kernels.ThreadPool(threads)
        self._groups = program.state_groups
        self._prefetch = PrefetchChoice(storage.prefetch)
        arena = Arena(sizes.footprint(program, capacity).total)
        weights = load_weights(program.tensors, arena, storage.reads, on_loaded)  # first, for its alignment
        self._embedding = None
        if table := program.table_on_demand:
            self._embedding = EmbeddingRows(table, capacity.tokens, arena, storage.reads)
            weights[table] = self._embedding.rows
        self._lowering = Lowering(
            self._kernels, weights, self._make_state(program, capacity, arena), storage.cache
        )
        frame, head_frame = (
            arena.take_zeros(size).view(np.float32) for size in sizes.frame_bytes(program, capacity)
        )
        self._body = _Lowered(program.body, self._lowering, frame)
        self._eager_body = program.eager_body and _Lowered(program.eager_body, self._lowering, frame)
        self._head = program.head and _Lowered(program.head, self._lowering, head_frame)
        self._workspace = arena.take_zeros(sizes.workspace_bytes(program, capacity))

    def forward(self, chunks: Sequence[Chunk], streams: Sequence[Rows]) -> list[Rows]:
        if self._embedding:
            places = self._embedding.fetch([token for chunk in chunks for token in chunk.tokens])
            chunks = [chunk._replace(tokens=[places[token] for token in chunk.tokens]) for chunk in chunks]
        batch = self._kernels.Batch.of_chunks(
            [(tokens, start, [tables[group] for group in self._groups]) for tokens, start, tables in chunks]
        )
        rows = sum(len(chunk.tokens) for chunk in chunks)
        if not self._eager_body or rows > len(chunks):  # a prompt needs most experts, so no guess would help
            return self._run(self._body, batch, rows, streams)
        started = time.perf_counter()
        outputs = self._run(self._eager_body if self._prefetch.guess else self._body, batch, rows, streams)
        self._prefetch.record((time.perf_counter() - started) / rows)
        return outputs

    def logits(self, streams: Sequence[Rows]) -> Rows:
        assert self._head
        rows = len(streams[0])
        return self._run(self._head, self._kernels.Batch(rows), rows, streams)[0]

    def _make_state(
        self, program: Program, capacity: Capacity, arena: Arena
    ) -> dict[KvCache | RecurrentState, Any]:
        made: dict[KvCache | RecurrentState, Any] = {}
        for cache in program.caches:
            memory = arena.take_zeros(sizes.kv_bytes(cache, capacity))
            shape = (capacity.kv_blocks, cache.heads, cache.head_dim, cache.latent_dim)
            made[cache] = self._kernels.KvCache(memory, *shape, self._groups.index(cache.group))
        for state in program.states:
            floats = arena.take_zeros(sizes.state_bytes(state, capacity)).view(np.float32)
            made[state] = self._kernels.RecurrentState(
                floats, capacity.sequences, state.floats, self._groups.index(state.group)
            )
        return made

    def _run(self, lowered: _Lowered, batch: Any, rows: int, streams: Sequence[Rows]) -> list[Rows]:
        for value, stream in zip(lowered.segment.inputs, streams, strict=True):
            lowered.view(value, rows)[...] = stream
        lowered.native.run(self._pool, batch, lowered.frame, self._workspace)
        return [lowered.view(value, rows) for value in lowered.segment.outputs]
