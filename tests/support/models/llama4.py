"""A small Llama 4 with random weights and no tokenizer."""

import gguf
import numpy as np

from tests.support.models.random_weights import random_tensor, write_gguf

CHUNK = 40  # no multiple of a KV block, so that a block can straddle two chunks
TEMPERATURE_STEP = 24


def random_llama4(
    path, *, layers=4, experts=4, used=1, step=1, width=64, vocab=101, metadata=None, **options
):
    """Scout-like. Maverick-like is `experts=128, step=2`. An entry of None in `metadata` removes one."""
    rng = np.random.default_rng(0)
    hidden, weights = 32, {}

    def add(name, kind, *shape):
        weights[f"{name}.weight"] = random_tensor(rng, kind, shape)

    def add_norm(name):
        values = rng.uniform(0.5, 1.5, width).astype(np.float32)
        weights[f"{name}.weight"] = values, gguf.GGMLQuantizationType.F32

    def add_mlp(pattern, inner, *stack):
        add(pattern.format("gate"), "Q8_0", *stack, inner, width)
        add(pattern.format("up"), "Q4_0", *stack, inner, width)
        add(pattern.format("down"), "Q8_0", *stack, width, inner)

    add("token_embd", "Q8_0", vocab, width)
    add_norm("output_norm")
    add("output", "Q8_0", vocab, width)
    for layer in range(layers):
        add_norm(f"blk.{layer}.attn_norm")
        add_norm(f"blk.{layer}.ffn_norm")
        for name, rows in (("q", 128), ("k", 64), ("v", 64)):
            add(f"blk.{layer}.attn_{name}", "Q8_0", rows, width)
        add(f"blk.{layer}.attn_output", "Q8_0", width, 128)
        if (layer + 1) % step:
            add_mlp(f"blk.{layer}.ffn_{{}}", 2 * hidden)
        else:
            add(f"blk.{layer}.ffn_gate_inp", "F32", experts, width)
            add_mlp(f"blk.{layer}.ffn_{{}}_exps", hidden, experts)
            add_mlp(f"blk.{layer}.ffn_{{}}_shexp", hidden)
    header = {
        "block_count": layers,
        "context_length": 1024,
        "embedding_length": width,
        "feed_forward_length": 2 * hidden,
        "expert_feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": used,
        "interleave_moe_layer_step": step,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": CHUNK,
        "attention.temperature_length": TEMPERATURE_STEP,
    }
    header = {key: value for key, value in (header | (metadata or {})).items() if value is not None}
    return write_gguf(path, weights, header, "llama4", **options)
