"""This module defines attention over cached keys and values."""

from dataclasses import dataclass

from pipe.models.header import ModelHeader
from pipe.models.rope import Rotation, read_rotation
from pipe.program.batch import Window
from pipe.program.ops import KvCache, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides

MAX_HEAD_DIM = 576

Selection = tuple[int, Value]  # the tokens in a group, and the groups that an indexer selects


@dataclass(frozen=True)
class GroupedAttention:
    """This is causal attention with RoPE, in which several query heads may share a key head."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotation: Rotation | None
    halves: bool = False  # as in ops.Rope
    norm_epsilon: float | None = None  # if set, each head of the queries and keys is normalized
    gated: bool = False  # each query head is followed by the logits of a gate on its output
    sinks: bool = False
    window: Window | None = None

    def __call__(self, record: Recorder, layer: int, x: Value, selection: Selection | None = None) -> Value:
        queries, keys, values = self.project(record, layer, x)
        gate = None
        if self.gated:
            queries, gate = record.split(queries, self.head_dim, self.heads)
        queries = self.rotate(record, self.normalize(record, queries, f"blk.{layer}.attn_q_norm"))
        keys = self.rotate(record, self.normalize(record, keys, f"blk.{layer}.attn_k_norm"))
        return self.attend(record, layer, queries, keys, values, gate=gate, selection=selection)

    def project(self, record: Recorder, layer: int, x: Value) -> list[Value]:
        """Returns the queries, keys and values."""
        name, kv_width = f"blk.{layer}.attn", self.kv_heads * self.head_dim
        query_width = self.heads * self.head_dim * (2 if self.gated else 1)
        widths = {f"{name}_q": query_width, f"{name}_k": kv_width, f"{name}_v": kv_width}
        return record.linears(x, widths, fused=f"{name}_qkv")

    def normalize(self, record: Recorder, x: Value, name: str | None) -> Value:
        return record.norm(x, name, self.norm_epsilon, x.width // self.head_dim) if self.norm_epsilon else x

    def rotate(self, record: Recorder, x: Value) -> Value:
        if not self.rotation:
            return x
        return record.rope(x, self.rotation.angles(record), self.head_dim, self.halves)

    def attend(
        self,
        record: Recorder,
        layer: int,
        queries: Value,
        keys: Value,
        values: Value,
        gate: Value | None = None,
        source: int | None = None,
        selection: Selection | None = None,
    ) -> Value:
        """Records attention over the KV cache.

        `source` is the layer that made the keys and values, if that is an earlier one.
        """
        cache = KvCache(layer if source is None else source, self.kv_heads, self.head_dim, window=self.window)
        sinks = record.vector(f"blk.{layer}.attn_sinks.weight", self.heads) if self.sinks else None
        if selection:
            mixed = record.sparse_attention((queries, keys, values), cache, self.scale, *selection, sinks)
        else:
            mixed = record.attention(queries, keys, values, cache, self.scale, sinks)
        if gate:
            mixed = record.gate(mixed, gate)
        return record.linear(mixed, f"blk.{layer}.attn_output", self.width)


def read_attention(header: ModelHeader, rope: RopeOverrides, yarn_rounds: bool = True) -> GroupedAttention:
    """Returns the attention that the usual keys describe.

    An architecture `replace`s the fields that no key states.
    """
    width, heads = header.count("embedding_length"), header.count("attention.head_count")
    kv_heads = header.count("attention.head_count_kv", heads)
    head_dim = header.count("attention.key_length", width // heads, most=MAX_HEAD_DIM)
    check_heads(header, heads, kv_heads)
    scale = header.positive("attention.scale", head_dim**-0.5)
    rotation = read_rotation(header, head_dim, rope, yarn_rounds)
    return GroupedAttention(width, heads, kv_heads, head_dim, scale, rotation)


def check_heads(header: ModelHeader, heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise header.error(f"{heads} query heads do not divide among {kv_heads} key heads")


def read_windows(header: ModelHeader, layers: int, period: int | None = None) -> list[Window | None]:
    """Returns each layer's sliding window.

    The pattern is a flag per layer, or says that every nth has none.
    """
    window, key = Window(header.count("attention.sliding_window"), False), "attention.sliding_window_pattern"
    if header.is_list(key):
        return [window if sliding else None for sliding in header.flags(key, layers)]
    period = header.count(key, period)
    return [window if (layer + 1) % period else None for layer in range(layers)]
