"""This counts what a range of layers reads and multiplies, from its program."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import NamedTuple

from pipe.backends.cuda.costs import DriverCalls
from pipe.formats.checkpoint import Tensor
from pipe.program import ops
from pipe.program.batch import Capacity
from pipe.program.kv_types import row_bytes, sparse_row_bytes, stored_types
from pipe.program.program import Program

_DELTA_RULE_PASSES = 4  # over its state, for each token

# These ops read and multiply too little to count, so they cost only their call.
FREE_OPS = (
    *(ops.Embed, ops.Scale, ops.SoftCap, ops.Rotate, ops.Add, ops.Norm, ops.PositionScale),
    *(ops.Columns, ops.Join, ops.Gate, ops.Convolve, ops.Angles, ops.Rope, ops.Route),
    *(ops.LayerNorm, ops.RootDot, ops.StreamWeights, ops.ReadStreams, ops.WriteStreams, ops.Compress),
    *(ops.Fetch, ops.Prefetch, ops.MaskRoute, ops.SendToPool, ops.ReceiveFromPool),
)


@dataclass(frozen=True)
class Workload:
    """A workload is a number of bytes read and of multiply-adds."""

    bytes: float = 0
    multiply_adds: float = 0
    in_floats: float = 0  # those of the multiply-adds that are not on quantized weights

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(
            self.bytes + other.bytes,
            self.multiply_adds + other.multiply_adds,
            self.in_floats + other.in_floats,
        )

    def times(self, reads: float, rows: float) -> "Workload":
        return Workload(self.bytes * reads, self.multiply_adds * rows, self.in_floats * rows)


@dataclass(frozen=True)
class ExpertWork:
    """This is the work of some routed experts, each of which is taken to be chosen as often as the next."""

    bytes: float = 0  # of all of them
    per_token: Workload = Workload()
    count: float = 0
    calls: DriverCalls = field(default_factory=DriverCalls)

    @classmethod
    def of(cls, op: ops.Experts) -> "ExpertWork":
        whole, share = _load(*op.mlp.weights), op.used / op.count
        return cls(whole.bytes, whole.times(share, share), op.count, DriverCalls.of(op))

    def part(self, share: float) -> "ExpertWork":
        """Returns the work of a share of the experts in each layer. The kernels run however few."""
        calls = replace(self.calls, bytes_per_row=share * self.calls.bytes_per_row)
        return ExpertWork(self.bytes * share, self.per_token.times(share, share), self.count * share, calls)

    def used(self, factor: float) -> "ExpertWork":
        """Returns the work of the same experts, if tokens choose them `factor` times as often."""
        return replace(self, per_token=self.per_token.times(factor, factor))

    def __add__(self, other: "ExpertWork") -> "ExpertWork":
        sizes = self.bytes + other.bytes, self.per_token + other.per_token, self.count + other.count
        return ExpertWork(*sizes, self.calls + other.calls)

    @property
    def uses_per_token(self) -> float:
        """Returns the chance that a token chooses any one expert."""
        return min(self.per_token.bytes / self.bytes, 1) if self.bytes else 0

    def share_used(self, rows: int) -> float:
        return 1 - (1 - self.uses_per_token) ** rows

    def load(self, rows: int) -> Workload:
        """Returns the work of a micro-batch. An expert is read once, however many rows choose it."""
        each = self.per_token
        return Workload(self.bytes * self.share_used(rows), each.multiply_adds * rows, each.in_floats * rows)


NO_EXPERTS = ExpertWork()


class RowCount(NamedTuple):
    """This says how many cached rows an op reads: one for every `ratio` tokens, up to `most`."""

    ratio: int
    most: float


@dataclass(frozen=True)
class Work:
    """This is the work of a range of layers, without their routed experts."""

    ops: int
    matrices: Workload
    head: Workload
    state: Workload  # for each sequence
    full_attention: Workload  # for each position seen
    windowed_attention: Workload
    window: int
    has_latent_heads: bool
    calls: DriverCalls  # on a GPU
    lists: Mapping[RowCount, Workload] = field(default_factory=dict)  # of sparse attention, for each row read
    disk_reads: int = 0  # for each token, of the rows of its n-grams

    @classmethod
    def of(cls, program: Program, capacity: Capacity) -> "Work":
        matrices = head = state = full = windowed = Workload()
        lists: dict[RowCount, Workload] = {}
        for op in program.body.ops:
            if isinstance(op, ops.Indexer | ops.SparseAttention):
                for count, each in _listed_rows(op, capacity):
                    lists[count] = lists.get(count, Workload()) + each
            elif isinstance(op, ops.Attention) and op.cache.window:
                windowed += _per_position(op, capacity)
            elif isinstance(op, ops.Attention):
                full += _per_position(op, capacity)
            elif isinstance(op, ops.DeltaRule):
                state += _on_floats(2 * 4 * op.state.floats, _DELTA_RULE_PASSES * op.state.floats)
            else:
                matrices += _matrices(op)
        for op in program.head.ops if program.head else ():
            head += _matrices(op)
        window = program.window.size if program.window else 0
        calls = sum(
            (DriverCalls.of(op) for op in program.body.ops if not isinstance(op, ops.Experts)), DriverCalls()
        )
        latent = any(cache.latent_dim for cache in program.caches if not isinstance(cache, ops.SparseCache))
        reads = sum(op.rows_per_token for op in program.lookups_on_demand)
        loads = matrices, head, state, full, windowed
        return cls(len(program.body.ops), *loads, window, latent, calls, lists, reads)

    def loads(self, rows: int, sequences: int, context: int) -> list[Workload]:
        """Returns the work of a micro-batch, whose sequences have `context` tokens and one row of logits
        each.
        """
        seen = min(context, self.window)
        listed = (each.times(*[min(context / ratio, most)] * 2) for (ratio, most), each in self.lists.items())
        return [
            self.matrices.times(1, rows),
            self.head.times(1, sequences),
            self.state.times(sequences, rows),
            # Each token gathers its own rows, but a chunk's mostly come from the processor's caches.
            sum(listed, Workload()).times(sequences, rows),
            self.full_attention.times(sequences * context, rows * context),
            self.windowed_attention.times(sequences * seen, rows * seen),
        ]


def beside_experts(program: Program) -> dict[int, Workload]:
    """Returns each MoE layer's work between its route and its routed experts: the shared expert's."""
    steps = {op.out: step for step, op in enumerate(program.body.ops)}
    return {
        op.layer: sum(map(_matrices, program.body.ops[steps[op.route] : step]), Workload())
        for step, op in enumerate(program.body.ops)
        if isinstance(op, ops.Experts)
    }


def _load(*tensors: Tensor) -> Workload:
    return Workload(
        sum(tensor.nbytes for tensor in tensors),
        sum(prod(tensor.shape) for tensor in tensors),
        sum(prod(tensor.shape) for tensor in tensors if tensor.type.block_size == 1),
    )


def _on_floats(size: float, multiply_adds: float) -> Workload:
    return Workload(size, multiply_adds, multiply_adds)


def _matrices(op: ops.Op) -> Workload:
    match op:
        case ops.Linear():
            return _load(op.projection.weight)
        case ops.HeadLinear():
            return _load(op.stack)
        case ops.FeedForward():
            return _load(*op.mlp.weights)
    if isinstance(op, (ops.Experts, *FREE_OPS)):  # ExpertWork counts the experts
        return Workload()
    raise NotImplementedError(f"the cost model does not know {type(op).__name__}")


def _listed_rows(
    op: ops.Indexer | ops.SparseAttention, capacity: Capacity
) -> list[tuple[RowCount, Workload]]:
    if isinstance(op, ops.Indexer):
        return [
            (
                RowCount(op.cache.ratio, inf),
                _on_floats(sparse_row_bytes(op.cache, capacity), op.queries.width),
            )
        ]
    groups, each = op.selection.width if op.selection else inf, _per_position(op, capacity)
    if window := op.cache.window:
        return [(RowCount(1, window.size), each), (RowCount(op.ratio, groups), each)]
    return [(RowCount(1, groups * op.ratio), each)]


def _per_position(op: ops.AnyAttention, capacity: Capacity) -> Workload:
    cache = op.cache
    keys, values = (row_bytes(kv_type, cache.head_dim) for kv_type in stored_types(cache, capacity))
    return _on_floats(
        cache.heads * (keys if cache.latent_dim else keys + values), op.queries.width + op.out.width
    )
