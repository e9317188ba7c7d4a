"""A small random `bailing_hybrid` model of transformers, and the same weights as a `bailingmoe3` GGUF."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from pipe.formats.gguf.reader import open_gguf

# No two widths are equal, so that mixing them up cannot go unseen.
SIZES = {
    "vocab_size": 97,
    "hidden_size": 52,
    "intermediate_size": 44,
    "moe_intermediate_size": 19,
    "num_hidden_layers": 5,
    "layer_group_size": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 20,
    "q_lora_rank": 17,
    "kv_lora_rank": 26,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 11,
    "v_head_dim": 14,
    "num_local_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "kda_lower_bound": -4.0,
    "rope_theta": 500.0,
    "max_position_embeddings": 256,
    "num_mtp_layers": 0,
    "pad_token_id": None,
    "eos_token_id": None,
    "experts_implementation": "eager",  # the default cannot take odd widths
}
_KDA_NAMES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "forget_gate.f_proj": "ssm_f_a",
    "g_proj": "ssm_g_a",
    "b_proj": "ssm_beta",
    "o_norm": "ssm_norm",
    "o_proj": "attn_output",
}
_MLA_NAMES = {
    "q_proj": "attn_q",
    "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm",
    "q_b_proj": "attn_q_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
    "g_proj": "attn_gate",
    "o_proj": "attn_output",
}


def random_bailing(**settings):
    """`settings` are those of BailingHybridConfig."""
    torch.manual_seed(0)
    if not hasattr(transformers, "BailingHybridForCausalLM"):
        pytest.skip(f"transformers {transformers.__version__} has no Ling to compare with")
    model = transformers.BailingHybridForCausalLM(transformers.BailingHybridConfig(**SIZES | settings))
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.normal_(1, 0.2)
        elif name.endswith("dt_bias"):
            tensor.normal_(-3, 2)  # some channels remember the whole text, others only the last token
        elif name.endswith("A_log"):
            tensor.normal_(0, 0.4)
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.1)
        else:
            tensor.normal_(0, 1 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
    return model.eval().requires_grad_(False)


def bailing_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def write_bailing(path, model, metadata=None):
    """An F32 file with no tokenizer. An entry of None in `metadata` removes a key."""
    writer = gguf.GGUFWriter(path, "bailingmoe3")
    for key, value in (_metadata(model.config) | (metadata or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"bailingmoe3.{key}", value, kind)
    writer.add_tokenizer_model("none")
    for name, tensor in _tensors(model).items():
        writer.add_tensor(name, np.ascontiguousarray(tensor.numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return open_gguf(path)


def _metadata(config):
    drafts, grouped = config.num_mtp_layers, config.n_group > 1

    def clamps(limits):
        return [float(limit) for limit in limits] + [0.0] * drafts if any(limits) else None

    return {
        "block_count": config.num_hidden_layers + drafts,
        "nextn_predict_layers": drafts or None,
        "context_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [int(kind == "full_attention") for kind in config.layer_types]
        + [1] * drafts,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.linear_head_dim,
        "attention.key_length_mla": config.qk_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "rope.dimension_count": config.qk_rope_head_dim,
        "ssm.conv_kernel": config.short_conv_kernel_size,
        "kda.head_dim": config.linear_head_dim,
        "kda.safe_gate": config.kda_safe_gate,
        "kda.gate_lower_bound": config.kda_lower_bound,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_count": config.n_group if grouped else None,
        "expert_group_used_count": config.topk_group if grouped else None,
        "expert_gating_func": 2,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.moe_intermediate_size * config.n_shared_experts,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
        "swiglu_clamp_exp": clamps(config.swiglu_limits),
        "swiglu_clamp_shexp": clamps(config.swiglu_limits_shared),
    }


def mtp_weights(width, hnorm_width=None):
    """Those that an MTP head has besides a layer's."""
    generator, sizes = (
        torch.Generator().manual_seed(1),
        {"enorm": width, "hnorm": hnorm_width or width, "norm": width},
    )
    norms = {name: 0.5 + torch.rand(size, generator=generator) for name, size in sizes.items()}
    return norms | {"eh_proj": torch.randn(width, 2 * width, generator=generator) / width**0.5}


def _tensors(model):
    config, layers = model.config, model.model.layers
    blocks = [_block(layer) for layer in layers]
    for _ in range(config.num_mtp_layers):
        draft = _block(layers[config.layer_types.index("full_attention")])
        own = mtp_weights(config.hidden_size)
        names = {
            "eh_proj": "nextn.eh_proj",
            "enorm": "nextn.enorm",
            "hnorm": "nextn.hnorm",
            "norm": "layer_output_norm",
        }
        blocks.append(draft | {f"{name}.weight": own[key] for key, name in names.items()})
    tensors = {
        "token_embd.weight": model.model.embed_tokens.weight,
        "output_norm.weight": model.model.norm.weight,
    }
    tensors["output.weight"] = model.lm_head.weight
    for index, block in enumerate(blocks):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
    return tensors


def _block(layer):
    mixer = _kda if layer.block_type == "linear_attention" else _mla
    feed_forward = _experts if hasattr(layer.mlp, "experts") else _mlp
    norms = _renamed(layer, {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"})
    return norms | mixer(layer.self_attn) | feed_forward(layer.mlp)


def _renamed(module, names):
    modules = dict(module.named_modules())
    return {f"{ours}.weight": modules[theirs].weight for theirs, ours in names.items() if theirs in modules}


def _kda(attention):
    taps = zip("qkv", attention.conv1d.weight.chunk(3), strict=True)
    return _renamed(attention, _KDA_NAMES) | {
        **{f"ssm_conv1d_{part}.weight": weight[None] for part, weight in taps},
        "ssm_a": attention.forget_gate.A_log.exp()[:, None],
        "ssm_dt.bias": attention.forget_gate.dt_bias,
    }


def _mla(attention):
    by_head = attention.kv_b_proj.weight.unflatten(0, (attention.num_heads, -1))
    keys, values = by_head.split([attention.qk_nope_head_dim, attention.v_head_dim], dim=1)
    return _renamed(attention, _MLA_NAMES) | {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}


def _mlp(mlp, suffix=""):
    return _renamed(mlp, {f"{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")})


def _experts(moe):
    gate, up = moe.experts.gate_up_proj.chunk(2, dim=1)
    return _mlp(moe.shared_experts, "_shexp") | {
        "ffn_gate_inp.weight": moe.gate.weight,
        "exp_probs_b.bias": moe.gate.e_score_correction_bias,
        "ffn_gate_exps.weight": gate,
        "ffn_up_exps.weight": up,
        "ffn_down_exps.weight": moe.experts.down_proj,
    }
