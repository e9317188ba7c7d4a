"""These are the costs of the kernels and of launching them, for the planner. It needs no GPU."""

from dataclasses import dataclass

from pipe.backends.cuda.launches.shapes import MATMUL_ROWS, multiplied, on_tensor_cores
from pipe.program import ops

# The share of each measured rate that the kernels are assumed to reach: of VRAM's bandwidth, of int8 dot
# products, and of float32. On tensor cores, the shares are of their peak in float16.
MEMORY_SHARE, DOT_SHARE, ATTENTION_SHARE = 0.9, 0.4, 0.4
MATMUL_SHARE, FLASH_SHARE = 0.6, 0.5
KERNEL_SECONDS = 3e-6  # that the GPU loses on each kernel, in a graph or not
# Python's part of these is measured by bench.gpu_host_time. The driver's is assumed.
CALL_SECONDS, COPY_SECONDS = 50e-6, 18e-6  # of the host, for a launch and a copy outside a graph
MICRO_BATCH_SECONDS = 1e-4  # of the host, to move a micro-batch in and out of a stage
HEAD_SECONDS = 3e-4  # and on the last stage, to fetch the logits and to sample
POOL_REQUEST_SECONDS = 1e-4  # and for each pooled layer, where no graph asks the pool
# In a graph, a pooled layer costs the host nothing. The round trip of its flags is assumed.
POOLED_LAYER_KERNELS, MISS_SECONDS = 2, 15e-6

_ROUNDING_BYTES = 5  # an activation is read as float32, and written as int8
_LAUNCHES = dict.fromkeys((ops.Attention, ops.SparseAttention, ops.Indexer), 3)
_LAUNCHES |= {ops.FeedForward: 2, ops.Experts: 2, ops.Embed: 0, ops.Rope: 0, ops.Add: 0}


@dataclass(frozen=True)
class DriverCalls:
    """These count what some ops launch, with the decode kernels and with the grouped matmul."""

    decode_launches: float = 0
    matmul_launches: float = 0
    bytes_per_row: float = 0  # of the activations that are rounded and mixed around the grouped matmul

    @classmethod
    def of(cls, op: ops.Op) -> "DriverCalls":
        usual = _LAUNCHES.get(type(op), 1)
        if not on_tensor_cores(op, MATMUL_ROWS):
            return cls(usual, usual)
        assert isinstance(op, ops.Linear | ops.HeadLinear | ops.FeedForward | ops.Experts)
        widths = [group[0].shape[-1] for group in multiplied(op)]
        if not isinstance(op, ops.Experts):
            return cls(usual, 2 * len(widths), _ROUNDING_BYTES * (op.x.width + sum(widths[1:])))
        rounded, mixed = op.x.width + op.used * widths[1], (op.used + 1) * op.out.width
        return cls(usual, 2 * len(widths) + 2, _ROUNDING_BYTES * rounded + 4 * mixed)

    def __add__(self, other: "DriverCalls") -> "DriverCalls":
        return DriverCalls(
            *(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )
