"""The settings of the models with sparse attention, and their checkpoints as the publishers lay them out.

Each indexer keeps 12 of 70 positions. It has many heads, since transformers leaves open which of two scores
of zero wins.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

EOS = 82  # three times among the tests' tokens, where n-grams start anew

_ATTENDS_SECOND = ["linear_attention", "full_attention", "linear_attention"]
QWEN4EXP = {
    "layer_types": _ATTENDS_SECOND,
    "shared_expert_intermediate_size": 64,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 300,
    "split_ngram_parts": 2,
    "eos_token_id": EOS,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
_SHARED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "q_lora_rank": 96,
    "swiglu_limit": 1.0,
    "hc_eps": 1e-2,
    "hc_sinkhorn_iters": 3,  # so few that one more would show
    "index_n_heads": 16,
    "index_head_dim": 32,
}
GLM5_NEXT = _SHARED | {
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 96,
    "mla_use_nope": True,
    "linear_attn_config": {
        "head_dim": 32,
        "num_heads": 4,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
    },
    "index_topk": 12,
    "index_kpool": 3,  # so groups straddle KV blocks
    "pad_token_id": 0,
}
GLM5_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64}
GLM5_VISION |= {"intermediate_size": 16, "projection_intermediate_size": 16}
_DEEPSEEK_RATIOS = [0, 4, 16]
DEEPSEEK4 = _SHARED | {
    "intermediate_size": 32,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rate_hca": _DEEPSEEK_RATIOS[2],
    "mlp_layer_types": ["hash_moe", "hash_moe", "moe"],
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "rope_theta": 100.0,
    "compress_rope_theta": 500.0,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_topk": 3,
}

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fit_to_formats(model):
    """Gives DeepSeek V4 experts that FP4 holds exactly, and distinct experts for each token id."""
    for name, tensor in model.state_dict().items() if model.config.model_type == "deepseek_v4" else ():
        if ".experts." in name:
            tensor.copy_(_FP4[_fp4_codes(tensor, -4)] * 2.0 ** _fp4_exponent(name))
        elif name.endswith("tid2eid"):
            tensor.copy_(
                torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]]
            )


def as_published(folder):
    """llama.cpp's converter needs the publishers' keys and names, which transformers does not save."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "qwen4_exp_text":
        # Or transformers would rename the layers again, and the converter would leave the indexer unused.
        config |= {"model_type": "unknown", "layer_types": _ATTENDS_SECOND}
    elif config["model_type"] == "deepseek_v4":
        config |= {"model_type": "unknown", "compress_ratios": _DEEPSEEK_RATIOS, "num_hash_layers": 2}
        config["rope_scaling"] = config.pop("rope_parameters")["compress"]
        for key in ("rope_theta", "partial_rotary_factor"):
            del config["rope_scaling"][key]
        tensors = load_file(folder / "model.safetensors")
        renamed = (each for name, tensor in tensors.items() for each in _as_deepseek(name, tensor).items())
        save_file(dict(renamed), folder / "model.safetensors", {"format": "pt"})
    else:
        return
    (folder / "config.json").write_text(json.dumps(config))


def _fp4_exponent(name):
    """Kernels round these experts' inputs to int8, so their outputs are kept small."""
    return -8 if "down_proj" in name or ".w2." in name else -4


def _fp4_codes(tensor, exponent):
    return (tensor[..., None] / 2.0**exponent - _FP4).abs().argmin(-1)


def _as_deepseek(name, tensor):
    name = re.sub(r"^model\.", "", name).replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    if ".experts." not in name:
        return {name.replace(".attn.norm.", ".attn.kv_norm."): tensor}
    codes = _fp4_codes(tensor, exponent := _fp4_exponent(name)).to(torch.uint8)
    scales = torch.full((len(tensor), tensor.shape[1] // 32), 127 + exponent, dtype=torch.uint8)
    return {name: codes[:, ::2] | codes[:, 1::2] << 4, name.replace(".weight", ".scale"): scales}
