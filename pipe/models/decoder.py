"""This module defines the usual decoder layer. Each reads a norm of the residual, and adds to it."""

from abc import abstractmethod

from pipe.models.model import Model, Streams
from pipe.program.ops import Value
from pipe.program.recorder import Recorder


class Decoder(Model):
    """A decoder's layer is attention, then an MLP. Each reads a norm of the residual, and adds to it."""

    mlp_norm = "ffn_norm"
    residual_scale = 1.0

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        (hidden,) = streams
        x = record.norm(hidden, f"blk.{index}.attn_norm", self.epsilon)
        hidden = record.add(hidden, self.attend(record, index, x), self.residual_scale)
        x = record.norm(hidden, f"blk.{index}.{self.mlp_norm}", self.epsilon)
        return (record.add(hidden, self.feed_forward(record, index, x), self.residual_scale),)

    @abstractmethod
    def attend(self, record: Recorder, index: int, x: Value) -> Value: ...

    @abstractmethod
    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value: ...
