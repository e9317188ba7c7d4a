"""This module defines the architecture `glm4moe`."""

from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention
from pipe.models.blocks.mlp import SIGMOID, DenseThenMoe
from pipe.models.decoder import Decoder
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Glm4Moe(Decoder):
    """GLM-4.5 and its successors have grouped attention with partial RoPE, and DeepSeek V3's experts."""

    mlp_norm, has_mtp = "post_attention_norm", True

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        epsilon = self.epsilon if header.has_tensor("blk.0.attn_q_norm.weight") else None  # Air has none
        self.attention = replace(read_attention(header, rope), halves=True, norm_epsilon=epsilon)
        self.mlp = DenseThenMoe(header, self.layer_count, SIGMOID)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        return self.attention(record, index, x)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        return self.mlp(record, index, x)
