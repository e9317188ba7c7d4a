"""These rewrites leave a program's weights in the file until needed, move its experts to the pool, or cut it.

The planner sizes the very programs that the workers run.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise

from pipe.program import ops
from pipe.program.ops import Experts, Op, Value
from pipe.program.program import Program, Segment

Resident = Mapping[int, Sequence[int]]  # for each offloaded layer, the experts that the stage holds
_RouterStep = ops.Norm | ops.Scale | ops.Rotate | ops.Linear


def with_paging(program: Program, layers: Collection[int], rows_on_demand: bool) -> Program:
    program = _leave_table_in_file(program) if rows_on_demand else program
    return _page_experts(program, layers) if layers else program


def _leave_table_in_file(program: Program) -> Program:
    """Reads on demand the largest embedding table that the head does not need anyway."""
    shared = Program(program.head, None).tensors if program.head else []
    lookups = (op for op in program.body.ops if isinstance(op, ops.Embed) and not op.on_demand)
    largest = max(
        (op for op in lookups if op.table not in shared), key=lambda op: op.table.nbytes, default=None
    )
    body = tuple(replace(largest, on_demand=True) if op is largest else op for op in program.body.ops)
    return replace(program, body=replace(program.body, ops=body))


def _prefetch_given_experts(program: Program, layers: Collection[int]) -> Program:
    """Starts the reads of the layers that route by token id as soon as their experts are looked up."""
    routes = {op.route: op.layer for op in moe_layers(program, layers)}
    given = {op.chosen: routes.get(op.out) for op in program.body.ops if isinstance(op, ops.Route)}
    if not any(given):
        return program
    body = tuple(
        replace(op, prefetches=given.get(op.out)) if isinstance(op, ops.Embed) else op
        for op in program.body.ops
    )
    return replace(program, body=replace(program.body, ops=body))


def _page_experts(program: Program, layers: Collection[int]) -> Program:
    body = program.body
    numbers = count(len(body.inputs) + len(body.ops))

    def fresh(width: int) -> Value:
        return Value(next(numbers), width)

    moe_layers = [op for op in body.ops if isinstance(op, ops.Experts) and op.layer in layers]
    makers = {op.out: op for op in body.ops}
    # What follows each route: the start of its reads, and perhaps a prediction of the next layer's.
    fetches: dict[Value, list[Op]] = {
        op.route: [ops.Fetch(fresh(0), op.route, op.layer)] for op in moe_layers
    }
    predictions = {
        now.route: list(_predict(now, later, makers, fresh)) for now, later in pairwise(moe_layers)
    }

    def rewritten(predicting: bool) -> Iterator[Op]:
        for op in body.ops:
            yield replace(op, paged=True) if isinstance(op, ops.Experts) and op.route in fetches else op
            yield from fetches.get(op.out, ())
            yield from predictions.get(op.out, ()) if predicting else ()

    plain, with_prefetch = (replace(body, ops=tuple(rewritten(predicting))) for predicting in (False, True))
    return Program(plain, program.head, with_prefetch)


def _predict(
    now: ops.Experts, later: ops.Experts, makers: dict[Value, Op], fresh: Callable[[int], Value]
) -> Iterator[Op]:
    """Yields the later layer's norm and router, on this layer's residual, which one layer changes little."""
    own, router = (_router_steps(makers[each.route], makers) for each in (now, later))
    route = makers[later.route]
    if own and router and isinstance(route, ops.Route) and not route.chosen:
        x = own[0].x
        for step in router:
            yield (step := replace(step, out=fresh(step.out.width), x=x))
            x = step.out
        yield (route := replace(route, out=fresh(route.out.width), logits=x))
        yield ops.Prefetch(fresh(0), route.out, later.layer)


def _router_steps(route: Op, makers: dict[Value, Op]) -> list[_RouterStep]:
    """Returns the ops from the norm of the residual to the logits, or none unless they are a plain chain."""
    steps: list[_RouterStep] = []
    step = makers.get(route.logits) if isinstance(route, ops.Route) else None
    while isinstance(step, _RouterStep):
        steps.insert(0, step)
        if isinstance(step, ops.Norm):
            return steps
        step = makers.get(step.x)
    return steps if isinstance(step, ops.ReadStreams) else []  # which may take the norm's place


def with_pool(program: Program, resident: Resident) -> Program:
    """Returns a program that sends these layers to the pool, but for the experts that the stage holds."""
    body = program.body
    numbers = count(len(body.inputs) + len(body.ops))
    pooled = {op.route: op for op in body.ops if isinstance(op, ops.Experts) and op.layer in resident}

    def fresh(width: int) -> Value:
        return Value(next(numbers), width)

    def rewritten() -> Iterator[Op]:
        for op in body.ops:
            if not (isinstance(op, ops.Experts) and op.route in pooled):
                yield op
            elif held := tuple(resident[op.layer]):
                if len(set(held) & set(range(op.count))) < len(held):
                    raise ValueError(f"layer {op.layer} has {op.count} experts, so it cannot hold {held}")
                yield (own := replace(op, out=fresh(op.out.width), resident=held))
                yield (others := ops.ReceiveFromPool(fresh(op.out.width)))
                yield ops.Add(op.out, own.out, others.out, 1.0)
            else:
                yield ops.ReceiveFromPool(op.out)
            # Sent as soon as the route is known, so that the shared expert computes meanwhile.
            if moe_layer := pooled.get(op.out):
                route, layer = moe_layer.route, moe_layer.layer
                if resident[layer]:
                    yield (masked := ops.MaskRoute(fresh(route.width), route, layer))
                    route = masked.out
                yield ops.SendToPool(fresh(0), moe_layer.x, route, layer)

    return replace(program, body=replace(body, ops=tuple(rewritten()))) if pooled else program


def pool_program(moe_layers: Iterable[ops.Experts]) -> Program:
    """Returns a Fetch and an Experts for each layer. The pool runs one such pair at a time."""
    layers = list(moe_layers)
    x, route = Value(0, layers[0].x.width), Value(1, layers[0].route.width)
    numbers = count(2)
    pairs = (
        (
            ops.Fetch(Value(next(numbers), 0), route, op.layer),
            replace(op, out=Value(next(numbers), op.out.width), x=x, route=route, paged=True),
        )
        for op in layers
    )
    return Program(Segment((x, route), tuple(op for pair in pairs for op in pair), ()), None)


def stage_program(whole: Program, resident: Resident, pooled: bool, rows_on_demand: bool) -> Program:
    """Returns what a stage runs. Its offloaded experts go to the pool, or else are paged from the cache."""
    whole = _prefetch_given_experts(whole, resident)
    if pooled:
        return with_paging(with_pool(whole, resident), (), rows_on_demand)
    if any(resident.values()):
        raise ValueError("a stage can share a layer only with the pool")
    return with_paging(whole, resident, rows_on_demand)


def moe_layers(whole: Program, layers: Collection[int]) -> tuple[Experts, ...]:
    return tuple(op for op in whole.body.ops if isinstance(op, Experts) and op.layer in layers)


def cut_after_state(whole: Segment) -> Program:
    """Returns a program whose body ends with the last op that needs the rows' positions or their state.

    The rest is its head, and so runs only on the rows whose outputs are wanted.
    """
    placed = ops.AnyAttention | ops.Indexer | ops.Angles | ops.PositionScale
    cut = 1 + max(step for step, op in enumerate(whole.ops) if isinstance(op, placed))
    body, rest = whole.ops[:cut], whole.ops[cut:]
    made = {op.out for op in rest}
    crossing = tuple(
        dict.fromkeys(value for op in rest for value in ops.parts(op, Value) if value not in made)
    )
    return Program(Segment(whole.inputs, body, crossing), Segment(crossing, rest, whole.outputs))
