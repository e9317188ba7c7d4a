"""Random checkpoints that tests.support.models.architectures lacks: more families, wrappers and MXFP4."""

import copy
import json
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import architectures
from tests.support.models.bailing import random_bailing

_LLAMA4 = {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "num_local_experts": 3,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 24,
    "floor_scale": 16,
    "attn_scale": 0.3,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 16.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 1.0,
        "original_max_position_embeddings": 64,
    },
}
_DEEPSEEK = architectures.CASES["deepseek-v3"].settings | {"rms_norm_eps": 1e-6}
# A class of transformers, and its settings.
_MORE = {
    "llama4": ("Llama4ForCausalLM", _LLAMA4),
    "glm4moe-lite": ("Glm4MoeLiteForCausalLM", _DEEPSEEK),
    "deepseek-v3 in halves": ("DeepseekV3ForCausalLM", _DEEPSEEK | {"rope_interleave": False}),
    "qwen3moe unnormalized": (
        "Qwen3MoeForCausalLM",
        architectures.CASES["qwen3moe"].settings | {"norm_topk_prob": False},
    ),
    "gemma4-unified": ("Gemma4UnifiedForCausalLM", architectures.CASES["gemma4"].settings),
}
MORE_CASES = (*_MORE, "bailingmoe3")
_SIZES = {
    "vocab_size": architectures.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_LLAMA4_PROJECTOR = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
# A multimodal class, and its vision tower.
WRAPPERS = {
    "qwen35": ("Qwen3_5ForConditionalGeneration", _QWEN_VISION),
    "qwen35moe": ("Qwen3_5MoeForConditionalGeneration", _QWEN_VISION),
    "gemma4-e2b": ("Gemma4ForConditionalGeneration", _VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "llama4": ("Llama4ForConditionalGeneration", _VISION | _LLAMA4_PROJECTOR),
    "kimi-k2": ("Kimi_K25ForConditionalGeneration", _VISION),
}


@cache
def any_model(case):
    if case in architectures.CASES:
        return architectures.random_model(case)
    if case == "bailingmoe3":
        return random_bailing(expert_swiglu_limit_list=[0, 0, 0.5, 0.7], num_hidden_layers=4)
    name, settings = _MORE[case]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(_SIZES | settings), attn_implementation="eager"))
    for name, tensor in model.state_dict().items():
        torch.nn.init.normal_(
            tensor, 0.25 if "q_norm" in name else float("norm" in name or "scalar" in name), 0.1
        )
    return model.eval()


def save_wrapped(case, folder):
    """The case's text model inside its multimodal class."""
    (name, vision), text = WRAPPERS[case], any_model(case)
    kind, tied = getattr(transformers, name), text.config.tie_word_embeddings
    config = kind.config_class(
        text_config=text.config.to_dict(), vision_config=dict(vision), tie_word_embeddings=tied
    )
    whole = kind(config)
    decoder = whole.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(text.model.state_dict())
    whole.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    return folder


def save_mxfp4(folder):
    """gpt-oss with random blocks and scales for experts, as published. Returns all its tensors."""
    any_model("gpt-oss").save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 126, blocks, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return tensors
