"""The recorder notes the ops that a model file calls, and checks each tensor against the checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint, Tensor
from pipe.formats.quants import RUNNABLE, runnable
from pipe.program import ops
from pipe.program.ngrams import NgramHash
from pipe.program.ops import Activation, KvCache, Mlp, Op, Projection, RecurrentState, Routing, Value
from pipe.program.program import Segment

_FLOAT_TYPES = ("F32", "F16", "BF16")
MAX_ROTATION_SPAN = 4096
ROTATION_KEY = "pipe.rotation."  # then a matrix's name. The value is the span, negative for `by_fours`.


class Recorder:
    """A recorder builds one segment. Tensors go by their GGUF names, less the `.weight` or `.bias`.

    A matrix NAME may come with a rotation B (see ROTATION_KEY), and with the tensors `NAME.svd_up` and
    `NAME.svd_down`. It then stands for (scale * weight + svd_up @ svd_down) @ B, where the scale is any
    tensor `NAME.scale` that the model has not taken as a vector before.
    """

    def __init__(self, checkpoint: Checkpoint, input_widths: Sequence[int] = ()) -> None:
        self._checkpoint = checkpoint
        self._ops: list[Op] = []
        self._shared: dict[tuple[Any, ...], Value] = {}
        self._vectors: set[str] = set()
        self.inputs = tuple(Value(number, width) for number, width in enumerate(input_widths))

    def finish(self, outputs: Sequence[Value]) -> Segment:
        lookups_first = sorted(self._ops, key=lambda op: not isinstance(op, ops.Embed))
        return Segment(self.inputs, tuple(lookups_first), tuple(outputs))

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{name}.{suffix}" in self._checkpoint.tensors

    def embed(
        self, name: str, rows: int, width: int, ngrams: NgramHash | None = None, on_demand: bool = False
    ) -> Value:
        """Records the lookup of each token's row or, in a table that stays in the file, of its n-grams'."""
        table, each = self._tensor(f"{name}.weight", (rows, width)), len(ngrams.sizes) if ngrams else 1
        self._require_plain(table)
        return self._scaled(
            self._record(ops.Embed, each * width, table, on_demand or bool(ngrams), ngrams), name
        )

    def look_up_experts(self, name: str, vocab_size: int, used: int) -> Value:
        return self._record(ops.Embed, used, self._tensor(f"{name}.weight", (vocab_size, used), ("I32",)))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._record(ops.Scale, x.width, x, factor)

    def scale_by(self, x: Value, name: str) -> Value:
        return self._record(ops.Scale, x.width, x, 1.0, self.vector(f"{name}.weight", 1))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._record(ops.SoftCap, x.width, x, cap)

    def rotate(self, x: Value, span: int, by_fours: bool) -> Value:
        return self._record_once(ops.Rotate, x.width, x, span, by_fours)

    def add(self, x: Value, y: Value, factor: float = 1.0) -> Value:
        return self._record(ops.Add, x.width, x, y, factor)

    def norm(
        self, x: Value, name: str | None, epsilon: float, heads: int = 1, suffix: str = "weight"
    ) -> Value:
        """Records an RMSNorm of each head. Without a name, there is no weight."""
        span = x.width // heads
        weight = self.vector(f"{name}.{suffix}", span) if name else None
        return self._record(ops.Norm, x.width, x, weight, epsilon, span)

    def norm_streams(self, x: Value, name: str, epsilon: float, count: int) -> Value:
        """Records an RMSNorm of each residual stream, with a weight of its own."""
        weight = self._tensor(f"{name}.weight", (x.width,), _FLOAT_TYPES, or_stored=(count, x.width // count))
        return self._record(ops.Norm, x.width, x, weight, epsilon, x.width // count)

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        weight, bias = (self.vector(f"{name}.{suffix}", x.width) for suffix in ("weight", "bias"))
        return self._record(ops.LayerNorm, x.width, x, weight, bias, epsilon)

    def root_dot(self, x: Value, y: Value, heads: int) -> Value:
        return self._record(ops.RootDot, heads, x, y)

    def stream_weights(
        self, x: Value, name: str, count: int, rounds: int, epsilons: tuple[float, float]
    ) -> Value:
        """Records the weights of mHC. Without `rounds`, there are only those for reading."""
        width, parts = (count * (2 + count), 3) if rounds else (count, 1)
        logits = self.linear(x, f"{name}_fn", width)
        scales, bias = self.vector(f"{name}_scale.weight", parts), self.vector(f"{name}_base.weight", width)
        return self._record(ops.StreamWeights, width, x, logits, scales, bias, count, rounds, *epsilons)

    def read_streams(
        self, x: Value, count: int, weights: Value | None = None, gates: Value | None = None
    ) -> Value:
        return self._record(ops.ReadStreams, x.width // count, x, weights, gates)

    def write_streams(self, x: Value, y: Value, weights: Value) -> Value:
        return self._record(ops.WriteStreams, x.width, x, y, weights)

    def position_scale(self, x: Value, gain: float, step: int, offset: int) -> Value:
        return self._record(ops.PositionScale, x.width, x, gain, step, offset)

    def gate(
        self, x: Value, logits: Value, activation: Activation = Activation.SIGMOID, limit: float = math.inf
    ) -> Value:
        return self._record(ops.Gate, x.width, x, logits, activation, limit)

    def columns(self, x: Value, first: int, width: int, heads: int = 1) -> Value:
        """Takes `width` columns of each head."""
        return self._record(ops.Columns, heads * width, x, heads, first)

    def split(self, x: Value, first_width: int, heads: int = 1) -> tuple[Value, Value]:
        """Cuts each head in two."""
        first = self.columns(x, 0, first_width, heads)
        return first, self.columns(x, first_width, x.width // heads - first_width, heads)

    def cut(self, x: Value, widths: Sequence[int]) -> list[Value]:
        ends = accumulate(widths)
        return [self.columns(x, end - width, width) for end, width in zip(ends, widths, strict=True)]

    def repeat(self, x: Value, times: int, heads: int = 1) -> Value:
        """Repeats each head so many times in a row."""
        if times == 1:
            return x
        half = self.repeat(x, times // 2, heads)
        doubled = self.join(half, half, heads)
        return self.join(doubled, x, heads) if times % 2 else doubled

    def join(self, x: Value, y: Value, heads: int = 1) -> Value:
        return self._record(ops.Join, x.width + y.width, x, y, heads)

    def head_linear(self, x: Value, name: str, heads: int, head_width: int) -> Value:
        shape, flat = (heads, head_width, x.width // heads), (heads * head_width, x.width // heads)
        stack = self._tensor(f"{name}.weight", shape, or_stored=flat)
        self._require_plain(stack)
        return self._scaled(self._record(ops.HeadLinear, heads * head_width, x, stack), name)

    def convolve(self, x: Value, name: str, taps: int, dilation: int = 1) -> Value:
        weight = self._tensor(f"{name}.weight", (x.width, taps), _FLOAT_TYPES)
        state = RecurrentState(name, (taps - 1) * dilation * x.width, x.width)
        return self._record(ops.Convolve, x.width, x, weight, state, dilation)

    def delta_rule(
        self, inputs: Sequence[Value], name: str, lowest_log_decay: float | None, epsilon: float
    ) -> Value:
        """Records linear attention. `inputs` are the queries, keys, values, decays and strengths."""
        width, decays, heads = (value.width for value in inputs[2:])
        decay = self.vector(f"{name}_a", heads), self.vector(f"{name}_dt.bias", decays), lowest_log_decay
        state = RecurrentState(name, width * width // heads, sum(value.width for value in inputs[1:]))
        return self._record(ops.DeltaRule, width, *inputs, *decay, epsilon, state)

    def linear(self, x: Value, name: str, width: int) -> Value:
        return self._project(x, self._projection(name, (width, x.width)))

    def first_outputs(self, x: Value, name: str, width: int, count: int) -> Value:
        """Records a projection by only the first `count` of a matrix's `width` rows."""
        whole = self._projection(name, (width, x.width))
        self._require_plain(whole.weight)
        weight, bias = (
            each and replace(each, name=f"{each.name}[:{count}]", shape=(count, *each.shape[1:]))
            for each in (whole.weight, whole.bias)
        )
        assert weight
        return self._record(ops.Linear, count, x, Projection(weight, bias, whole.scale))

    def linears(self, x: Value, widths: Mapping[str, int], fused: str) -> list[Value]:
        """Records several projections of `x`.

        A file may hold the matrices one below the other, under the name `fused`.
        """
        if self.has(fused):
            return self.cut(self.linear(x, fused, sum(widths.values())), list(widths.values()))
        return [self.linear(x, name, width) for name, width in widths.items()]

    def angles(
        self, frequencies: tuple[float, ...], divisors: str | None, magnitude: float, step: int = 1
    ) -> Value:
        """Records RoPE's angles. The file need not have the tensor `divisors`."""
        pairs = len(frequencies)
        tensor = self.vector(f"{divisors}.weight", pairs) if divisors and self.has(divisors) else None
        return self._record_once(ops.Angles, 2 * pairs, frequencies, tensor, magnitude, step)

    def rope(self, x: Value, angles: Value, head_dim: int, halves: bool = False, first: int = 0) -> Value:
        return self._record(ops.Rope, x.width, x, angles, head_dim, halves, first)

    def attention(
        self,
        queries: Value,
        keys: Value,
        values: Value | None,
        cache: KvCache,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Value:
        width = queries.width // cache.head_dim * cache.value_dim
        return self._record(ops.Attention, width, queries, keys, values, cache, scale, sinks)

    def compress(self, x: Value, name: str, width: int, ratio: int, logits: Value | None = None) -> Value:
        """Records the pooling of groups of tokens. With `logits`, it has the bias `NAME_ape`."""
        bias = logits and self._tensor(f"{name}_ape.weight", (ratio, x.width))
        state = RecurrentState(name, 3 * x.width, 3 * x.width)
        return self._record(ops.Compress, width, x, logits, bias, ratio, state)

    def indexer(
        self, queries: Value, keys: Value, weights: Value | None, layer: int, ratio: int, groups: int
    ) -> Value:
        """Records the selection of so many `groups`."""
        cache = ops.SparseCache(layer, 1, keys.width, keys.width, ratio=ratio, name="indexer")
        return self._record(ops.Indexer, groups, queries, keys, weights, cache)

    def sparse_attention(
        self,
        inputs: tuple[Value, Value, Value | None],
        cache: KvCache,
        scale: float,
        ratio: int,
        selection: Value | None,
        sinks: Tensor | None = None,
        compressed: Value | None = None,
    ) -> Value:
        """Records attention over a list of rows. `inputs` are the queries, keys and any values."""
        width, own = inputs[0].width // cache.head_dim * cache.value_dim, ops.SparseCache(**vars(cache))
        second = compressed and replace(own, window=None, ratio=ratio, name="compressed")
        return self._record(
            ops.SparseAttention, width, *inputs, own, scale, ratio, selection, sinks, compressed, second
        )

    def mlp(
        self,
        pattern: str,
        width: int,
        hidden_width: int,
        experts: int = 0,
        limit: float = math.inf,
        activation: Activation = Activation.SILU,
    ) -> Mlp:
        """Returns an MLP's tensors. `pattern` has `{}` where the names say gate, up or down."""
        stack = (experts,) if experts else ()
        return Mlp(
            gate=self._projection(pattern.format("gate"), (*stack, hidden_width, width)),
            up=self._projection(pattern.format("up"), (*stack, hidden_width, width)),
            down=self._projection(pattern.format("down"), (*stack, width, hidden_width)),
            limit=limit,
            activation=activation,
        )

    def feed_forward(self, x: Value, mlp: Mlp) -> Value:
        if all(map(self._is_plain, mlp.weights)):
            return self._record(ops.FeedForward, x.width, x, mlp)
        gate, up = self._project(x, mlp.gate), self._project(x, mlp.up)
        return self._project(self.gate(up, gate, mlp.activation, mlp.limit), mlp.down)

    def route(
        self, logits: Value, used: int, rule: Routing | None = None, chosen: Value | None = None
    ) -> Value:
        return self._record(ops.Route, 2 * used, logits, rule, chosen)

    def experts(self, x: Value, route: Value, mlp: Mlp, layer: int, weighs_input: bool = False) -> Value:
        if weighs_input and (bias := mlp.gate.bias or mlp.up.bias):
            raise InputError(f"{self._checkpoint.path}: this architecture's experts cannot have {bias.name}")
        self._require_plain(*mlp.weights)
        return self._record(ops.Experts, x.width, x, route, mlp, layer, weighs_input)

    def vector(self, full_name: str, width: int) -> Tensor:
        self._vectors.add(full_name)
        return self._tensor(full_name, (width,), _FLOAT_TYPES)

    def _record(self, kind: type[Op], width: int, *arguments: Any) -> Value:
        out = Value(len(self.inputs) + len(self._ops), width)
        self._ops.append(kind(out, *arguments))
        return out

    def _record_once(self, kind: type[Op], width: int, *arguments: Any) -> Value:
        """Records an op, unless an equal one is there already."""
        key = (kind, *arguments)
        if key not in self._shared:
            self._shared[key] = self._record(kind, width, *arguments)
        return self._shared[key]

    def _project(self, x: Value, projection: Projection) -> Value:
        name, width = projection.weight.name.removesuffix(".weight"), projection.weight.shape[0]
        x = self._rotated(x, ROTATION_KEY + name)
        y = self._record(ops.Linear, width, x, projection)
        if not (stored := self._checkpoint.tensors.get(f"{name}.svd_down")):
            return y
        rank = math.prod(stored.shape[:1])
        down = Projection(self._tensor(f"{name}.svd_down", (rank, x.width)))
        up = Projection(self._tensor(f"{name}.svd_up", (width, rank)))
        return self.add(y, self._record(ops.Linear, width, self._record(ops.Linear, rank, x, down), up))

    def _rotated(self, x: Value, key: str) -> Value:
        if not (signed := self._checkpoint.integer(key, 0)):
            return x
        span, base = abs(signed), 4 if signed < 0 else 2
        if span not in (base**power for power in range(1, 13)) or span > MAX_ROTATION_SPAN or x.width % span:
            raise InputError(
                f"{self._checkpoint.path}: {key} is {signed}, but its size must be a power of {base}, "
                f"up to {MAX_ROTATION_SPAN}, that divides {x.width}"
            )
        return self.rotate(x, span, by_fours=signed < 0)

    def _is_plain(self, weight: Tensor) -> bool:
        name, checkpoint = weight.name.removesuffix(".weight"), self._checkpoint
        return not checkpoint.integer(ROTATION_KEY + name, 0) and f"{name}.svd_down" not in checkpoint.tensors

    def _require_plain(self, *weights: Tensor) -> None:
        for weight in weights:
            if not self._is_plain(weight):
                raise InputError(
                    f"{self._checkpoint.path}: {weight.name} has a rotation or an SVD part, which only "
                    "linear layers and dense MLPs may have"
                )

    def _projection(self, name: str, shape: tuple[int, ...]) -> Projection:
        weight = self._tensor(f"{name}.weight", shape)
        bias = self._tensor(f"{name}.bias", shape[:-1], _FLOAT_TYPES) if self.has(name, "bias") else None
        return Projection(weight, bias, self._scale_of(name, math.prod(shape[:-2])))

    def _scaled(self, x: Value, name: str) -> Value:
        scale = self._scale_of(name)
        return self._record(ops.Scale, x.width, x, 1.0, scale) if scale else x

    def _scale_of(self, name: str, matrices: int = 1) -> Tensor | None:
        if not self.has(name, "scale") or f"{name}.scale" in self._vectors:
            return None
        return self._tensor(f"{name}.scale", (matrices,), _FLOAT_TYPES)

    def _tensor(
        self, name: str, shape: tuple[int, ...], types: Sequence[str] = (), or_stored: tuple[int, ...] = ()
    ) -> Tensor:
        """Returns a tensor in the given shape. The file may have it in that one, or as `or_stored`."""
        path = self._checkpoint.path
        tensor = self._checkpoint.tensors.get(name)
        if tensor is None:
            raise InputError(f"{path} lacks the tensor {name}")
        # Writers differ in the axes of length 1 that they keep.
        stored, wanted = ([size for size in sizes if size != 1] for sizes in (tensor.shape, shape))
        fits = stored == wanted or (or_stored and tensor.shape == or_stored)
        if not fits or shape[-1] % tensor.type.block_size:
            name = tensor.stored_names[0] if name.endswith(".scale") else name  # gate and up may share one
            raise InputError(f"{path}: {name} has the shape {tensor.shape}, but the metadata implies {shape}")
        if not (tensor.type.name in types if types else runnable(tensor.type)):
            raise InputError(
                f"{path}: {name} has the unsupported type {tensor.type.name}. "
                f"Supported: {', '.join(types or RUNNABLE)}"
            )
        return tensor if tensor.shape == shape else replace(tensor, shape=shape)
