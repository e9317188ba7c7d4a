"""What a stage asks of a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pipe.experts.cache import ExpertCache
from pipe.formats.direct import ReadPolicy
from pipe.program.batch import Chunk

Rows = NDArray[np.float32]  # (tokens, width)
OnLoaded = Callable[[int], None]  # told how many more bytes of weights have been read


@dataclass(frozen=True)
class Storage:
    """How a back end comes by its weights."""

    reads: ReadPolicy
    cache: ExpertCache | None = None
    prefetch: str = "off"


RESIDENT = Storage(ReadPolicy(direct=False))


class Backend(Protocol):
    """Results may be views of the back end's frames: they hold until the same method is called again."""

    def forward(self, chunks: Sequence[Chunk], streams: Sequence[Rows]) -> list[Rows]:
        """Run the stage's layers on a micro-batch. The first stage is given no streams.

        An OSError means that weights could not be read. It spoils only the sequences of this micro-batch.
        """

    def logits(self, streams: Sequence[Rows]) -> Rows:
        """Run the head on some rows of the last layer's output."""


@dataclass(frozen=True)
class Footprint:
    """The memory that a loaded program holds, in bytes."""

    weights: int
    kv: int
    buffers: int

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.buffers
