"""This is a dense `qwen35` shape of four billion weights in Q4_K_M, with an MTP head, for random weights."""

from bench.support.models.random_files import Keys, RandomTensor, Shape, matrix, mixed_kind, mtp_input, norm
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary

LAYERS, WIDTH, HIDDEN, VOCABULARY = 32, 2560, 9216, 248_320
HEADS, KV_HEADS, HEAD_WIDTH, ATTENTION_PERIOD = 16, 4, 256, 4
KEY_HEADS, VALUE_HEADS, STATE_WIDTH, CONV_TAPS = 16, 32, 128, 4
HYPERPARAMETERS: Keys = {
    "block_count": LAYERS + 1,
    "nextn_predict_layers": 1,
    "context_length": 262_144,
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_WIDTH,
    "attention.value_length": HEAD_WIDTH,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "rope.freq_base": 1e7,
    "full_attention_interval": ATTENTION_PERIOD,
    "ssm.conv_kernel": CONV_TAPS,
    "ssm.state_size": STATE_WIDTH,
    "ssm.group_count": KEY_HEADS,
    "ssm.time_step_rank": VALUE_HEADS,
    "ssm.inner_size": VALUE_HEADS * STATE_WIDTH,
}
RESIDUAL_GAIN = (2 * LAYERS) ** -0.5


def _attention(block: str, more_bits: str) -> list[RandomTensor]:
    return [
        matrix(f"{block}.attn_q", 2 * HEADS * HEAD_WIDTH, WIDTH),
        matrix(f"{block}.attn_k", KV_HEADS * HEAD_WIDTH, WIDTH),
        matrix(f"{block}.attn_v", KV_HEADS * HEAD_WIDTH, WIDTH, kind=more_bits),
        *(norm(f"{block}.attn_{part}_norm", HEAD_WIDTH) for part in "qk"),
        matrix(f"{block}.attn_output", WIDTH, HEADS * HEAD_WIDTH, gain=RESIDUAL_GAIN),
    ]


def _delta_net(block: str, more_bits: str) -> list[RandomTensor]:
    inner, mixed = VALUE_HEADS * STATE_WIDTH, (VALUE_HEADS + 2 * KEY_HEADS) * STATE_WIDTH
    return [
        matrix(f"{block}.attn_qkv", mixed, WIDTH, kind=more_bits),
        matrix(f"{block}.attn_gate", inner, WIDTH),
        *(matrix(f"{block}.ssm_{part}", VALUE_HEADS, WIDTH) for part in ("alpha", "beta")),
        matrix(f"{block}.ssm_conv1d", mixed, CONV_TAPS, kind="F32"),
        RandomTensor(f"{block}.ssm_a", "F32", (VALUE_HEADS,), 0.01, mean=-0.1),
        RandomTensor(f"{block}.ssm_dt.bias", "F32", (VALUE_HEADS,), 0.01),
        norm(f"{block}.ssm_norm", STATE_WIDTH),
        matrix(f"{block}.ssm_out", WIDTH, inner, gain=RESIDUAL_GAIN),
    ]


def _layer(layer: int) -> list[RandomTensor]:
    block, more_bits = f"blk.{layer}", mixed_kind(layer, LAYERS)
    attends = layer == LAYERS or (layer + 1) % ATTENTION_PERIOD == 0
    return [
        *(norm(f"{block}.{name}", WIDTH) for name in ("attn_norm", "post_attention_norm")),
        *(_attention if attends else _delta_net)(block, more_bits),
        *(matrix(f"{block}.ffn_{part}", HIDDEN, WIDTH) for part in ("gate", "up")),
        matrix(f"{block}.ffn_down", WIDTH, HIDDEN, kind=more_bits, gain=RESIDUAL_GAIN),
    ]


def qwen35_dense() -> Shape:
    tensors = [
        matrix("output", VOCABULARY, WIDTH, kind="Q6_K"),
        norm("output_norm", WIDTH),
        RandomTensor("token_embd.weight", "Q4_K", (VOCABULARY, WIDTH), 1.0),
        *(tensor for layer in range(LAYERS + 1) for tensor in _layer(layer)),
        *mtp_input(LAYERS, WIDTH),
        norm(f"blk.{LAYERS}.nextn.shared_head_norm", WIDTH),
    ]
    vocabulary = SyntheticVocabulary(VOCABULARY, "qwen2", first_control=VOCABULARY - 64)
    return Shape("a dense Qwen 3.5", "qwen35", HYPERPARAMETERS, tensors, vocabulary)
