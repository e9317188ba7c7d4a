"""This module defines what the ops that read a KV cache compute. Other back ends must agree with it."""

from bisect import bisect_left

import torch
from torch import Tensor

from pipe.backends.torch.frame import TorchFrame
from pipe.program import ops
from pipe.program.batch import BLOCK_TOKENS, Chunk


def attend(op: ops.AnyAttention, frame: TorchFrame) -> Tensor:
    window, sinks = op.cache.window, frame.weights.vector(op.sinks) if op.sinks else None
    outputs = []
    for chunk, rows in frame.chunk_rows():
        own = _on_device(_positions(chunk), frame)[:, None]
        firsts = [window.first_visible(position) if window else 0 for position in _positions(chunk)]
        visible = range(firsts[0], _positions(chunk).stop)
        positions = _on_device(visible, frame)
        sources = {op.cache: _store(frame, op.cache, chunk, rows, visible, op.keys, op.values)}
        seen = (positions <= own) & (positions >= torch.tensor(firsts, device=frame.device)[:, None])
        scale: float | Tensor = op.scale
        if isinstance(op, ops.SparseAttention):
            selected = _selected(op, frame, chunk, rows)
            if op.selection:
                scale = op.scale + 0 * frame[op.selection][rows, :1]  # which passes a NaN on
            if op.compressed and (cache := op.compressed_cache):
                sources[cache] = _store(frame, cache, chunk, rows, _group_ends(cache, chunk), op.compressed)
                seen = torch.cat([seen, selected[:, :-1]], dim=1)
            else:
                seen &= selected[:, positions // op.ratio] | (positions // op.ratio == (own + 1) // op.ratio)
        mixes: list[Tensor] = []
        all_queries = frame[op.queries][rows].unflatten(1, (op.cache.heads, -1, op.cache.head_dim))
        for head, sharing in enumerate(all_queries.unbind(1)):
            memories = [(frame.caches[cache], slots) for cache, slots in sources.items()]
            keys = torch.cat([memory.keys.read(slots, head) for memory, slots in memories])
            values = torch.cat([memory.values.read(slots, head) for memory, slots in memories])
            for queries in sharing.unbind(1):
                scores = (queries @ keys.T * scale).where(seen, -torch.inf)
                if sinks is not None:
                    scores = torch.cat([scores, sinks[len(mixes)].expand(len(scores), 1)], dim=1)
                mixes.append(scores.softmax(-1)[:, : len(keys)] @ values[:, : op.cache.value_dim])
        outputs.append(torch.cat(mixes, dim=1))
    return torch.cat(outputs)


def select(op: ops.Indexer, frame: TorchFrame) -> Tensor:
    outputs = []
    for chunk, rows in frame.chunk_rows():
        own = _on_device(_positions(chunk), frame)[:, None]
        stored = _group_ends(op.cache, chunk)
        keys = frame.caches[op.cache].keys.read(_store(frame, op.cache, chunk, rows, stored, op.keys), 0)
        ends = _on_device(stored, frame)
        scores = keys.new_zeros(len(own), len(keys))
        for head, queries in enumerate(frame[op.queries][rows].split(op.cache.head_dim, dim=1)):
            scores += (queries @ keys.T).relu() * (frame[op.weights][rows, head, None] if op.weights else 1)
        scores = scores.masked_fill(ends > own, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : op.out.width].sort().values
        numbers = scores.new_full((len(own), op.out.width), -1)
        numbers[:, : best.shape[1]] = best.masked_fill(ends[best] > own, -1)
        is_broken = scores.isnan().any(1) & ((ends <= own).sum(1) > op.out.width)
        numbers[:, 0] = numbers[:, 0].masked_fill(is_broken, torch.nan)
        outputs.append(numbers)
    return torch.cat(outputs)


def _positions(chunk: Chunk) -> range:
    return range(chunk.start, chunk.stop)


def _on_device(positions: range, frame: TorchFrame) -> Tensor:
    return positions.start + positions.step * torch.arange(len(positions), device=frame.device)


def _group_ends(cache: ops.SparseCache, chunk: Chunk) -> range:
    """Returns the last position of each group that is finished by the end of a chunk."""
    return range(cache.ratio - 1, _positions(chunk).stop, cache.ratio)


def _selected(op: ops.SparseAttention, frame: TorchFrame, chunk: Chunk, rows: slice) -> Tensor:
    """Returns which groups each of a chunk's rows selects. The last column is a group that none does."""
    finished = (_on_device(_positions(chunk), frame)[:, None] + 1) // op.ratio
    groups = torch.arange(_positions(chunk).stop // op.ratio + 1, device=frame.device)
    if not op.selection:
        return groups < finished
    numbers = frame[op.selection][rows].nan_to_num(0).long()
    named = torch.zeros(len(numbers), len(groups), dtype=torch.bool, device=frame.device)
    return named.scatter(1, numbers.where(numbers >= 0, groups[-1]), True) & (groups < finished)


def _store(
    frame: TorchFrame,
    cache: ops.KvCache,
    chunk: Chunk,
    rows: slice,
    wanted: range,
    keys: ops.Value,
    values: ops.Value | None = None,
) -> Tensor:
    """Returns the slots of some positions, after storing those of them that are the chunk's."""
    memory, positions = frame.caches[cache], _on_device(wanted, frame)
    table = torch.tensor(chunk.tables[cache.group], device=frame.device)
    slots = table[positions // BLOCK_TOKENS] * cache.block_rows + positions % BLOCK_TOKENS // wanted.step
    new = slice(bisect_left(wanted, chunk.start), None)
    for stored, value in ((memory.keys, keys), (memory.values, values)):
        if value:
            heads = frame[value][rows][positions[new] - chunk.start].unflatten(1, (-1, cache.head_dim))
            stored.write(slots[new], heads)
    return slots
