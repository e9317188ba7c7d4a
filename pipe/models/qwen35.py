"""This module defines the architectures `qwen35` and `qwen35moe`."""

from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention
from pipe.models.blocks.delta import GatedDeltaNet
from pipe.models.blocks.mlp import DenseMlp, MoeLayer, read_expert_width
from pipe.models.decoder import Decoder
from pipe.models.model import is_mtp_block
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Qwen35(Decoder):
    """Qwen 3.5 has mostly Gated DeltaNet layers, and some of attention with an output gate."""

    mlp_norm, has_mtp = "post_attention_norm", True

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header, layers = self.header, self.layer_count
        # rope.dimension_sections plays no part: a text token has the same position on all three axes.
        self.attention = replace(
            read_attention(header, rope), halves=True, norm_epsilon=self.epsilon, gated=True
        )
        self.delta_net = GatedDeltaNet(header, self.epsilon)
        if header.has("attention.recurrent_layers"):
            self.recurrent = header.flags("attention.recurrent_layers", layers)
        else:
            period = header.count("full_attention_interval", 4)
            self.recurrent = [(layer + 1) % period != 0 for layer in range(layers)]
        self.recurrent[-1] &= not is_mtp_block(checkpoint, layers - 1)
        self.mlp: DenseMlp | MoeLayer
        if header.count("expert_count", 0, least=0):
            shared_width = header.columns("blk.0.ffn_down_shexp.weight") or 0  # its key is optional
            self.mlp = MoeLayer(header, read_expert_width(header), shared_width, gates_shared=True)
        else:
            self.mlp = DenseMlp(header)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        return self.delta_net(record, index, x) if self.recurrent[index] else self.attention(record, index, x)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        return self.mlp(record, index, x)
