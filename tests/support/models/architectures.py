"""Small transformers models with random weights: each architecture and variant, with every feature on.

All widths are multiples of 32, so that the models can be quantized.
"""

import copy
import json
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import sparse

VOCABULARY = 97
WINDOW = 20
TOKENS = np.random.default_rng(0).integers(1, VOCABULARY, 70).tolist()  # three windows, three KV blocks


class Case(NamedTuple):
    architecture: str  # in GGUF
    family: str  # transformers' classes are {family}ForCausalLM
    settings: dict
    convertible: bool = True  # by pipe. If not, every test gets the file from llama.cpp's converter
    vision: dict | None = None  # the vision tower, where the only class is {family}ForConditionalGeneration


_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-2,  # large enough to show where a model uses another
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 64}
_QWEN3 = {"head_dim": 32, "rope_parameters": _YARN}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_QWEN35 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
_UNGROUPED = {"n_group": 1, "topk_group": 1}
_DEEPSEEK = _GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_DEEPSEEK_V2 = _DEEPSEEK | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_GLM = _GROUPED_EXPERTS | {"head_dim": 32, "attention_bias": True}
_GEMMA = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN3VL = {
    "head_dim": 32,
    "rope_parameters": _YARN | {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
_DEEPSTACK = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0, 1],
}

CASES = {
    "qwen2": Case("qwen2", "Qwen2", {"tie_word_embeddings": True}),
    "qwen3": Case("qwen3", "Qwen3", _QWEN3),
    "qwen3moe": Case("qwen3moe", "Qwen3Moe", _QWEN3 | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3vl": Case("qwen3vl", "Qwen3VL", _QWEN3VL, convertible=False, vision=_DEEPSTACK),
    "qwen3vlmoe": Case(
        "qwen3vlmoe",
        "Qwen3VLMoe",
        _QWEN3VL | _QWEN_EXPERTS,
        convertible=False,
        vision=_DEEPSTACK,
    ),
    "qwen3next": Case(
        "qwen3next",
        "Qwen3Next",
        _QWEN35
        | _QWEN_EXPERTS
        | {"shared_expert_intermediate_size": 64, "rope_parameters": _YARN | {"partial_rotary_factor": 0.25}},
        convertible=False,
    ),
    "mistral3": Case(
        "mistral3",
        "Ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _YARN
            | {"factor": 16.0, "original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.5}
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
            "tie_word_embeddings": True,
        },
        convertible=False,
    ),
    "minimax-m2": Case(
        "minimax-m2",
        "MiniMaxM2",
        {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 3}
        | {"bos_token_id": 1, "eos_token_id": 2},
        convertible=False,
    ),
    "gemma3": Case(
        "gemma3",
        "Gemma3",
        {
            "num_hidden_layers": 6,  # the files do not say which layers have a window: all but each sixth
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": WINDOW,
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
        convertible=False,
    ),
    "qwen35": Case("qwen35", "Qwen3_5", _QWEN35 | {"tie_word_embeddings": True}),
    "qwen35moe": Case(
        "qwen35moe", "Qwen3_5Moe", _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
    ),
    "qwen4exp": Case("qwen4exp", "Qwen4Exp", _QWEN35 | _QWEN_EXPERTS | sparse.QWEN4EXP, convertible=False),
    "glm5-next": Case(
        "glm5-next", "Glm5Next", sparse.GLM5_NEXT, convertible=False, vision=sparse.GLM5_VISION
    ),
    "deepseek4": Case(
        "deepseek4",
        "DeepseekV4",
        sparse.DEEPSEEK4 | {"sliding_window": WINDOW, "rope_parameters": _YARN},
        convertible=False,
    ),
    "gpt-oss": Case(
        "gpt-oss",
        "GptOss",
        {
            "head_dim": 32,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "sliding_window": WINDOW,
            "rope_parameters": _YARN | {"truncate": False, "beta_fast": 8.0, "beta_slow": 1.0},
        },
    ),
    "deepseek-v2": Case("deepseek2", "DeepseekV2", _DEEPSEEK_V2 | {"topk_method": "group_limited_greedy"}),
    "deepseek-v2-lite": Case("deepseek2", "DeepseekV2", _DEEPSEEK_V2 | _UNGROUPED | {"q_lora_rank": None}),
    "deepseek-v3": Case("deepseek2", "DeepseekV3", _DEEPSEEK),
    "kimi-k2": Case(
        "deepseek2",
        "DeepseekV3",
        _DEEPSEEK | _UNGROUPED | {"rope_parameters": _DEEPSEEK["rope_parameters"] | {"beta_fast": 1.0}},
    ),
    "glm4moe": Case("glm4moe", "Glm4Moe", _GLM | {"use_qk_norm": True}),
    "glm4moe-air": Case("glm4moe", "Glm4Moe", _GLM | _UNGROUPED),
    "gemma4": Case("gemma4", "Gemma4", _GEMMA | _KEYS_AS_VALUES),
    "gemma4-moe": Case(
        "gemma4",
        "Gemma4",
        _GEMMA
        | _KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "gemma4-e2b": Case(
        "gemma4",
        "Gemma4",
        _GEMMA
        | {
            "num_hidden_layers": 6,
            "layer_types": _GEMMA["layer_types"] * 2,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "granite": Case(
        "granite",
        "Granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.1,
            "logits_scaling": 2.0,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        },
    ),
}
CONVERTIBLE = [name for name, case in CASES.items() if case.convertible]


@cache
def random_model(case):
    """Shared by all callers: copy it before changing it."""
    family, settings, vision = CASES[case].family, _COMMON | CASES[case].settings, CASES[case].vision
    kind = getattr(transformers, family + ("ForConditionalGeneration" if vision else "ForCausalLM"))
    if vision:
        settings = {"text_config": settings, "vision_config": vision}
    torch.manual_seed(0)
    config = kind.config_class(**copy.deepcopy(settings), attn_implementation="eager")
    model = kind(config).eval()
    for name, tensor in model.state_dict().items():  # also the buffers, such as a router's bias
        if tensor.is_floating_point():
            torch.nn.init.normal_(tensor, *_mean_and_spread(family, name))
    sparse.fit_to_formats(model)
    return model


def _mean_and_spread(family, name):
    if family == "GptOss" and "experts" in name:
        # Large enough to meet the clamp, and brought back to size.
        return 0.0, 0.6 if "gate_up" in name else 0.01
    if name.endswith(("sinks", "A_log", "dt_bias")):
        return (-2.0 if name.endswith("A_log") else 0.0), 1.0
    if family == "Gemma4" and name.endswith("q_norm.weight"):
        return 0.25, 0.05  # Gemma does not scale its scores
    if family.startswith(("Qwen3_5", "Qwen3Next", "Qwen4Exp", "Gemma3")) and "linear_attn" not in name:
        return 0.0, 0.15  # its norms add 1 to their weights
    return float("norm" in name or name.endswith(("scale", "scalar"))), 0.15


@cache
@torch.no_grad()
def expected_logits(case):
    """transformers' own, in float32, for TOKENS."""
    return random_model(case)(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def save_model(case, folder):
    """Without a tokenizer. Families whose checkpoints have a prediction layer get one."""
    model = random_model(case)
    model.save_pretrained(folder)
    sparse.as_published(folder)
    layers, family = model.config.get_text_config().num_hidden_layers, CASES[case].family
    if family.startswith(("Qwen3_5", "Qwen3Next", "Qwen4Exp")):
        norms = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
        norms = norms[:2] if family == "Qwen4Exp" else norms  # it has no norms of its own after a layer
        _add_prediction_layer(folder, "mtp.layers.0", "mtp.fc", norms, "mtp_num_hidden_layers")
    elif family in ("DeepseekV3", "Glm4Moe"):
        block = f"model.layers.{layers}"
        norms = (f"{block}.enorm", f"{block}.hnorm", f"{block}.shared_head.norm")
        _add_prediction_layer(folder, block, f"{block}.eh_proj", norms, "num_nextn_predict_layers")
    elif family == "Qwen3VLMoe":  # its published stacks of experts are transposed, as the converter expects
        tensors = load_file(path := folder / "model.safetensors")
        tensors |= {name: stack.mT.contiguous() for name, stack in tensors.items() if ".experts." in name}
        save_file(tensors, path, {"format": "pt"})
    return folder


def _add_prediction_layer(folder, block, projection, norms, key):
    """A copy of layer 1, which has both attention and experts, in a model that has them."""
    width, tensors = _COMMON["hidden_size"], load_file(folder / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if ".layers.1." in name:
            tensors[f"{block}.{name.partition('.layers.1.')[2]}"] = tensor.clone()
    tensors |= {f"{name}.weight": torch.ones(width) for name in norms}
    tensors[f"{projection}.weight"] = torch.eye(width).repeat(1, 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: 1}, indent=2))
