"""Turns a segment's ops into calls of the C++ kernels."""

from collections.abc import Mapping
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from pipe.backends.cpu.arena import Bytes
from pipe.formats.checkpoint import Tensor
from pipe.formats.reads import read_float32
from pipe.program import ops
from pipe.program.program import FrameLayout, Segment


class Lowering:
    """The kernels point into the arrays held here, so this must outlive the segments that it makes."""

    def __init__(
        self, kernels: ModuleType, weights: Mapping[Tensor, Bytes], caches: Mapping[ops.KvCache, Any]
    ) -> None:
        self._kernels, self._weights, self._caches = kernels, weights, caches
        self._widened: list[np.ndarray] = []

    def lower(self, segment: Segment, layout: FrameLayout) -> Any:
        native = self._kernels.Segment()
        places = {value: self._kernels.Value(offset, value.width) for value, offset in layout.offsets.items()}
        for op in segment.ops:
            self._append(native, op, places)
        return native

    def _append(self, native: Any, op: ops.Op, at: Mapping[ops.Value, Any]) -> None:
        out = at[op.out]
        match op:
            case ops.Embed():
                native.embed(out, self._matrix(op.table))
            case ops.Scale():
                native.scale(out, at[op.x], op.factor)
            case ops.Add():
                native.add(out, at[op.x], at[op.y], op.factor)
            case ops.Norm():
                native.norm(out, at[op.x], self._matrix(op.weight), op.epsilon)
            case ops.Linear():
                native.linear(out, at[op.x], self._matrix(op.projection.weight, op.projection.bias))
            case ops.Angles():
                frequencies = np.array(op.frequencies, np.float32) / (
                    self._floats(op.divisors) if op.divisors else 1
                )
                native.angles(out, frequencies.tolist(), op.magnitude)
            case ops.Rope():
                native.rope(out, at[op.x], at[op.angles], op.head_dim)
            case ops.Attention():
                native.attention(
                    out, at[op.queries], at[op.keys], at[op.values], self._caches[op.cache], op.scale
                )
            case ops.FeedForward():
                native.feed_forward(out, at[op.x], self._mlp(op.mlp))
            case ops.Route():
                native.route(out, at[op.logits])
            case ops.Experts():
                native.experts(out, at[op.x], at[op.route], self._mlp(op.mlp), op.mlp.gate.weight.shape[0])
            case _:
                raise NotImplementedError(type(op).__name__)

    def _mlp(self, mlp: ops.Mlp) -> Any:
        return self._kernels.Mlp(
            *(self._matrix(part.weight, part.bias) for part in (mlp.gate, mlp.up, mlp.down))
        )

    def _matrix(self, weight: Tensor, bias: Tensor | None = None) -> Any:
        *stack, rows, columns = (1, *weight.shape)
        offsets = self._floats(bias) if bias else None
        return self._kernels.Matrix(
            weight.type.name, self._weights[weight], offsets, prod(stack), rows, columns
        )

    def _floats(self, tensor: Tensor) -> np.ndarray:
        if tensor.type.name == "F32":
            return self._weights[tensor].view(np.float32)
        self._widened.append(read_float32(tensor))
        return self._widened[-1]
