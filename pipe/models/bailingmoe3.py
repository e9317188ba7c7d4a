"""This module defines the architecture `bailingmoe3`."""

import math

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import MAX_HEAD_DIM
from pipe.models.blocks.delta import MAX_CONVOLUTION_TAPS
from pipe.models.blocks.latent import LatentAttention
from pipe.models.blocks.mlp import SIGMOID, MoeLayer, Router
from pipe.models.decoder import Decoder
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class BailingMoe3(Decoder):
    """Ling 3.0 has mostly KDA layers, some with latent attention, and experts chosen by sigmoid."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        if header.has("rope.dimension_sections"):
            raise header.error("it has rope.dimension_sections: vision variants (M-RoPE) are not supported")
        if not header.flag("kda.safe_gate", True):
            raise header.error("kda.safe_gate is false, and only the safe gate is supported")

        self.kv_heads = header.per_layer("attention.head_count_kv", self.layer_count)
        self.attention = LatentAttention(header, rope, self.epsilon)
        self.heads = self.attention.heads
        self.kda_width = self.heads * header.count("kda.head_dim", most=MAX_HEAD_DIM)
        self.taps = header.count("ssm.conv_kernel", least=2, most=MAX_CONVOLUTION_TAPS)
        self.lowest_log_decay = header.real("kda.gate_lower_bound", 0.0)
        if self.lowest_log_decay >= 0:
            raise header.error("kda.gate_lower_bound must be there, and below 0")

        self.dense_layers = header.count("leading_dense_block_count", 0, least=0)
        self.dense_width = header.count("feed_forward_length")
        expert_width = header.count("expert_feed_forward_length")
        shared_experts = max(header.count("expert_shared_count", 1, least=0), 1)
        self.moe_layer = MoeLayer(header, expert_width, expert_width * shared_experts)
        self.limits, self.shared_limits = (
            [limit if limit > 1e-6 else math.inf for limit in header.per_layer(key, self.layer_count, 0)]
            for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp")
        )
        self.router = Router(header, self.moe_layer, SIGMOID)
        if self.router.gating != SIGMOID:
            raise header.error("expert_gating_func is not 2, and only sigmoid routing is supported")

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        if self.kv_heads[index]:
            mixed = self.attention(record, index, x)
            gate = record.linear(x, f"blk.{index}.attn_gate", self.heads)
        else:
            mixed = self._kda(record, f"blk.{index}", x)
            gate = record.linear(x, f"blk.{index}.ssm_g_a", self.kda_width)
        return record.linear(record.gate(mixed, gate), f"blk.{index}.attn_output", self.width)

    def _kda(self, record: Recorder, block: str, x: Value) -> Value:
        widths = {f"{block}.attn_{part}": self.kda_width for part in "qkv"}
        inputs = [
            record.convolve(projected, f"{block}.ssm_conv1d_{part}", self.taps)
            for part, projected in zip("qkv", record.linears(x, widths, f"{block}.attn_qkv"), strict=True)
        ]
        inputs.append(record.linear(x, f"{block}.ssm_f_a", self.kda_width))
        inputs.append(record.linear(x, f"{block}.ssm_beta", self.heads))
        mixed = record.delta_rule(inputs, f"{block}.ssm", self.lowest_log_decay, self.epsilon)
        return record.norm(mixed, f"{block}.ssm_norm", self.epsilon, self.heads)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        if index < self.dense_layers:
            mlp = record.mlp(
                f"blk.{index}.ffn_{{}}", self.width, self.dense_width, limit=self.shared_limits[index]
            )
            return record.feed_forward(x, mlp)
        rule = self.router.rule(record, index)
        return self.moe_layer(record, index, x, rule, self.limits[index], self.shared_limits[index])
