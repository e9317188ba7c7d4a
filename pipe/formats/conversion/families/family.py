"""This is what the families share: a decoder of pre-norm layers with grouped attention and a gated MLP."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from pipe.errors import InputError
from pipe.formats.conversion.layout import Weight
from pipe.formats.conversion.rope import convert_rope, paired_rows, rope_settings
from pipe.formats.conversion.source import Scope
from pipe.formats.io.json_files import JsonSettings

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_EXPERTS_IN_ALL = 1 << 18
MAX_HEADS = 512
MAX_HEAD_SIZE = 1024
MAX_WIDTH = 1 << 16
MAX_VOCABULARY = 1 << 21


class Family:
    """A family reads one model's settings and names its tensors.

    `keys` are its GGUF keys without their architecture prefix.
    """

    architecture: ClassVar[str]
    # transformers' classes, each with its model_type.
    classes: ClassVar[dict[str, str]]
    # What transformers assumes where config.json is silent.
    defaults: ClassVar[dict[str, Any]] = {}
    # Other spellings of a setting.
    aliases: ClassVar[dict[str, str]] = {}
    # Settings of which the architecture has only these values.
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Other spellings of a part of a tensor's name.
    renames: ClassVar[dict[str, str]] = {}
    # llama.cpp's name for this family's pre-tokenizer, where several names fit its steps.
    pretokenizer: ClassVar[str | None] = None
    # By role, tokens that the tokenizer's files leave without one.
    token_roles: ClassVar[dict[str, str]] = {}
    # Whether GGUF rotates neighbouring rows of a head where transformers rotates its two halves.
    pairs_rope_rows: ClassVar[bool] = False
    rotates_partly: ClassVar[bool] = False
    norms_heads = False
    second_norm: ClassVar[str] = "ffn_norm"

    def __init__(self, config: JsonSettings) -> None:
        self.config = config
        for key, allowed in {"hidden_act": ("silu", "swish"), **self.fixed}.items():
            self.require(key, *allowed)
        self.layers = config.count("num_hidden_layers", limit=MAX_LAYERS)
        self.context = config.count("max_position_embeddings")
        self.width = config.count("hidden_size", limit=MAX_WIDTH)
        self.feed_forward = config.count("intermediate_size")
        self.vocabulary_size = config.count("vocab_size", limit=MAX_VOCABULARY)
        self.heads = config.count("num_attention_heads", limit=MAX_HEADS)
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads, MAX_HEAD_SIZE)
        if self.heads % self.kv_heads:
            raise self.error("num_attention_heads is not a multiple of num_key_value_heads")
        self.experts = self.expert_width = 0
        self.prediction_layers = 0
        self.rope_divisors: np.ndarray | None = None
        self.keys: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "vocab_size": self.vocabulary_size,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps"),
        }
        self.read_rope()

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.config.path}: {cause}")

    def require(self, key: str, *allowed: Any) -> None:
        if (value := self.config.metadata.get(key, allowed[0])) not in allowed:
            raise self.error(
                f"{key} {value!r:.80} is not supported for {self.architecture}, only {allowed[0]!r:.80}"
            )

    def layers_of_type(self, kind: str, other: str, default: Sequence[bool]) -> list[bool]:
        """Says for each layer whether layer_types calls it `kind` rather than `other`."""
        listed = self.config.items("layer_types")
        if listed and (len(listed) != self.layers or any(each not in (kind, other) for each in listed)):
            raise self.error(f"layer_types should say {kind} or {other} for each of {self.layers} layers")
        return [each == kind for each in listed] or list(default)

    def all_but_every(self, period: int) -> list[bool]:
        return [(index + 1) % period != 0 for index in range(self.layers)]

    def read_rope(self) -> None:
        rope = rope_settings(self.config)
        share = rope.positive("partial_rotary_factor", 1.0)
        if share > 1 or (share < 1 and not self.rotates_partly):
            raise self.error(f"partial_rotary_factor {share} is not supported for {self.architecture}")
        keys, self.rope_divisors = convert_rope(rope, int(self.head_size * share), self.context)
        self.keys |= keys

    def read_experts(self, count: str, width: str, used: str = "num_experts_per_tok") -> None:
        self.experts = self.config.count(count, limit=min(MAX_EXPERTS, MAX_EXPERTS_IN_ALL // self.layers))
        self.expert_width = self.config.count(width, limit=MAX_WIDTH)
        self.keys["expert_count"] = self.experts
        self.keys["expert_used_count"] = self.config.count(used, limit=self.experts)
        if self.architecture not in ("llama", "granitemoe"):  # theirs is feed_forward_length
            self.keys["expert_feed_forward_length"] = self.expert_width

    def describe(self, model: Scope) -> None:
        """Adds every GGUF tensor to `model`."""
        table, tied = (self.vocabulary_size, self.width), self.config.flag("tie_word_embeddings", False)
        embedding = ["model.embed_tokens.weight"] + ["lm_head.weight"] * tied
        model.copy("token_embd.weight", table, *embedding)
        if (divisors := self.rope_divisors) is not None:
            model.weights.append(Weight("rope_freqs.weight", divisors.shape, values=divisors, storage="F32"))
        for index in range(self.layers):
            self.layer(model.within(f"blk.{index}.", f"model.layers.{index}."), index)
        for index in range(self.layers, self.layers + self.prediction_layers):
            model.skip(f"model.layers.{index}.")
        self.norm(model, "output_norm", "model.norm", self.width)
        if model.has("lm_head.weight") or not tied:
            model.copy("output.weight", table, "lm_head.weight")

    def layer(self, block: Scope, index: int) -> None:
        self.norm(block, "attn_norm", "input_layernorm", self.width)
        self.attention(block.within("", "self_attn."), index)
        self.norm(block, self.second_norm, "post_attention_layernorm", self.width)
        self.mlp(block.within("", "mlp."), index)

    def norm(self, scope: Scope, ours: str, theirs: str, size: int) -> None:
        scope.copy(f"{ours}.weight", (size,), f"{theirs}.weight")

    def attention(self, attention: Scope, index: int) -> None:
        self.grouped_attention(attention, self.heads * self.head_size)

    def grouped_attention(self, attention: Scope, query_rows: int) -> None:
        width, head, keys = self.width, self.head_size, self.kv_heads * self.head_size
        for ours, theirs, rows in (("attn_q", "q_proj", query_rows), ("attn_k", "k_proj", keys)):
            order = paired_rows(rows // head, head, head) if self.pairs_rope_rows else None
            attention.linear(ours, theirs, (rows, width), order)
        attention.linear("attn_v", "v_proj", (keys, width))
        attention.linear("attn_output", "o_proj", (width, self.heads * head))
        if self.norms_heads:
            self.norm(attention, "attn_q_norm", "q_norm", head)
            self.norm(attention, "attn_k_norm", "k_norm", head)

    def mlp(self, mlp: Scope, index: int) -> None:
        if self.experts:
            self.moe_layer(mlp)
        else:
            self.gated_mlp(mlp, self.feed_forward)

    def gated_mlp(self, mlp: Scope, inner: int, suffix: str = "") -> None:
        mlp.linear(f"ffn_gate{suffix}", "gate_proj", (inner, self.width))
        mlp.linear(f"ffn_up{suffix}", "up_proj", (inner, self.width))
        mlp.linear(f"ffn_down{suffix}", "down_proj", (self.width, inner))

    def moe_layer(self, mlp: Scope, router: str = "gate") -> None:
        """Adds the router, and experts that are stored one by one, or stacked with each gate above its up."""
        count, inner, width = self.experts, self.expert_width, self.width
        mlp.copy("ffn_gate_inp.weight", (count, width), f"{router}.weight")
        if mlp.has("experts.0.gate_proj.weight"):
            gate, up, down = (
                [mlp.take(shape, f"experts.{expert}.{part}_proj.weight") for expert in range(count)]
                for part, shape in (
                    ("gate", (inner, width)),
                    ("up", (inner, width)),
                    ("down", (width, inner)),
                )
            )
        else:
            fused = mlp.take((count, 2 * inner, width), "experts.gate_up_proj", "experts.gate_up_proj.weight")
            halves = fused.split(2 * count)
            gate, up = halves[::2], halves[1::2]
            down = [mlp.take((count, width, inner), "experts.down_proj", "experts.down_proj.weight")]
        mlp.add("ffn_gate_exps.weight", (count, inner, width), gate)
        mlp.add("ffn_up_exps.weight", (count, inner, width), up)
        mlp.add("ffn_down_exps.weight", (count, width, inner), down)
