"""Writes a 4.5 GiB GGUF of random weights with the shapes and types of Ling-3.0-tiny Q4_K_M.

It serves to measure speed and memory. Its vocabulary is synthetic, and the text it generates is noise.
"""

import argparse
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from bench.random_blocks import random_blocks
from pipe.progress import progress

ARCHITECTURE = "bailingmoe3"
LAYERS, WIDTH, DENSE_HIDDEN, VOCABULARY = 24, 1536, 4608, 157_184
HEADS, HEAD_WIDTH, CONV_TAPS = 16, 128, 4
QUERY_RANK, LATENT_RANK, ROTARY = 256, 512, 64
EXPERTS, EXPERT_HIDDEN = 128, 512
KV_HEADS = [0, 0, 0, 1] * (LAYERS // 4)
KDA_LAYERS = [layer for layer, heads in enumerate(KV_HEADS) if not heads]
HYPERPARAMETERS: dict[str, bool | int | float | list[int]] = {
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
BEGIN, PADDING, END = 156_891, 156_892, 156_895
CONTROL_TOKENS = {
    BEGIN: "<|startoftext|>",
    PADDING: "<|endoftext|>",
    END: "<|role_end|>",
    157_151: "<role>",
    157_152: "</role>",
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<role>{{ message.role | upper }}</role>{{ message.content }}<|role_end|>"
    "{% endfor %}{% if add_generation_prompt %}<role>ASSISTANT</role>{% endif %}"
)
LONGEST_TOKEN_BYTES = 15
WEIGHTS_PER_WRITE = 1 << 22
RESIDUAL_GAIN = (2 * LAYERS) ** -0.5  # keeps the token visible to the last routers


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0

    @property
    def size(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // block_weights * block_bytes

    def pieces(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        total = math.prod(self.shape)
        for start in range(0, total, WEIGHTS_PER_WRITE):
            count = min(WEIGHTS_PER_WRITE, total - start)
            if self.kind == "F32":
                reach = self.deviation * math.sqrt(3)
                yield rng.uniform(self.mean - reach, self.mean + reach, count).astype(np.float32)
            else:
                yield random_blocks(rng, self.kind, count, self.deviation)


def matrix(name: str, *shape: int, kind: str = "Q4_K", gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", kind, shape, gain / math.sqrt(shape[-1]))


def norm(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", "F32", (width,), 0.05, mean=1.0)


def mixed_kind(index: int, count: int) -> str:
    """Q4_K_M spends more bits on the first eighth, the last eighth and every third one between."""
    more_bits = index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
    return "Q6_K" if more_bits else "Q4_K"


def kda_tensors(layer: int) -> list[Tensor]:
    block, inner = f"blk.{layer}", HEADS * HEAD_WIDTH
    return [
        *(matrix(f"{block}.{name}", inner, WIDTH) for name in ("attn_q", "attn_k", "ssm_f_a", "ssm_g_a")),
        matrix(f"{block}.attn_v", inner, WIDTH, kind=mixed_kind(KDA_LAYERS.index(layer), len(KDA_LAYERS))),
        *(matrix(f"{block}.ssm_conv1d_{part}", 1, inner, 1, CONV_TAPS, kind="F32") for part in "qkv"),
        matrix(f"{block}.ssm_beta", HEADS, WIDTH),
        Tensor(f"{block}.ssm_a", "F32", (HEADS, 1), 0.25, mean=1.0),
        Tensor(f"{block}.ssm_dt.bias", "F32", (inner,), 1.5, mean=-3.0),
        norm(f"{block}.ssm_norm", HEAD_WIDTH),
        matrix(f"{block}.attn_output", WIDTH, inner, gain=RESIDUAL_GAIN),
    ]


def mla_tensors(layer: int) -> list[Tensor]:
    block = f"blk.{layer}"
    return [
        matrix(f"{block}.attn_q_a", QUERY_RANK, WIDTH),
        norm(f"{block}.attn_q_a_norm", QUERY_RANK),
        matrix(f"{block}.attn_q_b", HEADS * (HEAD_WIDTH + ROTARY), QUERY_RANK),
        matrix(f"{block}.attn_kv_a_mqa", LATENT_RANK + ROTARY, WIDTH),
        norm(f"{block}.attn_kv_a_norm", LATENT_RANK),
        # Stored transposed: the keys that it stands for sum over the latent.
        Tensor(f"{block}.attn_k_b.weight", "Q5_0", (HEADS, LATENT_RANK, HEAD_WIDTH), LATENT_RANK**-0.5),
        matrix(f"{block}.attn_v_b", HEADS, HEAD_WIDTH, LATENT_RANK),
        matrix(f"{block}.attn_gate", HEADS, WIDTH),
        matrix(f"{block}.attn_output", WIDTH, HEADS * HEAD_WIDTH, gain=RESIDUAL_GAIN),
    ]


def feed_forward_tensors(layer: int) -> list[Tensor]:
    block, down_kind = f"blk.{layer}", mixed_kind(layer, LAYERS)

    def mlp(suffix: str, hidden: int, *stack: int) -> list[Tensor]:
        return [
            matrix(f"{block}.ffn_gate{suffix}", *stack, hidden, WIDTH),
            matrix(f"{block}.ffn_up{suffix}", *stack, hidden, WIDTH),
            matrix(f"{block}.ffn_down{suffix}", *stack, WIDTH, hidden, kind=down_kind, gain=RESIDUAL_GAIN),
        ]

    if layer == 0:
        return mlp("", DENSE_HIDDEN)
    return [
        matrix(f"{block}.ffn_gate_inp", EXPERTS, WIDTH, kind="F32"),
        Tensor(f"{block}.exp_probs_b.bias", "F32", (EXPERTS,), 0.005),
        *mlp("_exps", EXPERT_HIDDEN, EXPERTS),
        *mlp("_shexp", EXPERT_HIDDEN),
    ]


def all_tensors() -> list[Tensor]:
    """In the order of the real file."""
    tensors = [
        matrix("output", VOCABULARY, WIDTH, kind="Q6_K"),
        norm("output_norm", WIDTH),
        Tensor("token_embd.weight", "Q4_K", (VOCABULARY, WIDTH), 1.0),
    ]
    for layer in range(LAYERS):
        norms = [norm(f"blk.{layer}.{name}", WIDTH) for name in ("attn_norm", "ffn_norm")]
        mixer = kda_tensors(layer) if layer in KDA_LAYERS else mla_tensors(layer)
        tensors += sorted(norms + mixer + feed_forward_tensors(layer), key=lambda tensor: tensor.name)
    return tensors


def synthetic_merges(count: int) -> list[tuple[bytes, bytes]]:
    """Joins of earlier tokens into made-up Latin and Han words, the short ones first."""
    rng = random.Random(0)
    merges: dict[bytes, tuple[bytes, bytes]] = {}
    latin = [bytes([letter]) for letter in b"etaoinshrdlcumwfgypbvkjxqz"]
    for left in [b" ", *latin]:
        merges |= {left + right: (left, right) for right in latin}
    latin += merges
    han = [chr(0x4E00 + index).encode() for index in range(5000)]
    for character in han:
        merges[character[:2]] = character[:1], character[1:2]
        merges[character] = character[:2], character[2:]
    while len(merges) < count:
        words = han if rng.random() < 0.25 else latin
        left, right = (words[int(len(words) * rng.random() ** 6)] for _ in range(2))
        word = left + right
        if len(word) <= LONGEST_TOKEN_BYTES and not right.startswith(b" ") and word not in merges:
            merges[word] = left, right
            words.append(word)
    return list(merges.values())


def add_vocabulary(writer: gguf.GGUFWriter) -> None:
    hidden_bytes = [*range(33), *range(127, 161), 173]
    stand_ins = {byte: 256 + index for index, byte in enumerate(hidden_bytes)}

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(stand_ins)

    merges = synthetic_merges(BEGIN - 256)
    words = [bytes([byte]) for byte in range(256)] + [left + right for left, right in merges]
    controls = [CONTROL_TOKENS.get(token, f"<|reserved_{token}|>") for token in range(BEGIN, VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("bailingmoe2")
    writer.add_token_list([*map(spell, words), *controls])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * len(controls))
    writer.add_token_merges([f"{spell(left)} {spell(right)}" for left, right in merges])
    writer.add_bos_token_id(BEGIN)
    writer.add_eos_token_id(END)
    writer.add_pad_token_id(PADDING)
    writer.add_add_bos_token(False)
    writer.add_add_eos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def write_header(path: Path, tensors: list[Tensor]) -> None:
    writer = gguf.GGUFWriter(path, ARCHITECTURE)
    writer.add_type("model")
    writer.add_int32("general.sampling.top_k", 20)
    writer.add_float32("general.sampling.top_p", 0.95)
    writer.add_float32("general.sampling.temp", 1.0)
    writer.add_name("Random weights in the shape of Ling-3.0-tiny")
    writer.add_size_label("128x1.0B")
    for key, value in HYPERPARAMETERS.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{ARCHITECTURE}.{key}", value, kind)
    add_vocabulary(writer)
    writer.add_quantization_version(2)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    for tensor in tensors:
        ggml_type = gguf.GGMLQuantizationType[tensor.kind]
        # Any dtype but uint8 tells the writer that the shape counts weights, not bytes.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def write_model(path: Path) -> None:
    tensors, rng = all_tensors(), np.random.default_rng(0)
    write_header(path, tensors)
    with path.open("ab") as file, progress("writing", sum(tensor.size for tensor in tensors)) as advance:
        for tensor in tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for piece in tensor.pieces(rng):
                advance(file.write(piece.data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the GGUF file to create")
    output = parser.parse_args().output
    if output.exists():
        raise SystemExit(f"{output} already exists")
    partial = output.with_name(f"{output.name}.partial")
    try:
        write_model(partial)
        partial.rename(output)
    except OSError as error:
        raise SystemExit(f"cannot write {output}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
