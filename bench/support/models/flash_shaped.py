"""These are the shapes of Qwen3.8-Flash-Next, GLM-5.3-Flash and DeepSeek-V4-Flash, for random weights.

DeepSeek's experts are MXFP4, as published, and its other matrices Q8_0.
The others' are Q4_K where the rows allow.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from bench.support.models.random_files import Keys, RandomTensor, Shape, matrix, norm
from bench.support.models.synthetic_vocabulary import SyntheticVocabulary
from pipe.units import round_up

_STREAMS, _CONTROL_TOKENS, _NGRAM_HEADS = 4, 64, 16
_SINKHORN: Keys = {"hyper_connection.sinkhorn_iterations": 20, "hyper_connection.epsilon": 1e-6}


@dataclass(frozen=True)
class FlashSizes:
    """These sizes may be smaller than the real model's. Its widths are divided by `narrowing`."""

    layers: int
    experts: int
    vocabulary: int
    leading_layers: int = 0  # that are dense, or have only a window
    ngram_rows: int = 0  # of each head
    budget: int = 2048  # tokens that an indexer selects
    narrowing: int = 1


class _Block:
    """This makes the tensors whose names share a prefix."""

    def __init__(self, prefix: str, sizes: FlashSizes, width: int, kind: str = "Q4_K") -> None:
        self._prefix, self._sizes, self._width, self._kind = prefix, sizes, width, kind

    def matrices(self, shapes: dict[str, tuple[int, ...]], kind: str = "") -> Iterator[RandomTensor]:
        for name, shape in shapes.items():
            own = kind or self._kind
            # The small gain keeps the token visible to the last routers.
            gain = (2 * self._sizes.layers) ** -0.5 if shape[-2] == self._width else 1
            yield matrix(
                self._prefix + name,
                *shape,
                kind="Q5_0" if own == "Q4_K" and shape[-1] % 256 else own,
                gain=gain,
            )

    def norms(self, widths: dict[str, int]) -> Iterator[RandomTensor]:
        return (norm(self._prefix + name, width) for name, width in widths.items())

    def vector(self, name: str, width: int, mean: float = 0.0) -> RandomTensor:
        return RandomTensor(self._prefix + name, "F32", (width,), 0.01, mean)

    def mlp(self, suffix: str, hidden: int, *stack: int, kind: str = "") -> Iterator[RandomTensor]:
        shapes = dict.fromkeys((f"ffn_gate{suffix}", f"ffn_up{suffix}"), (*stack, hidden, self._width))
        return self.matrices(shapes | {f"ffn_down{suffix}": (*stack, self._width, hidden)}, kind)

    def moe(self, hidden: int, kind: str = "") -> Iterator[RandomTensor]:
        yield from self.matrices({"ffn_gate_inp": (self._sizes.experts, self._width)}, "F32")
        yield from (*self.mlp("_exps", hidden, self._sizes.experts, kind=kind), *self.mlp("_shexp", hidden))

    def sinkhorn(self, name: str, mixes: int = _STREAMS * (2 + _STREAMS)) -> Iterator[RandomTensor]:
        yield from self.matrices({f"{name}_fn": (mixes, _STREAMS * self._width)}, "F32")
        yield self.vector(f"{name}_base.weight", mixes)
        yield self.vector(f"{name}_scale.weight", 3 if mixes > _STREAMS else 1, mean=1.0)


def _shape(name: str, architecture: str, sizes: FlashSizes, keys: Keys, tensors: list[RandomTensor]) -> Shape:
    width, size = keys["embedding_length"], sizes.vocabulary
    assert isinstance(width, int)
    common = {
        "block_count": sizes.layers,
        "vocab_size": size,
        "expert_count": sizes.experts,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.key_length": 128,
        "hyper_connection.count": _STREAMS,
    }
    kinds = ("Q8_0", "Q8_0") if architecture == "deepseek4" or width % 256 else ("Q4_K", "Q6_K")
    ends = [
        RandomTensor("token_embd.weight", kinds[0], (size, width), 1.0),
        matrix("output", size, width, kind=kinds[1]),
    ]
    vocabulary = SyntheticVocabulary(size, "qwen2", size - _CONTROL_TOKENS)
    return Shape(name, architecture, {**common, **keys}, ends + tensors, vocabulary)


def qwen(sizes: FlashSizes) -> Shape:
    width, hidden = 2560 // sizes.narrowing, max(640 // sizes.narrowing, 32)
    heads, value_heads, key_heads = (max(count // sizes.narrowing, 2) for count in (24, 48, 16))
    wide, inner, mixed = _STREAMS * width, 128 * value_heads, 128 * (value_heads + 2 * key_heads)
    row = round_up(width // _NGRAM_HEADS, 32)
    keys: Keys = {
        "context_length": 262_144,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "expert_used_count": min(10, sizes.experts // 2),
        "expert_feed_forward_length": hidden,
        "expert_shared_feed_forward_length": hidden,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": inner,
        "hyper_connection.low_rank": 320,
        "attention.indexer.head_count": 4,
        "attention.indexer.top_k": sizes.budget,
        "attention.compress_ratios": [0, 0, 0, 4] * (sizes.layers // 4),
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": _NGRAM_HEADS // 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": sizes.vocabulary - 1,
        "ple.layer_multipliers": [3**27, 5**18, 7**15],
        "ple.head_offsets": [head * sizes.ngram_rows for head in range(_NGRAM_HEADS)],
        "ple.head_vocab_sizes": [sizes.ngram_rows - head for head in range(_NGRAM_HEADS)],
        "embedding_length_per_layer_input": row,
    }

    def mixer(block: _Block, name: str, injects: bool = True) -> Iterator[RandomTensor]:
        yield from block.norms({f"{name}_norm": wide})
        yield from block.matrices({f"{name}_down": (320, wide), f"{name}_up": (wide, 320)})
        yield from block.matrices({f"{name}_inject": (_STREAMS, wide)} if injects else {})

    def layer(index: int) -> Iterator[RandomTensor]:
        block = _Block(f"blk.{index}.", sizes, width)
        yield from (*mixer(block, "hc_attn"), *mixer(block, "hc_ffn"), *block.moe(hidden))
        yield block.vector("ffn_gate_inp_shexp.weight", width)
        if index == 1:
            yield from block.matrices(
                {"ple_key": (wide, _NGRAM_HEADS * row), "ple_value": (width, _NGRAM_HEADS * row)}
            )
            yield from block.norms({f"ple_norm_{part}": wide for part in ("key", "query", "conv")})
            yield from block.matrices({"ple_conv1d": (wide, 4)}, "F32")
        if index % 4 == 3:
            rows = {
                "attn_q": 2 * 256 * heads,
                "attn_k": 512,
                "attn_v": 512,
                "indexer.q_proj": 512,
                "indexer.k_proj": 128,
            }
            yield from block.norms(
                {"attn_q_norm": 256, "attn_k_norm": 256, "indexer.q_norm": 128, "indexer.k_norm": 128}
            )
            yield from block.matrices({"attn_output": (width, 256 * heads)})
        else:
            rows = {"attn_qkv": mixed, "attn_gate": inner, "ssm_alpha": value_heads, "ssm_beta": value_heads}
            yield from (block.vector("ssm_a", value_heads, -0.1), block.vector("ssm_dt.bias", value_heads))
            yield from (*block.norms({"ssm_norm": 128}), *block.matrices({"ssm_conv1d": (mixed, 4)}, "F32"))
            yield from block.matrices({"ssm_out": (width, inner)})
        yield from block.matrices({name: (count, width) for name, count in rows.items()})

    table = RandomTensor("per_layer_token_embd.weight", "IQ4_NL", (_NGRAM_HEADS * sizes.ngram_rows, row), 1.0)
    tensors = [table, *mixer(_Block("", sizes, width), "output_hc", injects=False)]
    tensors += [tensor for index in range(sizes.layers) for tensor in layer(index)]
    return _shape("Qwen3.8-Flash-Next", "qwen4exp", sizes, keys, tensors)


def _like_deepseek(sizes: FlashSizes, used: int, scale: float) -> Keys:
    return {
        **_SINKHORN,
        "context_length": 1 << 20,
        "embedding_length": 4096 // sizes.narrowing,
        "attention.head_count": 64 // sizes.narrowing,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "expert_used_count": min(used, sizes.experts // 2),
        "expert_feed_forward_length": 2048 // sizes.narrowing,
        "expert_shared_count": 1,
        "expert_weights_scale": scale,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": 10.0,
    }


def glm(sizes: FlashSizes) -> Shape:
    width, hidden, heads, rank = (size // sizes.narrowing for size in (4096, 2048, 64, 1536))
    attends, inner = [int(layer % 4 == 3) for layer in range(sizes.layers)], 128 * heads
    keys: Keys = {
        **_like_deepseek(sizes, 8, 2.5),
        "feed_forward_length": 3 * width,
        "leading_dense_block_count": sizes.leading_layers,
        "attention.head_count_kv": attends,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "rope.dimension_count": 0,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 128,
        "kda.gate_lower_bound": -5.0,
        "attention.indexer.head_count": 32,
        "attention.indexer.top_k": sizes.budget,
        "attention.indexer.kpool": 4,
    }

    def layer(index: int) -> Iterator[RandomTensor]:
        block = _Block(f"blk.{index}.", sizes, width)
        yield from (*block.sinkhorn("hc_attn"), *block.sinkhorn("hc_ffn"))
        yield from block.norms({"attn_norm": width, "ffn_norm": width})
        if index < sizes.leading_layers:
            yield from block.mlp("", 3 * width)
        else:
            yield from (*block.moe(hidden), block.vector("exp_probs_b.bias", sizes.experts))
        if attends[index]:
            rows = {"attn_q_a": rank, "attn_kv_a_mqa": 512, "indexer.attn_k": 128, "indexer.proj": 32}
            yield from block.norms({"attn_q_a_norm": rank, "attn_kv_a_norm": 512, "indexer.k_norm": 128})
            yield from block.matrices(
                {"indexer_compressor_gate": (128, width), "indexer_compressor_ape": (4, 128)}, "F32"
            )
            yield from block.matrices({"attn_q_b": (256 * heads, rank), "indexer.attn_q_b": (32 * 128, rank)})
            yield from block.matrices({"attn_k_b": (heads, 512, 256), "attn_v_b": (heads, 256, 512)})
            yield from (
                block.vector("indexer.k_norm.bias", 128),
                *block.matrices({"attn_output": (width, 256 * heads)}),
            )
        else:
            rows = {f"attn_{part}": inner for part in "qkv"} | {
                "ssm_f_a": 128,
                "ssm_g_a": 128,
                "ssm_beta": heads,
            }
            yield from block.matrices({f"ssm_conv1d_{part}": (1, inner, 1, 4) for part in "qkv"}, "F32")
            yield from block.matrices(
                {"ssm_f_b": (inner, 128), "ssm_g_b": (inner, 128), "attn_output": (width, inner)}
            )
            yield from (block.vector("ssm_a", heads, -1.0), block.vector("ssm_dt.bias", inner, -3.0))
            yield from block.norms({"ssm_norm": 128})
        yield from block.matrices({name: (count, width) for name, count in rows.items()})

    tensors = [
        norm("output_norm", width),
        *(tensor for index in range(sizes.layers) for tensor in layer(index)),
    ]
    return _shape("GLM-5.3-Flash", "glm5-next", sizes, keys, tensors)


def deepseek(sizes: FlashSizes) -> Shape:
    width, hidden, heads, rank = (size // sizes.narrowing for size in (4096, 2048, 64, 1024))
    ratios = ([0] * sizes.leading_layers + [4, 128] * sizes.layers)[: sizes.layers]
    hash_layers, groups, used = sizes.leading_layers + 1, min(8, heads), min(6, sizes.experts // 2)
    keys: Keys = {
        **_like_deepseek(sizes, used, 1.5),
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": rank,
        "attention.sliding_window": 128,
        "attention.output_group_count": groups,
        "attention.output_lora_rank": rank,
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": 160_000.0,
        "attention.indexer.head_count": heads,
        "attention.indexer.top_k": sizes.budget // 4,
        "rope.dimension_count": 64,
        "rope.freq_base": 1e4,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65_536,
        "expert_gating_func": 4,
        "hash_layer_count": hash_layers,
    }

    def compressor(block: _Block, name: str, dim: int, ratio: int) -> Iterator[RandomTensor]:
        inner = 2 * dim if ratio == 4 else dim
        yield from block.matrices({f"{name}_kv": (inner, width), f"{name}_gate": (inner, width)})
        yield from (
            *block.matrices({f"{name}_ape": (ratio, inner)}),
            *block.norms({f"{name}_norm": dim}),
        )

    def layer(index: int) -> Iterator[RandomTensor]:
        block = _Block(f"blk.{index}.", sizes, width, "Q8_0")
        yield from (*block.sinkhorn("hc_attn"), *block.sinkhorn("hc_ffn"), *block.moe(hidden, "MXFP4"))
        yield from block.norms(
            {"attn_norm": width, "ffn_norm": width, "attn_q_a_norm": rank, "attn_kv_a_norm": 512}
        )
        yield from block.matrices(
            {"attn_q_a": (rank, width), "attn_q_b": (512 * heads, rank), "attn_kv": (512, width)}
        )
        yield from block.matrices(
            {"attn_output_a": (groups * rank, 512 * heads // groups), "attn_output_b": (width, groups * rank)}
        )
        yield block.vector("attn_sinks.weight", heads)
        if index < hash_layers:
            yield RandomTensor(
                f"blk.{index}.ffn_gate_tid2eid.weight", "I32", (sizes.vocabulary, used), 0, sizes.experts / 2
            )
        else:
            yield block.vector("exp_probs_b.bias", sizes.experts)
        if ratios[index]:
            yield from compressor(block, "attn_compressor", 512, ratios[index])
        if ratios[index] == 4:
            yield from compressor(block, "indexer_compressor", 128, 4)
            yield from block.matrices(
                {"indexer.proj": (heads, width), "indexer.attn_q_b": (128 * heads, rank)}
            )

    tensors = [norm("output_norm", width), *_Block("", sizes, width).sinkhorn("output_hc", _STREAMS)]
    tensors += [tensor for index in range(sizes.layers) for tensor in layer(index)]
    return _shape("DeepSeek-V4-Flash", "deepseek4", sizes, keys, tensors)


FLASH_MODELS: dict[str, tuple[Callable[[FlashSizes], Shape], FlashSizes]] = {
    "qwen3.8-flash-next": (qwen, FlashSizes(48, 512, 248_320, ngram_rows=20_000_096)),
    "glm-5.3-flash": (glm, FlashSizes(45, 288, 154_880, leading_layers=3)),
    "deepseek-v4-flash": (deepseek, FlashSizes(43, 256, 129_280, leading_layers=2)),
}


def flash_model_shape(name: str, short: bool = False, **changes: int) -> Shape:
    """Returns a model's shape. A `short` one has one period of its layers, and an eighth of its experts.

    Its vocabulary and its table shrink too, or they would outweigh so few layers.
    """
    make, sizes = FLASH_MODELS[name]
    if short:
        layers = 2 if make is deepseek else 4
        sizes = FlashSizes(layers, sizes.experts // 8, 16_384, ngram_rows=sizes.ngram_rows // 12)
    return make(replace(sizes, **changes))
