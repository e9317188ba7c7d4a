"""This module converts Llama 4."""

from dataclasses import replace

from pipe.formats.conversion.families.family import Family
from pipe.formats.conversion.source import Scope
from pipe.formats.io.json_files import JsonSettings


class Llama4Family(Family):
    """This is the text model of Llama 4 Scout and Maverick."""

    architecture = "llama4"
    classes = {"Llama4ForCausalLM": "llama4_text", "Llama4ForConditionalGeneration": "llama4"}
    defaults = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "head_dim": 128,
        "attention_chunk_size": 8192,
        "use_qk_norm": True,
    }
    fixed = {"no_rope_layer_interval": (4,), "attn_temperature_tuning": (True, 4)}
    renames = {".feed_forward.": ".mlp."}
    pretokenizer = "llama4"

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.read_experts("num_local_experts", "intermediate_size")
        self.feed_forward = config.count("intermediate_size_mlp")
        self.step = config.count("interleave_moe_layer_step", 1)
        chunked = self.all_but_every(4)
        self.require("no_rope_layers", [int(each) for each in chunked], [])
        self.require("layer_types", ["chunked_attention" if each else "full_attention" for each in chunked])
        self.require("moe_layers", list(range(self.step - 1, self.layers, self.step)))
        self.require("use_qk_norm", self.experts != 128)  # a file tells Maverick by its number of experts
        self.keys |= {
            "feed_forward_length": self.feed_forward,
            "interleave_moe_layer_step": self.step,
            "attention.rope_pattern": chunked,
            "attention.sliding_window": config.count("attention_chunk_size"),
            "attention.temperature_length": config.count("floor_scale", 8192),
            "attention.temperature_scale": config.positive("attn_scale", 0.1),
        }

    def mlp(self, mlp: Scope, index: int) -> None:
        if (index + 1) % self.step:
            self.gated_mlp(mlp, self.feed_forward)
            return
        count, inner, width = self.experts, self.expert_width, self.width
        mlp.copy("ffn_gate_inp.weight", (count, width), "router.weight")
        fused = mlp.take((count, width, 2 * inner), "experts.gate_up_proj")
        for part, piece in {
            "gate": replace(fused, columns=range(inner)),
            "up": replace(fused, columns=range(inner, 2 * inner)),
            "down": mlp.take((count, inner, width), "experts.down_proj"),
        }.items():
            experts = replace(piece, transposed=True).split(count)
            mlp.add(f"ffn_{part}_exps.weight", (count, experts[0].height, experts[0].width), experts)
        self.gated_mlp(mlp.within("", "shared_expert."), inner, "_shexp")
