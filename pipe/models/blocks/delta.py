"""This module defines the blocks of linear attention: Gated DeltaNet and KDA."""

from pipe.models.blocks.attention import MAX_HEAD_DIM
from pipe.models.header import ModelHeader
from pipe.program.ops import Activation, Value
from pipe.program.recorder import Recorder

MAX_CONVOLUTION_TAPS = 16
_LENGTH_EPSILON = 1e-6  # where queries and keys are scaled to unit length, as in transformers


class GatedDeltaNet:
    """Gated DeltaNet is linear attention with one decay for each head."""

    output_gate = Activation.SILU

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
        return record.linear(record.gate(mixed, gate, self.output_gate), f"{ssm}_out", x.width)


class Kda:
    """Kimi Delta Attention has a bounded decay for each key channel. Its gates may be of `low_rank`."""

    def __init__(
        self,
        header: ModelHeader,
        epsilon: float,
        length_epsilon: float = _LENGTH_EPSILON,
        low_rank: bool = False,
    ) -> None:
        self.epsilon, self.length_epsilon, self.low_rank = epsilon, length_epsilon, low_rank
        self.heads = header.count("attention.head_count")
        self.head_dim = header.count("kda.head_dim", most=MAX_HEAD_DIM)
        self.taps = header.count("ssm.conv_kernel", least=2, most=MAX_CONVOLUTION_TAPS)
        if not header.flag("kda.safe_gate", True):
            raise header.error("kda.safe_gate is false, and only the safe gate is supported")
        self.lowest_log_decay = header.real("kda.gate_lower_bound", 0.0)
        if self.lowest_log_decay >= 0:
            raise header.error("kda.gate_lower_bound must be there, and below 0")

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        """Returns the heads, before the output projection."""
        attn, ssm, width = f"blk.{layer}.attn", f"blk.{layer}.ssm", self.heads * self.head_dim
        projected = record.linears(x, {f"{attn}_{part}": width for part in "qkv"}, f"{attn}_qkv")
        strengths = record.linear(x, f"{ssm}_beta", self.heads)
        rank = self.head_dim if self.low_rank else width
        decays, gate = (record.linear(x, f"{ssm}_{part}_a", rank) for part in "fg")
        if self.low_rank:
            decays, gate = (
                record.linear(decays, f"{ssm}_f_b", width),
                record.linear(gate, f"{ssm}_g_b", width),
            )
        inputs = [
            record.convolve(each, f"{ssm}_conv1d_{part}", self.taps)
            for part, each in zip("qkv", projected, strict=True)
        ]
        mixed = record.delta_rule(
            (*inputs, decays, strengths), ssm, self.lowest_log_decay, self.length_epsilon
        )
        return record.gate(record.norm(mixed, f"{ssm}_norm", self.epsilon, self.heads), gate)
