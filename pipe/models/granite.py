"""This module defines the architectures `granite` and `granitemoe`."""

from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.models.llama import Llama
from pipe.models.model import Streams
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Granite(Llama):
    """Granite has Llama's or Mixtral's layers, with scaled embeddings, residuals and logits."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        self.embedding_scale = self.header.positive("embedding_scale", 1.0)
        self.residual_scale = self.header.positive("residual_scale", 1.0)
        self.logit_divisor = self.header.positive("logit_scale")
        if not self.header.flag("rope.scaling.finetuned", True):  # Granite's way to say that it has no RoPE
            self.attention = replace(self.attention, rotation=None)

    def embed(self, record: Recorder) -> Streams:
        (hidden,) = super().embed(record)
        return (record.scale(hidden, self.embedding_scale),)

    def head(self, record: Recorder, streams: Streams) -> Value:
        return record.scale(super().head(record, streams), 1 / self.logit_divisor)
