"""This module converts Gemma 4."""

import numpy as np

from pipe.formats.conversion.families.family import MAX_HEAD_SIZE, MAX_WIDTH, Family
from pipe.formats.conversion.source import Scope
from pipe.formats.io.json_files import JsonSettings

_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MOE_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_NO_ROTATION = 1e30  # as a divisor of a frequency


class Gemma4Family(Family):
    """Gemma 4 has windowed and full layers with heads of different sizes, and optional parts in each."""

    architecture = "gemma4"
    classes = {"Gemma4ForCausalLM": "gemma4_text", "Gemma4ForConditionalGeneration": "gemma4"}
    defaults = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "head_dim": 256,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    aliases = {"expert_intermediate_size": "moe_intermediate_size"}
    fixed = {"hidden_activation": ("gelu_pytorch_tanh",), "use_bidirectional_attention": (None, "vision")}

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.windowed = self.layers_of_type("sliding_attention", "full_attention", self.all_but_every(6))
        self.windowed[-1] = False  # as transformers does
        self.values_are_keys = config.flag("attention_k_eq_v", False)
        self.full_head_size, full_kv_heads = self._full_layer_heads()
        self.layer_kv_heads = [self.kv_heads if each else full_kv_heads for each in self.windowed]
        sharing = config.integer("num_kv_shared_layers", 0) and config.count(
            "num_kv_shared_layers", limit=self.layers - 1
        )
        self.first_sharing = self.layers - sharing
        doubled = config.flag("use_double_wide_mlp", False)
        self.mlp_widths = [self.feed_forward] * self.first_sharing + [self.feed_forward << doubled] * sharing
        self.input_width = config.integer("hidden_size_per_layer_input", 0) and config.count(
            "hidden_size_per_layer_input", limit=MAX_WIDTH
        )
        if self.input_width:
            self.require("vocab_size_per_layer_input", self.vocabulary_size)
        if config.flag("enable_moe_block", False):
            self.read_experts("num_experts", "moe_intermediate_size", "top_k_experts")
        self.keys |= {
            "feed_forward_length": self.mlp_widths if doubled else self.feed_forward,
            "embedding_length_per_layer_input": self.input_width,
            "attention.head_count_kv": self.kv_heads
            if full_kv_heads == self.kv_heads
            else self.layer_kv_heads,
            "attention.key_length": self.full_head_size,
            "attention.value_length": self.full_head_size,
            "attention.key_length_swa": self.head_size,
            "attention.value_length_swa": self.head_size,
            "attention.sliding_window": config.count("sliding_window"),
            "attention.sliding_window_pattern": self.windowed,
            "attention.shared_kv_layers": sharing,
        }
        if config.real("final_logit_softcapping", 0):
            self.keys["final_logit_softcapping"] = config.positive("final_logit_softcapping")
        self._read_both_ropes()

    def _full_layer_heads(self) -> tuple[int, int]:
        """Returns a full layer's head size and KV heads.

        Published files name them once, and transformers for each layer.
        """
        config = self.config
        if "per_layer_config" not in config.metadata:
            fewer = config.count("num_global_key_value_heads", self.kv_heads)
            size = config.count("global_head_dim", 512, MAX_HEAD_SIZE)
            return size, fewer if self.values_are_keys else self.kv_heads
        by_layer, usual = config.section("per_layer_config"), (self.head_size, self.kv_heads)
        found = {}
        for key in by_layer.metadata:
            own = by_layer.section(key)
            if other := own.metadata.keys() - {"head_dim", "num_key_value_heads"}:
                raise self.error(f"{min(other)} in per_layer_config is not supported")
            size = own.count("head_dim", self.head_size, MAX_HEAD_SIZE)
            found[key.lstrip("0") or "0"] = size, own.count("num_key_value_heads", self.kv_heads)
        heads = [found.get(str(index), usual) for index in range(self.layers)]
        if heads != [usual if each else heads[-1] for each in self.windowed]:
            raise self.error("per_layer_config should treat all layers of one type alike")
        return heads[-1]

    def read_rope(self) -> None:
        """Does nothing yet: RoPE has to wait for the size of a full layer's heads."""

    def _read_both_ropes(self) -> None:
        ropes = self.config.section("rope_parameters")
        windowed, full = ropes.section("sliding_attention"), ropes.section("full_attention")
        if (windowed.text("rope_type", "default"), full.text("rope_type")) != ("default", "proportional"):
            raise self.error("rope_type should be default in sliding layers and proportional in full ones")
        self.keys |= {
            "rope.freq_base": full.positive("rope_theta"),
            "rope.freq_base_swa": windowed.positive("rope_theta"),
            "rope.dimension_count": self.full_head_size,
            "rope.dimension_count_swa": self.head_size,
        }
        rotated = int(full.positive("partial_rotary_factor", 1.0) * self.full_head_size // 2)
        self.rope_divisors = np.full(self.full_head_size // 2, _NO_ROTATION, np.float32)
        self.rope_divisors[:rotated] = full.positive("factor", 1.0)

    def describe(self, model: Scope) -> None:
        super().describe(model)
        if self.input_width:
            text, size = model.within("per_layer_", "model."), self.layers * self.input_width
            text.copy("token_embd.weight", (self.vocabulary_size, size), "embed_tokens_per_layer.weight")
            text.linear("model_proj", "per_layer_model_projection", (size, self.width))
            self.norm(text, "proj_norm", "per_layer_projection_norm", self.input_width)

    def layer(self, block: Scope, index: int) -> None:
        width = self.width
        for ours, theirs in (_NORMS | _MOE_NORMS if self.experts else _NORMS).items():
            self.norm(block, ours, theirs, width)
        self.attention(block.within("", "self_attn."), index)
        self.gated_mlp(block.within("", "mlp."), self.mlp_widths[index])
        if self.experts:
            self.moe_layer(block, router="router.proj")
            block.copy("ffn_gate_inp.scale", (width,), "router.scale")
            block.copy("ffn_down_exps.scale", (self.experts,), "router.per_expert_scale")
        if self.input_width:
            block.linear("inp_gate", "per_layer_input_gate", (self.input_width, width))
            block.linear("proj", "per_layer_projection", (width, self.input_width))
            self.norm(block, "post_norm", "post_per_layer_input_norm", width)
        block.copy("layer_output_scale.weight", (1,), "layer_scalar")

    def attention(self, attention: Scope, index: int) -> None:
        head = self.head_size if self.windowed[index] else self.full_head_size
        attention.linear("attn_q", "q_proj", (self.heads * head, self.width))
        self.norm(attention, "attn_q_norm", "q_norm", head)
        attention.linear("attn_output", "o_proj", (self.width, self.heads * head))
        if index >= self.first_sharing:
            attention.skip("k_", "v_")  # published files have them, though the layer reads another's cache
            return
        shape = (self.layer_kv_heads[index] * head, self.width)
        attention.linear("attn_k", "k_proj", shape)
        self.norm(attention, "attn_k_norm", "k_norm", head)
        if self.windowed[index] or not self.values_are_keys:
            attention.linear("attn_v", "v_proj", shape)


class Gemma4UnifiedFamily(Gemma4Family):
    """This is Gemma 4 as its unified checkpoints store it."""

    classes = {
        "Gemma4UnifiedForCausalLM": "gemma4_unified_text",
        "Gemma4UnifiedForConditionalGeneration": "gemma4_unified",
    }
    defaults = Gemma4Family.defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
