"""This module defines the architectures `qwen2`, `qwen3` and `qwen3moe`.

The text of `qwen3vl` and `qwen3vlmoe` needs no more: a text token has the same position on all three axes of
RoPE, and DeepStack adds only to the rows of images.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention
from pipe.models.blocks.mlp import DenseMlp, MoeLayer, read_expert_width
from pipe.models.decoder import Decoder
from pipe.program.ops import SoftmaxRouting, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Qwen2(Decoder):
    """Qwen 2 has biases on its queries, keys and values."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        self.attention = replace(read_attention(self.header, rope), halves=True)
        self.mlp = self.read_mlp()

    def read_mlp(self) -> Callable[[Recorder, int, Value], Value]:
        return DenseMlp(self.header)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        return self.attention(record, index, x)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        return self.mlp(record, index, x)


class Qwen3(Qwen2):
    """Qwen 3 has norms on its queries and keys."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        self.attention = replace(self.attention, norm_epsilon=self.epsilon)


class Qwen3Moe(Qwen3):
    """This is Qwen 3 with MoE layers."""

    def read_mlp(self) -> Callable[[Recorder, int, Value], Value]:
        moe_layer = MoeLayer(self.header, read_expert_width(self.header))
        moe_layer.shared_width = 0  # the converter passes on Qwen 2's setting, which Qwen 3 ignores
        rule = None if self.header.flag("expert_weights_norm", True) else SoftmaxRouting(normalize=False)
        return partial(moe_layer, rule=rule)
