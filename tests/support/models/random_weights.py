"""GGUF files with random weights, in any type, written by the gguf package."""

import gguf
import numpy as np

from pipe.formats.gguf.reader import open_gguf
from tests.support.models.gguf_packages import block_sizes, dequantize, type_named

# Where a block keeps its float16 scales. All its other bytes are valid whatever they hold.
_SCALE_OFFSETS = {
    "Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "IQ4_NL": [0],
    "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208],
    "IQ4_XS": [0], "IQ3_S": [0], "IQ3_XXS": [0], "IQ2_S": [0], "IQ2_XS": [0], "IQ2_XXS": [0], "IQ1_S": [0],
    "Q2_0": [0],
    "IQ1_M": [], "MXFP4": [], "NVFP4": [],  # theirs are stored in other ways
}  # fmt: skip

# For a vocabulary of 259.
BYTE_TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256],
    "tokenizer.ggml.scores": [0.0] * 259,
}


def random_tensor(rng, kind, shape, fill=None):
    """Weights of about 1 / sqrt(columns), as (bytes, type). `fill` sets every byte but the scales."""
    ggml_type = type_named(kind)
    size = shape[-1] ** -0.5
    if kind == "F8_E4M3":
        return _to_e4m3(rng.normal(0, size, shape)), ggml_type
    if kind not in _SCALE_OFFSETS:
        return gguf.quantize(rng.normal(0, size, shape).astype(np.float32), ggml_type), ggml_type
    block_values, block_bytes = block_sizes(kind)
    blocks = rng.integers(0, 256, (np.prod(shape) // block_values, block_bytes), np.uint8)
    if fill is not None:
        blocks[:] = fill
    scales = rng.uniform(0.5, 1, (len(blocks), 2)) * rng.choice([-1, 1], (len(blocks), 2))

    def set_scales(factor):
        for column, offset in enumerate(_SCALE_OFFSETS[kind]):
            blocks[:, offset : offset + 2] = (scales[:, [column]] * factor).astype(np.float16).view(np.uint8)
        if kind == "IQ1_M":  # the top nibbles of the last four 16-bit words
            nibbles = (scales[:, :1] * factor).astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        if kind == "MXFP4":
            blocks[:, 0] = np.round(128 + np.log2(abs(scales[:, 0]) * factor))
        if kind == "NVFP4":
            blocks[:, :4] = _to_e4m3(abs(scales[:, [0, 1, 0, 1]]) * [1, 1, 0.5, 1.5] * factor)

    set_scales(1)
    set_scales(size / np.sqrt(np.mean(dequantize(blocks, ggml_type) ** 2)))
    return blocks.reshape(*shape[:-1], -1), ggml_type


def _to_e4m3(values):
    """Rounds magnitudes up, so that none becomes 0."""
    codes = np.arange(127)
    levels = np.where(codes < 8, codes, 8 + codes % 8) * 2.0 ** (np.maximum(codes // 8, 1) - 10)
    return (np.searchsorted(levels, abs(values)) + 128 * (values < 0)).astype(np.uint8)


def write_gguf(path, tensors, metadata=None, architecture="llama", other_keys=None):
    """`metadata` is the architecture's own; `other_keys` go by their full names."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (other_keys or {}).items():
        value = value if isinstance(value, str | int) else list(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in (metadata or {}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add(f"{architecture}.{key}", value)
    for name, (data, ggml_type) in tensors.items():
        shape = data.shape
        if data.dtype == np.uint8:  # the writer would look the type up, and does not know them all
            block_values, block_bytes = block_sizes(ggml_type.name)
            data, shape = data.view(np.int8), (*shape[:-1], shape[-1] // block_bytes * block_values)
        writer.add_tensor(name, data, shape, ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return open_gguf(path)


def random_moe(path, *, layers=4, vocab=101, metadata=None, tensors=None, **options):
    """A small Mixtral with a mix of types and no tokenizer. An entry of None in `tensors` removes one."""
    rng = np.random.default_rng(0)
    width, hidden, experts = 256, 96, 6

    def norm():
        return rng.uniform(0.5, 1.5, width).astype(np.float32), gguf.GGMLQuantizationType.F32

    weights = {
        "token_embd.weight": random_tensor(rng, "Q4_K", (vocab, width)),
        "output_norm.weight": norm(),
        "output.weight": random_tensor(rng, "Q6_K", (vocab, width)),
    }
    for layer in range(layers):
        weights |= {f"blk.{layer}.{name}.weight": norm() for name in ("attn_norm", "ffn_norm")}
        for name, kind, shape in (
            ("attn_q", "Q4_K", (width, width)),
            ("attn_k", "F16", (width // 2, width)),
            ("attn_v", "Q6_K", (width // 2, width)),
            ("attn_output", "Q8_0", (width, width)),
            ("ffn_gate_inp", "F32", (experts, width)),
            ("ffn_gate_exps", "Q4_K", (experts, hidden, width)),
            ("ffn_up_exps", "Q3_K", (experts, hidden, width)),
            ("ffn_down_exps", "Q5_0", (experts, width, hidden)),
        ):
            weights[f"blk.{layer}.{name}.weight"] = random_tensor(rng, kind, shape)
    header = {
        "block_count": layers,
        "context_length": 1024,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "expert_count": experts,
        "expert_used_count": 2,
    }
    weights = {name: tensor for name, tensor in (weights | (tensors or {})).items() if tensor is not None}
    return write_gguf(path, weights, header | (metadata or {}), **options)


def random_mixed_moe(path, **options):
    """The same, with larger experts in layer 1, so that a cache needs two size classes."""
    larger = random_tensor(np.random.default_rng(1), "F16", (6, 256, 96))
    return random_moe(path, tensors={"blk.1.ffn_down_exps.weight": larger}, **options)
