"""This module defines dense MLPs, MoE layers and their routers."""

import math

from pipe.models.header import ModelHeader
from pipe.program.ops import Activation, RootSoftplusRouting, Routing, SigmoidRouting, SoftmaxRouting, Value
from pipe.program.recorder import Recorder

MAX_EXPERTS = 4096
SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4  # the values of expert_gating_func


class DenseMlp:
    """This is a gated MLP that every token passes through."""

    def __init__(self, header: ModelHeader, activation: Activation = Activation.SILU) -> None:
        self.hidden_width, self.activation = header.count("feed_forward_length"), activation

    def __call__(self, record: Recorder, layer: int, x: Value, limit: float = math.inf) -> Value:
        mlp = record.mlp(f"blk.{layer}.ffn_{{}}", x.width, self.hidden_width, 0, limit, self.activation)
        return record.feed_forward(x, mlp)


class MoeLayer:
    """An MoE layer has routed experts, and a shared one where the file gives it a width."""

    def __init__(
        self,
        header: ModelHeader,
        hidden_width: int,
        default_shared_width: int = 0,
        *,
        weighs_input: bool = False,
        gates_shared: bool = False,
        activation: Activation = Activation.SILU,
    ) -> None:
        self.count = header.count("expert_count", most=MAX_EXPERTS)
        self.used = header.count("expert_used_count", most=self.count)
        self.hidden_width, self.weighs_input = hidden_width, weighs_input
        self.gates_shared, self.activation = gates_shared, activation
        self.vocab_size = header.rows("token_embd.weight")
        self.hash_layers = header.count("hash_layer_count", 0, least=0)  # which route by token id
        self.shared_width = (
            header.count("expert_shared_feed_forward_length", 0, least=0) or default_shared_width
        )

    def __call__(
        self,
        record: Recorder,
        layer: int,
        x: Value,
        rule: Routing | None = None,
        limit: float = math.inf,
        shared_limit: float = math.inf,
    ) -> Value:
        route = self.route(record, layer, x, rule)
        if not self.shared_width:
            return self.experts(record, layer, x, route, limit)
        # The shared expert comes first, so that it computes while paged experts load.
        name = f"blk.{layer}.ffn"
        mlp = record.mlp(f"{name}_{{}}_shexp", x.width, self.shared_width, 0, shared_limit, self.activation)
        shared = record.feed_forward(x, mlp)
        if self.gates_shared:
            shared = record.gate(shared, record.linear(x, f"{name}_gate_inp_shexp", 1))
        return record.add(self.experts(record, layer, x, route, limit), shared)

    def route(self, record: Recorder, layer: int, x: Value, rule: Routing | None) -> Value:
        name, chosen = f"blk.{layer}.ffn_gate", None
        if layer < self.hash_layers and isinstance(rule, SigmoidRouting):
            chosen = record.look_up_experts(f"{name}_tid2eid", self.vocab_size, self.used)
        return record.route(record.linear(x, f"{name}_inp", self.count), self.used, rule, chosen)

    def experts(self, record: Recorder, layer: int, x: Value, route: Value, limit: float = math.inf) -> Value:
        name = f"blk.{layer}.ffn_{{}}_exps"
        stack = record.mlp(name, x.width, self.hidden_width, self.count, limit, self.activation)
        return record.experts(x, route, stack, layer, self.weighs_input)


def read_expert_width(header: ModelHeader) -> int:
    """Returns an expert's width, for models with experts from the first layer on.

    Some writers leave the key out.
    """
    return header.count("expert_feed_forward_length", header.columns("blk.0.ffn_down_exps.weight"))


class Router:
    """A router chooses experts as DeepSeek does: within the best groups, by softmax or biased affinity."""

    def __init__(self, header: ModelHeader, moe_layer: MoeLayer, default_gating: int) -> None:
        self.count = count = moe_layer.count
        self.hash_layers = moe_layer.hash_layers
        self.gating = header.count("expert_gating_func", 0, least=0) or default_gating
        if self.gating not in (SOFTMAX, SIGMOID, ROOT_SOFTPLUS):
            raise header.error(
                f"expert_gating_func is {self.gating}. "
                "Supported: 1 (softmax), 2 (sigmoid), 4 (root of softplus)"
            )
        self.groups = max(header.count("expert_group_count", 1, least=0, most=max(count // 2, 1)), 1)
        self.groups_used = header.count("expert_group_used_count", most=self.groups) if self.groups > 1 else 1
        if count % self.groups or count // self.groups * self.groups_used < moe_layer.used:
            raise header.error(f"{count} experts do not form {self.groups} groups that leave enough to use")
        self.normalize = header.flag("expert_weights_norm", False)
        self.scale = header.positive("expert_weights_scale", 1.0)

    def rule(self, record: Recorder, layer: int) -> Routing:
        settings = self.groups, self.groups_used, self.normalize, self.scale
        if self.gating == SOFTMAX:
            return SoftmaxRouting(None, *settings)
        bias = (
            None if layer < self.hash_layers else record.vector(f"blk.{layer}.exp_probs_b.bias", self.count)
        )
        return (SigmoidRouting if self.gating == SIGMOID else RootSoftplusRouting)(bias, *settings)


class DenseThenMoe:
    """This is DeepSeek's arrangement: a few dense layers, then routed and shared experts."""

    def __init__(
        self, header: ModelHeader, layers: int, default_gating: int, activation: Activation = Activation.SILU
    ) -> None:
        self.dense_layers = header.count("leading_dense_block_count", 0, least=0)
        if self.dense_layers:
            self.dense = DenseMlp(header, activation)
        if self.dense_layers < layers:
            width = header.count("expert_feed_forward_length")
            shared_width = width * header.count("expert_shared_count", least=0)
            self.moe_layer = MoeLayer(header, width, shared_width, activation=activation)
            self.router = Router(header, self.moe_layer, default_gating)
        self.limits = self.shared_limits = read_limits(header, "swiglu_clamp_exp", layers)
        if header.has("swiglu_clamp_shexp"):
            self.shared_limits = read_limits(header, "swiglu_clamp_shexp", layers)

    def __call__(self, record: Recorder, layer: int, x: Value) -> Value:
        if layer < self.dense_layers:
            return self.dense(record, layer, x, self.shared_limits[layer])
        rule = self.router.rule(record, layer)
        return self.moe_layer(record, layer, x, rule, self.limits[layer], self.shared_limits[layer])


def read_limits(header: ModelHeader, key: str, layers: int) -> list[float]:
    """Returns the limit of each layer's activation. In a file, 0 stands for none."""
    return [limit if limit > 1e-6 else math.inf for limit in header.per_layer(key, layers, 0)]
