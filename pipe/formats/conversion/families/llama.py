"""This module converts Llama, and the families that differ from it only in their settings."""

from typing import ClassVar

from pipe.formats.conversion.families.family import Family
from pipe.formats.io.json_files import JsonSettings

_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class LlamaFamily(Family):
    """Llama is the plain decoder, with grouped attention and a gated MLP."""

    architecture = "llama"
    classes = {"LlamaForCausalLM": "llama"}
    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
    pairs_rope_rows = True

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        if "num_local_experts" in self.defaults:
            self.read_experts("num_local_experts", "intermediate_size")


class MistralFamily(LlamaFamily):
    """Mistral has Llama's layers."""

    classes = {"MistralForCausalLM": "mistral"}
    defaults = LlamaFamily.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def __init__(self, config: JsonSettings) -> None:
        context = config.count("max_position_embeddings")
        self.config = config
        if (window := config.count("sliding_window", context)) < context:
            raise self.error(
                f"GGUF's llama architecture has no sliding_window, and this model's ({window}) is shorter "
                f"than its context ({context}); set max_position_embeddings to {window} to convert it"
            )
        super().__init__(config)


class MixtralFamily(MistralFamily):
    """Mixtral has Llama's attention and MoE layers."""

    classes = {"MixtralForCausalLM": "mixtral"}
    defaults = (
        MistralFamily.defaults | _EXPERTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    )
    renames = {
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
    }


class GraniteFamily(LlamaFamily):
    """Granite is Llama with scaled embeddings, residuals and logits."""

    architecture = "granite"
    classes = {"GraniteForCausalLM": "granite"}
    pretokenizer: ClassVar[str | None] = "dbrx"

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.keys |= {key: config.positive(name, 1.0) for key, name in _GRANITE_SCALES.items()}


class GraniteMoeFamily(GraniteFamily):
    """This is Granite with MoE layers."""

    architecture = "granitemoe"
    classes = {"GraniteMoeForCausalLM": "granitemoe"}
    defaults = LlamaFamily.defaults | _EXPERTS
    pretokenizer = None
    renames = MixtralFamily.renames | {
        ".router.layer.": ".gate.",
        ".router.": ".gate.",
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
    }
