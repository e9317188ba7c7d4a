"""This module defines the architecture `qwen3next`."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.delta import GatedDeltaNet
from pipe.models.header import ModelHeader
from pipe.models.qwen35 import Qwen35
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Qwen3Next(Qwen35):
    """Qwen3-Next has the layers of Qwen 3.5 with experts, but stores its Gated DeltaNet in another order."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        self.delta_net = _InterleavedDeltaNet(self.header, self.epsilon)


class _InterleavedDeltaNet(GatedDeltaNet):
    """This is Gated DeltaNet whose fused matrices keep the rows of each key head together."""

    def __init__(self, header: ModelHeader, epsilon: float) -> None:
        super().__init__(header, epsilon)
        self.grouped = True

    def project_inputs(self, record: Recorder, layer: int, x: Value) -> list[Value]:
        if not record.has(name := f"blk.{layer}.ssm_in"):  # only older files have it
            return super().project_inputs(record, layer, x)
        key_heads, dim = self.key_heads, self.head_dim
        value_width = self.heads // key_heads * dim
        fused = record.linear(x, name, key_heads * 2 * (dim + value_width))
        queries, keys = (record.columns(fused, first, dim, key_heads) for first in (0, dim))
        values, gate = (
            record.columns(fused, 2 * dim + first, value_width, key_heads) for first in (0, value_width)
        )
        return [record.join(record.join(queries, keys), values), gate]

    def project_rates(self, record: Recorder, layer: int, x: Value) -> list[Value]:
        fused = record.linear(x, f"blk.{layer}.ssm_ba", 2 * self.heads)
        return list(record.split(fused, self.heads // self.key_heads, self.key_heads))
