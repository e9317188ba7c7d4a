"""This module defines hyper-connections: a model has several residual streams, which lie side by side.

A block reads a mix of the streams, and `Recorder.write_streams` adds its output to each.
"""

from pipe.models.header import ModelHeader
from pipe.program.ops import Value
from pipe.program.recorder import Recorder

MAX_STREAMS = 4
MAX_SINKHORN_ROUNDS = 256


def _read_count(header: ModelHeader) -> int:
    return header.count("hyper_connection.count", least=2, most=MAX_STREAMS)


class GatedStreams:
    """These streams are normalized apart, gated by a low-rank sigmoid, and averaged."""

    def __init__(self, header: ModelHeader, epsilon: float) -> None:
        self.count, self.rank = _read_count(header), header.count("hyper_connection.low_rank")
        self.epsilon = epsilon

    def read(self, record: Recorder, name: str, streams: Value) -> tuple[Value, Value]:
        """Returns a block's input, and the weights for writing its output."""
        x = record.norm_streams(streams, f"{name}_norm", self.epsilon, self.count)
        widths = {f"{name}_down": self.rank, f"{name}_inject": self.count}
        narrow, weights = record.linears(x, widths, fused=f"{name}_down_inject")
        return self._mix(record, name, x, narrow), record.scale(weights, 1 / self.count)

    def read_last(self, record: Recorder, name: str, streams: Value) -> Value:
        x = record.norm_streams(streams, f"{name}_norm", self.epsilon, self.count)
        return self._mix(record, name, x, record.linear(x, f"{name}_down", self.rank))

    def _mix(self, record: Recorder, name: str, x: Value, narrow: Value) -> Value:
        narrow = record.scale(narrow, 1 / self.count)
        silu = record.gate(narrow, narrow)
        return record.read_streams(x, self.count, gates=record.linear(silu, f"{name}_up", x.width))


class SinkhornStreams:
    """These streams are manifold-constrained (mHC): each block also mixes them, doubly stochastically."""

    def __init__(self, header: ModelHeader, norm_epsilon: float) -> None:
        self.count = _read_count(header)
        self.rounds = header.count("hyper_connection.sinkhorn_iterations", most=MAX_SINKHORN_ROUNDS)
        self.epsilons = header.positive("hyper_connection.epsilon"), norm_epsilon

    def read(self, record: Recorder, layer: int, block: str, streams: Value) -> tuple[Value, Value]:
        """Returns the normalized input of the block `attn` or `ffn`, and the weights for its output."""
        name = f"blk.{layer}.hc_{block}"
        weights = record.stream_weights(streams, name, self.count, self.rounds, self.epsilons)
        mixed = record.read_streams(streams, self.count, weights)
        return record.norm(mixed, f"blk.{layer}.{block}_norm", self.epsilons[1]), weights

    def read_last(self, record: Recorder, name: str, streams: Value) -> Value:
        weights = record.stream_weights(streams, name, self.count, 0, self.epsilons)
        return record.read_streams(streams, self.count, weights)
