"""This module converts Qwen 2 and Qwen 3."""

from pipe.formats.conversion.families.family import Family
from pipe.formats.io.json_files import JsonSettings


class Qwen2Family(Family):
    """Qwen 2 has biases on its queries, keys and values."""

    architecture = "qwen2"
    classes = {"Qwen2ForCausalLM": "qwen2"}
    defaults = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4}

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        if config.flag("use_sliding_window", False) and self.has_windowed_layer():
            self.require("use_sliding_window", False)

    def has_windowed_layer(self) -> bool:
        first = self.config.integer("max_window_layers", 28)
        default = [index >= first for index in range(self.layers)]
        return any(self.layers_of_type("sliding_attention", "full_attention", default))


class Qwen3Family(Qwen2Family):
    """Qwen 3 has norms on its queries and keys."""

    architecture = "qwen3"
    classes = {"Qwen3ForCausalLM": "qwen3"}
    defaults = Qwen2Family.defaults | {"head_dim": 128}
    norms_heads = True


class Qwen3MoeFamily(Family):
    """This is Qwen 3 with MoE layers."""

    architecture = "qwen3moe"
    classes = {"Qwen3MoeForCausalLM": "qwen3_moe"}
    defaults = Qwen2Family.defaults | {"num_key_value_heads": 4}
    aliases = {"num_local_experts": "num_experts"}
    fixed = {
        "use_sliding_window": (False,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }
    norms_heads = True

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.read_experts("num_experts", "moe_intermediate_size")
        self.keys["expert_weights_norm"] = config.flag("norm_topk_prob", False)
