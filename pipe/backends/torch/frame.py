"""This module defines what the torch back end's ops work with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipe.backends.torch.kv import KvMemory
from pipe.backends.torch.weights import Weights
from pipe.program import ops
from pipe.program.batch import Chunk


@dataclass
class TorchFrame:
    """This is one micro-batch on its way through a segment."""

    weights: Weights
    caches: dict[ops.KvCache, KvMemory]
    states: dict[ops.RecurrentState, Tensor]
    device: torch.device
    chunks: Sequence[Chunk]
    values: dict[ops.Value, Tensor]
    rollback_rows: int = 0

    def __getitem__(self, value: ops.Value) -> Tensor:
        return self.values[value]

    def chunk_rows(self) -> Iterator[tuple[Chunk, slice]]:
        first = 0
        for chunk in self.chunks:
            yield chunk, slice(first, first := first + len(chunk.tokens))

    def positions(self) -> Tensor:
        positions = [chunk.start + row for chunk in self.chunks for row in range(len(chunk.tokens))]
        return torch.tensor(positions, device=self.device)

    def state(self, state: ops.RecurrentState, chunk: Chunk) -> Tensor:
        if not 0 <= chunk.tentative <= self.rollback_rows:
            raise IndexError("the recurrent state cannot roll back so far")
        own = self.states[state][chunk.tables[state.group][0]]
        return own if chunk.start else own.zero_()
