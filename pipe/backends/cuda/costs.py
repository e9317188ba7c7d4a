"""These are the costs of the kernels and of launching them, for the planner. It needs no GPU."""

from dataclasses import dataclass

from pipe.backends.cuda.sizes import multiplied, on_tensor_cores
from pipe.program import ops

# The share of each measured rate that the kernels are taken to reach, going by their counts of instructions.
MEMORY_SHARE, MATMUL_SHARE, DOT_SHARE, ATTENTION_SHARE = 0.9, 0.85, 0.4, 0.4
KERNEL_SECONDS = 3e-6  # that the GPU loses on each kernel, in a graph or not
# Python's part of these is measured by bench.gpu_host_time. The driver's is assumed.
CALL_SECONDS = 18e-6  # of the host, for a launch, a copy or a cuBLAS call
MICRO_BATCH_SECONDS = 1e-4  # of the host, to move a micro-batch in and out of a stage
HEAD_SECONDS = 3e-4  # and on the last stage, to fetch the logits and to sample
POOL_REQUEST_SECONDS = 1e-4  # and for each pooled layer, where no graph asks the pool
# In a graph, a pooled layer costs the host nothing. The round trip of its flags is assumed.
POOLED_LAYER_KERNELS, MISS_SECONDS = 2, 15e-6

_MANY_ROWS = 1 << 20
_LAUNCHES = {ops.Attention: 3, ops.FeedForward: 2, ops.Experts: 2, ops.Embed: 0, ops.Rope: 0, ops.Add: 0}


@dataclass(frozen=True)
class DriverCalls:
    """These count what some ops queue, on the decode kernels and with their weights expanded."""

    decode_launches: float = 0
    expanded_launches: float = 0
    matmuls: float = 0
    bytes_per_row: float = 0  # of the activations that expanded matmuls read and write

    @classmethod
    def of(cls, op: ops.Op) -> "DriverCalls":
        """Counts one op's calls. All of a layer's experts are taken to be used."""
        usual = _LAUNCHES.get(type(op), 1)
        if not on_tensor_cores(op, _MANY_ROWS):
            return cls(usual, usual)
        return cls(usual, 2 * len(multiplied(op)) + 2 * isinstance(op, ops.Experts))

    def __add__(self, other: "DriverCalls") -> "DriverCalls":
        return DriverCalls(
            *(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def times(self, factor: float) -> "DriverCalls":
        return DriverCalls(*(factor * count for count in vars(self).values()))
