"""`llama`: Llama 1 to 3, Mistral, SmolLM and, with experts, Mixtral."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks import DenseMlp, GroupedAttention, Mixture
from pipe.models.model import Model, Streams
from pipe.models.rope import RopeOverrides
from pipe.program.recorder import Recorder


class Llama(Model):
    residual_scale = 1.0

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        self.attention = GroupedAttention(header, self.width, rope)
        routed = header.count("expert_count", 0, least=0)
        self.mlp = Mixture(header, header.count("feed_forward_length")) if routed else DenseMlp(header)

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        (hidden,) = streams
        x = record.norm(hidden, f"blk.{index}.attn_norm", self.epsilon)
        hidden = record.add(hidden, self.attention(record, index, x), self.residual_scale)
        x = record.norm(hidden, f"blk.{index}.ffn_norm", self.epsilon)
        return (record.add(hidden, self.mlp(record, index, x), self.residual_scale),)
