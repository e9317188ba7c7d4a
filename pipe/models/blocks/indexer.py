"""This module defines indexers, which select the groups of tokens that sparse attention reads."""

from typing import NamedTuple

from pipe.models.blocks.attention import MAX_HEAD_DIM
from pipe.models.header import ModelHeader
from pipe.models.rope import Rotation
from pipe.program.kv_types import GROUP_DIMS
from pipe.program.ops import Value
from pipe.program.recorder import Recorder

MAX_INDEXER_HEADS = 96
MAX_RATIO = 1024  # tokens in a group
MAX_BUDGET = 1 << 16


class IndexerSizes(NamedTuple):
    """These are the sizes that all indexers have."""

    heads: int
    head_dim: int
    ratio: int
    groups: int  # that a token selects

    @classmethod
    def read(cls, header: ModelHeader, ratio: int, rotary_dim: int, top_k_unit: int) -> "IndexerSizes":
        """A file's top_k counts `top_k_unit` for each group: its tokens, or 1."""
        heads = header.count("attention.indexer.head_count", most=MAX_INDEXER_HEADS)
        head_dim = header.count("attention.indexer.key_length", least=max(rotary_dim, 1), most=MAX_HEAD_DIM)
        top_k = header.count("attention.indexer.top_k", most=MAX_BUDGET)
        if head_dim % GROUP_DIMS:
            raise header.error(f"attention.indexer.key_length is {head_dim}, no multiple of {GROUP_DIMS}")
        if top_k % top_k_unit:
            raise header.error(f"attention.indexer.top_k is {top_k}, which is not whole groups of {ratio}")
        return cls(heads, head_dim, ratio, top_k // top_k_unit)


def select_by_mean_keys(
    record: Recorder, layer: int, x: Value, sizes: IndexerSizes, rotation: Rotation, epsilon: float
) -> Value:
    """Records Qwen's indexer. A group's key is the mean of its tokens', rotated to the first of them."""
    name, (heads, dim, ratio, groups) = f"blk.{layer}.indexer", sizes
    queries, keys = record.linear(x, f"{name}.q_proj", heads * dim), record.linear(x, f"{name}.k_proj", dim)
    queries = record.norm(queries, f"{name}.q_norm", epsilon, heads)
    keys = record.norm(record.compress(keys, name, dim, ratio), f"{name}.k_norm", epsilon)
    queries = record.rope(queries, rotation.angles(record), dim, halves=True)
    keys = record.rope(keys, rotation.angles(record, ratio), dim, halves=True)
    return record.indexer(queries, keys, None, layer, ratio, groups)


def select_by_weighted_keys(
    record: Recorder, layer: int, x: Value, narrow: Value, sizes: IndexerSizes, epsilon: float
) -> Value:
    """Records GLM's indexer, which weighs a group's keys, and its heads. `narrow` is the query's latent."""
    name, (heads, dim, ratio, groups) = f"blk.{layer}.indexer", sizes
    widths = {f"{name}.attn_k": dim, f"{name}_compressor_gate": dim, f"{name}.proj": heads}
    keys, logits, weights = (record.linear(x, matrix, width) for matrix, width in widths.items())
    keys = record.layer_norm(keys, f"{name}.k_norm", epsilon)
    keys = record.compress(keys, f"{name}_compressor", dim, ratio, logits)
    queries = record.linear(narrow, f"{name}.attn_q_b", heads * dim)
    return record.indexer(queries, keys, weights, layer, ratio, groups)
