"""This module defines the architecture `bailingmoe3`."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.delta import Kda
from pipe.models.blocks.latent import LatentAttention
from pipe.models.blocks.mlp import SIGMOID, DenseMlp, MoeLayer, Router, read_limits
from pipe.models.decoder import Decoder
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class BailingMoe3(Decoder):
    """Ling 3.0 has mostly KDA layers, some with latent attention, and experts chosen by sigmoid."""

    has_mtp = True

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        if header.has("rope.dimension_sections"):
            raise header.error("it has rope.dimension_sections: vision variants (M-RoPE) are not supported")

        self.kv_heads = header.per_layer("attention.head_count_kv", self.layer_count)
        self.attention = LatentAttention(header, rope, self.epsilon)
        self.kda = Kda(header, self.epsilon, length_epsilon=self.epsilon)

        self.dense_layers = header.count("leading_dense_block_count", 0, least=0)
        self.dense = DenseMlp(header)
        expert_width = header.count("expert_feed_forward_length")
        shared_experts = max(header.count("expert_shared_count", 1, least=0), 1)
        self.moe_layer = MoeLayer(header, expert_width, expert_width * shared_experts)
        self.limits, self.shared_limits = (
            read_limits(header, key, self.layer_count) for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp")
        )
        self.router = Router(header, self.moe_layer, SIGMOID)
        if self.router.gating != SIGMOID:
            raise header.error("expert_gating_func is not 2, and only sigmoid routing is supported")

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        if self.kv_heads[index]:
            heads = self.attention(record, index, x)
            mixed = record.gate(heads, record.linear(x, f"blk.{index}.attn_gate", self.attention.heads))
        else:
            mixed = self.kda(record, index, x)
        return record.linear(mixed, f"blk.{index}.attn_output", self.width)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        if index < self.dense_layers:
            return self.dense(record, index, x, self.shared_limits[index])
        rule = self.router.rule(record, index)
        return self.moe_layer(record, index, x, rule, self.limits[index], self.shared_limits[index])
