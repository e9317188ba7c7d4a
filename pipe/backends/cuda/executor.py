"""The executor runs a program on a GPU: by replaying CUDA graphs, or directly for a prompt beside other rows.

There is one workspace, so all calls that compute must be given the same stream. The exception is `run_body`
with a mailbox, for which each frame has a workspace of its own.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipe.backends.backend import Rows
from pipe.backends.cuda import sizes
from pipe.backends.cuda.batch import pack, spans
from pipe.backends.cuda.device.driver import Buffer, Driver, DriverError, Graph, PinError, Stream
from pipe.backends.cuda.device.pinning import Warn
from pipe.backends.cuda.expert_tables import ExpertTables, Matrices, pointer_table
from pipe.backends.cuda.fusion import is_quantized
from pipe.backends.cuda.jit import kernel_names
from pipe.backends.cuda.jit.variants import STANDARD, Variant
from pipe.backends.cuda.launches import cublas, lowering, shapes
from pipe.backends.cuda.launches.launcher import Activations, Launcher, Result
from pipe.backends.cuda.launches.mailbox import MappedMailbox, enqueue_body
from pipe.backends.cuda.launches.shapes import DECODE_ROWS, TILE_VALUES, bucket
from pipe.backends.cuda.launches.small_uploads import SmallUploads
from pipe.backends.cuda.memory import GpuFrame, Memory
from pipe.formats.checkpoint import Tensor
from pipe.program import ops
from pipe.program.batch import Capacity, Chunk, StateCopy
from pipe.program.program import Program

# This is left for cuBLAS, which loads more kernels as it meets new shapes. Below it, only one-row graphs are
# still captured: by torch's manual, a graph takes 64 KB of VRAM for each launch with drivers before 550.
LEAST_FREE_BYTES = 64 << 20
# Once long micro-batches' graphs have taken this much of DRIVER_BYTES, only full chunks still get one.
LONG_GRAPH_BYTES = 32 << 20

_HEAD = -1  # in place of a frame's number
# Multiply-adds of attention in a micro-batch. With more, a slow GPU could take longer than the watchdog
# allows for one wait, so the host stays only a layer ahead.
_MOST_AT_ONCE, _MOST_AT_ONCE_ON_TENSOR_CORES = 2e12, 16e12


class Graphs:
    """This keeps the captured CUDA graphs by key, and launches directly where no VRAM is left for one."""

    def __init__(self, driver: Driver, warn: Warn) -> None:
        self._driver, self._warn = driver, warn
        self._graphs: dict[Hashable, Graph | None] = {}
        self._long_graphs: dict[Hashable, Graph | None] = {}
        self._long_bytes = 0

    def prepare(self, stream: Stream, key: Hashable, enqueue: Callable[[], None], essential: bool) -> None:
        """Captures a graph, once. An essential graph may take cuBLAS's room."""
        if key not in self._graphs:
            self._graphs[key] = self._capture(stream, enqueue, essential)

    def run(self, stream: Stream, key: Hashable, enqueue: Callable[[], None], essential: bool) -> None:
        """Replays a graph. `enqueue` must queue the same for the same key."""
        self.prepare(stream, key, enqueue, essential)
        self._replay(stream, self._graphs[key], enqueue)

    def run_long(self, stream: Stream, key: Hashable, enqueue: Callable[[], None], is_full: bool) -> None:
        """Does so for a long micro-batch. That gains less from a graph, so it leaves room for decoding's."""
        if key not in self._long_graphs:
            self._long_graphs[key], free = None, self._driver.free_bytes()
            is_wanted = is_full or self._long_bytes < LONG_GRAPH_BYTES
            if is_wanted and free >= LEAST_FREE_BYTES + LONG_GRAPH_BYTES:
                with suppress(MemoryError):
                    self._long_graphs[key] = self._driver.capture(stream, enqueue)
                self._long_bytes += max(free - self._driver.free_bytes(), 0)
        self._replay(stream, self._long_graphs[key], enqueue)

    def _replay(self, stream: Stream, graph: Graph | None, enqueue: Callable[[], None]) -> None:
        if graph is None:
            enqueue()
        else:
            self._driver.replay(stream, graph)

    def _capture(self, stream: Stream, enqueue: Callable[[], None], essential: bool) -> Graph | None:
        if essential or self._driver.free_bytes() >= LEAST_FREE_BYTES:
            with suppress(MemoryError):
                return self._driver.capture(stream, enqueue)
        if None not in self._graphs.values():
            self._warn(
                "no room is left for more graphs, so some batches decode slower; a smaller -c leaves more"
            )
        return None


@dataclass
class _Batch:
    """This is the micro-batch in a frame."""

    packed: NDArray[np.int32]  # pinned
    rows: int = 0
    padded: int = 0
    # These three hold only for more than DECODE_ROWS.
    spans: tuple[range, ...] = ()
    is_paced: bool = False
    recurs: bool = False  # so it is worth a graph


class HostSide(NamedTuple):
    """This is the pinned memory that a frame's graphs use."""

    outputs: Sequence[Rows]  # for the body's, on the last stage
    logits: Rows  # a batch of no more rows has the head in its graph
    counts_uses: bool
    mailbox: MappedMailbox | None = None


class Executor:
    """An executor owns a stage's frames and state in VRAM, and queues the kernels of its subgraphs."""

    def __init__(
        self,
        driver: Driver,
        program: Program,
        capacity: Capacity,
        weights: Mapping[Tensor, Buffer],
        variant: Variant = STANDARD,
        streamed: Sequence[ops.Experts] = (),
        warn: Warn = warnings.warn,
        tile_values: int = TILE_VALUES,
    ) -> None:
        """Takes the stage's other VRAM.

        The weights must be on the GPU by now, each in `sizes.weight_bytes`.
        """
        if any(isinstance(op, ops.Experts) and op.paged for op in program.body.ops):
            raise ValueError("a GPU cannot page experts itself: they must be pooled or streamed")
        self._driver, self._program, self._capacity = driver, program, capacity
        self._groups, self._window = program.state_groups, program.window
        self._sends = {op.layer: op for op in program.body.ops if isinstance(op, ops.SendToPool)}
        sources = kernel_names.sources(sizes.all_ops(program, streamed), capacity, variant)
        self._kernels = {name: kernel for source in sources for name, kernel in driver.load(source).items()}
        self._memory = Memory(driver, program, capacity, weights, streamed)
        self.buffers = [self._memory.whole]  # all that it took on the GPU
        self._graphs, self._variant, self._warn = Graphs(driver, warn), variant, warn
        self._pinned = np.zeros(sizes.host_bytes(program, capacity), np.uint8).reshape(capacity.frames, -1)
        self.is_pinned = False
        with suppress(PinError):  # the stage's larger buffers come next, and their refusal is reported
            driver.pin(self._pinned)
            self.is_pinned = True
        packed, staged = np.hsplit(self._pinned, [sizes.batch_bytes(capacity)])
        self.tables = ExpertTables(driver, program, weights, self._memory.expert_tables, staged)
        self._uploads = SmallUploads(driver, sizes.small_upload_bytes(streamed))
        self._tile_values, self._attended = tile_values, driver.new_event()
        self._pair_share, self._row_share = _shares_of_a_wait(program, variant)
        self._batches = [_Batch(own.view(np.int32)) for own in packed]

    def warm_up(self, stream: Stream) -> None:
        """Makes the driver take now what it would at first use: the head's graph, and cuBLAS's memory."""
        if self._memory.head:
            enqueue = partial(self._enqueue, stream, _HEAD, 0, 1)
            self._graphs.prepare(stream, (_HEAD, 0, 1), enqueue, essential=True)
        launcher = self._launcher(stream, 0, self._capacity.micro_batch_tokens)
        try:
            cublas.warm_up(launcher, filter(launcher.takes_cublas, self._program.body.ops))
        except (DriverError, MemoryError) as error:
            self._variant = self._variant._replace(cublas_rows=0)
            self._warn(f"cuBLAS would be faster for prompts, but cannot be used: {error}")
        self._driver.await_stream(stream)

    def prepare_body(self, stream: Stream, frame: int, host: HostSide, part: int | None) -> None:
        """Captures the graph that `run_body` replays for one row."""
        self._graphs.prepare(stream, *self._body_graph(stream, frame, 1, host, part), essential=True)

    def begin(self, stream: Stream, frame: int, chunks: Sequence[Chunk]) -> None:
        """Puts a micro-batch into a frame, all of whose earlier work must be over."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        batch, on_gpu = self._batches[frame], self._memory.frames[frame].batch
        assert on_gpu
        batch.rows, batch.padded = rows, self._padded(frame, rows)
        if rows > DECODE_ROWS:
            self._begin_long(stream, frame, chunks)
        count = pack(batch.packed, chunks, batch.padded, self._groups, self._window, self._capacity)
        self._driver.upload(stream, on_gpu, batch.packed[:count])
        self.tables.begin(stream, frame)

    def place(self, frame: int, value: ops.Value) -> Buffer:
        """Returns the rows of an input, output, Embed or ReceiveFromPool, or a SendToPool's, while in use."""
        return self._memory.frames[frame].place(value, self._batches[frame].rows)

    def run(self, stream: Stream, frame: int, subgraph: int) -> None:
        """Queues a subgraph."""
        batch = self._batches[frame]
        if batch.rows > DECODE_ROWS and batch.recurs and self._frame(frame).schedule.subgraphs[subgraph]:
            enqueue = partial(self._enqueue, stream, frame, subgraph, batch.padded)
            is_full = batch.padded == self._capacity.micro_batch_tokens
            self._graphs.run_long(stream, (frame, subgraph, batch.spans), enqueue, is_full)
        else:
            self._run(stream, frame, subgraph, batch.padded)

    def run_body(self, stream: Stream, frame: int, host: HostSide, part: int | None = None) -> None:
        """Queues a batch of at most DECODE_ROWS as one graph, or one part of it (see launches/mailbox.py).

        The graph ends by downloading all that `host` has room for.
        """
        rows = self._batches[frame].rows
        self._graphs.run(stream, *self._body_graph(stream, frame, rows, host, part), essential=rows == 1)

    def head_place(self, value: ops.Value, rows: int) -> Buffer:
        self._padded(_HEAD, rows)
        return self._frame(_HEAD).place(value, rows)

    def run_head(self, stream: Stream, rows: int) -> None:
        self._run(stream, _HEAD, 0, rows)

    def run_experts(
        self,
        stream: Stream,
        frame: int,
        op: ops.Experts,
        experts: Mapping[int, Matrices],
        out: Buffer,
        add: bool = False,
    ) -> None:
        """Computes the given experts of a streamed layer, for the SendToPool that the frame has reached."""
        batch, send = self._batches[frame], self._sends[op.layer]
        op = replace(op, x=send.x, route=send.route)
        launcher = self._launcher(stream, frame, batch.rows)
        room, x = launcher.temporaries(op), Activations(launcher[op.x])
        if is_quantized(op.mlp.gate.weight, op.mlp.up.weight) and not launcher.on_tensor_cores(op):
            x = x.with_rounded(room["x_codes"])
            lowering.quantize(launcher, x, op.x.width)
        launcher.upload(room["table"], pointer_table(experts, op.count))
        lowering.experts(launcher, op, x, room["table"], Result(out, out if add else None))

    def state_block(self, group: str, block: int) -> list[Buffer]:
        """Returns the parts of one block of a state group: each layer's keys, values or recurrent state."""
        return [
            buffer.part(0, size * count).part(block * size, size)
            for state, buffers in self._memory.pools.items()
            if state.group == group
            for buffer, (size, count) in zip(buffers, sizes.pools(state, self._capacity), strict=True)
        ]

    def copy_state(self, stream: Stream, copy: StateCopy) -> None:
        if copy.source != copy.target:
            targets, sources = (self.state_block(copy.group, block) for block in (copy.target, copy.source))
            for target, source in zip(targets, sources, strict=True):
                self._driver.copy(stream, target, source)

    def close(self) -> None:
        """Frees its memory. Closing the driver does this too."""
        self._memory.close()
        self._uploads.close()
        self._driver.unpin(self._pinned)

    def _frame(self, frame: int) -> GpuFrame:
        if frame != _HEAD:
            return self._memory.frames[frame]
        assert self._memory.head
        return self._memory.head

    def _padded(self, frame: int, rows: int) -> int:
        most = self._frame(frame).most_rows
        if not 0 < rows <= most:
            raise ValueError(f"{rows} rows do not fit a frame for 1 to {most}")
        return bucket(rows, most)

    def _begin_long(self, stream: Stream, frame: int, chunks: Sequence[Chunk]) -> None:
        """Pads the two kinds of long micro-batch that recur: a lone chunk, and a row for each sequence."""
        batch, counts = self._batches[frame], [len(chunk.tokens) for chunk in chunks]
        pairs = sum(count * (chunk.start + count) for count, chunk in zip(counts, chunks, strict=True))
        padded = shapes.long_bucket(batch.rows, self._capacity.micro_batch_tokens)
        batch.is_paced = pairs * self._pair_share + batch.rows * self._row_share > 1
        batch.recurs = max(counts) in (1, batch.rows) and not batch.is_paced
        if batch.recurs:
            batch.padded, counts = padded, [1] * padded if max(counts) == 1 else [padded]
        if batch.recurs and self._variant.cublas_rows:  # cuBLAS may allocate, which a capture forbids
            launcher = self._launcher(stream, frame, padded)
            batch.recurs = not any(map(launcher.takes_cublas, self._program.body.ops))
        batch.spans = tuple(spans(counts))

    def _launcher(self, stream: Stream, frame: int, rows: int) -> Launcher:
        # A graph serves every batch of its size, however that divides into chunks.
        own = [range(rows)] if rows <= DECODE_ROWS or frame == _HEAD else self._batches[frame].spans
        parts = self._kernels, self._memory, self._capacity, self.tables, self._uploads
        place = frame, self._frame(frame), self._memory.workspace
        return Launcher(self._driver, stream, *parts, *place, rows, own, self._variant, self._tile_values)

    def _run(self, stream: Stream, frame: int, subgraph: int, rows: int) -> None:
        rows = self._padded(frame, rows)
        enqueue = partial(self._enqueue, stream, frame, subgraph, rows)
        if rows > DECODE_ROWS or not self._frame(frame).schedule.subgraphs[subgraph]:
            enqueue()
        else:
            self._graphs.run(stream, (frame, subgraph, rows), enqueue, essential=rows == 1)

    def _body_graph(
        self, stream: Stream, frame: int, rows: int, host: HostSide, part: int | None
    ) -> tuple[Hashable, Callable[[], None]]:
        """Returns a graph's key, and what queues its work."""
        padded, is_last = self._padded(frame, rows), part in (None, len(self._sends))
        scored = min(padded, len(host.logits)) if is_last and rows <= len(host.logits) else 0

        def enqueue() -> None:
            workspace, head, missed = self._memory.graph_rooms[frame]
            body = replace(self._launcher(stream, frame, padded), workspace=workspace)
            if host.mailbox and missed:
                enqueue_body(body, host.mailbox, missed, part)
            else:
                self._enqueue(stream, frame, 0, padded)
            if head and scored:
                self._enqueue_head(body, head, host.logits[:scored])
            if is_last:
                for value, target in zip(self._program.body.outputs, host.outputs, strict=False):
                    self._driver.download(stream, target[:padded], body[value])
                if host.counts_uses:
                    self.tables.download_uses(stream, frame)

        return (frame, part, padded, scored), enqueue

    def _enqueue_head(self, body: Launcher, head: GpuFrame, logits: Rows) -> None:
        segment, rows = head.schedule.segment, len(logits)
        launcher = replace(body, frame=head, rows=rows, spans=[range(rows)])
        for result, value in zip(self._program.body.outputs, segment.inputs, strict=True):
            self._driver.copy(body.stream, launcher[value], body.frame.place(result, rows))
        for step in head.schedule.steps:
            lowering.enqueue(launcher, step)
        self._driver.download(body.stream, logits, launcher[segment.outputs[0]])

    def _enqueue(self, stream: Stream, frame: int, subgraph: int, rows: int) -> None:
        launcher = self._launcher(stream, frame, rows)
        paced = rows > DECODE_ROWS and frame != _HEAD and self._batches[frame].is_paced
        for step in launcher.frame.schedule.subgraphs[subgraph]:
            lowering.enqueue(launcher, step)
            if paced and isinstance(step.op, ops.AnyAttention):
                self._driver.await_event(self._attended)
                self._driver.record(stream, self._attended)


def _shares_of_a_wait(program: Program, variant: Variant) -> tuple[float, float]:
    """Returns what attention takes of the longest wait: for each pair of tokens, and for each token alone."""
    dense = _MOST_AT_ONCE / _MOST_AT_ONCE_ON_TENSOR_CORES if variant.tensor_cores else 1
    pair = row = 0.0
    for op in program.body.ops:
        match op:
            case ops.Attention():
                pair += dense * (op.queries.width + op.out.width)
            case ops.Indexer():
                pair += op.queries.width / op.cache.ratio
            case ops.SparseAttention() if op.selection:
                listed = op.selection.width * (1 if op.compressed else op.ratio)
                row += listed * (op.queries.width + op.out.width)
            case ops.SparseAttention():
                pair += (op.queries.width + op.out.width) / op.ratio
    return pair / _MOST_AT_ONCE, row / _MOST_AT_ONCE
