"""A program is a stage's share of a model, as flat lists of ops."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipe.formats.checkpoint import Tensor
from pipe.program.batch import Window
from pipe.program.ops import (
    Embed,
    Experts,
    KvCache,
    Op,
    Part,
    ReceiveFromPool,
    RecurrentState,
    SendToPool,
    Value,
    parts,
)
from pipe.units import round_up

ALL_LAYERS = 1 << 20  # more than any model has


class Subgraph(NamedTuple):
    """A subgraph is the ops that a back end runs in one call, and the cut that ends them."""

    ops: tuple[Op, ...]
    cut: SendToPool | ReceiveFromPool | None
    until: int  # by its end, the state of the layers before this one is written, and no other is touched


@dataclass(frozen=True)
class Segment:
    """A segment is a list of ops that share one frame of activations."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def layout(self) -> "FrameLayout":
        return _lay_out_frame(self)

    @cached_property
    def subgraphs(self) -> list[Subgraph]:
        """Returns one subgraph, unless experts live in the pool."""
        found: list[Subgraph] = []
        first = 0
        for step, cut in enumerate(self.ops):
            if isinstance(cut, SendToPool):
                found.append(Subgraph(self.ops[first:step], cut, cut.layer + 1))
            elif isinstance(cut, ReceiveFromPool):
                meanwhile = self.ops[first:step]
                assert not any(any(parts(op, kind)) for op in meanwhile for kind in (KvCache, RecurrentState))
                found.append(Subgraph(meanwhile, cut, found[-1].until))
            else:
                continue
            first = step + 1
        return [*found, Subgraph(self.ops[first:], None, ALL_LAYERS)]


@dataclass(frozen=True)
class Program:
    """A program holds the segments that one stage runs."""

    body: Segment  # runs on every token of a micro-batch
    head: Segment | None  # on the last stage; runs on the rows whose logits are needed
    body_with_prefetch: Segment | None = None  # the body, with a prediction of each next layer's experts

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Returns the tensors that the stage loads."""
        paged = {
            stack for op in self.body.ops if isinstance(op, Experts) and op.paged for stack in op.mlp.weights
        }
        loaded = (
            replace(op, mlp=op.loaded) if isinstance(op, Experts) and op.resident else op for op in self._ops
        )
        tensors = dict.fromkeys(tensor for op in loaded for tensor in parts(op, Tensor))
        in_file = paged | {op.table for op in self.lookups_on_demand}
        return [tensor for tensor in tensors if tensor not in in_file]

    @property
    def tensors_and_tables(self) -> list[Tensor]:
        """Returns those, and the tables that it reads on demand."""
        return [*self.tensors, *(op.table for op in self.lookups_on_demand)]

    @cached_property
    def shared_layers(self) -> dict[int, Experts]:
        """Returns the MoE layers of which the stage holds only some experts."""
        return {op.layer: op for op in self.body.ops if isinstance(op, Experts) and op.resident}

    @cached_property
    def lookups_on_demand(self) -> list[Embed]:
        return [op for op in self.body.ops if isinstance(op, Embed) and op.on_demand]

    @cached_property
    def caches(self) -> list[KvCache]:
        return self._distinct(KvCache)

    @cached_property
    def states(self) -> list[RecurrentState]:
        return self._distinct(RecurrentState)

    @property
    def state_groups(self) -> list[str]:
        return sorted({cache.group for cache in self.caches} | {state.group for state in self.states})

    @property
    def window(self) -> Window | None:
        return next((cache.window for cache in self.caches if cache.window), None)

    @property
    def _ops(self) -> tuple[Op, ...]:
        return self.body.ops + (self.head.ops if self.head else ())

    def _distinct(self, kind: type[Part]) -> list[Part]:
        return list(dict.fromkeys(part for op in self._ops for part in parts(op, kind)))


@dataclass(frozen=True)
class FrameLayout:
    """A layout says where a segment's values lie, in floats per token: for N tokens, multiply by N."""

    offsets: dict[Value, int]
    width: int

    def view(self, frame: NDArray[np.float32], value: Value, rows: int) -> NDArray[np.float32]:
        start = self.offsets[value] * rows
        return frame[start : start + rows * value.width].reshape(rows, value.width)


# Keeps every value on a cache line of its own, whatever the number of tokens.
_ALIGN_FLOATS = 16


def last_uses(segment: Segment) -> dict[Value, int]:
    """Returns the number of the last op that needs each value. Outputs outlive all ops."""
    reads = {value: step for step, op in enumerate(segment.ops) for value in parts(op, Value)}
    return dict.fromkeys(segment.inputs, 0) | reads | dict.fromkeys(segment.outputs, len(segment.ops))


def _lay_out_frame(segment: Segment) -> FrameLayout:
    """Gives each value the lowest gap among the values that are still needed."""
    last_use = last_uses(segment)
    births = [(0, value) for value in segment.inputs] + list(enumerate(op.out for op in segment.ops))
    offsets: dict[Value, int] = {}
    ends: dict[Value, int] = {}
    live: list[Value] = []
    for step, value in births:
        live = sorted((other for other in live if last_use[other] >= step), key=offsets.__getitem__)
        size = round_up(value.width, _ALIGN_FLOATS)
        start = 0
        for other in live:
            if start + size <= offsets[other]:
                break
            start = ends[other]
        offsets[value], ends[value] = start, start + size
        live.append(value)
    return FrameLayout(offsets, max(ends.values()))
