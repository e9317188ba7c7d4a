"""This module defines Gemma 4's attention, whose last layers reuse earlier keys and values."""

from dataclasses import replace

from pipe.models.blocks.attention import MAX_HEAD_DIM, GroupedAttention, check_heads, read_windows
from pipe.models.header import ModelHeader
from pipe.models.rope import read_rotation, read_window_rotation
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class SharingAttention:
    """This is attention in windowed and full layers of different shapes.

    A sharing layer uses the keys and values of the last layer of its kind that has its own.

    Those rows pass from layer to layer with the residual, so the model can be cut anywhere. A stage
    whose layers reuse earlier keys and values keeps its own copy of those two KV caches.
    """

    def __init__(self, header: ModelHeader, rope: RopeOverrides, layers: int, epsilon: float) -> None:
        self.blocks = _read_blocks(header, rope, layers, epsilon)
        self.owners = layers - header.count("attention.shared_kv_layers", 0, least=0, most=layers - 1)
        last_owner = {block: layer for layer, block in enumerate(self.blocks[: self.owners])}
        self.sources = list(range(self.owners))
        for layer in range(self.owners, layers):
            if self.blocks[layer] not in last_owner:
                raise header.error(f"layer {layer} shares keys, but no layer of its kind has any")
            self.sources.append(last_owner[self.blocks[layer]])

    def widths_before(self, layer: int) -> tuple[int, ...]:
        blocks = (self.blocks[source] for source in self._in_reuse(layer))
        return tuple(block.kv_heads * block.head_dim for block in blocks for _ in ("keys", "values"))

    def skips(self, tensor_name: str) -> bool:
        """Says whether a tensor is unused.

        Some checkpoints keep the matrices that sharing layers no longer use.
        """
        layers, parts = range(self.owners, len(self.blocks)), ("k", "v", "k_norm")
        return tensor_name.startswith(
            tuple(f"blk.{layer}.attn_{part}." for layer in layers for part in parts)
        )

    def __call__(
        self, record: Recorder, layer: int, x: Value, reused: tuple[Value, ...]
    ) -> tuple[Value, tuple[Value, ...]]:
        """Returns the attention's output, and what the next layer takes as `reused`."""
        block, source, name = self.blocks[layer], self.sources[layer], f"blk.{layer}.attn"
        made = dict(zip(self._in_reuse(layer), zip(reused[::2], reused[1::2], strict=True), strict=True))
        if record.has(f"{name}_qkv") or (source == layer and record.has(f"{name}_v")):
            queries, *own = block.project(record, layer, x)
        else:
            queries = record.linear(x, f"{name}_q", block.heads * block.head_dim)
            # Without a matrix of their own, the values come from that of the keys.
            own = (
                [record.linear(x, f"{name}_k", block.kv_heads * block.head_dim)] * 2
                if source == layer
                else []
            )
        queries = block.rotate(record, block.normalize(record, queries, f"{name}_q_norm"))
        if source == layer:
            keys = block.rotate(record, block.normalize(record, own[0], f"{name}_k_norm"))
            made[layer] = keys, block.normalize(record, own[1], None)
        mixed = block.attend(record, layer, queries, *made[source], source=source)
        return mixed, tuple(value for source in self._in_reuse(layer + 1) for value in made[source])

    def _in_reuse(self, layer: int) -> list[int]:
        """Returns the layers before this one whose keys and values are still needed."""
        return sorted({source for source in self.sources[layer:] if source < layer})


def _read_blocks(
    header: ModelHeader, rope: RopeOverrides, layers: int, epsilon: float
) -> list[GroupedAttention]:
    width, heads = header.count("embedding_length"), header.count("attention.head_count")
    head_dim = header.count("attention.key_length", most=MAX_HEAD_DIM)
    rotation = read_rotation(header, head_dim, rope)
    full = GroupedAttention(width, heads, heads, head_dim, 1.0, rotation, halves=True, norm_epsilon=epsilon)
    head_dim = header.count("attention.key_length_swa", most=MAX_HEAD_DIM)
    windowed = replace(full, head_dim=head_dim, rotation=read_window_rotation(header, head_dim))
    blocks = []
    for window, kv_heads in zip(
        read_windows(header, layers), header.counts("attention.head_count_kv", layers), strict=True
    ):
        check_heads(header, heads, kv_heads)
        blocks.append(replace(windowed if window else full, window=window, kv_heads=kv_heads))
    return blocks
