"""This module defines the architecture `llama4`."""

from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention
from pipe.models.blocks.mlp import DenseMlp, MoeLayer
from pipe.models.decoder import Decoder
from pipe.program.batch import Window
from pipe.program.ops import SigmoidRouting, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides

# The published models' values, which their files leave out.
_CHUNK_TOKENS = 8192
_LAYERS_PER_FULL_LAYER = 4
_TEMPERATURE_STEP, _TEMPERATURE_GAIN = 8192, 0.1
_EXPERTS_WITHOUT_QK_NORM = 128  # nothing else in llama.cpp's files tells Maverick from Scout


class Llama4(Decoder):
    """In Scout and Maverick, three layers in four see only their own chunk; the fourth has no RoPE."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        # Only the chunked layers rotate, so a base for those is the base for all.
        base = rope.freq_base or header.real("rope.freq_base_swa", 0.0)
        self.attention = read_attention(header, replace(rope, freq_base=base))
        chunk = header.count("attention.sliding_window", _CHUNK_TOKENS, least=0)
        if not chunk:
            raise header.error("attention.sliding_window is 0: variants without chunks are not supported")
        self.window = Window(chunk, chunked=True)
        if header.count("attention.sliding_window_pattern", _LAYERS_PER_FULL_LAYER) != _LAYERS_PER_FULL_LAYER:
            raise header.error(f"attention.sliding_window_pattern must be {_LAYERS_PER_FULL_LAYER}")
        self.temperature_step = header.count("attention.temperature_length", _TEMPERATURE_STEP)
        self.temperature_gain = header.positive("attention.temperature_scale", _TEMPERATURE_GAIN)

        self.moe_period = header.count("interleave_moe_layer_step")
        expert_width = header.count("expert_feed_forward_length")
        self.moe_layer = MoeLayer(header, expert_width, expert_width, weighs_input=True)
        self.dense = DenseMlp(header)
        self.normalizes = header.flag("use_qk_norm", self.moe_layer.count != _EXPERTS_WITHOUT_QK_NORM)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        if (index + 1) % self.moe_period:
            return self.dense(record, index, x)
        return self.moe_layer(record, index, x, SigmoidRouting())

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        attention = self.attention
        queries, keys, values = attention.project(record, index, x)
        if (index + 1) % _LAYERS_PER_FULL_LAYER == 0:
            queries = record.position_scale(queries, self.temperature_gain, self.temperature_step, offset=1)
            return attention.attend(record, index, queries, keys, values)
        queries, keys = attention.rotate(record, queries), attention.rotate(record, keys)
        if self.normalizes:
            queries = record.norm(queries, None, self.epsilon, attention.heads)
            keys = record.norm(keys, None, self.epsilon, attention.kv_heads)
        return replace(attention, window=self.window).attend(record, index, queries, keys, values)
