"""This module defines the architecture `deepseek2`."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.latent import LatentAttention
from pipe.models.blocks.mlp import SIGMOID, SOFTMAX, DenseThenMoe
from pipe.models.decoder import Decoder
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides

_LATENT_EPSILON = 1e-6  # transformers' norms of the latent rows keep this, whatever the other norms use


class DeepSeek2(Decoder):
    """DeepSeek V2 and V3, and Kimi K2, have latent attention, and routed and shared experts."""

    has_mtp = True

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        if header.real("attention.temperature_scale", 0.0):
            raise header.error("it has attention.temperature_scale: Mistral's variant is not supported")
        self.attention = LatentAttention(header, rope, _LATENT_EPSILON)
        # Not every file names its gating, but only the sigmoid comes with a bias.
        biased = header.has_tensor(f"blk.{self.layer_count - 1}.exp_probs_b.bias")
        self.mlp = DenseThenMoe(header, self.layer_count, SIGMOID if biased else SOFTMAX)

    def skips(self, tensor_name: str) -> bool:
        return super().skips(tensor_name) or self.attention.skips(tensor_name)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        return record.linear(self.attention(record, index, x), f"blk.{index}.attn_output", self.width)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        return self.mlp(record, index, x)
