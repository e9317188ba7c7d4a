"""This module converts Qwen 3.5."""

from dataclasses import replace

import numpy as np

from pipe.formats.conversion.families.family import MAX_HEAD_SIZE, MAX_HEADS, Family
from pipe.formats.conversion.layout import exponential
from pipe.formats.conversion.rope import rope_settings
from pipe.formats.conversion.source import Scope
from pipe.formats.io.json_files import MAX_COUNT, JsonSettings


class Qwen35Family(Family):
    """Most of Qwen 3.5's layers are gated delta networks, and the rest gate their attention."""

    architecture = "qwen35"
    classes = {"Qwen3_5ForCausalLM": "qwen3_5_text", "Qwen3_5ForConditionalGeneration": "qwen3_5"}
    defaults = {
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "head_dim": 256,
    }
    rotates_partly = True
    norms_heads = True
    second_norm = "post_attention_norm"

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        interval = config.count("full_attention_interval", 4)
        self.recurrent = self.layers_of_type(
            "linear_attention", "full_attention", self.all_but_every(interval)
        )
        self.taps = config.count("linear_conv_kernel_dim", 4)
        key_heads = config.count("linear_num_key_heads", limit=MAX_HEADS)
        key_size = config.count("linear_key_head_dim", limit=MAX_HEAD_SIZE)
        value_heads = config.count("linear_num_value_heads", limit=MAX_HEADS)
        self.value_size = config.count("linear_value_head_dim", limit=MAX_HEAD_SIZE)
        if value_heads % key_heads:
            raise self.error("linear_num_value_heads is not a multiple of linear_num_key_heads")
        # transformers keeps the value heads of one key head together; GGUF deals them out in turns.
        self.head_order = np.arange(value_heads).reshape(key_heads, -1).T.ravel()
        self.value_order = (self.head_order[:, None] * self.value_size + np.arange(self.value_size)).ravel()
        before_values = 2 * key_heads * key_size
        self.channel_order = np.concatenate([np.arange(before_values), before_values + self.value_order])
        self.keys |= {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": key_size,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": len(self.value_order),
            "attention.recurrent_layers": self.recurrent,
            "full_attention_interval": interval,
            "rope.dimension_sections": self._sections(),
        }

    def _sections(self) -> list[int]:
        """Returns the sections of multimodal RoPE. They do nothing for text, but llama.cpp requires them."""
        sections = rope_settings(self.config).items("mrope_section") or [11, 11, 10]
        if not all(type(each) is int and 0 <= each <= MAX_COUNT for each in sections):
            raise self.error("mrope_section should be a list of counts")
        return [*sections, 0, 0, 0][:4]

    def norm(self, scope: Scope, ours: str, theirs: str, size: int) -> None:
        scope.copy(f"{ours}.weight", (size,), f"{theirs}.weight", function=_plus_one)

    def layer(self, block: Scope, index: int) -> None:
        if self.recurrent[index]:
            self._delta_network(block.within("", "linear_attn."))
        super().layer(block, index)

    def attention(self, attention: Scope, index: int) -> None:
        if not self.recurrent[index]:
            self.grouped_attention(attention, 2 * self.heads * self.head_size)  # each query, then its gate

    def _delta_network(self, mixer: Scope) -> None:
        heads, values, channels = self.head_order, self.value_order, self.channel_order
        for ours, theirs, order in (
            ("attn_qkv", "in_proj_qkv", channels),
            ("attn_gate", "in_proj_z", values),
            ("ssm_beta", "in_proj_b", heads),
            ("ssm_alpha", "in_proj_a", heads),
        ):
            mixer.linear(ours, theirs, (len(order), self.width), order)
        mixer.copy("ssm_conv1d.weight", (len(channels), self.taps), "conv1d.weight", order=channels)
        mixer.copy("ssm_a", (len(heads),), "A_log", order=heads, function=_decay_rate)
        mixer.copy("ssm_dt.bias", (len(heads),), "dt_bias", order=heads)
        mixer.copy("ssm_norm.weight", (self.value_size,), "norm.weight")
        output = mixer.take((self.width, len(values)), "out_proj.weight")
        if (np.diff(heads) != 1).any():
            output = replace(output, columns=values)
        mixer.add("ssm_out.weight", output.source_shape, [output])


class Qwen35MoeFamily(Qwen35Family):
    """This is Qwen 3.5 with MoE layers."""

    architecture = "qwen35moe"
    classes = {
        "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
        "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    }
    defaults = Qwen35Family.defaults | {"intermediate_size": 1}
    fixed = {"mlp_only_layers": ([],)}

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.read_experts("num_experts", "moe_intermediate_size")
        self.shared_width = config.count("shared_expert_intermediate_size")
        self.keys["expert_shared_feed_forward_length"] = self.shared_width
        del self.keys["feed_forward_length"]  # no layer is dense

    def mlp(self, mlp: Scope, index: int) -> None:
        self.moe_layer(mlp)
        self.gated_mlp(mlp.within("", "shared_expert."), self.shared_width, "_shexp")
        mlp.copy("ffn_gate_inp_shexp.weight", (1, self.width), "shared_expert_gate.weight")


def _plus_one(values: np.ndarray) -> np.ndarray:
    return values + np.float32(1)


def _decay_rate(values: np.ndarray) -> np.ndarray:
    return -exponential(values)
