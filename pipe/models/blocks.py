"""Parts of a layer that several architectures share."""

from pipe.models.header import Header
from pipe.models.rope import RopeOverrides, read_rotation
from pipe.program.ops import KvCache, Value
from pipe.program.recorder import Recorder

MAX_HEAD_DIM = 576
MAX_EXPERTS = 4096


class GroupedAttention:
    """Causal attention with RoPE, in which several query heads may share a key head."""

    def __init__(self, header: Header, width: int, rope: RopeOverrides) -> None:
        self.heads = header.count("attention.head_count")
        self.kv_heads = header.count("attention.head_count_kv", self.heads)
        self.head_dim = header.count("attention.key_length", width // self.heads, most=MAX_HEAD_DIM)
        if self.heads % self.kv_heads:
            raise header.error(f"{self.heads} query heads do not divide among {self.kv_heads} key heads")
        self.scale = header.positive("attention.scale", self.head_dim**-0.5)
        self.rotation = read_rotation(header, self.head_dim, rope)

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        angles = record.angles(self.rotation.frequencies, "rope_freqs", self.rotation.magnitude)
        queries = record.linear(x, f"blk.{layer}.attn_q", self.heads * self.head_dim)
        keys = record.linear(x, f"blk.{layer}.attn_k", self.kv_heads * self.head_dim)
        values = record.linear(x, f"blk.{layer}.attn_v", self.kv_heads * self.head_dim)
        queries = record.rope(queries, angles, self.head_dim)
        keys = record.rope(keys, angles, self.head_dim)
        mixed = record.attention(
            queries, keys, values, KvCache(layer, self.kv_heads, self.head_dim), self.scale
        )
        return record.linear(mixed, f"blk.{layer}.attn_output", x.width)


class DenseMlp:
    def __init__(self, header: Header) -> None:
        self.hidden_width = header.count("feed_forward_length")

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        return record.feed_forward(x, f"blk.{layer}.ffn_{{}}", self.hidden_width)


class Mixture:
    """Routed experts, and a shared one where the file has it."""

    def __init__(self, header: Header) -> None:
        self.count = header.count("expert_count", most=MAX_EXPERTS)
        self.used = header.count("expert_used_count", most=self.count)
        self.hidden_width = header.count("feed_forward_length")
        self.shared_width = header.count("expert_shared_feed_forward_length", 0, least=0)

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        route = record.route(record.linear(x, f"blk.{layer}.ffn_gate_inp", self.count), self.used)
        routed = record.experts(x, route, layer, self.count, self.hidden_width)
        if not self.shared_width:
            return routed
        return record.add(routed, record.feed_forward(x, f"blk.{layer}.ffn_{{}}_shexp", self.shared_width))
