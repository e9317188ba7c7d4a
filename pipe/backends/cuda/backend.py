"""The cuda back end moves each micro-batch in and out of a GPU, and to and from the pool.

A short micro-batch is one graph, which asks the pool itself. It waits for each reply on its frame's own
stream, and so holds up no other; where a stream cannot wait, the graph is cut there. Longer ones are queued a
subgraph at a time, and the host asks for them. They share the compute stream, and their rows arrive and
leave on two more, while another frame computes.
"""

import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from pipe.backends.backend import FINISHED, NeedsGpu, NeedsPool, Pause, Rows, Steps, Storage, split_block
from pipe.backends.cuda import sizes
from pipe.backends.cuda.batch import share_state
from pipe.backends.cuda.device.driver import Buffer, Driver, Event, PinError, Stream
from pipe.backends.cuda.device.pinning import Pins, Warn
from pipe.backends.cuda.embedding import after_embedding
from pipe.backends.cuda.executor import Executor, HostSide
from pipe.backends.cuda.expert_streaming import ExpertStreamer
from pipe.backends.cuda.jit.variants import Variant
from pipe.backends.cuda.launches.mailbox import MappedMailbox
from pipe.backends.cuda.launches.shapes import DECODE_ROWS
from pipe.backends.cuda.vram_cache import VramCache
from pipe.backends.pool_client import PoolClient
from pipe.experts.mailbox import Mailbox
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import Bytes
from pipe.program.batch import Capacity, Chunk, StateCopy
from pipe.program.ops import ReceiveFromPool, SendToPool, Value
from pipe.program.program import ALL_LAYERS, Program

CUT_GRAPHS = "so graphs are cut at each offloaded layer, and decoding is slower than planned"

_Pauses = Generator[Pause, None, None]


class _Exchange(NamedTuple):
    """This is one pooled layer's pair of cuts."""

    send: SendToPool
    receive: ReceiveFromPool
    meanwhile: int  # the subgraph between them
    until: int  # of the subgraph after them


@dataclass
class _Frame:
    """This is the host's side of a frame."""

    number: int
    stream: Stream  # for its graphs
    host: HostSide
    arrived: Event
    computed: Event
    landed: Event
    mailbox: Mailbox | None = None
    rows: int = 0  # of its micro-batch, until that has run to its end
    scored: Rows | None = None
    running: Sequence[Chunk] = ()  # while their graph may be on its own stream
    behind: bool = False  # the compute stream has been given work since its own last waited for that


class CudaBackend:
    """This back end runs a stage on the CUDA kernels.

    Embedded rows come as further streams, and the weights are in VRAM. Closing this closes the driver.
    """

    def __init__(
        self,
        driver: Driver,
        pins: Pins,
        program: Program,
        capacity: Capacity,
        variant: Variant,
        storage: Storage,
        weights: Mapping[Tensor, Buffer],
        warn: Warn,
        waits_for_flags: bool = True,
    ) -> None:
        self._driver, self._program, self._pins, self._warn = driver, program, pins, warn
        self._close_driver = weakref.finalize(self, driver.close)  # also if a later stage fails to load
        self._close_driver.atexit = False
        self._inputs, self._ram_cache = after_embedding(program).body.inputs, storage.cache
        subgraphs = program.body.subgraphs
        self._exchanges = [
            _Exchange(send, receive, number, subgraphs[number + 1].until)
            for number, (_, receive, _) in enumerate(subgraphs)
            if isinstance(receive, ReceiveFromPool)
            and isinstance(send := subgraphs[number - 1].cut, SendToPool)
        ]
        self._waits_for_flags = waits_for_flags and bool(self._exchanges)
        self._cuts = [] if waits_for_flags else self._exchanges  # of the graphs
        self._compute, self._inbound, self._outbound = (driver.new_stream() for _ in range(3))
        self._queued = driver.new_event()
        self._executor = Executor(driver, program, capacity, weights, variant, storage.streamed, warn)
        self._tables = self._executor.tables
        self.buffers = [*weights.values(), *self._executor.buffers]  # all that decoding reads
        self._counts_uses = storage.cache is not None and len(self._tables.counted_layers) > 0
        self._frames = [self._new_frame(number, capacity) for number in range(capacity.frames)]
        self._logits = self._floats(sizes.logit_floats(program, capacity))
        self._head_inputs = self._floats(sizes.head_input_floats(program, capacity))
        self._vram_cache = VramCache(driver, pins, self._tables, storage, warn) if storage.adaptive else None
        is_pinned = self._executor.is_pinned and not pins.refused  # or a graph could not copy
        self._streamer, self._most_graph_rows = None, DECODE_ROWS if is_pinned else 0
        if storage.streaming:  # last, since it pins all that it may
            assert storage.cache
            self._streamer = ExpertStreamer(
                driver,
                self._pins,
                self._executor,
                storage.streaming,
                storage.cache,
                self._vram_cache,
                capacity,
                warn,
            )
            self._most_graph_rows = min(self._most_graph_rows, min(storage.streaming.from_rows.values()) - 1)
        self._executor.warm_up(self._compute)
        if not self._exchanges:
            self._capture_graphs()

    def connect(self, pool: PoolClient) -> None:
        self.expect_traffic(pool.memory)
        for frame, mailbox in zip(self._frames, pool.mailboxes, strict=True):
            frame.mailbox = mailbox
        try:
            for frame, mailbox in zip(self._frames, pool.mailboxes, strict=True):
                frame.host = frame.host._replace(mailbox=MappedMailbox.of(self._driver, mailbox))
        except PinError as error:
            self._most_graph_rows = 0
            if self._waits_for_flags:  # or this has been said
                self._warn(f"kernels cannot reach the pool's memory ({error}), {CUT_GRAPHS}")
        else:
            pool.guard()
            self._capture_graphs()

    def steps(
        self, frame: int, chunks: Sequence[Chunk], streams: Sequence[Rows], outputs: Sequence[Rows] = ()
    ) -> Steps:
        own = self._frames[frame]
        own.rows, own.scored = sum(len(chunk.tokens) for chunk in chunks), None
        results = self._places_for_results(own, outputs)
        try:
            if own.rows <= self._most_graph_rows:
                yield from self._run_in_graphs(own, chunks, streams, results)
            else:
                yield from self._run_in_subgraphs(own, chunks, streams, results)
        except OSError:
            self._tables.download_uses(self._compute, frame)  # only to clear them
            self._driver.await_stream(self._compute)  # it may have left work behind
            self._end(own)
            raise
        rows = own.rows
        self._end(own)
        self._count_uses(frame, rows)
        return results

    def scored(self, frame: int) -> Rows | None:
        return self._frames[frame].scored

    def logits(self, streams: Sequence[Rows]) -> Rows:
        head, rows = self._program.head, len(streams[0])
        assert head
        room = self._head_inputs
        for value, stream in zip(head.inputs, streams, strict=True):
            target = self._executor.head_place(value, rows)
            pinned, room = room[: stream.size].reshape(stream.shape), room[stream.size :]
            pinned[:] = stream  # an upload from other memory would wait for the GPU
            self._driver.upload(self._compute, target, pinned)
        self._executor.run_head(self._compute, rows)
        logits = self._logits[: rows * head.outputs[0].width].reshape(rows, -1)
        self._driver.download(self._compute, logits, self._executor.head_place(head.outputs[0], rows))
        self._driver.await_stream(self._compute)
        return logits

    def copy_state(self, copy: StateCopy) -> None:
        self._executor.copy_state(self._compute, copy)
        self._note_compute_work()

    def block_bytes(self, group: str) -> int:
        return sum(own.size for own in self._executor.state_block(group, 0))

    def read_state(self, group: str, block: int, out: Bytes) -> None:
        for own, part in self._beside(group, block, out):
            self._driver.download(self._compute, part, own)
        self._driver.await_stream(self._compute)

    def write_state(self, group: str, block: int, content: Bytes) -> None:
        for own, part in self._beside(group, block, content):
            self._driver.upload(self._compute, own, part)
        self._driver.await_stream(self._compute)

    def expect_traffic(self, memory: memoryview) -> None:
        self._pins.hold(np.frombuffer(memory, np.uint8))

    def close(self) -> None:
        for part in (self._streamer, self._vram_cache):
            if part:
                part.close()
        self._close_driver()
        self._pins.drop()

    def _beside(self, group: str, block: int, content: Bytes) -> Iterator[tuple[Buffer, Bytes]]:
        buffers = self._executor.state_block(group, block)
        return zip(buffers, split_block(content, [own.size for own in buffers]), strict=True)

    def _floats(self, count: int) -> Rows:
        return self._pins.take(4 * count).view(np.float32)

    def _new_frame(self, number: int, capacity: Capacity) -> _Frame:
        driver, head, rows = self._driver, self._program.head, capacity.micro_batch_tokens
        widths = [value.width for value in self._program.body.outputs] if head else []
        outputs = [self._floats(rows * width).reshape(rows, width) for width in widths]
        logits = self._floats(sizes.logit_floats(self._program, sizes.for_graphs(capacity)))
        return _Frame(
            number,
            driver.new_stream() if self._waits_for_flags else self._compute,
            HostSide(outputs, logits.reshape(-1, head.outputs[0].width if head else 1), self._counts_uses),
            arrived=driver.new_event(),
            computed=driver.new_event(),
            landed=driver.new_event(),
        )

    def _capture_graphs(self) -> None:
        """Captures those for one row now, so that they get their VRAM first."""
        for frame in self._frames if self._most_graph_rows else ():
            for part in range(len(self._cuts) + 1) if self._cuts else [None]:
                self._executor.prepare_body(frame.stream, frame.number, frame.host, part)

    def _places_for_results(self, frame: _Frame, outputs: Sequence[Rows]) -> list[Rows]:
        values = self._program.body.outputs
        if self._program.head:
            return [each[: frame.rows] for each in frame.host.outputs]
        return list(outputs) or [np.empty((frame.rows, value.width), np.float32) for value in values]

    def _run_in_graphs(
        self, frame: _Frame, chunks: Sequence[Chunk], streams: Sequence[Rows], results: list[Rows]
    ) -> _Pauses:
        yield Pause(self._program.body.subgraphs[0].until if self._cuts else ALL_LAYERS)
        driver, executor, mailbox, stream = self._driver, self._executor, frame.mailbox, frame.stream
        if mailbox:
            mailbox.watch()
        if self._waits_for_flags:
            self._follow_earlier_work(frame, chunks)
        self._begin(stream, stream, frame, chunks, streams)
        for part, cut in enumerate(self._cuts):
            assert mailbox
            executor.run_body(stream, frame.number, frame.host, part)
            driver.await_stream(stream)  # only then is the flag this layer's
            yield Pause(cut.until, NeedsPool(mailbox))
        executor.run_body(stream, frame.number, frame.host, len(self._cuts) or None)
        if frame.rows <= len(frame.host.logits):
            frame.scored = frame.host.logits[: frame.rows]
        if not frame.host.outputs:
            self._download(stream, frame, results)
        driver.record(stream, frame.landed)
        if self._vram_cache:
            self._vram_cache.start_copies()
        wait = partial(driver.await_event_unless, frame.landed) if self._waits_for_flags else None
        if frame.scored is not None or wait or not self._program.head:
            yield Pause(FINISHED, NeedsGpu(partial(self._is_due, frame), wait))
        driver.await_event(frame.landed)
        if mailbox:
            mailbox.check()

    def _follow_earlier_work(self, frame: _Frame, chunks: Sequence[Chunk]) -> None:
        """Has a frame's stream wait for the compute stream, and for graphs with which it shares state."""
        if frame.behind:
            self._driver.record(self._compute, self._queued)
            self._driver.wait(frame.stream, self._queued)
        for other in self._frames:
            if other.running and share_state(chunks, other.running):
                self._driver.wait(frame.stream, other.landed)
        frame.behind, frame.running = False, chunks

    def _note_compute_work(self) -> None:
        for frame in self._frames:
            frame.behind = True

    def _run_in_subgraphs(
        self, frame: _Frame, chunks: Sequence[Chunk], streams: Sequence[Rows], results: list[Rows]
    ) -> _Pauses:
        driver = self._driver
        self._begin(self._compute, self._inbound, frame, chunks, streams)
        driver.record(self._inbound, frame.arrived)
        yield Pause(self._program.body.subgraphs[0].until)
        driver.wait(self._compute, frame.arrived)
        for other in self._frames:
            if other.running:
                driver.wait(self._compute, other.landed)
        self._run(frame, 0)
        for exchange in self._exchanges:
            streaming = self._streamer is not None and self._streamer.takes(exchange.send.layer, frame.rows)
            yield from (self._stream_experts if streaming else self._use_pool)(frame, exchange)
            self._run(frame, exchange.meanwhile + 1)
        self._note_compute_work()
        driver.record(self._compute, frame.computed)
        driver.wait(self._outbound, frame.computed)
        self._download(self._outbound, frame, results)
        if self._counts_uses:
            self._tables.download_uses(self._outbound, frame.number)
        driver.record(self._outbound, frame.landed)
        if self._vram_cache:
            self._vram_cache.start_copies()
        if not self._program.head:  # or the head would queue behind the next micro-batch
            yield Pause(FINISHED, NeedsGpu(partial(self._is_due, frame)))
        driver.await_event(frame.landed)

    def _begin(
        self, stream: Stream, inbound: Stream, frame: _Frame, chunks: Sequence[Chunk], streams: Sequence[Rows]
    ) -> None:
        if self._vram_cache:
            self._vram_cache.admit()
        if self._streamer:
            self._streamer.begin(frame.number, frame.rows)
        self._executor.begin(stream, frame.number, chunks)
        for value, rows in zip(self._inputs, streams, strict=True):
            self._driver.upload(inbound, self._executor.place(frame.number, value), rows)

    def _download(self, stream: Stream, frame: _Frame, results: list[Rows]) -> None:
        for value, result in zip(self._program.body.outputs, results, strict=True):
            self._driver.download(stream, result, self._executor.place(frame.number, value))

    def _end(self, frame: _Frame) -> None:
        if frame.mailbox:
            frame.mailbox.unwatch()
        frame.rows, frame.running = 0, ()
        self._tables.end(frame.number)
        if self._streamer:
            self._streamer.end(frame.number)

    def _count_uses(self, frame: int, rows: int) -> None:
        if self._ram_cache and self._counts_uses:
            shared, in_vram = self._tables.uses(frame)
            self._ram_cache.count_in_vram(self._tables.counted_layers, in_vram, rows)
            if self._vram_cache:
                self._vram_cache.record(shared, rows)

    def _is_due(self, frame: _Frame) -> bool:
        """Tells whether a frame's last step should come now.

        Queueing a prompt can take as long as computing it, so no result may wait behind that.
        """
        prompts = (other.rows > DECODE_ROWS for other in self._frames if other is not frame)
        return any(prompts) or self._driver.is_done(frame.landed)

    def _run(self, frame: _Frame, subgraph: int) -> None:
        if self._program.body.subgraphs[subgraph].ops:
            self._executor.run(self._compute, frame.number, subgraph)

    def _fetch(self, frame: _Frame, targets: Mapping[Value, Rows]) -> None:
        """Queues downloads on the kernels' own stream, since the next kernel may overwrite these values."""
        for value, target in targets.items():
            self._driver.download(self._compute, target, self._executor.place(frame.number, value))
        self._driver.record(self._compute, frame.landed)

    def _use_pool(self, frame: _Frame, exchange: _Exchange) -> _Pauses:
        (send, receive, meanwhile, until), mailbox, rows = exchange, frame.mailbox, frame.rows
        assert mailbox
        self._fetch(frame, {send.x: mailbox.x[:rows], send.route: mailbox.route[:rows]})
        if rows <= DECODE_ROWS:
            self._run(frame, meanwhile)  # the shared expert, and the resident ones
        self._driver.await_event(frame.landed)
        if misses := mailbox.route[:rows, : send.route.width // 2].max() >= 0:
            mailbox.submit(send.layer, rows)
        if rows > DECODE_ROWS:  # queueing them may take long, and would keep the pool waiting
            self._run(frame, meanwhile)
        out = self._executor.place(frame.number, receive.out)
        if not misses:
            yield Pause(until)
            self._driver.zero(self._compute, out)
            return
        yield Pause(until, NeedsPool(mailbox))
        mailbox.check()
        self._driver.upload(self._compute, out, mailbox.out[:rows])

    def _stream_experts(self, frame: _Frame, exchange: _Exchange) -> _Pauses:
        """Skips the pool. While the route is on its way, copies go on, or another micro-batch has a turn."""
        (send, receive, meanwhile, until), streamer, driver = exchange, self._streamer, self._driver
        assert streamer and frame.mailbox
        route, shared = frame.mailbox.route[: frame.rows], self._tables.layers.get(send.layer)
        self._fetch(frame, {(shared or send).route: route})
        streamer.copy_ahead()
        yield Pause(until, NeedsGpu(lambda: streamer.has_turn(frame.number) and driver.is_done(frame.landed)))
        driver.await_event(frame.landed)
        sums = streamer.compute(self._compute, frame.number, send.layer, route)
        self._run(frame, meanwhile)
        self._driver.copy(self._compute, self._executor.place(frame.number, receive.out), sums)
