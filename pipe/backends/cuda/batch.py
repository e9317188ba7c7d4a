"""This module packs a micro-batch as kernels/batch.cuh reads it.

Kernels trust it, so it checks every index.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pipe.backends.cuda.launches.shapes import DECODE_ROWS
from pipe.backends.cuda.sizes import ROW_INTS
from pipe.program.batch import BLOCK_TOKENS, FULL, RECURRENT, WINDOWED, Capacity, Chunk, Window, blocks_for

VIEWS = (FULL, WINDOWED)
_POSITION, _BEFORE, _LEFT, _STATE, _FIRST_VIEW = range(5)
_STATE_BITS = 24
_VIEW = {group: _FIRST_VIEW + 2 * number for number, group in enumerate(VIEWS)}


def pack(
    out: NDArray[np.int32],
    chunks: Sequence[Chunk],
    padded_rows: int,
    groups: Sequence[str],
    window: Window | None,
    capacity: Capacity,
) -> int:
    """Writes the rows and block tables, and returns the number of ints written."""
    end, used = padded_rows * ROW_INTS, 0
    firsts: list[list[int]] = []  # each chunk's first row
    states: set[int] = set()
    for chunk in chunks:
        if not chunk.tokens:
            continue
        row = [chunk.start, 0, len(chunk.tokens)] + [0] * (ROW_INTS - _STATE)
        for group in groups:
            visible = window.first_visible(chunk.start) if window and group == WINDOWED else 0
            table = _checked(chunk, group, first := visible // BLOCK_TOKENS, capacity)
            if group == RECURRENT:
                if (state := table[0]) in states:
                    raise ValueError("a micro-batch holds two chunks of one recurrent sequence")
                states.add(state)
                if not 0 <= chunk.tentative <= min(capacity.rollback_rows, chunk.stop):
                    raise IndexError("the recurrent state cannot roll back so far")
                row[_STATE] = state | chunk.tentative << _STATE_BITS
                continue
            if end + len(table) > len(out):
                raise ValueError(f"the block tables do not fit those of {capacity.sequences} sequences")
            out[end : end + len(table)] = table
            row[_VIEW[group] : _VIEW[group] + 2] = visible, end - first - used * ROW_INTS
            end += len(table)
        firsts.append(row)
        used += len(chunk.tokens)
    rows = out[: padded_rows * ROW_INTS].reshape(padded_rows, ROW_INTS)
    rows[:used] = firsts if used == len(firsts) else _all_rows(np.array(firsts), groups, window)
    rows[used:] = 0
    return end


def _all_rows(firsts: NDArray[np.int64], groups: Sequence[str], window: Window | None) -> NDArray[np.int64]:
    counts = firsts[:, _LEFT]
    rows = firsts.repeat(counts, axis=0)
    before = np.arange(len(rows)) - (counts.cumsum() - counts).repeat(counts)
    rows[:, _BEFORE] = before
    rows[:, _POSITION] += before
    rows[:, _LEFT] -= before
    for group in _VIEW.keys() & groups:
        rows[:, _VIEW[group] + 1] -= before * ROW_INTS  # a table's place counts from its row
    if window and WINDOWED in groups:
        rows[:, _VIEW[WINDOWED]] = list(map(window.first_visible, rows[:, _POSITION].tolist()))
    return rows


def spans(counts: Sequence[int]) -> list[range]:
    """Returns the rows that attend together: a long chunk by itself, or at most DECODE_ROWS of short ones.

    `counts` are the chunks' rows. Fewer rows get more splits: beside a prompt, one warp would walk the whole
    context of a decoding row.
    """
    ends = [0]
    for count in counts:
        end = ends[-1] + count
        if len(ends) > 1 and end - ends[-2] <= DECODE_ROWS:
            ends[-1] = end
        elif count:
            ends.append(end)
    return [range(start, end) for start, end in pairwise(ends)]


def share_state(some: Sequence[Chunk], others: Sequence[Chunk]) -> bool:
    """Tells whether either micro-batch writes a block that the other reads or writes."""
    return _writes_into(some, others) or _writes_into(others, some)


def _writes_into(writers: Sequence[Chunk], readers: Sequence[Chunk]) -> bool:
    for group in writers[0].tables:
        written: set[int] = set()
        for chunk in writers:
            first = 0 if group == RECURRENT else chunk.start // BLOCK_TOKENS
            written.update(chunk.tables[group][first : blocks_for(chunk.stop, group)])
        if not all(written.isdisjoint(chunk.tables[group]) for chunk in readers):
            return True
    return False


def _checked(chunk: Chunk, group: str, first: int, capacity: Capacity) -> list[int]:
    """Returns the blocks that the chunk's tokens can see, which begin at number `first`."""
    end = blocks_for(chunk.stop, group)
    table = chunk.tables[group][first:end]
    if chunk.start < 0 or len(table) < end - first or min(table) < 0 or max(table) >= capacity.blocks(group):
        raise IndexError(
            f"a block table of the group {group} is too short, or names a block outside the cache"
        )
    return table
