"""This is the interface between a stage and its back end."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipe.experts.cache import ExpertCache
from pipe.formats.io.direct import ReadPolicy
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

    @property
    def streamed(self) -> tuple[Experts, ...]:
        return self.streaming.layers if self.streaming else ()


RESIDENT = Storage(ReadPolicy(direct=False))


class NeedsPool(NamedTuple):
    """These rows must go to the expert pool. Both matrices are read before the back end goes on."""

    layer: int
    rows: Rows
    route: Rows


class NeedsExpertReply:
    """The next step takes the pool's result for the latest rows. It is lent until the next pause."""


class NeedsGpu(NamedTuple):
    """The next step begins by waiting for the GPU. Until it is due, other micro-batches go first."""

    is_due: Callable[[], bool]


class Pause(NamedTuple):
    """A micro-batch stops here between two steps, and says how far the next one goes.

    That step writes or queues the state of all layers before `until`, and touches no other's. So it may run
    once the micro-batch ahead has come as far.
    """

    until: int
    need: NeedsPool | NeedsExpertReply | NeedsGpu | None = None


FINISHED = ALL_LAYERS + 1  # as `until`: the next step is the last, and waits for the one ahead to end
Steps = Generator[Pause, Rows | None, list[Rows]]


class Backend(Protocol):
    """A back end runs one stage's program. Results may be views of a frame, and hold until its next use."""

    def steps(
        self, frame: int, chunks: Sequence[Chunk], streams: Sequence[Rows], outputs: Sequence[Rows] = ()
    ) -> Steps:
        """Runs the stage's layers on a micro-batch. The first stage is given no streams.

        The first step touches no state. Rows go to the pool at the end of the step that reaches their
        layer, or not at all. `outputs`, if given, are where the results go next; a back end may fill and
        return those. An OSError means that weights could not be read, and fails only this micro-batch.
        """

    def logits(self, streams: Sequence[Rows]) -> Rows:
        """Runs the head on some rows of the last layer's output."""

    def copy_state(self, copy: StateCopy) -> None:
        """Copies a block, between micro-batches. The group may be one that this stage has no layer of."""

    def set_resident(self, layer: int, experts: Collection[int]) -> None:
        """Changes which experts of a shared layer the stage holds, but not how many.

        No micro-batch may be inside the stage. After an OSError the layer holds some of each set, and works.
        """

    def expect_traffic(self, memory: memoryview) -> None:
        """Announces memory that streams, outputs or replies will lie in. It stays mapped until `close`."""

    def close(self) -> None: ...


def forward(backend: Backend, chunks: Sequence[Chunk], streams: Sequence[Rows]) -> list[Rows]:
    """Runs a whole micro-batch, on a back end that uses no pool."""
    return finish(backend.steps(0, chunks, streams))


def finish(steps: Steps) -> list[Rows]:
    try:
        while True:
            need = next(steps).need
            assert not isinstance(need, NeedsPool | NeedsExpertReply)
    except StopIteration as end:
        return end.value


@dataclass(frozen=True)
class Footprint:
    """A footprint is the memory that a loaded program holds, in bytes."""

    weights: int
    kv: int
    buffers: int
    on_host: int = 0  # what a GPU's stage holds in RAM besides

    @property
    def total(self) -> int:
        """Returns the bytes on its device."""
        return self.weights + self.kv + self.buffers
