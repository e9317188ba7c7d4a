"""Lowering turns a segment's ops into calls of the C++ kernels."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from pipe.backends.cpu.sizes import jobs
from pipe.experts.cache import ExpertCache
from pipe.formats.checkpoint import Tensor
from pipe.formats.io.direct import Bytes
from pipe.formats.io.reads import as_float32
from pipe.program import ops
from pipe.program.program import FrameLayout


class Lowering:
    """This makes native segments. They point into the arrays held here, so it must outlive them."""

    def __init__(
        self,
        kernels: ModuleType,
        weights: Mapping[Tensor, Bytes],
        caches: Mapping[ops.KvCache | ops.RecurrentState, Any],
        experts: ExpertCache | None,
    ) -> None:
        self._kernels, self._weights, self._caches = kernels, weights, caches
        self._table = experts and experts.table
        self._widened: dict[Tensor, np.ndarray] = {}
        self._unit_weights: dict[int, np.ndarray] = {}

    def lower(self, steps: Sequence[ops.Op], layout: FrameLayout) -> Any:
        native = self._kernels.Segment()
        for job in jobs(steps):
            at = {value: self.place(value, layout) for op in job for value in ops.parts(op, ops.Value)}
            if linears := [op for op in job if isinstance(op, ops.Linear)]:
                outs = sorted((layout.offsets[op.out], op.out.width) for op in linears)
                assert all(sum(one) <= other[0] for one, other in pairwise(outs)), (
                    "a matmul's result is unused"
                )
                matrices = [self._matrix(**vars(op.projection)) for op in linears]
                native.linears([at[op.out] for op in linears], at[linears[0].x], matrices)
            else:
                self._append(native, job[0], at)
        return native

    def place(self, value: ops.Value, layout: FrameLayout) -> Any:
        return self._kernels.Value(layout.offsets[value], value.width)

    def _append(self, native: Any, op: ops.Op, at: Mapping[ops.Value, Any]) -> None:
        def optional(value: ops.Value | None) -> Any:
            return value and at[value]

        out = at[op.out]
        match op:
            case ops.Embed():
                self._append_lookup(native, out, op)
            case ops.Scale():
                native.scale(out, at[op.x], op.factor * (self._floats(op.weight).item() if op.weight else 1))
            case ops.SoftCap():
                native.soft_cap(out, at[op.x], op.cap)
            case ops.Rotate():
                native.rotate(out, at[op.x], op.span, op.by_fours)
            case ops.Add():
                native.add(out, at[op.x], at[op.y], op.factor)
            case ops.Norm():
                weight = self._vector(op.weight) if op.weight else self._ones(op.span)
                native.norm(out, at[op.x], weight, op.epsilon, op.span)
            case ops.LayerNorm():
                native.layer_norm(out, at[op.x], self._vector(op.weight), self._vector(op.bias), op.epsilon)
            case ops.RootDot():
                native.root_dot(out, at[op.x], at[op.y])
            case ops.StreamWeights():
                inputs = [at[op.x], at[op.logits], self._vector(op.scales), self._vector(op.bias)]
                native.stream_weights(out, *inputs, op.count, op.rounds, op.epsilon, op.norm_epsilon)
            case ops.ReadStreams():
                native.read_streams(out, at[op.x], optional(op.gates or op.weights), bool(op.gates))
            case ops.WriteStreams():
                native.write_streams(out, at[op.x], at[op.y], at[op.weights])
            case ops.PositionScale():
                native.position_scale(out, at[op.x], op.gain, op.step, op.offset)
            case ops.HeadLinear():
                native.head_linear(out, at[op.x], self._matrix(op.stack))
            case ops.Columns():
                native.columns(out, at[op.x], op.heads, op.first)
            case ops.Join():
                native.join(out, at[op.x], at[op.y], op.heads)
            case ops.Gate():
                native.gate(out, at[op.x], at[op.logits], self._kernels.Gating(op.activation, op.limit))
            case ops.Convolve():
                native.convolve(out, at[op.x], self._vector(op.taps), self._caches[op.state], op.dilation)
            case ops.Compress():
                inputs = [at[op.x], optional(op.logits), self._vector(op.bias)]
                native.compress(out, *inputs, op.ratio, self._caches[op.state])
            case ops.DeltaRule():
                inputs = [at[part] for part in (op.queries, op.keys, op.values, op.decays, op.strengths)]
                decay = self._vector(op.decay_scales), self._vector(op.decay_bias), op.lowest_log_decay
                native.delta_rule(out, *inputs, *decay, op.epsilon, self._caches[op.state])
            case ops.Angles():
                frequencies = np.array(op.frequencies, np.float32) / (
                    self._floats(op.divisors) if op.divisors else 1
                )
                native.angles(out, frequencies.tolist(), op.magnitude, op.step)
            case ops.Rope():
                native.rope(out, at[op.x], at[op.angles], op.head_dim, op.halves, op.first)
            case ops.Attention():
                inputs = [at[part] for part in (op.queries, op.keys, op.values or op.keys)]
                native.attention(out, *inputs, self._caches[op.cache], op.scale, self._vector(op.sinks))
            case ops.Indexer():
                native.indexer(out, at[op.queries], at[op.keys], optional(op.weights), self._caches[op.cache])
            case ops.SparseAttention():
                inputs = [at[part] for part in (op.queries, op.keys, op.values or op.keys)]
                native.sparse_attention(
                    *(out, *inputs, self._caches[op.cache], op.scale, op.ratio, optional(op.selection)),
                    self._vector(op.sinks),
                    *(optional(op.compressed), op.compressed_cache and self._caches[op.compressed_cache]),
                )
            case ops.FeedForward():
                native.feed_forward(out, at[op.x], self._mlp(op.mlp))
            case ops.Route():
                self._append_route(
                    native, out, at[op.logits], optional(op.chosen), op.rule or ops.SoftmaxRouting()
                )
            case ops.Experts():
                native.experts(out, at[op.x], at[op.route], self._mlp(op.mlp), op.count, op.weighs_input)
            case ops.Fetch():
                native.fetch(at[op.route], self._table, op.layer)
            case ops.Prefetch():
                native.prefetch(at[op.route], op.route.width // 2, self._table, op.layer)
            case _:
                raise NotImplementedError(type(op).__name__)

    def _append_lookup(self, native: Any, out: Any, op: ops.Embed) -> None:
        if op.on_demand:
            rows = self._weights[op.table]
            native.expand_rows(
                out, self._kernels.Matrix(op.table.type.name, rows, None, 1, len(rows), op.table.shape[1])
            )
        else:
            native.embed(out, self._matrix(op.table))
        if op.prefetches is not None and self._table:
            native.prefetch(out, op.out.width, self._table, op.prefetches)

    def _append_route(self, native: Any, out: Any, logits: Any, chosen: Any, rule: ops.Routing) -> None:
        settings = rule.groups, rule.groups_used, rule.normalize, rule.scale
        if isinstance(rule, ops.SoftmaxRouting):
            native.route_by_softmax(out, logits, self._vector(rule.expert_scales), *settings)
        else:
            by_softplus = isinstance(rule, ops.RootSoftplusRouting)
            native.route_by_affinity(out, logits, chosen, self._vector(rule.bias), by_softplus, *settings)

    def _mlp(self, mlp: ops.Mlp) -> Any:
        matrices = (self._matrix(**vars(part)) for part in (mlp.gate, mlp.up, mlp.down))
        return self._kernels.Mlp(*matrices, self._kernels.Gating(mlp.activation, mlp.limit))

    def _vector(self, tensor: Tensor | None) -> Any:
        return tensor and self._kernels.Vector(self._floats(tensor))

    def _ones(self, width: int) -> Any:
        return self._kernels.Vector(self._unit_weights.setdefault(width, np.ones(width, np.float32)))

    def _matrix(self, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None) -> Any:
        *stack, rows, columns = (1, *weight.shape)
        offsets, scales = (self._floats(each) if each else None for each in (bias, scale))
        return self._kernels.Matrix(
            weight.type.name, self._weights.get(weight), offsets, prod(stack), rows, columns, scales
        )

    def _floats(self, tensor: Tensor) -> np.ndarray:
        return self._widened.setdefault(tensor, as_float32(tensor, self._weights[tensor]))
