"""`bailingmoe3`: Ling 3.0. Mostly KDA layers, some with latent attention, and experts chosen by sigmoid."""

import math

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks import MAX_HEAD_DIM, LatentAttention, Mixture
from pipe.models.model import Model, Streams
from pipe.models.rope import RopeOverrides
from pipe.program.ops import SigmoidRouting, Value
from pipe.program.recorder import Recorder

MAX_CONVOLUTION_TAPS = 16
_SIGMOID_GATING = 2


class BailingMoe3(Model):
    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header, blocks = self.header, self.layer_count
        # The last blocks may be drafts of later tokens, which the logits do not depend on.
        self.layer_count -= header.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.draft_prefixes = tuple(f"blk.{block}." for block in range(self.layer_count, blocks))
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
        self.mixture = Mixture(header, expert_width, expert_width * shared_experts)
        self.limits, self.shared_limits = (
            [limit if limit > 1e-6 else math.inf for limit in header.per_layer(key, self.layer_count, 0)]
            for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp")
        )
        self._read_routing()

    def _read_routing(self) -> None:
        header, count = self.header, self.mixture.count
        if header.count("expert_gating_func", _SIGMOID_GATING, least=0) != _SIGMOID_GATING:
            raise header.error("expert_gating_func is not 2, and only sigmoid routing is supported")
        self.groups = max(header.count("expert_group_count", 1, least=0, most=max(count // 2, 1)), 1)
        self.groups_used = header.count("expert_group_used_count", most=self.groups) if self.groups > 1 else 1
        if count % self.groups or count // self.groups * self.groups_used < self.mixture.used:
            raise header.error(f"{count} experts do not form {self.groups} groups that leave enough to use")
        self.normalize = header.flag("expert_weights_norm", False)
        self.route_scale = header.positive("expert_weights_scale", 1.0)

    def skips(self, tensor_name: str) -> bool:
        return tensor_name.startswith(self.draft_prefixes)

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        (hidden,) = streams
        x = record.norm(hidden, f"blk.{index}.attn_norm", self.epsilon)
        if self.kv_heads[index]:
            mixed = self.attention(record, index, x)
            gate = record.linear(x, f"blk.{index}.attn_gate", self.heads)
        else:
            mixed = self._kda(record, f"blk.{index}", x)
            gate = record.linear(x, f"blk.{index}.ssm_g_a", self.kda_width)
        mixed = record.linear(record.gate(mixed, gate), f"blk.{index}.attn_output", self.width)
        hidden = record.add(hidden, mixed)
        x = record.norm(hidden, f"blk.{index}.ffn_norm", self.epsilon)
        return (record.add(hidden, self._feed_forward(record, index, x)),)

    def _kda(self, record: Recorder, block: str, x: Value) -> Value:
        inputs = [
            record.convolve(
                record.linear(x, f"{block}.attn_{part}", self.kda_width),
                f"{block}.ssm_conv1d_{part}",
                self.taps,
            )
            for part in "qkv"
        ]
        inputs.append(record.linear(x, f"{block}.ssm_f_a", self.kda_width))
        inputs.append(record.linear(x, f"{block}.ssm_beta", self.heads))
        mixed = record.delta_rule(inputs, f"{block}.ssm", self.lowest_log_decay, self.epsilon)
        return record.norm(mixed, f"{block}.ssm_norm", self.epsilon, self.heads)

    def _feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        if index < self.dense_layers:
            mlp = record.mlp(
                f"blk.{index}.ffn_{{}}", self.width, self.dense_width, limit=self.shared_limits[index]
            )
            return record.feed_forward(x, mlp)
        bias = record.vector(f"blk.{index}.exp_probs_b.bias", self.mixture.count)
        rule = SigmoidRouting(bias, self.groups, self.groups_used, self.normalize, self.route_scale)
        return self.mixture(record, index, x, rule, self.limits[index], self.shared_limits[index])
