"""This module takes what the executor holds in VRAM, as sizes.py says."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipe.backends.backend import Storage
from pipe.backends.cuda import sizes
from pipe.backends.cuda.device.driver import Buffer, Driver, Stream
from pipe.backends.cuda.fusion import Schedule, schedule
from pipe.backends.cuda.sizes import aligned
from pipe.experts.residency import ExpertSlots, slots_of
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import Bytes
from pipe.program import ops
from pipe.program.batch import Capacity
from pipe.program.program import Program

Matrices = tuple[Buffer, Buffer, Buffer]  # one expert's gate, up and down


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
        self.shared = {layer: ExpertSlots(op) for layer, op in program.shared_layers.items()}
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
        self.constants = {key: self._take(size) for key, size in sizes.constants(program, streamed).items()}
        assert self._taken == self.whole.size

        stream = driver.new_stream()
        for key, buffer in self.constants.items():
            if not isinstance(key, ops.Mlp):
                driver.upload(stream, buffer, self._contents(stream, key))
        for op in program.body.ops:
            if isinstance(op, ops.Experts):
                self._write_table(stream, op)
        driver.await_stream(stream)

    def vector(self, tensor: Tensor | None) -> Buffer | None:
        """Returns a vector in float32."""
        return (self.constants.get(tensor) or self.weights[tensor]) if tensor else None

    def set_resident(self, stream: Stream, layer: int, experts: Collection[int], storage: Storage) -> None:
        """Copies the incoming experts into freed slots, and rewrites the pointer table where it lies.

        The copies queue behind the kernels of `stream`. The GPU has every expert's biases already.
        """
        slots = slots_of(self.shared, layer)
        stacks = [self.weights[stack] for stack in slots.op.loaded.weights]

        def store(slot: int, matrices: list[Bytes]) -> None:
            for stack, matrix in zip(stacks, matrices, strict=True):
                self._driver.upload(stream, stack.part(slot * len(matrix), len(matrix)), matrix)

        try:
            slots.change_to(experts, slots.op.mlp.weights, store, storage.reads, storage.cache)
        finally:
            self._write_table(stream, slots.op)

    def close(self) -> None:
        self._driver.free(self.whole)

    def _take(self, size: int) -> Buffer:
        start, self._taken = self._taken, self._taken + aligned(size)
        return self.whole.part(start, size)

    def _write_table(self, stream: Stream, op: ops.Experts) -> None:
        stacks = op.loaded.weights
        starts = np.array([self.weights[stack].address for stack in stacks], np.uint64)
        steps = np.array([stack.nbytes // op.slots for stack in stacks], np.uint64)
        slot_of = self.shared[op.layer].slot_of if op.resident else {each: each for each in range(op.count)}
        table = np.zeros((op.count, len(stacks)), np.uint64)
        table[list(slot_of)] = starts + np.array(list(slot_of.values()), np.uint64)[:, None] * steps
        self._driver.upload(stream, self.constants[op.mlp], table)

    def _contents(self, stream: Stream, key: Tensor | tuple[float, ...]) -> np.ndarray:
        if isinstance(key, tuple):
            return np.array(key, np.float32)
        bits = np.empty(key.nbytes // 2, np.uint16)
        self._driver.download(stream, bits, self.weights[key])
        self._driver.await_stream(stream)
        return (
            bits.view(np.float16).astype(np.float32)
            if key.type.name == "F16"
            else bits.astype(np.uint32) << 16
        )


def pointer_table(experts: Mapping[int, Matrices], count: int) -> NDArray[np.uint64]:
    """Returns an array of struct Expert (kernels/routes.cuh)."""
    table = np.zeros((count, 3), np.uint64)
    for number, matrices in experts.items():
        if not 0 <= number < count:
            raise IndexError(f"there is no expert {number} among {count}")
        table[number] = [matrix.address for matrix in matrices]
    return table
