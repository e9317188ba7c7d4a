"""This module defines the ops that carry a recurrent state, and how that rolls back."""

import torch
from torch import Tensor

from pipe.backends.torch.frame import TorchFrame
from pipe.program import ops


def compress(op: ops.Compress, frame: TorchFrame) -> Tensor:
    x, width, entries = frame[op.x], op.out.width, frame.rollback_rows + 1
    logits = frame[op.logits] if op.logits else torch.zeros_like(x)
    if op.bias:
        logits = logits + frame.weights.vector(op.bias)[frame.positions() % op.ratio]
    outputs = []
    for chunk, rows in frame.chunk_rows():
        ring = frame.state(op.state, chunk)[: entries * op.state.floats].view(entries, 3, op.x.width)
        peaks, totals, sums = state = ring[(chunk.start - 1) % entries].clone()
        for position, row in enumerate(range(rows.start, rows.stop), chunk.start):
            if position % op.ratio == 0:  # what was gathered for the next group now counts for this one
                state[...] = torch.cat([torch.zeros_like(state[:, :width]), state[:, :-width]], dim=1)
            higher = torch.where(totals == 0, logits[row], peaks.maximum(logits[row]))
            fades, shares = torch.where(totals == 0, 0, (peaks - higher).exp()), (logits[row] - higher).exp()
            state[...] = torch.stack([higher, totals * fades + shares, sums * fades + shares * x[row]])
            ring[position % entries] = state
            outputs.append(sums[-width:] / totals[-width:])
    return torch.stack(outputs)


def convolve(op: ops.Convolve, frame: TorchFrame) -> Tensor:
    taps, kept = frame.weights.vector(op.taps), op.state.floats // op.x.width
    outputs, entries = [], kept + frame.rollback_rows
    for chunk, rows in frame.chunk_rows():
        ring = frame.state(op.state, chunk)[: entries * op.x.width].view(entries, -1)
        places = torch.arange(chunk.start - kept, chunk.stop, device=frame.device) % entries
        inputs = torch.cat([ring[places[:kept]], frame[op.x][rows]])
        outputs.append((inputs.unfold(0, kept + 1, 1)[..., :: op.dilation] * taps).sum(-1))
        ring[places[-entries:]] = inputs[-entries:]
    return torch.nn.functional.silu(torch.cat(outputs))


def delta_rule(op: ops.DeltaRule, frame: TorchFrame) -> Tensor:
    heads, dim, entries = op.strengths.width, op.out.width // op.strengths.width, frame.rollback_rows
    queries = _unit_heads(frame[op.queries], op) * dim**-0.5
    inputs = torch.cat([frame[part] for part in (op.keys, op.values, op.decays, op.strengths)], dim=1)
    outputs = []
    for chunk, rows in frame.chunk_rows():
        block, settled = frame.state(op.state, chunk), chunk.stop - chunk.tentative
        stored = block[: op.state.floats].view(heads, dim, dim)  # (head, key, value)
        own, first = inputs[rows], chunk.start
        if entries:
            mark = op.state.floats + entries * inputs.shape[1]
            ring = block[op.state.floats : mark].view(entries, -1)
            # After a failed micro-batch, the position may be another sequence's.
            first = min(max(int(block[mark]), chunk.start - entries, 0), chunk.start)
            places = torch.arange(first, chunk.stop, device=frame.device) % entries
            own = torch.cat([ring[places[: chunk.start - first]], own])
            kept = max(settled, chunk.start) - first
            ring[places[kept:]], block[mark] = own[kept:], settled
        state = stored
        for position, (key, value, decay, strength) in enumerate(
            zip(*_steps(own, op, frame), strict=True), first
        ):
            state = state.clone() if position == settled else state
            state *= decay[..., None]
            change = strength[:, None] * (value - (state * key[..., None]).sum(1))
            state += key[..., None] * change[:, None]
            if position >= chunk.start:
                query = queries[rows.start + position - chunk.start]
                outputs.append((state * query[..., None]).sum(1).flatten())
    return torch.stack(outputs)


def _steps(inputs: Tensor, op: ops.DeltaRule, frame: TorchFrame) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each row's keys, values, decays and strengths by head, as the rule applies them."""
    widths, heads = [part.width for part in (op.keys, op.values, op.decays, op.strengths)], op.strengths.width
    keys, values, decays, strengths = inputs.split(widths, dim=1)
    scales = frame.weights.vector(op.decay_scales)[:, None]
    decays = (decays + frame.weights.vector(op.decay_bias)).unflatten(1, (heads, -1))
    if op.lowest_log_decay is None:
        decays = (scales * torch.nn.functional.softplus(decays)).exp()
    else:
        decays = (op.lowest_log_decay * (scales.abs() * decays).sigmoid()).exp()
    return _unit_heads(keys, op), values.unflatten(1, (heads, -1)), decays, strengths.sigmoid()


def _unit_heads(x: Tensor, op: ops.DeltaRule) -> Tensor:
    """Returns queries or keys of unit length, one for each head of the values."""
    x = x.repeat(1, op.out.width // x.shape[1]).unflatten(1, (op.strengths.width, -1))
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + op.epsilon)
