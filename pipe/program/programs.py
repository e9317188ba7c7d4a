"""The programs that a plan's workers run. The planner sizes the very same."""

from collections.abc import Collection, Mapping

from pipe.program.ops import Experts
from pipe.program.pooling import with_pool
from pipe.program.program import Program
from pipe.program.rewrites import with_paging


def stage_program(whole: Program, outside: Mapping[int, int], pooled: bool, rows_on_demand: bool) -> Program:
    """`whole` holds all of its layers' weights. The other arguments are a StagePlan's."""
    if pooled:
        return with_paging(with_pool(whole, outside), (), rows_on_demand)
    return with_paging(whole, outside, rows_on_demand)


def mixtures(whole: Program, layers: Collection[int]) -> tuple[Experts, ...]:
    return tuple(op for op in whole.body.ops if isinstance(op, Experts) and op.layer in layers)
