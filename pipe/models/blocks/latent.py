"""This module defines multi-head latent attention (MLA)."""

from pipe.models.blocks.attention import MAX_HEAD_DIM
from pipe.models.header import ModelHeader
from pipe.models.rope import read_rotation
from pipe.program.ops import KvCache, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class LatentAttention:
    """In latent attention, all heads attend to one compressed row per token, which is both key and value.

    That takes the matrices `attn_k_b` and `attn_v_b`. Older files hold them as one, `attn_kv_b`, whose
    blocks run across the key matrix's transpose. With those, each head's keys and values are cached.
    """

    def __init__(self, header: ModelHeader, rope: RopeOverrides, epsilon: float) -> None:
        self.heads, self.epsilon = header.count("attention.head_count"), epsilon
        self.query_rank = header.count("attention.q_lora_rank", 0, least=0)
        self.rotary_dim = header.count("rope.dimension_count", most=MAX_HEAD_DIM - 1)
        self.rank = header.count("attention.kv_lora_rank", most=MAX_HEAD_DIM - self.rotary_dim)
        suffix = "_mla" if header.has("attention.key_length_mla") else ""
        whole, split = (header.has_tensor(f"blk.0.attn_{part}_b.weight") for part in ("kv", "k"))
        self.compressed = not whole or (split and bool(suffix))
        suffix = "_mla" if self.compressed else suffix
        self.key_dim = header.count(f"attention.key_length{suffix}", least=self.rotary_dim + 1)
        self.value_dim = header.count(f"attention.value_length{suffix}")
        if not self.compressed and not self.rotary_dim <= self.value_dim <= self.key_dim <= MAX_HEAD_DIM:
            raise header.error(
                f"with attn_kv_b, the sizes of the rotary part, values and keys must rise, to at most "
                f"{MAX_HEAD_DIM}, but they are {self.rotary_dim}, {self.value_dim} and {self.key_dim}"
            )
        self.rotation = read_rotation(header, self.rotary_dim, rope, scales_scores=True)
        self.scale = self.key_dim**-0.5 * self.rotation.score_gain

    def skips(self, tensor_name: str) -> bool:
        """Says whether a tensor is unused: some files hold both the joined and the split form."""
        spare = ("attn_kv_b",) if self.compressed else ("attn_k_b", "attn_v_b")
        return tensor_name.endswith(tuple(f"{name}.{part}" for name in spare for part in ("weight", "scale")))

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        """Returns the heads, before the output projection."""
        name, heads, rotary_dim = f"blk.{layer}.attn", self.heads, self.rotary_dim
        angles = self.rotation.angles(record)
        plain, rotary = record.split(self._queries(record, name, x), self.key_dim - rotary_dim, heads)
        if self.compressed:
            plain = record.head_linear(plain, f"{name}_k_b", heads, self.rank)
        queries = record.join(plain, record.rope(rotary, angles, rotary_dim), heads)

        latent, rotary = record.split(record.linear(x, f"{name}_kv_a_mqa", self.rank + rotary_dim), self.rank)
        latent = record.norm(latent, f"{name}_kv_a_norm", self.epsilon)
        rotary = record.rope(rotary, angles, rotary_dim)
        if not self.compressed:
            return self._attend_expanded(record, layer, queries, latent, rotary)
        keys = record.join(latent, rotary)
        cache = KvCache(layer, heads=1, head_dim=keys.width, latent_dim=self.rank)
        mixed = record.attention(queries, keys, None, cache, self.scale)
        return record.head_linear(mixed, f"{name}_v_b", heads, self.value_dim)

    def _queries(self, record: Recorder, name: str, x: Value) -> Value:
        if not self.query_rank or record.has(f"{name}_q"):  # llama.cpp ignores the key of a Lite model
            return record.linear(x, f"{name}_q", self.heads * self.key_dim)
        narrow = record.linear(x, f"{name}_q_a", self.query_rank)
        narrow = record.norm(narrow, f"{name}_q_a_norm", self.epsilon)
        return record.linear(narrow, f"{name}_q_b", self.heads * self.key_dim)

    def _attend_expanded(
        self, record: Recorder, layer: int, queries: Value, latent: Value, rotary: Value
    ) -> Value:
        heads, key_dim, value_dim = self.heads, self.key_dim, self.value_dim
        plain_dim = key_dim - self.rotary_dim
        both = record.linear(latent, f"blk.{layer}.attn_kv_b", heads * (plain_dim + value_dim))
        keys = record.join(record.columns(both, 0, plain_dim, heads), record.repeat(rotary, heads), heads)
        # A cache's values are as wide as its keys, so they take along some columns before them.
        values = record.columns(both, plain_dim + value_dim - key_dim, key_dim, heads)
        mixed = record.attention(queries, keys, values, KvCache(layer, heads, key_dim), self.scale)
        return record.columns(mixed, key_dim - value_dim, value_dim, heads)
