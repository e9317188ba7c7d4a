"""This module defines the Gated DeltaNet block."""

from pipe.models.blocks.attention import MAX_HEAD_DIM
from pipe.models.header import ModelHeader
from pipe.program.ops import Activation, Value
from pipe.program.recorder import Recorder

MAX_CONVOLUTION_TAPS = 16
_LENGTH_EPSILON = 1e-6  # where queries and keys are scaled to unit length, as in transformers


class GatedDeltaNet:
    """Gated DeltaNet is linear attention with one decay for each head."""

    def __init__(self, header: ModelHeader, epsilon: float) -> None:
        self.epsilon = epsilon
        self.taps = header.count("ssm.conv_kernel", least=2, most=MAX_CONVOLUTION_TAPS)
        self.head_dim = header.count("ssm.state_size", most=MAX_HEAD_DIM)
        self.key_heads, self.heads = header.count("ssm.group_count"), header.count("ssm.time_step_rank")
        if self.heads % self.key_heads:
            raise header.error(f"{self.heads} value heads do not divide among {self.key_heads} key heads")
        if header.count("ssm.inner_size") != self.heads * self.head_dim:
            raise header.error("ssm.inner_size implies value heads of another size than the key heads")
        # In transformers' order, neighbours share a key head. llama.cpp's converter deals them out in turn.
        self.grouped = header.flag("ssm.grouped_value_heads", False)

    def project_inputs(self, record: Recorder, layer: int, x: Value) -> list[Value]:
        """Returns the queries, keys and values side by side, and the logits of the output's gate."""
        name = f"blk.{layer}.attn"
        key_width, width = self.key_heads * self.head_dim, self.heads * self.head_dim
        widths = {f"{name}_qkv": 2 * key_width + width, f"{name}_gate": width}
        return record.linears(x, widths, fused=f"{name}_qkv_gate")

    def project_rates(self, record: Recorder, layer: int, x: Value) -> list[Value]:
        """Returns the logits of each head's strength of writing, and of its decay."""
        name = f"blk.{layer}.ssm"
        widths = {f"{name}_beta": self.heads, f"{name}_alpha": self.heads}
        return record.linears(x, widths, fused=f"{name}_beta_alpha")

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        ssm = f"blk.{layer}.ssm"
        key_width, width = self.key_heads * self.head_dim, self.heads * self.head_dim
        inputs, gate = self.project_inputs(record, layer, x)
        strengths, decays = self.project_rates(record, layer, x)
        inputs = record.convolve(inputs, f"{ssm}_conv1d", self.taps)
        queries, keys, values = record.cut(inputs, (key_width, key_width, width))
        if self.grouped:
            sharing = self.heads // self.key_heads
            queries, keys = (record.repeat(part, sharing, self.key_heads) for part in (queries, keys))
        mixed = record.delta_rule((queries, keys, values, decays, strengths), ssm, None, _LENGTH_EPSILON)
        mixed = record.norm(mixed, f"{ssm}_norm", self.epsilon, self.heads)
        return record.linear(record.gate(mixed, gate, Activation.SILU), f"{ssm}_out", x.width)
