"""The self-test computes an expert through the cache, and compares that with a plain read and with torch."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipe.backends.backend import Rows, Storage, forward
from pipe.backends.cpu.backend import CpuBackend
from pipe.errors import InputError
from pipe.experts.cache import CacheOwner
from pipe.experts.page_map import PageMap, one_expert
from pipe.formats.io.direct import ReadPolicy
from pipe.formats.io.reads import read_into
from pipe.models.model import Model
from pipe.program import ops
from pipe.program.batch import Capacity, Chunk
from pipe.program.program import Program, Segment

TOKEN_COUNTS = (1, 9)  # one for each kind of kernel
# The kernels round activations to int8 twice on the way, which costs about 1%.
MOST_RELATIVE_ERROR = 0.04


class Verdict(NamedTuple):
    """A verdict is what the self-test found for one expert."""

    layer: int
    expert: int
    same_bytes: bool  # as an ordinary read of the file
    relative_error: float  # from the torch back end, as a ratio of root mean squares

    @property
    def passed(self) -> bool:
        return self.same_bytes and self.relative_error <= MOST_RELATIVE_ERROR


def check_experts(model: Model, policy: ReadPolicy, layer: int | None, expert: int | None) -> list[Verdict]:
    """Checks experts: by default, the first and last expert of one layer for each mix of types."""
    program = model.record(range(model.layer_count))
    moe_layers = {op.layer: op for op in program.body.ops if isinstance(op, ops.Experts)}
    if not moe_layers:
        raise InputError(f"{model.checkpoint.path} has no routed experts to check")
    if layer is not None and layer not in moe_layers:
        raise InputError(
            f"layer {layer} has no routed experts; those are in {min(moe_layers)} to {max(moe_layers)}"
        )
    by_types = {tuple(stack.type for stack in op.mlp.weights): op for op in moe_layers.values()}
    pages = PageMap([program])
    verdicts = []
    with closing(CacheOwner(pages, pages.smallest_bytes, policy)) as owner:
        for op in by_types.values() if layer is None else [moe_layers[layer]]:
            count = pages.layers[op.layer].experts
            if expert is not None and not 0 <= expert < count:
                raise InputError(f"there is no expert {expert}; layer {op.layer} has 0 to {count - 1}")
            verdicts += [
                _check(op, each, Storage(policy, owner.cache))
                for each in sorted({0, count - 1} if expert is None else {expert})
            ]
    return verdicts


def _check(op: ops.Experts, expert: int, storage: Storage) -> Verdict:
    from pipe.backends.torch.backend import TorchBackend

    assert storage.cache
    x, route, out = ops.Value(0, op.x.width), ops.Value(1, 2), ops.Value(2, op.out.width)
    paged = (ops.Fetch(ops.Value(3, 0), route, op.layer), replace(op, out=out, x=x, route=route, paged=True))
    own = op.mlp.map(lambda stack: one_expert(stack, expert))
    alone = (ops.FeedForward(out, x, own),)
    capacity = Capacity(max(TOKEN_COUNTS), head_rows=1, kv_blocks=0)
    kernels = CpuBackend(Program(Segment((x, route), paged, (out,)), None), capacity, storage=storage)
    reference = TorchBackend(Program(Segment((x, route), alone, (out,)), None), capacity)

    errors = []
    for tokens in TOKEN_COUNTS:
        rows: Rows = np.random.default_rng(tokens).standard_normal((tokens, x.width), np.float32)
        inputs = [rows, np.tile(np.array([expert, 1], np.float32), (tokens, 1))]
        got, expected = (
            forward(each, [Chunk([0] * tokens, 0, {})], inputs)[0] for each in (kernels, reference)
        )
        errors.append(np.linalg.norm(got - expected) / (np.linalg.norm(expected) + 1e-30))

    uses = [int(number == expert) for number in range(op.mlp.gate.weight.shape[0])]
    ((_, cached),) = storage.cache.copies(op.layer, uses, 1)
    read = [np.empty_like(part) for part in cached]
    for weight, part in zip(own.weights, read, strict=True):
        read_into(weight, part)
    return Verdict(op.layer, expert, all(map(np.array_equal, cached, read)), float(np.max(errors)))
