"""Fusion regroups a segment's ops into steps that need fewer launches, and lays out their frame.

In decode, a Llama layer launches normalize, project (q, k and v, as far as they share a type), store_tokens
(with RoPE on keys), attend (with RoPE on queries), merge_splits (with sinks), project (with the residual),
normalize, project and route if it has experts, gate_and_up, and project or mix_experts. With several rows, a
dense MLP uses project and gate in place of gate_and_up, so that rows share each read of the weights.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import count

from pipe.formats.checkpoint import Tensor
from pipe.program import ops
from pipe.program.ops import Op, Value, parts
from pipe.program.program import FrameLayout, Segment

RUN = 16  # activations that share a scale once they are rounded to int8
SIBLINGS = 3  # projections of one input in one launch
_SMALL_MATRIX_ROWS = 512


@dataclass(frozen=True)
class Quantize(Op):
    """This op rounds `x` to int8, where the op that made it could not."""

    x: Value


@dataclass(frozen=True)
class FusedStep:
    """A step is one op, with the neighbours that its kernels compute too."""

    op: Op
    siblings: tuple[ops.Linear, ...] = ()  # more projections of the same input, in the same type
    addend: Value | None = None  # op.out = addend + factor * what the op computes
    factor: float = 1.0
    query_rope: ops.Rope | None = None  # an Attention rotates its queries and keys itself
    key_rope: ops.Rope | None = None


@dataclass(frozen=True)
class _Use(Op):
    """This op keeps a value alive."""

    x: Value


@dataclass(frozen=True)
class Schedule:
    """A schedule is a segment as fused steps."""

    segment: Segment
    steps: tuple[FusedStep, ...]
    rounded: frozenset[Value]  # the values that also exist in int8, at `codes_of(value)`

    @cached_property
    def subgraphs(self) -> list[list[FusedStep]]:
        """Returns the steps of each of the segment's subgraphs."""
        found: list[list[FusedStep]] = [[]]
        for step in self.steps:
            if isinstance(step.op, ops.SendToPool | ops.ReceiveFromPool):
                found.append([])
            else:
                found[-1].append(step)
        return found

    @cached_property
    def layout(self) -> FrameLayout:
        return replace(self.segment, ops=tuple(self._births_and_uses())).layout

    def _births_and_uses(self) -> Iterator[Op]:
        numbers = count()
        for step in self.steps:
            made = [op.out for op in (step.op, *step.siblings)]
            if step.op.out in self.rounded and rounds_its_output(step.op):
                made.append(codes_of(step.op.out))
            used = [*made, *parts(step.op, Value), step.addend]
            used += [rope.angles for rope in (step.query_rope, step.key_rope) if rope]
            used += [codes_of(x)] if (x := _needs_rounded(step.op)) else []
            yield from map(Op, made)
            yield from (_Use(Value(-1 - next(numbers), 0), value) for value in dict.fromkeys(used) if value)


def codes_of(value: Value) -> Value:
    """Returns the int8 copy of a value: a byte per column, and two floats per run."""
    return Value(-1 - value.id, value.width // 4 + 2 * value.width // RUN)


def is_quantized(*weights: Tensor) -> bool:
    return any(weight.type.block_size > 1 for weight in weights)


def stays_in_float32(op: ops.Linear) -> bool:
    """Tells whether a matrix is a small one of floats. So a prompt is routed as decoding would be."""
    return not is_quantized(op.projection.weight) and op.out.width <= _SMALL_MATRIX_ROWS


@lru_cache(maxsize=64)
def schedule(segment: Segment) -> Schedule:
    reads = Counter(value for op in segment.ops for value in parts(op, Value) if value != op.out)
    reads.update(segment.outputs)
    private = {value for value, readers in reads.items() if readers == 1}
    steps = [FusedStep(op) for op in segment.ops if not isinstance(op, ops.Fetch | ops.Prefetch)]
    steps.sort(key=lambda step: not isinstance(step.op, ops.Embed))  # their rows arrive before any launch
    steps = _group_projections(_absorb_rotations(_absorb_additions(steps, private), private))

    rounded = frozenset(x for step in steps if (x := _needs_rounded(step.op)))
    ready = {step.op.out for step in steps if rounds_its_output(step.op)}
    complete = []
    for step in steps:
        if (x := _needs_rounded(step.op)) and x not in ready:
            complete.append(FusedStep(Quantize(codes_of(x), x)))
            ready.add(x)
        complete.append(step)
    return Schedule(segment, tuple(complete), rounded)


def _needs_rounded(op: Op) -> Value | None:
    match op:
        case ops.Linear() if is_quantized(op.projection.weight):
            return op.x
        case ops.HeadLinear() if is_quantized(op.stack):
            return op.x
        case ops.FeedForward() | ops.Experts() if is_quantized(op.mlp.gate.weight, op.mlp.up.weight):
            return op.x
    return None


def rounds_its_output(op: Op) -> bool:
    if isinstance(op, ops.Norm):
        return op.span % RUN == 0
    return isinstance(op, ops.AnyAttention | ops.Gate | ops.Rotate)


def _absorb_additions(steps: list[FusedStep], private: set[Value]) -> list[FusedStep]:
    """Lets a matmul add the residual itself, if that is known by then."""
    kept: list[FusedStep] = []
    made_at: dict[Value, int] = {}
    for step in steps:
        if isinstance(add := step.op, ops.Add):
            earlier, later = sorted((add.x, add.y), key=lambda value: made_at.get(value, -1))
            maker = kept[made_at[later]] if later in made_at and later in private else None
            if (
                maker
                and isinstance(maker.op, ops.Linear | ops.FeedForward | ops.Experts)
                and not maker.addend
                and (later == add.y or add.factor == 1)
            ):
                made_at[add.out] = made_at[later]
                kept[made_at[later]] = FusedStep(
                    replace(maker.op, out=add.out), addend=earlier, factor=add.factor
                )
                continue
        made_at[step.op.out] = len(kept)
        kept.append(step)
    return kept


def _absorb_rotations(steps: list[FusedStep], private: set[Value]) -> list[FusedStep]:
    ropes = {op.out: op for step in steps if isinstance(op := step.op, ops.Rope) and op.out in private}
    absorbed = set()

    def unrotated(value: Value, head_dim: int) -> tuple[Value, ops.Rope | None]:
        rope = ropes.get(value)
        if not rope or rope.head_dim != head_dim or rope.first:
            return value, None
        absorbed.add(value)
        return rope.x, rope

    def rewritten(step: FusedStep) -> FusedStep:
        if not isinstance(op := step.op, ops.Attention):
            return step
        queries, query_rope = unrotated(op.queries, op.cache.head_dim)
        keys, key_rope = unrotated(op.keys, op.cache.head_dim)
        return FusedStep(replace(op, queries=queries, keys=keys), query_rope=query_rope, key_rope=key_rope)

    steps = list(map(rewritten, steps))
    return [step for step in steps if step.op.out not in absorbed]


def _group_projections(steps: list[FusedStep]) -> list[FusedStep]:
    kept: list[FusedStep] = []
    open_groups: dict[tuple[Value, str, bool], int] = {}
    for step in steps:
        if isinstance(op := step.op, ops.Linear) and not step.addend:
            key = op.x, op.projection.weight.type.name, stays_in_float32(op)
            if key in open_groups and len((first := kept[open_groups[key]]).siblings) + 1 < SIBLINGS:
                kept[open_groups[key]] = replace(first, siblings=(*first.siblings, op))
                continue
            open_groups[key] = len(kept)
        kept.append(step)
    return kept
