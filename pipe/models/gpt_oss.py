"""This module defines the architecture `gpt-oss`."""

from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention, read_windows
from pipe.models.blocks.mlp import MoeLayer, read_expert_width
from pipe.models.decoder import Decoder
from pipe.program.ops import Activation, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides

_LIMIT = 7.0  # of the experts' activations, which files leave out


class GptOss(Decoder):
    """gpt-oss has attention with sinks, in a sliding window on every other layer, and experts with biases."""

    mlp_norm = "post_attention_norm"

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        # The published models' YaRN does not round, though most of their files do not say so.
        self.attention = replace(read_attention(header, rope, yarn_rounds=False), halves=True, sinks=True)
        self.windows = read_windows(header, self.layer_count, period=2)
        expert_width = read_expert_width(header)
        self.moe_layer = MoeLayer(header, expert_width, activation=Activation.SHIFTED_SWISH)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        return replace(self.attention, window=self.windows[index])(record, index, x)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        return self.moe_layer(record, index, x, limit=_LIMIT)
