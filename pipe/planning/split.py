"""Which stage gets which layers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

from pipe.models.model import Model
from pipe.program import ops
from pipe.program.program import Segment

# The head runs for every generated token but for hardly any prompt token. One split must serve both.
HEAD_SHARE = 0.5


def layer_costs(model: Model) -> list[float]:
    """Multiply-adds per token. The last layer carries the head."""
    programs = [model.record(range(layer, layer + 1)) for layer in range(model.layer_count)]
    return [_cost(part.body) + (HEAD_SHARE * _cost(part.head) if part.head else 0) for part in programs]


def split_layers(costs: Sequence[float], speeds: Sequence[float]) -> list[range]:
    """Contiguous ranges of at least one layer, with costs as near as can be to the ratios of the speeds."""
    before = [0.0, *accumulate(costs)]
    cuts = [0]
    for stage, speed in enumerate(speeds[:-1]):
        target = before[cuts[-1]] + (before[-1] - before[cuts[-1]]) * speed / sum(speeds[stage:])
        allowed = range(cuts[-1] + 1, len(costs) - (len(speeds) - 1 - stage) + 1)
        cuts.append(min((abs(before[cut] - target), cut) for cut in allowed)[1])
    return [range(start, stop) for start, stop in pairwise([*cuts, len(costs)])]


def _cost(segment: Segment) -> int:
    return sum(
        prod(projection.weight.shape[-2:]) * (op.used if isinstance(op, ops.Experts) else 1)
        for op in segment.ops
        for projection in ops.parts(op, ops.Projection)
    ) + sum(prod(op.stack.shape) for op in segment.ops if isinstance(op, ops.HeadLinear))
