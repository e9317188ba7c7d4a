"""The vocabulary of models. pipe/backends/torch/ops.py defines what each op computes.

An op is plain data: it reads values and checkpoint tensors, and writes one new value, `out`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from pipe.formats.checkpoint import Tensor

Part = TypeVar("Part")


@dataclass(frozen=True)
class Value:
    """One float32 row per token. The number of tokens is known only at run time."""

    id: int
    width: int


@dataclass(frozen=True)
class Projection:
    """y = weight @ x + bias. A third, leading axis of the weight counts experts."""

    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Mlp:
    """y = down(silu(gate(x)) * up(x))."""

    gate: Projection
    up: Projection
    down: Projection

    @property
    def hidden_width(self) -> int:
        return self.gate.weight.shape[-2]


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values. The layers of a state group share a block table."""

    layer: int
    heads: int
    head_dim: int
    group: str = "full"


@dataclass(frozen=True)
class Op:
    out: Value


@dataclass(frozen=True)
class Embed(Op):
    table: Tensor


@dataclass(frozen=True)
class Scale(Op):
    x: Value
    factor: float


@dataclass(frozen=True)
class Add(Op):
    """x + factor * y."""

    x: Value
    y: Value
    factor: float


@dataclass(frozen=True)
class Norm(Op):
    """Root-mean-square normalization."""

    x: Value
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Linear(Op):
    x: Value
    projection: Projection


@dataclass(frozen=True)
class Angles(Op):
    """Pairs (cos, sin) of position * frequency / divisor, times `magnitude`."""

    frequencies: tuple[float, ...]
    divisors: Tensor | None
    magnitude: float


@dataclass(frozen=True)
class Rope(Op):
    """Rotates adjacent pairs at the start of each head, as many as `angles` has."""

    x: Value
    angles: Value
    head_dim: int


@dataclass(frozen=True)
class Attention(Op):
    """Stores the new keys and values, then attends causally, with grouped query heads."""

    queries: Value
    keys: Value
    values: Value
    cache: KvCache
    scale: float


@dataclass(frozen=True)
class FeedForward(Op):
    x: Value
    mlp: Mlp


@dataclass(frozen=True)
class Route(Op):
    """Chooses the experts with the largest logits, and weighs them by a softmax over the chosen.

    A row of `out` holds their numbers, best first (exact as floats), then their weights.
    """

    logits: Value

    @property
    def used(self) -> int:
        return self.out.width // 2


@dataclass(frozen=True)
class Experts(Op):
    """The weighted sum of each token's experts, added in the order of its route."""

    x: Value
    route: Value
    mlp: Mlp
    layer: int

    @property
    def used(self) -> int:
        return self.route.width // 2


def parts(holder: object, kind: type[Part]) -> Iterator[Part]:
    """The values, tensors or caches that an op names, at any depth."""
    if isinstance(holder, kind):
        yield holder
    elif isinstance(holder, Op | Mlp | Projection):
        for field in vars(holder).values():
            yield from parts(field, kind)
