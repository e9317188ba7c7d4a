"""This module takes what the executor holds in VRAM, as sizes.py says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.driver import Buffer, Driver, Stream
from pipe.backends.cuda.expert_tables import places, pointer_table
from pipe.backends.cuda.fusion import Schedule, schedule
from pipe.backends.cuda.sizes import aligned
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.reads import as_float32
from pipe.program import ops
from pipe.program.batch import Capacity
from pipe.program.program import Program


@dataclass(frozen=True)
class GpuFrame:
    """A frame holds the values of a segment, for at most `most_rows` rows."""

    schedule: Schedule
    values: Buffer
    most_rows: int
    batch: Buffer | None  # as batch.py packs it; the head has none

    def place(self, value: ops.Value, rows: int) -> Buffer:
        start = 4 * self.most_rows * self.schedule.layout.offsets[value]
        return self.values.part(start, 4 * rows * value.width)


class GraphRoom(NamedTuple):
    """This is where a frame's whole graphs compute. Frames share it, unless each has a stream of its own."""

    workspace: Buffer
    head: GpuFrame | None
    missed: Buffer | None = None


class Memory:
    """This divides one allocation among a stage's state, frames, workspace and constants."""

    def __init__(
        self,
        driver: Driver,
        program: Program,
        capacity: Capacity,
        weights: Mapping[Tensor, Buffer],
        streamed: Sequence[ops.Experts],
    ) -> None:
        self.weights, self._driver = weights, driver
        self.whole = driver.allocate(
            sizes.kv_bytes(program, capacity) + sizes.buffer_bytes(program, capacity, streamed)
        )
        self._taken = 0
        self.pools = {
            state: [self._take(pool.nbytes) for pool in sizes.pools(state, capacity)]
            for state in program.caches + program.states
        }
        body, frame_bytes = (
            schedule(program.body),
            sizes.frame_bytes(program.body, capacity.micro_batch_tokens),
        )
        self.frames = [
            GpuFrame(
                body,
                self._take(frame_bytes),
                capacity.micro_batch_tokens,
                self._take(sizes.batch_bytes(capacity)),
            )
            for _ in range(capacity.frames)
        ]
        self.head: GpuFrame | None = None
        if program.head:
            room = self._take(sizes.frame_bytes(program.head, capacity.head_rows))
            self.head = GpuFrame(schedule(program.head), room, capacity.head_rows, None)
        self.workspace = self._take(sizes.workspace_bytes(program, capacity, streamed))
        self.graph_rooms = [self._graph_room(program, capacity) for _ in self.frames]
        self.constants = {key: self._take(size) for key, size in sizes.constants(program, streamed).items()}
        self.expert_tables = [self._take(sizes.expert_table_bytes(program)) for _ in self.frames]
        assert self._taken == self.whole.size

        stream = driver.new_stream()
        for key, buffer in self.constants.items():
            if not isinstance(key, ops.Mlp):
                driver.upload(stream, buffer, self._contents(stream, key))
        for op in sizes.all_ops(program):
            if isinstance(op, ops.Experts) and not op.resident:
                table = pointer_table(dict(enumerate(places(op, weights))), op.count)
                driver.upload(stream, self.constants[op.mlp], table)
        for room in self.expert_tables:
            driver.zero(stream, room)
        driver.await_stream(stream)

    def vector(self, tensor: Tensor | None) -> Buffer | None:
        """Returns a vector in float32."""
        return (self.constants.get(tensor) or self.weights[tensor]) if tensor else None

    def scale_and_bias(self, projection: ops.Projection) -> tuple[Buffer | None, Buffer | None]:
        return self.vector(projection.scale), self.vector(projection.bias)

    def close(self) -> None:
        self._driver.free(self.whole)

    def _take(self, size: int) -> Buffer:
        start, self._taken = self._taken, self._taken + aligned(size)
        return self.whole.part(start, size)

    def _graph_room(self, program: Program, capacity: Capacity) -> GraphRoom:
        if not (own := sizes.own_stream_bytes(program, capacity)):
            return GraphRoom(self.workspace, self.head)
        (workspace, values, missed), rows = map(self._take, own), sizes.for_graphs(capacity).head_rows
        return GraphRoom(workspace, self.head and GpuFrame(self.head.schedule, values, rows, None), missed)

    def _contents(self, stream: Stream, key: Tensor | tuple[float, ...]) -> np.ndarray:
        if isinstance(key, tuple):
            return np.array(key, np.float32)
        self._driver.download(stream, stored := np.empty(key.nbytes, np.uint8), self.weights[key])
        self._driver.await_stream(stream)
        return as_float32(key, stored)
