"""A small random mixture whose matrices have scales of their own, and the same weights in plain float32."""

import numpy as np

from tests.support.models.gguf_packages import dequantize
from tests.support.models.random_weights import random_tensor, write_gguf

WIDTH, HIDDEN, EXPERTS, VOCAB = 64, 128, 6, 101
HEADER = {
    "block_count": 2,
    "context_length": 256,
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "expert_count": EXPERTS,
    "expert_used_count": 2,
}
MATRICES = {
    "token_embd": ("F8_E4M3", VOCAB, WIDTH),
    "output": ("NVFP4", VOCAB, WIDTH),
    "blk.0.attn_q": ("NVFP4", WIDTH, WIDTH),
    "blk.0.attn_k": ("NVFP4", 32, WIDTH),
    "blk.0.attn_v": ("NVFP4", 32, WIDTH),
    "blk.0.attn_output": ("Q2_0", WIDTH, WIDTH),
    "blk.0.ffn_gate_inp": ("F8_E4M3", EXPERTS, WIDTH),
    "blk.0.ffn_gate_exps": ("NVFP4", EXPERTS, HIDDEN, WIDTH),
    "blk.0.ffn_up_exps": ("NVFP4", EXPERTS, HIDDEN, WIDTH),
    "blk.0.ffn_down_exps": ("Q2_0", EXPERTS, WIDTH, HIDDEN),
    "blk.1.attn_qkv": ("F8_E4M3", WIDTH + 64, WIDTH),
    "blk.1.attn_output": ("F8_E4M3", WIDTH, WIDTH),
    "blk.1.ffn_gate_inp": ("F8_E4M3", EXPERTS, WIDTH),
    "blk.1.ffn_gate_up_exps": ("F8_E4M3", EXPERTS, 2 * HIDDEN, WIDTH),
    "blk.1.ffn_down_exps": ("NVFP4", EXPERTS, WIDTH, HIDDEN),
}
NORMS = ("output_norm", *(f"blk.{layer}.{name}_norm" for layer in range(2) for name in ("attn", "ffn")))


def scaled_tensors():
    """No scale is near 1, and each expert has another."""
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": (rng.uniform(0.5, 1.5, WIDTH).astype("f4"), None) for name in NORMS}
    for name, (kind, *shape) in MATRICES.items():
        count = shape[0] if len(shape) == 3 else 1
        scales = (
            rng.permutation([0.3, 0.5, 0.7, 1.4, 1.7, 2][:count]) if count > 1 else rng.uniform(1.3, 1.7, 1)
        )
        tensors[f"{name}.weight"] = random_tensor(rng, kind, shape)
        tensors[f"{name}.scale"] = scales.astype("f4"), None
        tensors[f"{name}.input_scale"] = np.full(count, 0.01, "f4"), None
    return tensors | {f"blk.0.attn_{part}.{part}_scale": (np.float32([0.02]), None) for part in "kv"}


def write_scaled(path, changes=None):
    """An entry of None in `changes` removes a tensor."""
    tensors = scaled_tensors() | (changes or {})
    return write_gguf(path, {name: tensor for name, tensor in tensors.items() if tensor}, HEADER)


def write_multiplied_out(path):
    stored = scaled_tensors()
    tensors = {f"{name}.weight": stored[f"{name}.weight"] for name in NORMS}
    for name in MATRICES:
        weights = (dequantize(*stored[f"{name}.weight"]).T * stored[f"{name}.scale"][0]).T
        tensors[f"{name}.weight"] = np.ascontiguousarray(weights), None
    return write_gguf(path, tensors, HEADER)
