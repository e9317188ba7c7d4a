"""This module defines the architecture `gemma3`, for text only."""

from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention, read_windows
from pipe.models.model import Model, Streams
from pipe.models.rope import read_window_rotation
from pipe.program.ops import Activation, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides

# The published models' values, which their files leave out.
_LAYERS_PER_FULL_LAYER = 6
_LAYERS_OF_27B = 62  # nothing else tells the one model whose scores are not scaled by the size of its heads


class Gemma3(Model):
    """Gemma 3 has mostly windowed layers, and a norm before and after each attention and MLP."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header, layers = self.header, self.layer_count
        full = replace(read_attention(header, rope), halves=True, norm_epsilon=self.epsilon)
        if layers == _LAYERS_OF_27B:
            full = replace(full, scale=header.positive("attention.scale", (self.width / full.heads) ** -0.5))
        self.blocks = [full] * layers
        if header.count("attention.sliding_window", 0, least=0):
            windowed = replace(full, rotation=read_window_rotation(header, full.head_dim))
            windows = read_windows(header, layers, _LAYERS_PER_FULL_LAYER)
            self.blocks = [replace(windowed, window=window) if window else full for window in windows]
        self.hidden_width = header.count("feed_forward_length")
        self.cap = header.positive_or_zero("final_logit_softcapping")

    def embed(self, record: Recorder) -> Streams:
        (hidden,) = super().embed(record)
        return (record.scale(hidden, self.width**0.5),)

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        def norm(x: Value, name: str) -> Value:
            return record.norm(x, f"blk.{index}.{name}", self.epsilon)

        (hidden,) = streams
        mixed = self.blocks[index](record, index, norm(hidden, "attn_norm"))
        hidden = record.add(hidden, norm(mixed, "post_attention_norm"))
        mlp = record.mlp(f"blk.{index}.ffn_{{}}", self.width, self.hidden_width, activation=Activation.GELU)
        change = record.feed_forward(norm(hidden, "ffn_norm"), mlp)
        return (record.add(hidden, norm(change, "post_ffw_norm")),)

    def head(self, record: Recorder, streams: Streams) -> Value:
        logits = super().head(record, streams)
        return record.soft_cap(logits, self.cap) if self.cap else logits
