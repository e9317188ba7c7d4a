"""This module defines the architecture `gemma4`, for text only."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.blocks.mlp import MoeLayer, read_expert_width
from pipe.models.blocks.shared_kv import SharingAttention
from pipe.models.model import Model, Streams
from pipe.program.ops import Activation, SoftmaxRouting, Value
from pipe.program.recorder import Recorder
from pipe.settings.rope import RopeOverrides


class Gemma4(Model):
    """Gemma 4 is dense, or has experts beside the dense MLP, or an embedding for each layer.

    The streams are the residual, any embeddings for all layers, and the keys and values in reuse.
    """

    def __init__(self, checkpoint: Checkpoint, rope: RopeOverrides) -> None:
        super().__init__(checkpoint, rope)
        header = self.header
        self.attention = SharingAttention(header, rope, self.layer_count, self.epsilon)
        self.dense_widths = header.counts("feed_forward_length", self.layer_count)
        self.moe_layer = None
        if header.count("expert_count", 0, least=0):
            expert_width = read_expert_width(header)
            self.moe_layer = MoeLayer(header, expert_width, activation=Activation.GELU)
        self.layer_input_width = header.count("embedding_length_per_layer_input", 0, least=0)
        self.cap = header.positive_or_zero("final_logit_softcapping")

    def widths_before(self, layer: int) -> tuple[int, ...]:
        if layer == self.layer_count:
            return (self.width,)
        layer_inputs = (self.layer_count * self.layer_input_width,) if self.layer_input_width else ()
        return (self.width, *layer_inputs, *self.attention.widths_before(layer))

    def skips(self, tensor_name: str) -> bool:
        return super().skips(tensor_name) or self.attention.skips(tensor_name)

    def embed(self, record: Recorder) -> Streams:
        (hidden,) = super().embed(record)
        if not self.layer_input_width:
            return (record.scale(hidden, self.width**0.5),)
        width = self.layer_count * self.layer_input_width
        # Both lookups come first: a GPU leaves them to its host.
        looked_up = record.embed("per_layer_token_embd", self.vocab_size, width)
        hidden = record.scale(hidden, self.width**0.5)
        projected = record.scale(record.linear(hidden, "per_layer_model_proj", width), self.width**-0.5)
        projected = record.norm(projected, "per_layer_proj_norm", self.epsilon, self.layer_count)
        return hidden, record.scale(record.add(projected, looked_up, self.layer_input_width**0.5), 0.5**0.5)

    def layer(self, record: Recorder, index: int, streams: Streams) -> Streams:
        def norm(x: Value, name: str) -> Value:
            return record.norm(x, f"blk.{index}.{name}", self.epsilon)

        own = 2 if self.layer_input_width else 1
        hidden, layer_inputs, reused = streams[0], streams[1:own], streams[own:]
        mixed, reused = self.attention(record, index, norm(hidden, "attn_norm"), reused)
        hidden = record.add(hidden, norm(mixed, "post_attention_norm"))

        if self.moe_layer:
            # The route comes first, so that the dense MLP computes while the experts load.
            x, route = norm(hidden, "pre_ffw_norm_2"), self._route(record, index, hidden, self.moe_layer)
            dense = norm(self._dense(record, index, hidden), "post_ffw_norm_1")
            change = record.add(
                dense, norm(self.moe_layer.experts(record, index, x, route), "post_ffw_norm_2")
            )
        else:
            change = self._dense(record, index, hidden)
        hidden = record.add(hidden, norm(change, "post_ffw_norm"))

        if layer_inputs:
            hidden = record.add(hidden, norm(self._input(record, index, hidden, *layer_inputs), "post_norm"))
        if record.has(scale := f"blk.{index}.layer_output_scale"):
            hidden = record.scale_by(hidden, scale)
        return (hidden, *layer_inputs, *reused) if index + 1 < self.layer_count else (hidden,)

    def head(self, record: Recorder, streams: Streams) -> Value:
        logits = super().head(record, streams)
        return record.soft_cap(logits, self.cap) if self.cap else logits

    def _dense(self, record: Recorder, index: int, hidden: Value) -> Value:
        name, width = f"blk.{index}.ffn", self.dense_widths[index]
        mlp = record.mlp(f"{name}_{{}}", self.width, width, activation=Activation.GELU)
        return record.feed_forward(record.norm(hidden, f"{name}_norm", self.epsilon), mlp)

    def _route(self, record: Recorder, index: int, hidden: Value, moe_layer: MoeLayer) -> Value:
        x = record.norm(hidden, f"blk.{index}.ffn_gate_inp", self.epsilon, suffix="scale")
        rule = SoftmaxRouting(record.vector(f"blk.{index}.ffn_down_exps.scale", moe_layer.count))
        return moe_layer.route(record, index, record.scale(x, self.width**-0.5), rule)

    def _input(self, record: Recorder, index: int, hidden: Value, layer_inputs: Value) -> Value:
        """Returns this layer's own embedding of the token, gated by the residual."""
        width = self.layer_input_width
        gate = record.linear(hidden, f"blk.{index}.inp_gate", width)
        gated = record.gate(record.columns(layer_inputs, index * width, width), gate, Activation.GELU)
        return record.linear(gated, f"blk.{index}.proj", self.width)
