"""This finds the shapes that a transformers configuration implies."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.support.models.random_files import RandomTensor, Shape
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary
from pipe.formats.conversion.config import read_config
from pipe.formats.conversion.describe import describe_weights
from pipe.formats.conversion.layout import Weight

_CONTROL_TOKENS = 64


def _gemma_layers(count: int, period: int) -> dict[str, Any]:
    kinds = ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds, "final_logit_softcapping": 30.0}


_DEEPSEEK = {"max_position_embeddings": 131_072}
CONFIGURATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-30b-a3b": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gpt-oss-120b": ("gpt_oss", {}),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK),
    "kimi-k2": (
        "deepseek_v3",
        _DEEPSEEK
        | {"vocab_size": 163_840, "num_attention_heads": 64, "num_key_value_heads": 64}
        | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "glm-4.5-air": ("glm4_moe", {"head_dim": 128, "attention_bias": True}),
    "gemma4-26b-a4b": (
        "gemma4_text",
        _gemma_layers(30, 6)
        | {"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
    "gemma4-e2b": (
        "gemma4_text",
        _gemma_layers(35, 5)
        | {"hidden_size": 1536, "intermediate_size": 6144, "use_double_wide_mlp": True}
        | {"num_key_value_heads": 1, "num_kv_shared_layers": 20},
    ),
}


def configured_shape(name: str) -> Shape:
    """Returns the shape for a key of CONFIGURATIONS, or for the path of a config.json."""
    if name in CONFIGURATIONS:
        model_type, settings = CONFIGURATIONS[name]
        config = transformers.AutoConfig.for_model(model_type, **settings)
    else:
        config = transformers.AutoConfig.from_pretrained(name, local_files_only=True).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    names = [
        name for name in model.state_dict() if name != "lm_head.weight" or not config.tie_word_embeddings
    ]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        family, weights = read_config(Path(folder)), describe_weights(Path(folder), names)
    tensors = [_tensor(weight, family.architecture) for weight in weights]
    vocabulary = SyntheticVocabulary(config.vocab_size, "qwen2", config.vocab_size - _CONTROL_TOKENS)
    return Shape(name, family.architecture, family.keys, tensors, vocabulary)


def _tensor(weight: Weight, architecture: str) -> RandomTensor:
    name, shape = weight.name, weight.shape
    if len(shape) == 1 or name.endswith(".bias"):
        mean = 0.0 if name.endswith(".bias") else -1.0 if name.endswith("ssm_a") else 1.0
        return RandomTensor(name, "F32", shape, 0.05, mean)
    if weight.storage or shape[-1] % 32:
        kind = "F32"
    elif architecture == "gpt-oss" and "_exps" in name:
        kind = "MXFP4"
    else:
        kind = "Q5_0" if shape[-1] % 256 else "Q4_K"
    return RandomTensor(name, kind, shape, 1 / math.sqrt(shape[-1]))
