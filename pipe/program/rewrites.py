"""Rewrites a program so that some of its weights stay in the file until they are needed."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import count, pairwise

from pipe.program import ops
from pipe.program.ops import Op, Value
from pipe.program.program import Program

_RouterStep = ops.Norm | ops.Scale | ops.Rotate | ops.Linear


def with_paging(program: Program, layers: Collection[int], rows_on_demand: bool) -> Program:
    program = _leave_table_in_file(program) if rows_on_demand else program
    return _page_experts(program, layers) if layers else program


def _leave_table_in_file(program: Program) -> Program:
    """The largest embedding table that the head does not need anyway."""
    shared = Program(program.head, None).tensors if program.head else []
    tables = [op.table for op in program.body.ops if isinstance(op, ops.Embed) and op.table not in shared]
    largest = max(tables, key=lambda table: table.nbytes, default=None)
    body = tuple(
        replace(op, on_demand=op.table == largest) if isinstance(op, ops.Embed) else op
        for op in program.body.ops
    )
    return replace(program, body=replace(program.body, ops=body))


def _page_experts(program: Program, layers: Collection[int]) -> Program:
    body = program.body
    numbers = count(len(body.inputs) + len(body.ops))

    def fresh(width: int) -> Value:
        return Value(next(numbers), width)

    mixtures = [op for op in body.ops if isinstance(op, ops.Experts) and op.layer in layers]
    makers = {op.out: op for op in body.ops}
    # What follows each route: the start of its reads, and perhaps a guess at the next layer's.
    fetches: dict[Value, list[Op]] = {op.route: [ops.Fetch(fresh(0), op.route, op.layer)] for op in mixtures}
    guesses = {now.route: list(_guess(now, later, makers, fresh)) for now, later in pairwise(mixtures)}

    def rewritten(guessing: bool) -> Iterator[Op]:
        for op in body.ops:
            yield replace(op, paged=True) if isinstance(op, ops.Experts) and op.route in fetches else op
            yield from fetches.get(op.out, ())
            yield from guesses.get(op.out, ()) if guessing else ()

    plain, eager = (replace(body, ops=tuple(rewritten(guessing))) for guessing in (False, True))
    return Program(plain, program.head, eager)


def _guess(
    now: ops.Experts, later: ops.Experts, makers: dict[Value, Op], fresh: Callable[[int], Value]
) -> Iterator[Op]:
    """The later layer's norm and router, on this layer's residual, which one more layer changes little."""
    own, router = (_router_steps(makers[each.route], makers) for each in (now, later))
    route = makers[later.route]
    if own and router and isinstance(route, ops.Route):
        x = own[0].x
        for step in router:
            yield (step := replace(step, out=fresh(step.out.width), x=x))
            x = step.out
        yield (route := replace(route, out=fresh(route.out.width), logits=x))
        yield ops.Prefetch(fresh(0), route.out, later.layer)


def _router_steps(route: Op, makers: dict[Value, Op]) -> list[_RouterStep]:
    """From the norm of the residual to the logits. Empty unless they are a plain chain."""
    steps: list[_RouterStep] = []
    step = makers.get(route.logits) if isinstance(route, ops.Route) else None
    while isinstance(step, _RouterStep):
        steps.insert(0, step)
        if isinstance(step, ops.Norm):
            return steps
        step = makers.get(step.x)
    return []
