"""This module defines the architecture `minimax-m2`."""

from dataclasses import replace

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.attention import read_attention
from pipe.models.blocks.mlp import SIGMOID, MoeLayer, Router, read_expert_width
from pipe.models.decoder import Decoder
from pipe.program.ops import Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class MiniMaxM2(Decoder):
    """MiniMax-M2 has experts in every layer. Its norms of queries and keys span all heads."""

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        self.attention = replace(read_attention(header, rope), halves=True)
        self.moe_layer = MoeLayer(header, read_expert_width(header))
        self.router = Router(header, self.moe_layer, SIGMOID)
        self.router.normalize = header.flag("expert_weights_norm", True)

    def attend(self, record: Recorder, index: int, x: Value) -> Value:
        attention = self.attention
        queries, keys, values = attention.project(record, index, x)
        queries = attention.rotate(record, record.norm(queries, f"blk.{index}.attn_q_norm", self.epsilon))
        keys = attention.rotate(record, record.norm(keys, f"blk.{index}.attn_k_norm", self.epsilon))
        return attention.attend(record, index, queries, keys, values)

    def feed_forward(self, record: Recorder, index: int, x: Value) -> Value:
        return self.moe_layer(record, index, x, self.router.rule(record, index))
