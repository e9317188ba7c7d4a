"""This module converts Ling 3.0."""

from pipe.formats.conversion.families.deepseek import DeepseekV3Family
from pipe.formats.conversion.families.family import MAX_HEAD_SIZE
from pipe.formats.conversion.layout import exponential
from pipe.formats.conversion.source import Scope
from pipe.formats.io.json_files import JsonSettings

_CLAMPS = {
    "swiglu_clamp_exp": "expert_swiglu_limit_list",
    "swiglu_clamp_shexp": "share_expert_swiglu_limit_list",
}


class BailingFamily(DeepseekV3Family):
    """Ling 3.0 has DeepSeek's experts, and Kimi delta attention or gated latent attention in each layer."""

    architecture = "bailingmoe3"
    classes = {
        "BailingMoeV3ForCausalLM": "bailing_hybrid",
        "BailingHybridForCausalLM": "bailing_hybrid",
        "BailingMoeV3VLForConditionalGeneration": "bailing_hybrid",
    }
    defaults = DeepseekV3Family.defaults | {
        "max_position_embeddings": 262144,
        "rope_theta": 6e6,
        "q_lora_rank": None,
        "first_k_dense_replace": 2,
        "head_dim": 128,
    }
    aliases = DeepseekV3Family.aliases | {
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts": "n_routed_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
        "score_function": "scoring_func",
    }
    fixed = {
        "attention_bias": (False,),
        "no_kda_lora": (True,),
        "kda_safe_gate": (True,),
        "gated_attention_proj_granularity_type": ("head_wise",),
    }
    renames = {
        ".word_embeddings.": ".embed_tokens.",
        ".attention.": ".self_attn.",
        ".self_attn.dense.": ".self_attn.o_proj.",
        ".forget_gate.": ".",
        ".expert_bias": ".e_score_correction_bias",
    }
    pretokenizer = "bailingmoe2"

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        group = config.count("layer_group_size", 6)
        in_whole_groups = self.layers // group * group
        default = [index < in_whole_groups and each for index, each in enumerate(self.all_but_every(group))]
        self.recurrent = self.layers_of_type("linear_attention", "full_attention", default)
        # transformers saves the size of a rotated part as head_dim.
        self.delta_size = config.count("linear_head_dim", self.head_size, MAX_HEAD_SIZE)
        self.taps = config.count("short_conv_kernel_size", 4)
        self.keys |= {
            "attention.head_count_kv": [int(not each) for each in self.recurrent],
            "attention.value_length": self.delta_size,
            "ssm.conv_kernel": self.taps,
            "kda.head_dim": self.delta_size,
            "kda.safe_gate": True,
            "kda.gate_lower_bound": config.real("kda_lower_bound", -5.0),
            "expert_shared_feed_forward_length": self.shared_experts * self.expert_width,
        }
        if not self.query_rank:
            del self.keys["attention.q_lora_rank"]
        self.keys |= {ours: self._limits(theirs) for ours, theirs in _CLAMPS.items() if config.items(theirs)}

    def _limits(self, key: str) -> list[float]:
        """Returns each layer's limit under this key. Zero stands for no limit."""
        listed = [each or 0 for each in self.config.items(key)] + [0] * self.layers
        if not all(type(each) in (int, float) and 0 <= each < 1e38 for each in listed):
            raise self.error(f"{key} should hold numbers from 0 up")
        return [float(each) for each in listed[: self.layers]]

    def attention(self, attention: Scope, index: int) -> None:
        if self.recurrent[index]:
            self._delta_attention(attention)
        else:
            super().attention(attention, index)
            attention.linear("attn_gate", "g_proj", (self.heads, self.width))

    def _delta_attention(self, mixer: Scope) -> None:
        inner, width = self.heads * self.delta_size, self.width
        if mixer.has("conv1d.weight"):
            kernels = mixer.take((3 * inner, self.taps), "conv1d.weight").split(3)
        else:
            kernels = [mixer.take((inner, self.taps), f"{part}_conv1d.weight") for part in "qkv"]
        for part, kernel in zip("qkv", kernels, strict=True):
            mixer.linear(f"attn_{part}", f"{part}_proj", (inner, width))
            mixer.add(f"ssm_conv1d_{part}.weight", (1, inner, 1, self.taps), [kernel])
        mixer.linear("ssm_f_a", "f_proj", (inner, width))
        mixer.linear("ssm_g_a", "g_proj", (inner, width))
        mixer.linear("ssm_beta", "b_proj", (self.heads, width))
        mixer.copy("ssm_a", (self.heads, 1), "A_log", function=exponential)
        mixer.copy("ssm_dt.bias", (inner,), "dt_bias")
        self.norm(mixer, "ssm_norm", "o_norm", self.delta_size)
        mixer.linear("attn_output", "o_proj", (width, inner))
