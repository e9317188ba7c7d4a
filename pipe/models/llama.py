"""This module defines the architecture `llama`."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention
from pipe.models.blocks.mlp import DenseMlp, MoeLayer
from pipe.models.decoder import Decoder
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Llama(Decoder):
    """This is Llama 1 to 3, Mistral, SmolLM and, with experts, Mixtral."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        self.attention = read_attention(header, rope)
        routed = header.count("expert_count", 0, least=0)
        self.mlp = MoeLayer(header, header.count("feed_forward_length")) if routed else DenseMlp(header)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        return self.attention(record, index, x)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        return self.mlp(record, index, x)
