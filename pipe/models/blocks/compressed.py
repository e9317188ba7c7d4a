"""This module defines DeepSeek V4's attention: over a window, and over compressed rows of all before it."""

from dataclasses import replace

from pipe.models.blocks.attention import MAX_HEAD_DIM
from pipe.models.blocks.indexer import MAX_RATIO, IndexerSizes
from pipe.models.header import ModelHeader
from pipe.models.rope import Rotation, read_rotation
from pipe.program.batch import Window
from pipe.program.ops import KvCache, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides

_INDEXED_RATIO = 4  # the groups of these layers overlap, and an indexer selects among them


class CompressedAttention:
    """In this attention, all heads share one row for each token or group, which is both key and value."""

    def __init__(self, header: ModelHeader, rope: RopeOverrides, layers: int, epsilon: float) -> None:
        self.heads, self.epsilon = header.count("attention.head_count"), epsilon
        self.head_dim = header.count("attention.key_length", most=MAX_HEAD_DIM)
        self.query_rank = header.count("attention.q_lora_rank")
        self.window = Window(header.count("attention.sliding_window"), False)
        self.output_groups = header.count("attention.output_group_count")
        self.output_rank = header.count("attention.output_lora_rank")
        if self.heads % self.output_groups:
            raise header.error(f"{self.heads} heads do not divide among {self.output_groups} output groups")
        self.ratios = header.integers("attention.compress_ratios", layers, most=MAX_RATIO)
        base = header.positive("attention.compress_rope_freq_base")
        if base <= 1:
            raise header.error(f"attention.compress_rope_freq_base is {base}, but must be above 1")
        # Layers with only a window never see far, so they are not scaled. YaRN has no gain here.
        self.near = read_rotation(
            header, self.head_dim, RopeOverrides(freq_base=rope.freq_base, scaling="none")
        )
        self.far = replace(read_rotation(header, self.head_dim, replace(rope, freq_base=base)), magnitude=1.0)
        if _INDEXED_RATIO in self.ratios:
            self.indexer = IndexerSizes.read(header, _INDEXED_RATIO, 2 * len(self.far.frequencies), 1)

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        name, dim, ratio = f"blk.{layer}.attn", self.head_dim, self.ratios[layer]
        rotation = self.far if ratio else self.near
        narrow, keys = record.linear(x, f"{name}_q_a", self.query_rank), record.linear(x, f"{name}_kv", dim)
        narrow = record.norm(narrow, f"{name}_q_a_norm", self.epsilon)
        keys = _rotate_end(record, record.norm(keys, f"{name}_kv_a_norm", self.epsilon), dim, rotation)
        selection = self._select(record, layer, x, narrow) if ratio == _INDEXED_RATIO else None
        queries = record.linear(narrow, f"{name}_q_b", self.heads * dim)
        queries = _rotate_end(record, record.norm(queries, None, self.epsilon, self.heads), dim, rotation)

        cache, scale = KvCache(layer, 1, dim, dim, self.window), dim**-0.5
        sinks = record.vector(f"{name}_sinks.weight", self.heads)
        if ratio:
            rows = self._compress(record, f"{name}_compressor", x, dim, ratio)
            mixed = record.sparse_attention(
                (queries, keys, None), cache, scale, ratio, selection, sinks, rows
            )
        else:
            mixed = record.attention(queries, keys, None, cache, scale, sinks)
        # The values were rotated too, so the output is rotated back.
        back = replace(rotation, frequencies=tuple(-frequency for frequency in rotation.frequencies))
        mixed = _rotate_end(record, mixed, dim, back)
        mixed = record.head_linear(mixed, f"{name}_output_a", self.output_groups, self.output_rank)
        return record.linear(mixed, f"{name}_output_b", x.width)

    def _select(self, record: Recorder, layer: int, x: Value, narrow: Value) -> Value:
        name, (heads, dim, ratio, groups) = f"blk.{layer}.indexer", self.indexer
        weights = record.linear(x, f"{name}.proj", heads)
        keys = self._compress(record, f"{name}_compressor", x, dim, ratio)
        queries = _rotate_end(record, record.linear(narrow, f"{name}.attn_q_b", heads * dim), dim, self.far)
        return record.indexer(queries, keys, weights, layer, ratio, groups)

    def _compress(self, record: Recorder, name: str, x: Value, dim: int, ratio: int) -> Value:
        width = 2 * dim if ratio == _INDEXED_RATIO else dim
        rows, logits = (record.linear(x, f"{name}_{part}", width) for part in ("kv", "gate"))
        rows = record.norm(record.compress(rows, name, dim, ratio, logits), f"{name}_norm", self.epsilon)
        return _rotate_end(record, rows, dim, self.far, ratio)


def _rotate_end(record: Recorder, x: Value, head_dim: int, rotation: Rotation, step: int = 1) -> Value:
    angles = rotation.angles(record, step)
    return record.rope(x, angles, head_dim, first=head_dim - angles.width)
