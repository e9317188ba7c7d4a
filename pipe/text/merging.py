"""The merge loop that BPE and SentencePiece share."""

from array import array
from collections.abc import Mapping
from heapq import heapify, heappop, heappush

_NO_MERGE = -1


def merge(word: str, ranks: Mapping[str, int], separator: str) -> list[str]:
    """Join neighbouring symbols, lowest rank first and leftmost among equals, in O(n log n).

    The symbols start as single characters. A pair's key in `ranks` is `left + separator + right`.
    """
    length = len(word)
    rank_of = ranks.get
    # A symbol is known by the position of its first character.
    ends = array("i", range(1, length + 1))
    previous = array("i", range(-1, length))
    pair_ranks = array(
        "i", (rank_of(word[at] + separator + word[at + 1], _NO_MERGE) for at in range(length - 1))
    )
    pair_ranks.append(_NO_MERGE)
    # One integer orders by rank, then by position, in a third of a tuple's memory.
    queue = [rank * length + start for start, rank in enumerate(pair_ranks) if rank != _NO_MERGE]
    heapify(queue)

    while queue:
        rank, start = divmod(heappop(queue), length)
        if pair_ranks[start] != rank:
            continue
        absorbed = ends[start]
        end = ends[start] = ends[absorbed]
        previous[end] = start
        pair_ranks[start] = pair_ranks[absorbed] = _NO_MERGE
        symbol = word[start:end]
        if end < length:
            rank = pair_ranks[start] = rank_of(symbol + separator + word[end : ends[end]], _NO_MERGE)
            if rank != _NO_MERGE:
                heappush(queue, rank * length + start)
        if start > 0:
            before = previous[start]
            rank = pair_ranks[before] = rank_of(word[before:start] + separator + symbol, _NO_MERGE)
            if rank != _NO_MERGE:
                heappush(queue, rank * length + before)

    symbols = []
    start = 0
    while start < length:
        symbols.append(word[start : ends[start]])
        start = ends[start]
    return symbols
