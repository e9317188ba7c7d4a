"""These are the shapes and types of well-known models, for files of random weights."""

from dataclasses import dataclass, field

import gguf

from bench.support.models.random_files import Keys, RandomTensor, Shape, matrix, mixed_kind, norm
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """This describes a model with grouped-query attention, and an MLP or an MoE layer in each block."""

    name: str
    architecture: str = "llama"
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int = 128
    hidden: int
    context: int
    rope_base: float = 5e5
    vocabulary: SyntheticVocabulary
    experts: int = 0
    used: int = 0
    expert_hidden: int = 0
    moe_period: int = 1
    shared_expert: bool = False
    rope_divisors: bool = False
    two_bits: bool = False  # Q2_K rather than Q4_K_M
    more_keys: Keys = field(default_factory=dict)

    def shape(self) -> Shape:
        keys = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": self.head_width,
            "rope.freq_base": self.rope_base,
            "vocab_size": self.vocabulary.size,
            **({"expert_count": self.experts, "expert_used_count": self.used} if self.experts else {}),
            **self.more_keys,
        }
        tensors = [
            matrix("output", self.vocabulary.size, self.width, kind="Q6_K"),
            norm("output_norm", self.width),
            *([norm("rope_freqs", self.head_width // 2)] if self.rope_divisors else []),
            RandomTensor("token_embd.weight", self._usual, (self.vocabulary.size, self.width), 1.0),
            *(tensor for layer in range(self.layers) for tensor in self._layer(layer)),
        ]
        file_type = gguf.LlamaFileType["MOSTLY_Q2_K" if self.two_bits else "MOSTLY_Q4_K_M"]
        return Shape(self.name, self.architecture, keys, tensors, self.vocabulary, file_type)

    @property
    def _usual(self) -> str:
        return "Q2_K" if self.two_bits else "Q4_K"

    def _layer(self, layer: int) -> list[RandomTensor]:
        block, usual, mixed = f"blk.{layer}", self._usual, mixed_kind(layer, self.layers)
        values, output, down = ("Q4_K", "Q3_K", "Q3_K") if self.two_bits else (mixed, usual, mixed)
        inner, kv_width = self.heads * self.head_width, self.kv_heads * self.head_width
        gain = (2 * self.layers) ** -0.5  # keeps the token visible to the last routers

        def mlp(suffix: str, hidden: int, *stack: int) -> list[RandomTensor]:
            return [
                matrix(f"{block}.ffn_gate{suffix}", *stack, hidden, self.width, kind=usual),
                matrix(f"{block}.ffn_up{suffix}", *stack, hidden, self.width, kind=usual),
                matrix(f"{block}.ffn_down{suffix}", *stack, self.width, hidden, kind=down, gain=gain),
            ]

        tensors = [
            *(norm(f"{block}.{name}", self.width) for name in ("attn_norm", "ffn_norm")),
            matrix(f"{block}.attn_q", inner, self.width, kind=usual),
            matrix(f"{block}.attn_k", kv_width, self.width, kind=usual),
            matrix(f"{block}.attn_v", kv_width, self.width, kind=values),
            matrix(f"{block}.attn_output", self.width, inner, kind=output, gain=gain),
        ]
        if not self.experts or (layer + 1) % self.moe_period:
            tensors += mlp("", self.hidden)
        else:
            tensors.append(matrix(f"{block}.ffn_gate_inp", self.experts, self.width, kind="F32"))
            tensors += mlp("_exps", self.expert_hidden, self.experts)
            tensors += mlp("_shexp", self.expert_hidden) if self.shared_expert else []
        return sorted(tensors, key=lambda tensor: tensor.name)


def _llama4(name: str, context: int, experts: int, moe_period: int) -> Transformer:
    return Transformer(
        name=f"Llama 4 {name}",
        architecture="llama4",
        layers=48,
        width=5120,
        heads=40,
        kv_heads=8,
        hidden=16384,
        context=context,
        vocabulary=SyntheticVocabulary(202_048, "llama4", first_control=200_000),
        experts=experts,
        used=1,
        expert_hidden=8192,
        moe_period=moe_period,
        shared_expert=True,
        rope_divisors=name == "Scout",
        more_keys={"expert_feed_forward_length": 8192, "interleave_moe_layer_step": moe_period},
    )


MODELS = {
    "scout": _llama4("Scout", context=10_485_760, experts=16, moe_period=1),
    "maverick": _llama4("Maverick", context=1_048_576, experts=128, moe_period=2),
    "tinyllama": Transformer(
        name="TinyLlama 1.1B",
        layers=22,
        width=2048,
        heads=32,
        kv_heads=4,
        head_width=64,
        hidden=5632,
        context=2048,
        rope_base=1e4,
        vocabulary=SyntheticVocabulary(32_000, "llama-bpe", first_control=31_936),
        two_bits=True,
    ),
    "llama3-8b": Transformer(
        name="Llama 3 8B",
        layers=32,
        width=4096,
        heads=32,
        kv_heads=8,
        hidden=14336,
        context=8192,
        vocabulary=SyntheticVocabulary(128_256, "llama-bpe", first_control=128_000),
    ),
    "30b-a3b": Transformer(
        name="a 30B-A3B mixture",
        layers=48,
        width=2048,
        heads=32,
        kv_heads=4,
        hidden=768,
        context=40_960,
        rope_base=1e6,
        vocabulary=SyntheticVocabulary(151_936, "qwen2", first_control=151_643),
        experts=128,
        used=8,
        expert_hidden=768,
    ),
}

TINY = Transformer(
    name="a tiny llama",
    layers=2,
    width=256,
    heads=4,
    kv_heads=2,
    head_width=64,
    hidden=256,
    context=256,
    vocabulary=SyntheticVocabulary(6400, "llama-bpe", first_control=6336),
)
