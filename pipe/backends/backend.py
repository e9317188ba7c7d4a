"""This is the interface between a stage and its back end."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import accumulate
from operator import add
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipe.backends.pool_client import PoolClient
from pipe.experts.cache import ExpertCache, Uses
from pipe.experts.mailbox import Mailbox
from pipe.formats.io.direct import Bytes, ReadPolicy
from pipe.program.batch import Chunk, StateCopy
from pipe.program.ops import Experts
from pipe.program.program import ALL_LAYERS

Rows = NDArray[np.float32]  # (tokens, width)
OnLoaded = Callable[[int], None]  # told how many more bytes of weights have been read


@dataclass(frozen=True)
class Streaming:
    """This names the pooled layers that a GPU copies from the cache and computes, for long micro-batches."""

    layers: tuple[Experts, ...]
    from_rows: Mapping[int, int]  # by layer
    from_rows_unpinned: int | None  # takes its place if pinning is refused where the plan did not expect it
    pin_bytes: int | None = None  # the most of the cache to pin


@dataclass(frozen=True)
class Storage:
    """This says how a back end comes by its weights."""

    reads: ReadPolicy
    cache: ExpertCache | None = None
    prefetch: str = "off"
    streaming: Streaming | None = None
    adaptive: bool = False  # hotter experts may take the slots of the resident ones
    profile: Uses | None = None  # the counts that they start from

    @property
    def streamed(self) -> tuple[Experts, ...]:
        return self.streaming.layers if self.streaming else ()


RESIDENT = Storage(ReadPolicy(direct=False))


class NeedsPool(NamedTuple):
    """The next step begins by taking the pool's reply from this mailbox."""

    mailbox: Mailbox


class NeedsGpu(NamedTuple):
    """The next step begins by waiting for the GPU. Until it is due, other micro-batches go first.

    `wait` blocks until the GPU's work is done (True) or one of its descriptors is readable (False). A back
    end that gives it has a stream for each frame, so any number of them may be on the GPU.
    """

    is_due: Callable[[], bool]
    wait: Callable[[Sequence[int]], bool] | None = None


class Pause(NamedTuple):
    """A micro-batch stops here between two steps, and says how far the next one goes.

    That step writes or queues the state of all layers before `until`, and touches no other's. So it may run
    once the micro-batch ahead has come as far.
    """

    until: int
    need: NeedsPool | NeedsGpu | None = None


FINISHED = ALL_LAYERS + 1  # as `until`: the next step is the last, and waits for the one ahead to end
Steps = Generator[Pause, None, list[Rows]]


class StateStore(Protocol):
    """A store holds blocks of KV and recurrent state."""

    def copy_state(self, copy: StateCopy) -> None:
        """Copies a block, between micro-batches. The group may be one that this stage has no layer of."""

    def block_bytes(self, group: str) -> int:
        """Returns the size of one block in all of this stage's layers of a state group."""

    def read_state(self, group: str, block: int, out: Bytes) -> None:
        """Copies a block out, between micro-batches. Each back end has a layout of its own."""

    def write_state(self, group: str, block: int, content: Bytes) -> None:
        """Copies into a block what `read_state` gave."""


class Backend(StateStore, Protocol):
    """A back end runs one stage's program. Results may be views of a frame, and hold until its next use."""

    def connect(self, pool: PoolClient) -> None:
        """Gives it the pool's mailboxes, before any micro-batch. They stay mapped until `close`."""

    def steps(
        self, frame: int, chunks: Sequence[Chunk], streams: Sequence[Rows], outputs: Sequence[Rows] = ()
    ) -> Steps:
        """Runs the stage's layers on a micro-batch. The first stage is given no streams.

        The first step touches no state. `outputs`, if given, are where the results go next; a back end may
        fill and return those. An OSError means that weights could not be read, and fails only this
        micro-batch.
        """

    def scored(self, frame: int) -> Rows | None:
        """Returns the logits of all rows of a frame's micro-batch, if its steps have run the head too."""

    def logits(self, streams: Sequence[Rows]) -> Rows:
        """Runs the head on some rows of the last layer's output."""

    def expect_traffic(self, memory: memoryview) -> None:
        """Announces memory that streams or outputs will lie in. It stays mapped until `close`."""

    def close(self) -> None: ...


def split_block(content: Bytes, sizes: Sequence[int]) -> Iterator[Bytes]:
    """Yields the consecutive parts of a block's bytes that have these sizes."""
    return (content[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True))


class JoinedStores:
    """This is a store whose blocks consist of those of several others."""

    def __init__(self, *stores: StateStore) -> None:
        self._stores = stores

    def copy_state(self, copy: StateCopy) -> None:
        for store in self._stores:
            store.copy_state(copy)

    def block_bytes(self, group: str) -> int:
        return sum(store.block_bytes(group) for store in self._stores)

    def read_state(self, group: str, block: int, out: Bytes) -> None:
        for store, part in self._beside(group, out):
            store.read_state(group, block, part)

    def write_state(self, group: str, block: int, content: Bytes) -> None:
        for store, part in self._beside(group, content):
            store.write_state(group, block, part)

    def _beside(self, group: str, content: Bytes) -> Iterator[tuple[StateStore, Bytes]]:
        sizes = [store.block_bytes(group) for store in self._stores]
        return zip(self._stores, split_block(content, sizes), strict=True)


def forward(backend: Backend, chunks: Sequence[Chunk], streams: Sequence[Rows]) -> list[Rows]:
    """Runs a whole micro-batch, with no other in the stage."""
    return finish(backend.steps(0, chunks, streams))


def finish(steps: Steps) -> list[Rows]:
    try:
        while True:
            if isinstance(need := next(steps).need, NeedsPool):
                need.mailbox.await_reply()
    except StopIteration as end:
        return end.value


@dataclass(frozen=True)
class Footprint:
    """A footprint is the memory that a loaded program holds, in bytes."""

    weights: int
    kv: int
    buffers: int
    on_host: int = 0  # what a GPU's stage holds in RAM besides

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(add, astuple(self), astuple(other)))

    @property
    def total(self) -> int:
        """Returns the bytes on its device."""
        return self.weights + self.kv + self.buffers
