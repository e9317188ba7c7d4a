"""How large the links of a pipeline must be, so that no message ever has to wait for room."""

from collections.abc import Sequence

from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.settings.sampling import MAX_PENALTY_WINDOW
from pipe.transport.link import LinkSize
from pipe.units import ceil_div

MAX_TOP_LOGPROBS = 128
MAX_PROMPT_LOGPROBS = 20
MAX_BIASES = 1024
MAX_BANNED_TOKENS = 256

_INTEGER, _FLOAT = 5, 9  # the most that msgpack takes for an id or position, and for a float
_FIXED_BYTES = 8192  # keys, each stage's timing, or a report of failure
_SEQUENCE_BYTES = 512  # a chunk's framing, its copies of state and its sampling settings
_PAIR = 1 + _INTEGER + _FLOAT  # a token with its bias or log-probability
TABLE_BYTES_PER_BLOCK = 2 * _INTEGER  # in the full and the windowed group

# A header has room for the largest sequence and for many usual ones. The scheduler fills it no further.
_USUAL_IDS = 128  # for penalties and bans
_LARGE_SEQUENCES = 16  # with a mask, and with tables that span the context, as shared prefixes allow


def mask_bytes(vocab_size: int) -> int:
    return ceil_div(vocab_size, 8)


def score_bytes(ids: int, biases: int, mask: int) -> int:
    """The most that a sequence adds to a header, besides its tokens and tables."""
    return _SEQUENCE_BYTES + ids * _INTEGER + biases * _PAIR + mask


def room_for_sequences(link: LinkSize, capacity: Capacity) -> int:
    """The part of a header that holds scores and tables."""
    return link.header_bytes - _common_bytes(capacity)


def _common_bytes(capacity: Capacity) -> int:
    return _FIXED_BYTES + 2 * capacity.tokens * _INTEGER  # each row's token, and the next one to be rated


def micro_batches_in_flight(workers: int) -> int:
    """One per stage or pool, and one in reserve, so that during a prompt the first stage never waits."""
    return workers + 1


def size_links(
    workers: int,
    stages: int,
    stream_widths: Sequence[int],
    capacity: Capacity,
    parallel: int,
    vocab_size: int,
) -> tuple[LinkSize, ...]:
    slots = micro_batches_in_flight(workers)
    sequences = min(parallel, capacity.tokens)
    recent = min(MAX_PENALTY_WINDOW, capacity.kv_blocks * BLOCK_TOKENS)
    large = mask_bytes(vocab_size) + capacity.kv_blocks * TABLE_BYTES_PER_BLOCK
    work = (
        _common_bytes(capacity)
        + score_bytes(recent + MAX_BANNED_TOKENS, MAX_BIASES, 0)
        + (sequences - 1) * score_bytes(_USUAL_IDS, 0, 0)
        + min(sequences, _LARGE_SEQUENCES) * large
    )
    pairs = sequences * (MAX_TOP_LOGPROBS + 3) + capacity.tokens * (MAX_PROMPT_LOGPROBS + 1)
    picks = _FIXED_BYTES + pairs * _PAIR
    between = LinkSize(slots, work, 4 * capacity.tokens * sum(stream_widths))
    return (LinkSize(slots, work, 0), *[between] * (stages - 1), LinkSize(slots, picks, 0))


def size_pool_link(width: int, experts_used: int, capacity: Capacity) -> LinkSize:
    """Either way between a stage and the pool. Each frame has at most one question open."""
    return LinkSize(capacity.frames, _FIXED_BYTES, 4 * capacity.tokens * (width + 2 * experts_used))
