"""Ops are the vocabulary of models. pipe/backends/torch/ops.py defines what each computes.

An op is plain data: it reads values and checkpoint tensors, and writes one new value, `out`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipe.formats.checkpoint import Matrices, Tensor
from pipe.program.batch import BLOCK_TOKENS, FULL, RECURRENT, WINDOWED, Chunk, Window
from pipe.program.ngrams import NgramHash
from pipe.units import ceil_div, round_up

Part = TypeVar("Part")
_CACHE_LINE_FLOATS = 16


class Value(NamedTuple):
    """A value is one float32 row per token. The number of tokens is known only at run time."""

    id: int
    width: int


@dataclass(frozen=True)
class Projection:
    """A projection is y = scale * weight @ x + bias. A third, leading axis of the weight counts experts."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None  # one number for each matrix

    def map(self, change: Callable[[Tensor], Tensor]) -> "Projection":
        return Projection(change(self.weight), *(each and change(each) for each in (self.bias, self.scale)))


class Activation(IntEnum):
    """An activation combines a gate g and a value v. With a limit, v is first clamped to within it."""

    SILU = 0  # min(silu(g), limit) * v
    GELU = 1  # min(gelu(g), limit) * v, with the tanh form of GELU
    SIGMOID = 2  # min(sigmoid(g), limit) * v
    SHIFTED_SWISH = 3  # h * sigmoid(1.702 * h) * (v + 1), where h = min(g, limit): gpt-oss
    CAPPED_SILU = 4  # silu(min(g, limit)) * v


@dataclass(frozen=True)
class Mlp:
    """An MLP is y = down(activation(gate(x), up(x)))."""

    gate: Projection
    up: Projection
    down: Projection
    limit: float = math.inf
    activation: Activation = Activation.SILU

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (self.gate.weight, self.up.weight, self.down.weight)

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        """Returns the biases and scales."""
        projections = self.gate, self.up, self.down
        return tuple(each for part in projections for each in (part.bias, part.scale) if each)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Mlp":
        return replace(self, gate=self.gate.map(change), up=self.up.map(change), down=self.down.map(change))

    @property
    def hidden_width(self) -> int:
        return self.gate.weight.shape[-2]


@dataclass(frozen=True)
class KvCache:
    """A KV cache holds one layer's keys and values. The layers of a state group share a block table.

    Later layers may name the same cache. Each of them stores the same rows again, so a stage that starts
    among them fills a copy of its own.
    """

    layer: int
    heads: int
    head_dim: int
    latent_dim: int = 0  # if set, no values are stored: they are the first so many dimensions of the keys
    window: Window | None = None  # all windowed layers of a model have the same

    @property
    def group(self) -> str:
        return WINDOWED if self.window else FULL

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def block_rows(self) -> int:
        return BLOCK_TOKENS


@dataclass(frozen=True)
class SparseCache(KvCache):
    """A sparse cache is read in scattered rows, so each row lies in one piece.

    It has a row for each finished group of `ratio` tokens. That lies in the block of the group's last token,
    so whatever shares, copies or parks a sequence's blocks takes the row along.
    """

    ratio: int = 1
    name: str = ""  # tells a layer's caches apart

    @property
    def block_rows(self) -> int:
        return ceil_div(BLOCK_TOKENS, self.ratio)


@dataclass(frozen=True)
class RecurrentState:
    """A recurrent state is a fixed number of float32s for each sequence, which are zeros at position 0.

    It also keeps something of each tentative row, in a ring by position, so a rollback is only an earlier
    start.
    """

    name: str
    floats: int
    floats_per_row: int = 0
    group: str = RECURRENT

    def block_floats(self, rollback_rows: int) -> int:
        """Returns the size of a block. After any rows come a few spare floats, to keep a position in."""
        if not rollback_rows:
            return self.floats
        return round_up(self.floats + rollback_rows * self.floats_per_row + 1, _CACHE_LINE_FLOATS)


@dataclass(frozen=True)
class SigmoidRouting:
    """This rule chooses experts by sigmoid(logit) + bias, and weighs them by the sigmoid, times `scale`.

    They form consecutive groups, and only the groups whose two best add up to most take part.
    Without a bias the raw logits choose, since saturated sigmoids would tie; there is then one group.
    """

    bias: Tensor | None = None
    groups: int = 1
    groups_used: int = 1
    normalize: bool = False  # divide the weights by their sum
    scale: float = 1.0


@dataclass(frozen=True)
class RootSoftplusRouting(SigmoidRouting):
    """This rule has sqrt(softplus(logit)) in place of the sigmoid."""


@dataclass(frozen=True)
class SoftmaxRouting:
    """This rule chooses experts by logit, and weighs them by a softmax, times `scale` and their own scale.

    They form consecutive groups, and only the groups with the largest single logits take part.
    """

    expert_scales: Tensor | None = None
    groups: int = 1
    groups_used: int = 1
    normalize: bool = True  # the softmax is over the chosen experts, not over all
    scale: float = 1.0


Routing = SigmoidRouting | SoftmaxRouting


@dataclass(frozen=True)
class Op:
    """An op is one step of a program, and writes the value `out`."""

    out: Value


@dataclass(frozen=True)
class Embed(Op):
    """This op looks up each token's row of a table, or the rows of its hashed n-grams side by side.

    A segment's lookups come before its other ops.
    """

    table: Tensor
    on_demand: bool = False  # the table stays in the file, as one of n-grams always does
    ngrams: NgramHash | None = None
    prefetches: int | None = None  # the rows are this offloaded layer's experts, whose reads start at once

    @property
    def rows_per_token(self) -> int:
        return self.out.width // self.table.shape[1]

    def rows(self, chunks: Sequence[Chunk]) -> NDArray[np.int64]:
        """Returns the numbers of the rows that a micro-batch looks up, in order."""
        if self.ngrams:
            return self.ngrams.rows(chunks).ravel()
        return np.array([token for chunk in chunks for token in chunk.tokens], np.int64)


@dataclass(frozen=True)
class Scale(Op):
    """This op multiplies `x` by a factor."""

    x: Value
    factor: float
    weight: Tensor | None = None  # one number, a further factor


@dataclass(frozen=True)
class SoftCap(Op):
    """This op computes cap * tanh(x / cap)."""

    x: Value
    cap: float


@dataclass(frozen=True)
class Rotate(Op):
    """This op applies the orthonormal Hadamard transform of each `span` columns.

    The matrix is a Kronecker power, divided by sqrt(span): of [[1, 1], [1, -1]] (Sylvester's), or with
    `by_fours` of the 4x4 matrix that has -1 on its anti-diagonal and 1 elsewhere.
    """

    x: Value
    span: int
    by_fours: bool


@dataclass(frozen=True)
class Add(Op):
    """This op computes x + factor * y."""

    x: Value
    y: Value
    factor: float


@dataclass(frozen=True)
class Norm(Op):
    """This op is RMSNorm over each `span` columns of `x`, times any weight, which is repeated to fit."""

    x: Value
    weight: Tensor | None
    epsilon: float
    span: int


@dataclass(frozen=True)
class LayerNorm(Op):
    """This op is LayerNorm over the whole of `x`."""

    x: Value
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True)
class RootDot(Op):
    """This op computes sign(d) * sqrt(max(|d|, 1e-6)), where d is each head's x . y / sqrt(head's width)."""

    x: Value
    y: Value


@dataclass(frozen=True)
class StreamWeights(Op):
    """This op makes the weights of manifold-constrained hyper-connections (mHC), for `count` streams.

    They are `count` for reading, then `count` for writing and a square mix, unless `out` ends before those.
    Each part has its own scale in z = scale * logits / rms(x) + bias. They are sigmoid(z) + epsilon,
    2 * sigmoid(z), and the softmax of each row, which Sinkhorn's `rounds` make doubly stochastic.
    """

    x: Value
    logits: Value
    scales: Tensor
    bias: Tensor
    count: int
    rounds: int
    epsilon: float
    norm_epsilon: float


@dataclass(frozen=True)
class ReadStreams(Op):
    """This op adds up the residual streams that lie side by side in `x`, by the weights of StreamWeights.

    Without those it takes their mean, after multiplying them by the sigmoid of any `gates`.
    """

    x: Value
    weights: Value | None
    gates: Value | None


@dataclass(frozen=True)
class WriteStreams(Op):
    """This op mixes the residual streams in `x`, and adds `y` to each, by the weights of StreamWeights.

    With only one weight w for each stream, they stay apart, and each gets 2 * sigmoid(w) * y.
    """

    x: Value
    y: Value
    weights: Value


@dataclass(frozen=True)
class PositionScale(Op):
    """This op sharpens attention far into a text: x * (1 + gain * ln(1 + (position + offset) // step))."""

    x: Value
    gain: float
    step: int
    offset: int


@dataclass(frozen=True)
class Linear(Op):
    """This op applies a projection to `x`."""

    x: Value
    projection: Projection


@dataclass(frozen=True)
class HeadLinear(Op):
    """This op multiplies each head of `x` by its own matrix of the stack."""

    x: Value
    stack: Tensor


@dataclass(frozen=True)
class Columns(Op):
    """This op takes the columns from `first` on, of each head."""

    x: Value
    heads: int
    first: int


@dataclass(frozen=True)
class Join(Op):
    """This op follows each head of `x` with that head of `y`."""

    x: Value
    y: Value
    heads: int


@dataclass(frozen=True)
class Gate(Op):
    """This op computes activation(logits, x).

    Where there are fewer logits, each serves as many neighbouring columns.
    """

    x: Value
    logits: Value
    activation: Activation = Activation.SIGMOID
    limit: float = math.inf


@dataclass(frozen=True)
class Convolve(Op):
    """This op computes the SiLU of a causal convolution of each channel over time.

    The state is a ring of the inputs before.
    """

    x: Value
    taps: Tensor  # (channel, tap); the last tap meets the current token
    state: RecurrentState
    dilation: int = 1  # tokens from one tap to the next


@dataclass(frozen=True)
class DeltaRule(Op):
    """This op is linear attention. The state holds each head's square matrix.

    With z = decays + decay_bias, there are two kinds. KDA has a decay for each key channel, whose logarithm
    is lowest_log_decay * sigmoid(|decay_scales[head]| * z), as files differ in that sign. Without a
    `lowest_log_decay` (Gated DeltaNet) there is one for each head: decay_scales[head] * softplus(z).
    Queries and keys may have fewer heads than values: head h then uses their head h % key_heads.

    Tentative rows leave the stored matrices alone. Their keys, values, decays and strengths go into the ring,
    and after that the position that the matrices are at. The next chunk applies those before its start.
    """

    queries: Value
    keys: Value
    values: Value
    decays: Value
    strengths: Value  # one logit for each head
    decay_scales: Tensor
    decay_bias: Tensor
    lowest_log_decay: float | None
    epsilon: float
    state: RecurrentState


@dataclass(frozen=True)
class Angles(Op):
    """This op computes pairs (cos, sin) of position * frequency / divisor, times `magnitude`."""

    frequencies: tuple[float, ...]
    divisors: Tensor | None
    magnitude: float
    step: int = 1  # positions are rounded down to a multiple of this


@dataclass(frozen=True)
class Rope(Op):
    """This op rotates pairs of columns from `first` on in each head, as many as `angles` has."""

    x: Value
    angles: Value
    head_dim: int
    halves: bool = False  # pair i is the columns i and i + pairs, not 2i and 2i + 1
    first: int = 0


@dataclass(frozen=True)
class Attention(Op):
    """This op stores the new keys and values, then attends causally, with grouped query heads.

    With a window, a token sees only the positions from `window.first_visible` of its own. Blocks that no
    token of a chunk sees may be DROPPED from its table, and must not be touched.
    """

    queries: Value
    keys: Value
    values: Value | None  # None with a latent cache
    cache: KvCache
    scale: float
    sinks: Tensor | None = None  # for each query head, a further score in the softmax: unscaled, of no value


@dataclass(frozen=True)
class Compress(Op):
    """This op pools each group of `ratio` tokens: a token gets the result for its group up to itself.

    Each column is weighed by a softmax over the tokens, of logits + bias[position % ratio], or else evenly.
    If `x` is twice as wide as `out`, groups overlap: a token's second half counts for its own group, and its
    first half for the next. The state is a ring of the unfinished softmaxes after each row.
    """

    x: Value
    logits: Value | None
    bias: Tensor | None
    ratio: int
    state: RecurrentState


@dataclass(frozen=True)
class Indexer(Op):
    """This op stores each finished group's key, then selects the groups that a token will attend to.

    A group's score is the sum over the heads of relu(query . key), times any weight. `out` holds the numbers
    of the best finished groups, in rising order, and then -1s. Of equal scores, the earlier group wins. If
    the scores matter and one is NaN, so is the first number.
    """

    queries: Value
    keys: Value  # only those of a group's last token count
    weights: Value | None
    cache: SparseCache


@dataclass(frozen=True)
class SparseAttention(Op):
    """This op is Attention over a list of cached rows, by groups of `ratio` tokens.

    A token sees the tokens of the groups in its `selection`, and those of its own unfinished group. With a
    `compressed_cache` it sees its window instead, and one compressed row for each selected group. Without a
    selection, all finished groups are selected.
    """

    queries: Value
    keys: Value
    values: Value | None  # None with a latent cache
    cache: SparseCache
    scale: float
    ratio: int
    selection: Value | None  # an Indexer's
    sinks: Tensor | None = None
    compressed: Value | None = None  # only those of a group's last token count
    compressed_cache: SparseCache | None = None  # latent, and shaped like `cache`


AnyAttention = Attention | SparseAttention


@dataclass(frozen=True)
class FeedForward(Op):
    """This op applies a dense MLP to `x`."""

    x: Value
    mlp: Mlp


@dataclass(frozen=True)
class Route(Op):
    """This op chooses experts. No rule is the same as SoftmaxRouting().

    A row of `out` holds their numbers, best first (exact as floats), then their weights.
    """

    logits: Value
    rule: Routing | None
    chosen: Value | None = None  # the experts' numbers, if they are given; a sigmoid rule only weighs them

    @property
    def used(self) -> int:
        return self.out.width // 2


@dataclass(frozen=True)
class Experts(Op):
    """This op computes the weighted sum of each token's experts, added in the order of its route.

    An expert adds nothing if its number is outside the stack, or if it is not resident. So a stage and the
    pool can share a layer.
    """

    x: Value
    route: Value
    mlp: Mlp
    layer: int
    weighs_input: bool = False  # sum of mlp(weight * x), not of weight * mlp(x); gate and up have no bias
    paged: bool = False  # the weights come from the expert cache, after a Fetch
    # For a shared layer, the expert that is loaded into each of the stage's slots. From then on the back
    # end's table says which are resident.
    resident: tuple[int, ...] = ()

    @property
    def used(self) -> int:
        return self.route.width // 2

    @property
    def count(self) -> int:
        return self.mlp.gate.weight.shape[0]

    @property
    def slots(self) -> int:
        """Returns the number of experts that this op can compute."""
        return len(self.resident) or self.count

    @property
    def loaded(self) -> Mlp:
        """Returns the stacks that fill the slots at load."""
        if not self.resident:
            return self.mlp
        return self.mlp.map(lambda stack: _gather(stack, self.resident))


def _gather(stack: Tensor, experts: tuple[int, ...]) -> Tensor:
    """Returns the stack of these experts alone, wherever they lie in the files."""
    if experts == tuple(range(len(experts))):  # one run of a file loads without a further copy
        return replace(stack, shape=(len(experts), *stack.shape[1:]))
    size = stack.nbytes // stack.shape[0]
    paths, offsets, _ = zip(*(next(stack.extents(expert * size, size)) for expert in experts), strict=True)
    apart = Matrices(size, paths, offsets, stack.stored_names)
    return Tensor(stack.name, (len(experts), *stack.shape[1:]), stack.type, paths[0], offsets[0], apart)


@dataclass(frozen=True)
class MaskRoute(Op):
    """This op copies a route, with -1 in place of each expert that is resident in a shared layer."""

    route: Value
    layer: int


@dataclass(frozen=True)
class Fetch(Op):
    """This op starts reading the paged experts of a route. It computes nothing, so `out` is empty."""

    route: Value
    layer: int


@dataclass(frozen=True)
class Prefetch(Op):
    """This op starts reading the paged experts of a predicted route. `out` is empty."""

    route: Value
    layer: int


@dataclass(frozen=True)
class SendToPool(Op):
    """This op hands a layer's rows to the pool, which computes all that the route names. `out` is empty."""

    x: Value
    route: Value
    layer: int


@dataclass(frozen=True)
class ReceiveFromPool(Op):
    """This op takes the pool's result for the latest SendToPool."""


_HOLDERS = (Op, Mlp, Projection, SigmoidRouting, SoftmaxRouting)


def parts(holder: object, kind: type[Part]) -> Iterator[Part]:
    """Yields the values, tensors or caches that an op names, at any depth."""
    for field in vars(holder).values():
        if isinstance(field, kind):
            yield field
        elif isinstance(field, _HOLDERS):
            yield from parts(field, kind)
