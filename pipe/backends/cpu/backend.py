"""The cpu back end runs a stage's layers in the C++ executor, and takes the GIL only to give up its turn."""

import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from pipe.backends.backend import (
    RESIDENT,
    Backend,
    NeedsPool,
    OnLoaded,
    Pause,
    Rows,
    Steps,
    Storage,
    finish,
    split_block,
)
from pipe.backends.cpu import sizes
from pipe.backends.cpu.arena import Arena
from pipe.backends.cpu.lowering import Lowering
from pipe.backends.cpu.weights import EmbeddingRows, load_weights
from pipe.backends.pool_client import PoolClient
from pipe.experts.prefetch import PrefetchChoice
from pipe.formats.io.direct import Bytes
from pipe.native.loader import load_kernels
from pipe.program.batch import Capacity, Chunk, StateCopy
from pipe.program.kv_types import stored_types
from pipe.program.ops import KvCache, ReceiveFromPool, RecurrentState, SendToPool, SparseCache
from pipe.program.program import Program, Segment


class _Lowered:
    """This is a segment in the kernels' own form."""

    def __init__(self, segment: Segment, lowering: Lowering, kernels: ModuleType) -> None:
        self.segment = segment
        self.subgraphs = [lowering.lower(subgraph.ops, segment.layout) for subgraph in segment.subgraphs]
        place, exchanges = partial(lowering.place, layout=segment.layout), []
        for number in range(1, len(self.subgraphs), 2):
            send, receive = (subgraph.cut for subgraph in segment.subgraphs[number - 1 : number + 1])
            assert isinstance(send, SendToPool) and isinstance(receive, ReceiveFromPool)
            meanwhile, then = self.subgraphs[number : number + 2]
            exchanges.append(
                kernels.Exchange(
                    send.layer, place(send.x), place(send.route), meanwhile, place(receive.out), then
                )
            )
        self.pooled = kernels.PooledBody(self.subgraphs[0], exchanges) if exchanges else None


class _CpuFrame(NamedTuple):
    number: int
    floats: Rows
    runner: Any


class CpuBackend:
    """This back end holds a stage's weights, state and frames in RAM, and runs the C++ kernels on them."""

    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        threads: int = 1,
        on_loaded: OnLoaded = lambda _: None,
        storage: Storage = RESIDENT,
        beside: Backend | None = None,
    ) -> None:
        if program.shared_layers:
            raise ValueError("the cpu back end holds all of a layer's experts or none")
        self._kernels = load_kernels()
        self._pool: PoolClient | None = None
        self._groups = program.state_groups
        self._prefetch = PrefetchChoice(storage.prefetch)
        kv_bytes = sum(sizes.aligned(sizes.kv_bytes(cache, capacity)) for cache in program.caches)
        arena = Arena(sizes.footprint(program, capacity).total - kv_bytes)
        # Each head of each layer has its own run of blocks, so one token would touch a huge page in each.
        kv_arena = Arena(kv_bytes, huge_pages=False)
        weights = load_weights(program.tensors, arena, storage.reads, on_loaded)  # first, for its alignment
        self._lookups = {
            op.table: EmbeddingRows(op, capacity.micro_batch_tokens, arena, storage.reads)
            for op in program.lookups_on_demand
        }
        weights |= {table: lookup.rows for table, lookup in self._lookups.items()}
        # Per state group, arrays whose first axis is the block.
        self._blocks: dict[str, list[np.ndarray]] = {}
        self._lowering = Lowering(
            self._kernels, weights, self._make_state(program, capacity, kv_arena, arena), storage.cache
        )
        body_bytes, head_bytes = sizes.frame_bytes(program, capacity)
        bodies = [arena.take_zeros(body_bytes).view(np.float32) for _ in range(capacity.frames)]
        head = arena.take_zeros(head_bytes).view(np.float32)
        workspace = arena.take_zeros(sizes.workspace_bytes(program, capacity))
        self.thread_pool: Any = (
            beside.thread_pool if isinstance(beside, CpuBackend) else self._kernels.ThreadPool(threads)
        )
        *self._frames, self._head_frame = (
            _CpuFrame(number, floats, self._kernels.Runner(self.thread_pool, floats, workspace))
            for number, floats in enumerate([*bodies, head])
        )
        lowered = partial(_Lowered, lowering=self._lowering, kernels=self._kernels)
        self._body = lowered(program.body)
        self._body_with_prefetch = program.body_with_prefetch and lowered(program.body_with_prefetch)
        self._head = program.head and lowered(program.head)

    def connect(self, pool: PoolClient) -> None:
        self._pool = pool

    def steps(
        self, frame: int, chunks: Sequence[Chunk], streams: Sequence[Rows], outputs: Sequence[Rows] = ()
    ) -> Steps:
        yield Pause(self._body.segment.subgraphs[0].until)
        for lookup in self._lookups.values():
            lookup.fetch(chunks)
        batch = self._kernels.Batch.of_chunks(
            [
                (tokens, start, [tables[group] for group in self._groups], tentative)
                for tokens, start, tables, _, tentative in chunks
            ]
        )
        rows = sum(len(chunk.tokens) for chunk in chunks)
        run = partial(self._run, frame=self._frames[frame], batch=batch, rows=rows, streams=streams)
        # A prompt needs most experts, so no prediction would help.
        if not self._body_with_prefetch or rows > len(chunks):
            return (yield from run(self._body))
        started = time.perf_counter()
        results = yield from run(self._body_with_prefetch if self._prefetch.predicts else self._body)
        self._prefetch.record((time.perf_counter() - started) / rows)
        return results

    def scored(self, frame: int) -> None:
        return None

    def logits(self, streams: Sequence[Rows]) -> Rows:
        assert self._head
        rows = len(streams[0])
        return finish(self._run(self._head, self._head_frame, self._kernels.Batch(rows), rows, streams))[0]

    def copy_state(self, copy: StateCopy) -> None:
        for blocks in self._blocks.get(copy.group, ()):
            blocks[copy.target] = blocks[copy.source]

    def block_bytes(self, group: str) -> int:
        return sum(blocks[0].nbytes for blocks in self._blocks.get(group, ()))

    def read_state(self, group: str, block: int, out: Bytes) -> None:
        for own, part in self._beside(group, block, out):
            part[...] = own

    def write_state(self, group: str, block: int, content: Bytes) -> None:
        for own, part in self._beside(group, block, content):
            own[...] = part

    def expect_traffic(self, memory: memoryview) -> None:
        pass

    def close(self) -> None:
        pass

    def _beside(self, group: str, block: int, content: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        """Yields each layer's share of a block, with its place in `content`."""
        layers = [blocks[block].view(np.uint8) for blocks in self._blocks.get(group, ())]
        for own, part in zip(layers, split_block(content, [own.size for own in layers]), strict=True):
            yield own, part.reshape(own.shape)

    def _make_state(
        self, program: Program, capacity: Capacity, kv_arena: Arena, arena: Arena
    ) -> dict[KvCache | RecurrentState, Any]:
        """Lays out KV and recurrent state. It writes nothing, so a block takes RAM only once it is used."""
        made: dict[KvCache | RecurrentState, Any] = {}
        for cache in program.caches:
            memory, count = kv_arena.take(sizes.kv_bytes(cache, capacity)), capacity.blocks(cache.group)
            shape = (count, cache.heads, cache.head_dim, cache.latent_dim)
            quantized = (kind == "q8_0" for kind in stored_types(cache, capacity))
            window, group = self._kernels.Window(*cache.window or (0, False)), self._groups.index(cache.group)
            arguments = (memory, *shape, *quantized, window, group)
            if isinstance(cache, SparseCache):
                made[cache] = self._kernels.SparseCache(*arguments, cache.ratio)
            else:
                made[cache] = self._kernels.KvCache(*arguments)
            pages = memory.reshape(cache.heads, count, -1)
            self._blocks.setdefault(cache.group, []).append(pages.swapaxes(0, 1))
        for state in program.states:
            floats = arena.take(sizes.state_bytes(state, capacity)).view(np.float32)
            count, size = capacity.blocks(state.group), state.block_floats(capacity.rollback_rows)
            made[state] = self._kernels.RecurrentState(
                floats, count, size, self._groups.index(state.group), capacity.rollback_rows
            )
            self._blocks.setdefault(state.group, []).append(floats[: count * size].reshape(count, -1))
        return made

    def _run(
        self, lowered: _Lowered, frame: _CpuFrame, batch: Any, rows: int, streams: Sequence[Rows]
    ) -> Steps:
        view = partial(lowered.segment.layout.view, frame.floats, rows=rows)
        for value, stream in zip(lowered.segment.inputs, streams, strict=True):
            view(value)[...] = stream
        if lowered.pooled:
            yield from self._run_with_pool(lowered, frame, batch)
        else:
            lowered.subgraphs[0].run(frame.runner, batch)
        return [view(value) for value in lowered.segment.outputs]

    def _run_with_pool(self, lowered: _Lowered, frame: _CpuFrame, batch: Any) -> Generator[Pause, None, None]:
        """Takes one step for each pooled layer, or a single one for as long as the micro-batch is alone."""
        assert self._pool and lowered.pooled
        pool, subgraphs, sent = self._pool, lowered.segment.subgraphs, 0
        mailbox = pool.mailboxes[frame.number]
        while sent := lowered.pooled.run(frame.runner, batch, mailbox.native, sent, pool.interruptions):
            if pool.interruptions is not None:  # it may have gone further than it said it would
                yield Pause(subgraphs[2 * sent - 1].until)
            yield Pause(subgraphs[2 * sent].until, NeedsPool(mailbox))
            mailbox.check()
