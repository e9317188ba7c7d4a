"""This chooses where a later prompt is likely to resume. Recurrent and windowed state must be kept there."""

from pipe.program.batch import BLOCK_TOKENS
from pipe.scheduler.prefix_cache import PrefixMatch
from pipe.scheduler.sequence import Sequence

TAIL_TOKENS = 8  # span what a template may render otherwise in the next turn
INTERVAL_TOKENS = 4096  # the most that an edit within a conversation, or a dead worker, costs beyond its own
_LEAST_BRANCH_GAIN = 2 * BLOCK_TOKENS  # the tokens that a place where two prompts part must save


def chunk_cuts(
    sequence: Sequence, match: PrefixMatch, is_recurrent: bool, rounds_alike: bool, parks: bool
) -> tuple[int, ...]:
    """Returns where chunks must end, for snapshots of recurrent state.

    Where rounding depends on the micro-batch, the last token also runs alone, as a cached repeat runs it.
    """
    if is_recurrent:
        return resume_points(sequence, match, parks)
    last = len(sequence.tokens) - 1
    return (
        (last,)
        if sequence.caches and not rounds_alike and last >= max(BLOCK_TOKENS, match.length + 1)
        else ()
    )


def resume_points(sequence: Sequence, match: PrefixMatch, parks: bool) -> tuple[int, ...]:
    tail = len(sequence.tokens) - TAIL_TOKENS
    if not sequence.caches or tail < BLOCK_TOKENS or tail <= match.length:
        return ()
    points = {point for point in range(0, tail, INTERVAL_TOKENS) if parks and point > match.length}
    if match.length + _LEAST_BRANCH_GAIN <= match.known <= tail - TAIL_TOKENS:
        points.add(match.known)
    return (*sorted(points), tail)
