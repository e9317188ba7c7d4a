"""Embedding tables stay off the GPU: a micro-batch needs only a few of their rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipe.backends.backend import Backend, OnLoaded, Rows, Steps, Storage, forward
from pipe.backends.cpu import sizes as cpu_sizes
from pipe.backends.cpu.backend import CpuBackend
from pipe.backends.pool_client import PoolClient
from pipe.formats.io.direct import Bytes, aligned_bytes
from pipe.program.batch import Capacity, Chunk, StateCopy
from pipe.program.ops import Embed
from pipe.program.program import Program, Segment


def embeds_of(program: Program) -> list[Embed]:
    return [op for op in program.body.ops if isinstance(op, Embed)]


def after_embedding(program: Program) -> Program:
    """Returns the same program, which is given the embedded rows as further streams."""
    if not (embedded := [embed.out for embed in embeds_of(program)]):
        return program
    body = program.body
    rest = tuple(op for op in body.ops if not isinstance(op, Embed))
    return Program(Segment((*body.inputs, *embedded), rest, body.outputs), program.head)


def host_bytes(program: Program, capacity: Capacity) -> int:
    return sum(
        cpu_sizes.footprint(*_lookup(embed, capacity)).total + _rows_bytes(embed, capacity)
        for embed in embeds_of(program)
    )


class HostEmbedding:
    """This looks tokens up in one table on the CPU, and hands the rows to `rest` as one more stream."""

    def __init__(
        self, rest: Backend, embed: Embed, capacity: Capacity, on_loaded: OnLoaded, storage: Storage
    ) -> None:
        self._rest = rest
        self._lookup = CpuBackend(
            *_lookup(embed, capacity), 1, on_loaded, Storage(storage.reads, storage.cache)
        )
        memory = aligned_bytes(_rows_bytes(embed, capacity))
        rest.expect_traffic(memory.data)
        self._rows = memory.view(np.float32).reshape(
            capacity.frames, capacity.micro_batch_tokens, embed.out.width
        )

    def connect(self, pool: PoolClient) -> None:
        self._rest.connect(pool)

    def steps(
        self, frame: int, chunks: Sequence[Chunk], streams: Sequence[Rows], outputs: Sequence[Rows] = ()
    ) -> Steps:
        (found,) = forward(self._lookup, chunks, [])
        rows = self._rows[frame, : len(found)]
        rows[...] = found
        return (yield from self._rest.steps(frame, chunks, [*streams, rows], outputs))

    def scored(self, frame: int) -> Rows | None:
        return self._rest.scored(frame)

    def logits(self, streams: Sequence[Rows]) -> Rows:
        return self._rest.logits(streams)

    def copy_state(self, copy: StateCopy) -> None:
        self._rest.copy_state(copy)

    def block_bytes(self, group: str) -> int:
        return self._rest.block_bytes(group)

    def read_state(self, group: str, block: int, out: Bytes) -> None:
        self._rest.read_state(group, block, out)

    def write_state(self, group: str, block: int, content: Bytes) -> None:
        self._rest.write_state(group, block, content)

    def expect_traffic(self, memory: memoryview) -> None:
        self._rest.expect_traffic(memory)

    def close(self) -> None:
        self._rest.close()


def _lookup(embed: Embed, capacity: Capacity) -> tuple[Program, Capacity]:
    return Program(Segment((), (embed,), (embed.out,)), None), replace(capacity, frames=1)


def _rows_bytes(embed: Embed, capacity: Capacity) -> int:
    return 4 * capacity.frames * capacity.micro_batch_tokens * embed.out.width
