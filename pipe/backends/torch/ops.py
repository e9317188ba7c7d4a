"""What each op computes. Other back ends must agree with this file."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipe.backends.torch.weights import Weights
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS, Chunk


@dataclass
class Frame:
    """One micro-batch on its way through a segment."""

    weights: Weights
    caches: dict[ops.KvCache, Tensor]
    device: torch.device
    chunks: Sequence[Chunk]
    values: dict[ops.Value, Tensor]

    def __getitem__(self, value: ops.Value) -> Tensor:
        return self.values[value]


def compute(op: ops.Op, frame: Frame) -> Tensor:
    weights = frame.weights
    match op:
        case ops.Embed():
            tokens = [token for chunk in frame.chunks for token in chunk.tokens]
            return weights.rows(op.table, torch.tensor(tokens, device=frame.device))
        case ops.Scale():
            return frame[op.x] * op.factor
        case ops.Add():
            return frame[op.x] + op.factor * frame[op.y]
        case ops.Norm():
            x = frame[op.x]
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.epsilon) * weights.vector(op.weight)
        case ops.Linear():
            return weights.project(frame[op.x], op.projection)
        case ops.Angles():
            return _angles(op, frame)
        case ops.Rope():
            return _rope(frame[op.x].unflatten(1, (-1, op.head_dim)), frame[op.angles])
        case ops.Attention():
            return _attention(op, frame)
        case ops.FeedForward():
            return _mlp(frame[op.x], op.mlp, weights)
        case ops.Route():
            logits, experts = frame[op.logits].sort(dim=1, descending=True, stable=True)
            return torch.cat([experts[:, : op.used].float(), logits[:, : op.used].softmax(1)], dim=1)
        case ops.Experts():
            return _experts(op, frame)
    raise NotImplementedError(type(op).__name__)


def _angles(op: ops.Angles, frame: Frame) -> Tensor:
    positions = [chunk.start + row for chunk in frame.chunks for row in range(len(chunk.tokens))]
    frequencies = torch.tensor(op.frequencies, device=frame.device)
    if op.divisors:
        frequencies = frequencies / frame.weights.vector(op.divisors)
    angles = torch.tensor(positions, device=frame.device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1) * op.magnitude


def _rope(heads: Tensor, angles: Tensor) -> Tensor:
    rotated = angles.shape[1]
    cos, sin = angles[:, None, 0::2], angles[:, None, 1::2]
    even, odd = heads[..., 0:rotated:2], heads[..., 1:rotated:2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(2)
    return torch.cat([turned, heads[..., rotated:]], dim=-1).flatten(1)


def _attention(op: ops.Attention, frame: Frame) -> Tensor:
    cache = frame.caches[op.cache]
    largest = torch.finfo(cache.dtype).max
    lengths = [len(chunk.tokens) for chunk in frame.chunks]
    queries, keys, values = (
        frame[value]
        .unflatten(1, (-1, op.cache.head_dim))
        .split(lengths)  # (token, head, dimension) per chunk
        for value in (op.queries, op.keys, op.values)
    )
    outputs = []
    for chunk, query, key, value in zip(frame.chunks, queries, keys, values, strict=True):
        positions = torch.arange(chunk.start + len(chunk.tokens), device=frame.device)
        table = torch.tensor(chunk.tables[op.cache.group], device=frame.device)
        slots = table[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        cache[:, slots[chunk.start :]] = torch.stack([key, value]).clamp(-largest, largest).to(cache.dtype)
        future = positions > positions[chunk.start :, None]
        heads = []
        for head in range(query.shape[1]):
            seen_keys, seen_values = cache[:, slots, head * op.cache.heads // query.shape[1]].float()
            scores = (query[:, head] @ seen_keys.T * op.scale).masked_fill(future, -torch.inf)
            heads.append(scores.softmax(-1) @ seen_values)
        outputs.append(torch.cat(heads, dim=1))
    return torch.cat(outputs)


def _mlp(x: Tensor, mlp: ops.Mlp, weights: Weights, expert: int | None = None) -> Tensor:
    gate, up = weights.project(x, mlp.gate, expert), weights.project(x, mlp.up, expert)
    return weights.project(torch.nn.functional.silu(gate) * up, mlp.down, expert)


def _experts(op: ops.Experts, frame: Frame) -> Tensor:
    x = frame[op.x]
    chosen, shares = frame[op.route].chunk(2, dim=1)
    results = x.new_empty(len(x), op.used, op.out.width)
    for expert in chosen.unique().long().tolist():
        tokens, ranks = torch.where(chosen == expert)
        results[tokens, ranks] = _mlp(x[tokens], op.mlp, frame.weights, expert)
    return (results * shares[..., None]).sum(1)
