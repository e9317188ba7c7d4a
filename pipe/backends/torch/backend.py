"""The torch back end runs a program op by op in PyTorch."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from pipe.backends.backend import (
    RESIDENT,
    NeedsPool,
    OnLoaded,
    Pause,
    Rows,
    Steps,
    Storage,
    finish,
    split_block,
)
from pipe.backends.pool_client import PoolClient
from pipe.backends.torch.frame import TorchFrame
from pipe.backends.torch.kv import KvMemory
from pipe.backends.torch.ops import compute
from pipe.backends.torch.weights import Weights
from pipe.backends.watchdog import watched
from pipe.experts.mailbox import Mailbox
from pipe.formats.io.direct import Bytes
from pipe.program.batch import Capacity, Chunk, StateCopy
from pipe.program.ops import ReceiveFromPool, SendToPool
from pipe.program.program import Program, Segment, last_uses


class TorchBackend:
    """This back end holds a stage's weights and state on one torch device."""

    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        device: str = "cpu",
        threads: int = 1,
        on_loaded: OnLoaded = lambda _: None,
        storage: Storage = RESIDENT,
        kv_type: torch.dtype = torch.float16,  # float32 makes this an evaluation with no rounding of its own
    ) -> None:
        torch.set_num_threads(threads)
        self._program, self._rollback_rows = program, capacity.rollback_rows
        self._pool: PoolClient | None = None
        self._device = torch.device(device)
        watch = (lambda function: function) if device == "cpu" else watched
        self._compute, self._to_host = watch(compute), watch(_to_host)
        self._to_device = watch(partial(torch.tensor, device=self._device))
        self._weights = Weights(program, self._device, on_loaded, storage)
        self._caches = {cache: KvMemory(cache, capacity, kv_type, self._device) for cache in program.caches}
        self._states = {
            state: torch.zeros(
                capacity.blocks(state.group), state.block_floats(capacity.rollback_rows), device=self._device
            )
            for state in program.states
        }

    def connect(self, pool: PoolClient) -> None:
        self._pool = pool

    def steps(
        self, frame: int, chunks: Sequence[Chunk], streams: Sequence[Rows], outputs: Sequence[Rows] = ()
    ) -> Steps:
        return self._run(
            self._program.body, chunks, streams, self._pool.mailboxes[frame] if self._pool else None
        )

    def scored(self, frame: int) -> None:
        return None

    def logits(self, streams: Sequence[Rows]) -> Rows:
        assert self._program.head
        return finish(self._run(self._program.head, (), streams))[0]

    def copy_state(self, copy: StateCopy) -> None:
        for blocks in self._blocks(copy.group):
            blocks[copy.target] = blocks[copy.source]

    def block_bytes(self, group: str) -> int:
        return sum(blocks[0].nbytes for blocks in self._blocks(group))

    def read_state(self, group: str, block: int, out: Bytes) -> None:
        for own, part in self._beside(group, block, out):
            part.copy_(own)

    def write_state(self, group: str, block: int, content: Bytes) -> None:
        for own, part in self._beside(group, block, content):
            own.copy_(part)

    def expect_traffic(self, memory: memoryview) -> None:
        pass

    def close(self) -> None:
        pass

    def _blocks(self, group: str) -> list[torch.Tensor]:
        """Returns the state of a group, as arrays whose first axis is the block."""
        kv = [
            each for cache, memory in self._caches.items() if cache.group == group for each in memory.blocks
        ]
        return kv + [blocks for state, blocks in self._states.items() if state.group == group]

    def _beside(self, group: str, block: int, content: Bytes) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields each array's share of a block, with its place in `content`."""
        arrays = [blocks[block].view(torch.uint8).view(-1) for blocks in self._blocks(group)]
        parts = split_block(content, [len(own) for own in arrays])
        return zip(arrays, map(torch.from_numpy, parts), strict=True)

    def _run(
        self,
        segment: Segment,
        chunks: Sequence[Chunk],
        streams: Sequence[Rows],
        mailbox: Mailbox | None = None,
    ) -> Steps:
        inputs = map(self._to_device, streams)
        values = dict(zip(segment.inputs, inputs, strict=True))
        frame = TorchFrame(
            self._weights, self._caches, self._states, self._device, chunks, values, self._rollback_rows
        )
        last_use = last_uses(segment)
        ends = (subgraph.until for subgraph in segment.subgraphs[::2])
        rows = sum(len(chunk.tokens) for chunk in chunks)
        yield Pause(next(ends))
        for step, op in enumerate(segment.ops):
            if isinstance(op, SendToPool):
                assert mailbox
                mailbox.x[:rows] = self._to_host(frame[op.x])
                mailbox.route[:rows] = self._to_host(frame[op.route])
                mailbox.submit(op.layer, rows)
            elif isinstance(op, ReceiveFromPool):
                assert mailbox
                yield Pause(next(ends), NeedsPool(mailbox))
                mailbox.check()
                frame.values[op.out] = self._to_device(mailbox.out[:rows])
            else:
                frame.values[op.out] = self._compute(op, frame)
            frame.values = {value: own for value, own in frame.values.items() if last_use[value] > step}
        return [self._to_host(frame[value]) for value in segment.outputs]


def _to_host(rows: torch.Tensor) -> Rows:
    return rows.cpu().numpy()
