"""This module defines the architecture `deepseek4`."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.compressed import CompressedAttention
from pipe.models.blocks.mlp import ROOT_SOFTPLUS, DenseThenMoe
from pipe.models.blocks.streams import SinkhornStreams
from pipe.models.model import Model, Streams, is_mtp_block
from pipe.program.ops import Activation, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class DeepSeek4(Model):
    """DeepSeek V4 has compressed attention and mHC, and its first layers route by token id."""

    has_mtp = True

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header, layers = self.header, self.layer_count
        self.streams = SinkhornStreams(header, self.epsilon)
        self.attention = CompressedAttention(header, rope, layers, self.epsilon)
        self.mlp = DenseThenMoe(header, layers, ROOT_SOFTPLUS, Activation.CAPPED_SILU)

    def count_mtp_blocks(self, blocks: int) -> int:
        """Some files declare an MTP head that they neither hold nor count among their blocks."""
        declared = super().count_mtp_blocks(blocks)
        return declared if is_mtp_block(self.checkpoint, blocks - declared) else 0

    def widths_before(self, layer: int) -> tuple[int, ...]:
        return (self.streams.count * self.width,)

    def skips(self, tensor_name: str) -> bool:
        return super().skips(tensor_name) or tensor_name.endswith(".exp_probs_b_vl.bias")  # for images

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        (hidden,) = streams
        for name, block in (("attn", self.attention), ("ffn", self.mlp)):
            x, weights = self.streams.read(record, index, name, hidden)
            hidden = record.write_streams(hidden, block(record, index, x), weights)
        return (hidden,)

    def head(self, record: Recorder, streams: Streams) -> Value:
        return super().head(record, (self.streams.read_last(record, "output_hc", streams[0]),))

    def mtp_input(self, record: Recorder, hidden: Value) -> Value:
        return hidden

    def mtp_layer(self, record: Recorder, index: int, x: Value) -> tuple[Value, Value]:
        (hidden,) = self.layer(record, index, (x,))
        return hidden, self.mtp_norm(record, index, self.streams.read_last(record, "output_hc", hidden))
