"""This module defines what each op computes. Other back ends must agree with it."""

import math

import torch
from torch import Tensor

from pipe.backends.torch.attention import attend, select
from pipe.backends.torch.frame import TorchFrame
from pipe.backends.torch.recurrent import compress, convolve, delta_rule
from pipe.backends.torch.weights import Weights
from pipe.program import ops


def compute(op: ops.Op, frame: TorchFrame) -> Tensor:
    weights = frame.weights
    match op:
        case ops.Embed():
            return weights.look_up(op, frame.chunks)
        case ops.Scale():
            return frame[op.x] * op.factor * (weights.vector(op.weight) if op.weight else 1)
        case ops.SoftCap():
            return op.cap * (frame[op.x] / op.cap).tanh()
        case ops.Rotate():
            return (frame[op.x].unflatten(1, (-1, op.span)) @ _hadamard(op).to(frame.device)).flatten(1)
        case ops.Add():
            return frame[op.x] + op.factor * frame[op.y]
        case ops.Norm():
            x = frame[op.x].unflatten(1, (-1, op.span))
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.epsilon)
            return (x * weights.vector(op.weight).view(-1, op.span) if op.weight else x).flatten(1)
        case ops.LayerNorm():
            weight, bias = weights.vector(op.weight), weights.vector(op.bias)
            return torch.nn.functional.layer_norm(frame[op.x], [op.x.width], weight, bias, op.epsilon)
        case ops.RootDot():
            products = (frame[op.x] * frame[op.y]).unflatten(1, (op.out.width, -1))
            dots = products.sum(2) / math.sqrt(products.shape[2])
            return dots.sign() * dots.abs().clamp(min=1e-6).sqrt()
        case ops.StreamWeights():
            return _stream_weights(op, frame)
        case ops.ReadStreams():
            return _read_streams(op, frame)
        case ops.WriteStreams():
            return _write_streams(op, frame)
        case ops.PositionScale():
            steps = (frame.positions() + op.offset) // op.step
            return frame[op.x] * (1 + op.gain * steps.float().log1p())[:, None]
        case ops.Linear():
            return weights.project(frame[op.x], op.projection)
        case ops.HeadLinear():
            heads = enumerate(frame[op.x].chunk(op.stack.shape[0], dim=1))
            return torch.cat([weights.project(x, ops.Projection(op.stack), head) for head, x in heads], dim=1)
        case ops.Columns():
            heads_of_x = frame[op.x].unflatten(1, (op.heads, -1))
            return heads_of_x.narrow(2, op.first, op.out.width // op.heads).flatten(1)
        case ops.Join():
            return torch.cat([frame[part].unflatten(1, (op.heads, -1)) for part in (op.x, op.y)], 2).flatten(
                1
            )
        case ops.Gate():
            logits = frame[op.logits].repeat_interleave(op.x.width // op.logits.width, 1)
            return _activate(logits, frame[op.x], op.activation, op.limit)
        case ops.Convolve():
            return convolve(op, frame)
        case ops.DeltaRule():
            return delta_rule(op, frame)
        case ops.Angles():
            return _angles(op, frame)
        case ops.Rope():
            return _rope(frame[op.x].unflatten(1, (-1, op.head_dim)), frame[op.angles], op)
        case ops.Attention() | ops.SparseAttention():
            return attend(op, frame)
        case ops.Compress():
            return compress(op, frame)
        case ops.Indexer():
            return select(op, frame)
        case ops.FeedForward():
            return _mlp(frame[op.x], op.mlp, weights)
        case ops.Route() if isinstance(op.rule, ops.SigmoidRouting):
            return _route_by_sigmoid(op, op.rule, frame)
        case ops.Route():
            rule = op.rule if isinstance(op.rule, ops.SoftmaxRouting) else ops.SoftmaxRouting()
            return _route_by_softmax(frame[op.logits], op.used, rule, weights)
        case ops.Experts():
            return _experts(op, frame)
        case ops.MaskRoute():
            chosen, shares = frame[op.route].chunk(2, dim=1)
            resident = torch.tensor(weights.resident[op.layer], device=frame.device)
            return torch.cat([chosen.masked_fill((chosen[..., None] == resident).any(-1), -1), shares], dim=1)
        case ops.Fetch() | ops.Prefetch():
            return frame[op.route][:, :0]  # this back end reads an expert when it gets to it
    raise NotImplementedError(type(op).__name__)


def _hadamard(op: ops.Rotate) -> Tensor:
    factor = 1 - 2 * torch.eye(4).flip(1) if op.by_fours else torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = torch.ones(1, 1)
    while len(matrix) < op.span:
        matrix = torch.kron(matrix, factor)
    return matrix / math.sqrt(op.span)


def _activate(gate: Tensor, x: Tensor, activation: ops.Activation, limit: float) -> Tensor:
    x = x.clamp(-limit, limit)
    match activation:
        case ops.Activation.SILU:
            return torch.nn.functional.silu(gate).clamp(max=limit) * x
        case ops.Activation.GELU:
            return torch.nn.functional.gelu(gate, approximate="tanh").clamp(max=limit) * x
        case ops.Activation.SIGMOID:
            return gate.sigmoid().clamp(max=limit) * x
        case ops.Activation.SHIFTED_SWISH:
            gate = gate.clamp(max=limit)
            return gate * (1.702 * gate).sigmoid() * (x + 1)
        case ops.Activation.CAPPED_SILU:
            return torch.nn.functional.silu(gate.clamp(max=limit)) * x


def _angles(op: ops.Angles, frame: TorchFrame) -> Tensor:
    frequencies = torch.tensor(op.frequencies, device=frame.device)
    if op.divisors:
        frequencies = frequencies / frame.weights.vector(op.divisors)
    angles = (frame.positions() // op.step * op.step)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1) * op.magnitude


def _rope(heads: Tensor, angles: Tensor, op: ops.Rope) -> Tensor:
    end = op.first + angles.shape[1]
    cos, sin = angles[:, None, 0::2], angles[:, None, 1::2]
    pairing, axis = ((2, -1), -2) if op.halves else ((-1, 2), -1)
    first, second = heads[..., op.first : end].unflatten(2, pairing).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=axis).flatten(2)
    return torch.cat([heads[..., : op.first], turned, heads[..., end:]], dim=-1).flatten(1)


def _stream_weights(op: ops.StreamWeights, frame: TorchFrame) -> Tensor:
    count, scales = op.count, frame.weights.vector(op.scales)
    parts = torch.tensor([0] * count + [1] * count + [2] * count**2, device=frame.device)[: op.out.width]
    inverse = torch.rsqrt(frame[op.x].square().mean(1, keepdim=True) + op.norm_epsilon)
    z = frame[op.logits] * inverse * scales[parts] + frame.weights.vector(op.bias)
    reading = z[:, :count].sigmoid() + op.epsilon
    if op.out.width == count:
        return reading
    mix = z[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + op.epsilon
    for axis in [1, *[2, 1] * (op.rounds - 1)]:
        mix = mix / (mix.sum(axis, keepdim=True) + op.epsilon)
    return torch.cat([reading, 2 * z[:, count : 2 * count].sigmoid(), mix.flatten(1)], dim=1)


def _read_streams(op: ops.ReadStreams, frame: TorchFrame) -> Tensor:
    x = frame[op.x] * frame[op.gates].sigmoid() if op.gates else frame[op.x]
    streams = x.unflatten(1, (-1, op.out.width))
    return (
        (streams * frame[op.weights][:, : streams.shape[1], None]).sum(1) if op.weights else streams.mean(1)
    )


def _write_streams(op: ops.WriteStreams, frame: TorchFrame) -> Tensor:
    streams, weights, y = frame[op.x].unflatten(1, (-1, op.y.width)), frame[op.weights], frame[op.y][:, None]
    if (count := streams.shape[1]) == op.weights.width:
        return (streams + 2 * weights.sigmoid()[..., None] * y).flatten(1)
    mix = weights[:, 2 * count :].unflatten(1, (count, count))  # (token, from, to)
    return (mix.mT @ streams + weights[:, count : 2 * count, None] * y).flatten(1)


def _choose(choice_scores: Tensor, used: int, rule: ops.Routing, best_of_group: int) -> Tensor:
    choice_scores = choice_scores.unflatten(1, (rule.groups, -1))
    if rule.groups > 1:
        ranking = (
            choice_scores.topk(best_of_group).values.sum(-1).argsort(dim=1, descending=True, stable=True)
        )
        choice_scores = choice_scores.masked_fill(
            (ranking.argsort(dim=1) >= rule.groups_used)[..., None], -torch.inf
        )
    return choice_scores.flatten(1).argsort(dim=1, descending=True, stable=True)[:, :used]


def _route_by_softmax(logits: Tensor, used: int, rule: ops.SoftmaxRouting, weights: Weights) -> Tensor:
    experts = _choose(logits, used, rule, best_of_group=1)
    shares = logits.gather(1, experts).softmax(1) if rule.normalize else logits.softmax(1).gather(1, experts)
    if rule.expert_scales:
        shares = shares * weights.vector(rule.expert_scales)[experts]
    return torch.cat([experts.float(), shares * rule.scale], dim=1)


def _route_by_sigmoid(op: ops.Route, rule: ops.SigmoidRouting, frame: TorchFrame) -> Tensor:
    logits, by_softplus = frame[op.logits], isinstance(rule, ops.RootSoftplusRouting)
    affinity = torch.nn.functional.softplus(logits).sqrt() if by_softplus else logits.sigmoid()
    choice_scores = affinity + frame.weights.vector(rule.bias) if rule.bias else logits
    experts = frame[op.chosen].long() if op.chosen else _choose(choice_scores, op.used, rule, best_of_group=2)
    shares = affinity.gather(1, experts)
    if rule.normalize:
        shares = shares / shares.sum(1, keepdim=True).clamp(min=2**-14)
    return torch.cat([experts.float(), shares * rule.scale], dim=1)


def _mlp(x: Tensor, mlp: ops.Mlp, weights: Weights, slot: int | None = None) -> Tensor:
    gate, up = (weights.project(x, part, slot) for part in (mlp.gate, mlp.up))
    return weights.project(_activate(gate, up, mlp.activation, mlp.limit), mlp.down, slot)


def _experts(op: ops.Experts, frame: TorchFrame) -> Tensor:
    x = frame[op.x]
    chosen, shares = frame[op.route].chunk(2, dim=1)
    results = x.new_zeros(len(x), op.used, op.out.width)
    uses = (chosen.reshape(-1, 1) == torch.arange(op.count, device=x.device)).sum(0)
    for expert, slot in frame.weights.experts(op, uses.tolist(), len(x)):
        tokens, ranks = torch.where(chosen == expert)
        inputs = x[tokens] * shares[tokens, ranks, None] if op.weighs_input else x[tokens]
        results[tokens, ranks] = _mlp(inputs, op.mlp, frame.weights, slot)
    return (results if op.weighs_input else results * shares[..., None]).sum(1)
