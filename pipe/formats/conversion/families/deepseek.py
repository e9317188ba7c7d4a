"""This module converts DeepSeek V2 and V3, and the families that share their experts or latent attention."""

from dataclasses import replace
from typing import ClassVar

from gguf import ExpertGatingFuncType

from pipe.formats.conversion.families.family import MAX_HEAD_SIZE, MAX_LAYERS, MAX_WIDTH, Family
from pipe.formats.conversion.rope import convert_rope, paired_rows, rope_settings
from pipe.formats.conversion.source import Scope
from pipe.formats.io.json_files import JsonSettings

_GLM_ROLES = {"bos": "[gMASK]", "unknown": "<|endoftext|>", "eot": "<|user|>", "eom": "<|observation|>"}


class SharedExpertsFamily(Family):
    """These families have some dense layers, then layers with routed and shared experts."""

    aliases = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}
    scoring: ClassVar[str] = "sigmoid"

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.require("moe_layer_freq", 1)
        self.read_experts("n_routed_experts", "moe_intermediate_size")
        self.shared_experts = self._from_zero("n_shared_experts", 0, self.experts)
        self.prediction_layers = self._from_zero("num_nextn_predict_layers", 1, MAX_LAYERS)
        self.dense_layers = min(self._from_zero("first_k_dense_replace", 0, MAX_LAYERS), self.layers)
        if kinds := config.items("mlp_layer_types"):
            self.dense_layers = kinds.count("dense")
            if kinds != ["dense"] * self.dense_layers + ["sparse"] * (self.layers - self.dense_layers):
                raise self.error("mlp_layer_types should name each layer, the dense ones first")
        self.require("scoring_func", self.scoring)
        self.keys |= {
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": self.shared_experts,
            "expert_gating_func": int(ExpertGatingFuncType[self.scoring.upper()]),
            "expert_weights_scale": config.positive("routed_scaling_factor"),
            "expert_weights_norm": config.flag("norm_topk_prob"),
        }
        if config.text("topk_method", "") != "greedy":
            groups = self.keys["expert_group_count"] = config.count("n_group", 1, self.experts)
            self.keys["expert_group_used_count"] = config.count("topk_group", groups, groups)

    def _from_zero(self, key: str, default: int, limit: int) -> int:
        return 0 if self.config.integer(key, default) == 0 else self.config.count(key, default, limit)

    def mlp(self, mlp: Scope, index: int) -> None:
        if index < self.dense_layers:
            self.gated_mlp(mlp, self.feed_forward)
            return
        self.moe_layer(mlp)
        if mlp.has("gate.e_score_correction_bias") or self.scoring == "sigmoid":
            mlp.copy("exp_probs_b.bias", (self.experts,), "gate.e_score_correction_bias")
        if self.shared_experts:
            self.gated_mlp(
                mlp.within("", "shared_experts."), self.shared_experts * self.expert_width, "_shexp"
            )


class Glm4MoeFamily(SharedExpertsFamily):
    """GLM-4.5 has grouped attention and DeepSeek's experts."""

    architecture = "glm4moe"
    classes = {"Glm4MoeForCausalLM": "glm4_moe"}
    defaults = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    }
    pretokenizer = "glm4"
    token_roles = _GLM_ROLES
    rotates_partly = True
    second_norm = "post_attention_norm"

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.norms_heads = config.flag("use_qk_norm", False)


class DeepseekV3Family(SharedExpertsFamily):
    """DeepSeek V3 has latent attention, and routed and shared experts."""

    architecture = "deepseek2"
    classes = {
        "DeepseekV3ForCausalLM": "deepseek_v3",
        "KimiK25ForConditionalGeneration": "kimi_k25",
        "Kimi_K25ForConditionalGeneration": "kimi_k25",
    }
    defaults = {
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
    }
    fixed = {"attention_bias": (False,), "topk_method": ("noaux_tc",)}
    renames = {"model.blocks.": "model.layers."}  # as transformers saves Kimi K2.5
    pretokenizer = "kimi-k2"

    def __init__(self, config: JsonSettings) -> None:
        self.rotated = config.count("qk_rope_head_dim", limit=MAX_HEAD_SIZE)
        self.unrotated = config.count("qk_nope_head_dim", limit=MAX_HEAD_SIZE)
        self.value_size = config.count("v_head_dim", limit=MAX_HEAD_SIZE)
        self.kv_rank = config.count("kv_lora_rank", limit=MAX_WIDTH)
        self.query_rank = (
            config.count("q_lora_rank", limit=MAX_WIDTH) if "q_lora_rank" in config.metadata else 0
        )
        super().__init__(config)
        self.keys |= {
            "attention.head_count_kv": 1,
            "attention.kv_lora_rank": self.kv_rank,
            "attention.key_length": self.kv_rank + self.rotated,
            "attention.value_length": self.kv_rank,
            "attention.key_length_mla": self.unrotated + self.rotated,
            "attention.value_length_mla": self.value_size,
            "attention.q_lora_rank": self.query_rank,
        }

    def read_rope(self) -> None:
        rope = rope_settings(self.config)
        keys, divisors = convert_rope(rope, self.rotated, self.context)
        if divisors is not None:
            raise self.error(f"rope scaling 'llama3' is not supported for {self.architecture}")
        if keys.get("rope.scaling.type") == "yarn" and rope.real("mscale_all_dim", 0):
            # GGUF then scales whole scores, and has no way to scale their rotated part as well.
            if (
                rope.real("mscale", 0) != rope.positive("mscale_all_dim")
                or "attention_factor" in rope.metadata
            ):
                raise self.error("yarn with mscale_all_dim needs an equal mscale and no attention_factor")
            keys.pop("rope.scaling.attn_factor", None)
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.real("mscale_all_dim")
        self.keys |= keys

    def attention(self, attention: Scope, index: int) -> None:
        heads, width, rank, head = self.heads, self.width, self.kv_rank, self.unrotated + self.rotated
        halves = not self.config.flag("rope_interleave", True)
        order = paired_rows(heads, head, self.rotated) if halves else None
        if self.query_rank:
            attention.linear("attn_q_a", "q_a_proj", (self.query_rank, width))
            self.norm(attention, "attn_q_a_norm", "q_a_layernorm", self.query_rank)
            attention.linear("attn_q_b", "q_b_proj", (heads * head, self.query_rank), order)
        else:
            attention.linear("attn_q", "q_proj", (heads * head, width), order)
        order = paired_rows(1, rank + self.rotated, self.rotated) if halves else None
        attention.linear("attn_kv_a_mqa", "kv_a_proj_with_mqa", (rank + self.rotated, width), order)
        self.norm(attention, "attn_kv_a_norm", "kv_a_layernorm", rank)

        both = attention.take((heads * (self.unrotated + self.value_size), rank), "kv_b_proj.weight")
        # Transposed, a head's keys take its query into the latent space, so that no key is ever expanded.
        keys = [replace(each.cut(0, self.unrotated), transposed=True) for each in both.split(heads)]
        values = [each.cut(self.unrotated, each.height) for each in both.split(heads)]
        attention.add("attn_k_b.weight", (heads, rank, self.unrotated), keys)
        attention.add("attn_v_b.weight", (heads, self.value_size, rank), values)
        attention.linear("attn_output", "o_proj", (width, heads * self.value_size))


class DeepseekV2Family(DeepseekV3Family):
    """DeepSeek V2 has V3's layers, with its own settings."""

    classes = {"DeepseekV2ForCausalLM": "deepseek_v2"}
    defaults = DeepseekV3Family.defaults | {
        "max_position_embeddings": 2048,
        "n_shared_experts": 2,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": False,
        "topk_method": "greedy",
    }
    aliases = {"num_experts": "n_routed_experts"}
    fixed = {
        "attention_bias": (False,),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),  # transformers ignores it, and the model's own code does not
    }
    scoring = "softmax"


class Glm4MoeLiteFamily(DeepseekV3Family):
    """GLM's lite MoE models have DeepSeek V3's layers."""

    classes = {"Glm4MoeLiteForCausalLM": "glm4_moe_lite"}
    defaults = DeepseekV3Family.defaults | {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
    }
    pretokenizer = "glm4"
    token_roles = _GLM_ROLES
