"""This module converts gpt-oss."""

from dataclasses import replace

from pipe.formats.conversion.families.family import Family
from pipe.formats.conversion.source import Scope
from pipe.formats.io.json_files import JsonSettings

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssFamily(Family):
    """gpt-oss has its experts in floats, or in the published MXFP4 blocks."""

    architecture = "gpt-oss"
    classes = {"GptOssForCausalLM": "gpt_oss"}
    defaults = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "head_dim": 64,
        "sliding_window": 128,
    }
    aliases = {"num_experts": "num_local_experts", "experts_per_token": "num_experts_per_tok"}
    fixed = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}
    second_norm = "post_attention_norm"

    def __init__(self, config: JsonSettings) -> None:
        super().__init__(config)
        self.read_experts("num_local_experts", "intermediate_size")
        self.keys["attention.sliding_window"] = config.count("sliding_window")
        alternating = self.all_but_every(2)
        if (
            windowed := self.layers_of_type("sliding_attention", "full_attention", alternating)
        ) != alternating:
            self.keys["attention.sliding_window_pattern"] = windowed
        if self.keys.get("rope.scaling.type") == "yarn":
            # A file without this key is taken for a published one, which does not truncate.
            self.keys.setdefault("rope.scaling.yarn_truncate", True)

    def attention(self, attention: Scope, index: int) -> None:
        super().attention(attention, index)
        attention.copy("attn_sinks.weight", (self.heads,), "sinks")

    def mlp(self, mlp: Scope, index: int) -> None:
        count, inner, width = self.experts, self.expert_width, self.width
        mlp.linear("ffn_gate_inp", "router", (count, width))
        experts = mlp.within("", "experts.")
        self._projection(experts, "gate_up_proj", ("gate", "up"), inner, width)
        self._projection(experts, "down_proj", ("down",), width, inner)

    def _projection(
        self, experts: Scope, theirs: str, parts: tuple[str, ...], outputs: int, inputs: int
    ) -> None:
        """Adds one of the experts' projections. The outputs of the `parts` take turns."""
        count, step = self.experts, len(parts)
        bias = experts.take((count, step * outputs), f"{theirs}_bias")
        if packed := experts.has(f"{theirs}_blocks"):
            fused = experts.take((count, step * outputs, inputs), f"{theirs}_blocks")
            experts.take((count, step * outputs, inputs), f"{theirs}_scales")
        else:
            fused = experts.take((count, inputs, step * outputs), theirs)
        for first, part in enumerate(parts):
            turns = bias.columns[first::step]
            if packed:
                pieces = [replace(fused, rows=fused.rows[first::step])]
            else:
                pieces = replace(fused, columns=turns, transposed=True).split(count)
            storage = "MXFP4" if packed else None
            experts.add(f"ffn_{part}_exps.weight", (count, outputs, inputs), pieces, storage=storage)
            experts.add(f"ffn_{part}_exps.bias", (count, outputs), [replace(bias, columns=turns)])
