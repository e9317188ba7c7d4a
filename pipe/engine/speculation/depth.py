"""How far to run ahead of a stream: the way with the least expected time for each token."""

import math
from functools import cache
from typing import NamedTuple

from pipe.engine.speculation.policy import RowCosts

_MARGIN = 1.05  # by which a longer stride must win, as chunks of changing length leave gaps in the pipeline
_LEAST_USE = 0.1  # no micro-batch is sent with less chance than this of being of use
_SUREST = 0.99


class Stride(NamedTuple):
    rows: int  # in each of a stream's chunks
    chunks: int  # of it in flight


PLAIN = Stride(1, 1)


class Room(NamedTuple):
    """What the pipeline has for each of the streams that decode."""

    rows: tuple[int, ...]  # that a chunk with drafts may have, in order
    chunks: int  # in flight
    streams: int = 1  # in each micro-batch
    micro_batches: int = 1  # that the streams are shared out over
    recurrent: bool = False


@cache
def row_counts(least: int, most: int) -> tuple[int, ...]:
    """Those worth telling apart: 1, 2, 3, 4, 6, 8, 12 and so on. Each has its cost to be learned."""
    ladder = {1, most, *(base << power for base in (2, 3) for power in range(most.bit_length()))}
    return tuple(sorted(rows for rows in ladder if least <= rows <= most))


def best_stride(chance: float, costs: RowCosts, room: Room) -> Stride:
    """`chance` is that of each draft's being right, if those before it are."""
    if chance < _LEAST_USE:
        return PLAIN
    chance = min(chance, _SUREST)
    best, least = PLAIN, _time(PLAIN, chance, costs, room) / _MARGIN
    for rows in room.rows:
        useful = 1 + int(math.log(_LEAST_USE) / (rows * math.log(chance)))
        for chunks in dict.fromkeys((1, min(room.chunks, useful))):
            if (own := _time(Stride(rows, chunks), chance, costs, room)) < least:
                best, least = Stride(rows, chunks), own / _MARGIN
    return best


def _time(stride: Stride, chance: float, costs: RowCosts, room: Room) -> float:
    """From one wrong draft to the next: a whole trip, and then one chunk after another."""
    overlapped = stride.chunks > 1 or room.micro_batches > 1
    work = costs(stride.rows * room.streams, overlapped)
    busiest = costs.busiest * work * room.micro_batches
    trip = max(work + costs.links, busiest)
    chunks = 1 / (1 - chance**stride.rows)
    time = trip + (chunks - 1) * max(busiest, trip / stride.chunks)
    if stride.chunks > 1:  # the right token queues behind void chunks, but for in the last stage
        time += max(stride.chunks * room.micro_batches * costs.busiest_early * work - trip, 0)
    if room.recurrent:  # the rows before the wrong one, about half a chunk, are computed again
        time += (work - costs(room.streams, overlapped)) / 2
    return time
