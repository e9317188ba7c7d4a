"""The merge loop that BPE and SentencePiece share."""

from array import array
from collections.abc import Mapping
from heapq import heappop, heappush

_NO_MERGE = -1


def merge(word: str, ranks: Mapping[str, int], separator: str) -> list[str]:
    """Join neighbouring symbols, lowest rank first and leftmost among equals, in O(n log n).

    The symbols start as single characters. A pair's key in `ranks` is `left + separator + right`.
    """
    length = len(word)
    # A symbol, and the pair that it opens, are known by the position of its first character.
    ends = array("i", range(1, length + 1))
    previous = array("i", range(-1, length))
    pair_ranks = array("i", [_NO_MERGE]) * length
    # A heap of ranks, and a heap of positions for each: on a long word, one big heap misses the cache.
    queue: list[int] = []
    waiting: dict[int, list[int]] = {}

    def offer(start: int, middle: int) -> None:
        key = word[start:middle] + separator + word[middle : ends[middle]]
        rank = pair_ranks[start] = ranks.get(key, _NO_MERGE)
        if rank in waiting:
            heappush(waiting[rank], start)
        elif rank != _NO_MERGE:
            waiting[rank] = [start]
            heappush(queue, rank)

    for start in range(length - 1):
        offer(start, start + 1)
    while queue:
        rank = queue[0]
        start = heappop(waiting[rank])
        if not waiting[rank]:
            del waiting[heappop(queue)]
        if pair_ranks[start] != rank:
            continue
        absorbed = ends[start]
        end = ends[start] = ends[absorbed]
        previous[end] = start
        pair_ranks[start] = pair_ranks[absorbed] = _NO_MERGE
        if end < length:
            offer(start, end)
        if start > 0:
            offer(previous[start], start)

    symbols = []
    start = 0
    while start < length:
        symbols.append(word[start : ends[start]])
        start = ends[start]
    return symbols
