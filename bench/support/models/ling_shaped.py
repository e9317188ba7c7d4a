"""These are the shapes and types of Ling-3.0-tiny Q4_K_M, for a file of random weights."""

from bench.support.models.random_files import Keys, RandomTensor, Shape, matrix, mixed_kind, mtp_input, norm
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary

LAYERS, WIDTH, DENSE_HIDDEN, VOCABULARY = 24, 1536, 4608, 157_184
HEADS, HEAD_WIDTH, CONV_TAPS = 16, 128, 4
QUERY_RANK, LATENT_RANK, ROTARY = 256, 512, 64
EXPERTS, EXPERT_HIDDEN = 128, 512
KV_HEADS = [0, 0, 0, 1] * (LAYERS // 4)
KDA_LAYERS = [layer for layer, heads in enumerate(KV_HEADS) if not heads]
HYPERPARAMETERS: Keys = {
    "block_count": LAYERS,
    "context_length": 131_072,
    "embedding_length": WIDTH,
    "feed_forward_length": DENSE_HIDDEN,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "rope.freq_base": 6e6,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "expert_group_count": 8,
    "expert_group_used_count": 4,
    "expert_gating_func": 2,
    "attention.key_length": LATENT_RANK + ROTARY,
    "attention.value_length": HEAD_WIDTH,
    "vocab_size": VOCABULARY,
    "ssm.conv_kernel": CONV_TAPS,
    "kda.head_dim": HEAD_WIDTH,
    "kda.safe_gate": True,
    "kda.gate_lower_bound": -5.0,
    "attention.q_lora_rank": QUERY_RANK,
    "attention.kv_lora_rank": LATENT_RANK,
    "rope.dimension_count": ROTARY,
    "attention.key_length_mla": HEAD_WIDTH + ROTARY,
    "attention.value_length_mla": HEAD_WIDTH,
    "expert_feed_forward_length": EXPERT_HIDDEN,
    "expert_shared_feed_forward_length": EXPERT_HIDDEN,
    "expert_shared_count": 1,
    "leading_dense_block_count": 1,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
}
GENERAL: Keys = {"sampling.top_k": 20, "sampling.top_p": 0.95, "sampling.temp": 1.0, "size_label": "128x1.0B"}
RESIDUAL_GAIN = (2 * LAYERS) ** -0.5  # keeps the token visible to the last routers


def kda_tensors(layer: int) -> list[RandomTensor]:
    block, inner = f"blk.{layer}", HEADS * HEAD_WIDTH
    return [
        *(matrix(f"{block}.{name}", inner, WIDTH) for name in ("attn_q", "attn_k", "ssm_f_a", "ssm_g_a")),
        matrix(f"{block}.attn_v", inner, WIDTH, kind=mixed_kind(KDA_LAYERS.index(layer), len(KDA_LAYERS))),
        *(matrix(f"{block}.ssm_conv1d_{part}", 1, inner, 1, CONV_TAPS, kind="F32") for part in "qkv"),
        matrix(f"{block}.ssm_beta", HEADS, WIDTH),
        RandomTensor(f"{block}.ssm_a", "F32", (HEADS, 1), 0.25, mean=1.0),
        RandomTensor(f"{block}.ssm_dt.bias", "F32", (inner,), 1.5, mean=-3.0),
        norm(f"{block}.ssm_norm", HEAD_WIDTH),
        matrix(f"{block}.attn_output", WIDTH, inner, gain=RESIDUAL_GAIN),
    ]


def mla_tensors(layer: int) -> list[RandomTensor]:
    block = f"blk.{layer}"
    return [
        matrix(f"{block}.attn_q_a", QUERY_RANK, WIDTH),
        norm(f"{block}.attn_q_a_norm", QUERY_RANK),
        matrix(f"{block}.attn_q_b", HEADS * (HEAD_WIDTH + ROTARY), QUERY_RANK),
        matrix(f"{block}.attn_kv_a_mqa", LATENT_RANK + ROTARY, WIDTH),
        norm(f"{block}.attn_kv_a_norm", LATENT_RANK),
        # Stored transposed: the keys that it stands for sum over the latent.
        RandomTensor(f"{block}.attn_k_b.weight", "Q5_0", (HEADS, LATENT_RANK, HEAD_WIDTH), LATENT_RANK**-0.5),
        matrix(f"{block}.attn_v_b", HEADS, HEAD_WIDTH, LATENT_RANK),
        matrix(f"{block}.attn_gate", HEADS, WIDTH),
        matrix(f"{block}.attn_output", WIDTH, HEADS * HEAD_WIDTH, gain=RESIDUAL_GAIN),
    ]


def feed_forward_tensors(layer: int) -> list[RandomTensor]:
    block, down_kind = f"blk.{layer}", mixed_kind(layer, LAYERS)

    def mlp(suffix: str, hidden: int, *stack: int) -> list[RandomTensor]:
        return [
            matrix(f"{block}.ffn_gate{suffix}", *stack, hidden, WIDTH),
            matrix(f"{block}.ffn_up{suffix}", *stack, hidden, WIDTH),
            matrix(f"{block}.ffn_down{suffix}", *stack, WIDTH, hidden, kind=down_kind, gain=RESIDUAL_GAIN),
        ]

    if layer == 0:
        return mlp("", DENSE_HIDDEN)
    return [
        matrix(f"{block}.ffn_gate_inp", EXPERTS, WIDTH, kind="F32"),
        RandomTensor(f"{block}.exp_probs_b.bias", "F32", (EXPERTS,), 0.005),
        *mlp("_exps", EXPERT_HIDDEN, EXPERTS),
        *mlp("_shexp", EXPERT_HIDDEN),
    ]


def all_tensors() -> list[RandomTensor]:
    """Returns the tensors in the order of the real file."""
    tensors = [
        matrix("output", VOCABULARY, WIDTH, kind="Q6_K"),
        norm("output_norm", WIDTH),
        RandomTensor("token_embd.weight", "Q4_K", (VOCABULARY, WIDTH), 1.0),
    ]
    for layer in range(LAYERS):
        norms = [norm(f"blk.{layer}.{name}", WIDTH) for name in ("attn_norm", "ffn_norm")]
        mixer = kda_tensors(layer) if layer in KDA_LAYERS else mla_tensors(layer)
        tensors += sorted(norms + mixer + feed_forward_tensors(layer), key=lambda tensor: tensor.name)
    return tensors


def ling_tiny(mtp: bool = False) -> Shape:
    """Returns the shape. With `mtp` it also has a head, as the larger Ling models do."""
    vocabulary = SyntheticVocabulary(VOCABULARY, "bailingmoe2", first_control=156_891)
    keys, tensors = HYPERPARAMETERS, all_tensors()
    if mtp:
        keys = {
            **keys,
            "block_count": LAYERS + 1,
            "nextn_predict_layers": 1,
            "attention.head_count_kv": [*KV_HEADS, 1],
        }
        tensors += [
            norm(f"blk.{LAYERS}.{name}", WIDTH) for name in ("attn_norm", "ffn_norm", "layer_output_norm")
        ]
        tensors += [*mtp_input(LAYERS, WIDTH), *mla_tensors(LAYERS), *feed_forward_tensors(LAYERS)]
    return Shape("Ling-3.0-tiny", "bailingmoe3", keys, tensors, vocabulary, general=GENERAL)
