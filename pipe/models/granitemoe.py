"""`granitemoe`: IBM's Granite 3 mixtures. Mixtral's layers, with scaled embeddings, residuals and logits."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.llama import Llama
from pipe.models.model import Streams
from pipe.models.rope import RopeOverrides
from pipe.program.ops import Value
from pipe.program.recorder import Recorder


class GraniteMoe(Llama):
    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        self.embedding_scale = self.header.positive("embedding_scale", 1.0)
        self.residual_scale = self.header.positive("residual_scale", 1.0)
        self.logit_divisor = self.header.positive("logit_scale")

    def embed(self, record: Recorder) -> Streams:
        (hidden,) = super().embed(record)
        return (record.scale(hidden, self.embedding_scale),)

    def head(self, record: Recorder, streams: Streams) -> Value:
        return record.scale(super().head(record, streams), 1 / self.logit_divisor)
