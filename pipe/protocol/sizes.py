"""These are the bounds on messages' bytes, which size the links so that no message has to wait for room."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

from pipe.program.batch import BLOCK_TOKENS, Capacity
from pipe.program.ops import Experts
from pipe.protocol.parking import MAX_KEY_BYTES, MAX_LISTED, MAX_PARKS, MAX_RESTORES, MAX_SAVES
from pipe.settings.sampling import MAX_PENALTY_WINDOW
from pipe.transport.link import LinkSize
from pipe.units import ceil_div, round_up

MAX_TOP_LOGPROBS = 128
MAX_PROMPT_LOGPROBS = 20
MAX_BIASES = 1024
MAX_CHAIN = 8  # drafts of the MTP head in a row
MAX_BANNED_TOKENS = 256

_INTEGER, _FLOAT = 5, 9  # the most that MessagePack takes for an id or position, and for a float
_FIXED_BYTES = 8192  # the framing, each stage's timing, or a report of failure
_SEQUENCE_BYTES = 512  # a chunk's framing, earlier tokens, copies of state and sampling settings
_PAIR = 1 + _INTEGER + _FLOAT  # a token with its bias or log-probability
TABLE_BYTES_PER_BLOCK = 2 * _INTEGER  # in the full and the windowed group
_TRANSFER = 3 + MAX_KEY_BYTES + _INTEGER
_WARNING_BYTES = 4096
_TRANSFERS_BYTES = (MAX_PARKS + MAX_SAVES + 3 * MAX_RESTORES) * _TRANSFER + _WARNING_BYTES
_REPORT_BYTES = (MAX_LISTED + MAX_RESTORES) * _TRANSFER + _WARNING_BYTES
_MAILBOX_HEADER_BYTES, _MATRIX_ALIGNMENT = 1280, 256

# A header has room for the largest sequence and for many usual ones. The scheduler fills it no further.
_USUAL_IDS = 128  # for penalties and bans
_LARGE_SEQUENCES = 16  # with a mask, and with tables that span the context, as shared prefixes allow


def mask_bytes(vocab_size: int) -> int:
    return ceil_div(vocab_size, 8)


def distribution_bytes(vocab_size: int) -> int:
    return _INTEGER + 2 * vocab_size


def sample_request_bytes(ids: int, biases: int, mask: int) -> int:
    """Returns the most that a sequence adds to a header, besides its tokens and tables."""
    return _SEQUENCE_BYTES + ids * _INTEGER + biases * _PAIR + mask


def room_for_sequences(link: LinkSize, capacity: Capacity) -> int:
    """Returns the part of a header that holds sample requests and tables."""
    return link.header_bytes - _common_bytes(capacity)


def _common_bytes(capacity: Capacity) -> int:
    """Returns the fixed part of a header, with each row's token and the next one to be scored."""
    return _FIXED_BYTES + _TRANSFERS_BYTES + 2 * capacity.micro_batch_tokens * _INTEGER


def micro_batches_in_flight(workers: int) -> int:
    """Returns one per stage or pool, and one in reserve, so that in prefill the first stage never waits."""
    return workers + 1


def size_links(
    workers: int,
    stages: int,
    stream_widths: Sequence[int],
    capacity: Capacity,
    parallel: int,
    vocab_size: int,
    distribution_rows: int = 0,
) -> tuple[LinkSize, ...]:
    """Returns the size of the link into each stage, and then of the link back to the coordinator."""
    slots = micro_batches_in_flight(workers)
    sequences = min(parallel, capacity.micro_batch_tokens)
    recent = min(MAX_PENALTY_WINDOW, capacity.kv_blocks * BLOCK_TOKENS)
    large = mask_bytes(vocab_size) + capacity.kv_blocks * TABLE_BYTES_PER_BLOCK
    work = (
        _common_bytes(capacity)
        + sample_request_bytes(recent + MAX_BANNED_TOKENS, MAX_BIASES, 0)
        + (sequences - 1) * sample_request_bytes(_USUAL_IDS, 0, 0)
        + min(sequences, _LARGE_SEQUENCES) * large
    )
    pairs = sequences * (MAX_TOP_LOGPROBS + MAX_CHAIN + 4) + capacity.micro_batch_tokens * (
        MAX_PROMPT_LOGPROBS + 1
    )
    results = _FIXED_BYTES + _REPORT_BYTES + pairs * _PAIR
    results += min(distribution_rows, capacity.micro_batch_tokens) * distribution_bytes(vocab_size)
    between = LinkSize(slots, work, 4 * capacity.micro_batch_tokens * sum(stream_widths))
    return (LinkSize(slots, work, 0), *[between] * (stages - 1), LinkSize(slots, results, 0))


@dataclass(frozen=True)
class MailboxSize:
    """This gives the shape of the mailboxes between a stage and its pool."""

    frames: int  # each has one
    rows: int
    width: int  # in floats, of the rows that are sent and of those that come back
    route_width: int

    @property
    def offsets(self) -> tuple[int, int, int, int]:
        """Returns where a mailbox's x, route and out begin, and where the next mailbox does."""
        matrix = round_up(4 * self.rows * self.width, _MATRIX_ALIGNMENT)
        route = _MAILBOX_HEADER_BYTES + matrix
        out = route + round_up(4 * self.rows * self.route_width, _MATRIX_ALIGNMENT)
        return _MAILBOX_HEADER_BYTES, route, out, round_up(out + matrix, mmap.PAGESIZE)

    @property
    def bytes(self) -> int:
        return self.frames * self.offsets[-1]


def size_mailboxes(layer: Experts, capacity: Capacity) -> MailboxSize:
    return MailboxSize(capacity.frames, capacity.micro_batch_tokens, layer.x.width, layer.route.width)
