"""These are the scheduler's records of requests and micro-batches."""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from pipe.program.batch import Chunk, StateCopy
from pipe.protocol.parking import Transfers
from pipe.scheduler.prefix_cache import PrefixNode


@dataclass(eq=False, slots=True)
class DraftChunk:
    """This is a chunk in flight that holds drafts."""

    start: int
    rejected: bool = False  # nothing that it computes will be used
    # Released when it is back, each with its group.
    blocks: list[tuple[str, int]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Sequence:
    """A sequence is a request as the scheduler knows it: tokens, positions and blocks."""

    tokens: list[int]  # the prompt and all that has been generated
    caches: bool = True  # whether it uses the state of others, and leaves its own
    reusable: int = sys.maxsize  # rows from this position on must be computed
    sample_request_bytes: int = 0  # what it adds to a header, besides its tokens and tables
    scope: str = ""  # it shares state only with sequences of the same scope
    # The rest is the scheduler's to change.
    running: bool = False
    fed: int = 0  # how many tokens and drafts have been sent down the pipeline, or were found cached
    done: int = 0  # how many of those have come back
    drafts: list[int] = field(default_factory=list)  # that were sent after its tokens, and may yet be right
    draft_chunks: list[DraftChunk] = field(default_factory=list)  # oldest first
    lacks_token: bool = False  # it was preempted between its last row and the token that follows
    # Per state group. Chunks in flight share these, so they are replaced and never changed.
    tables: dict[str, list[int]] = field(default_factory=dict)
    path: list[PrefixNode] = field(default_factory=list)  # its whole blocks in the prefix cache
    cuts: tuple[int, ...] = ()  # positions at which a chunk must end
    prefill_end: int = 0  # how many tokens it was admitted with
    settle_at: int = 0  # its blocks need no attention until `done` gets here
    leader: "Sequence | None" = None  # computes the start of its prompt
    shared_tokens: int = 0  # the length of that start
    leaders_followed: int = 0
    points: tuple[int, ...] = ()  # positions ahead at which a later prompt may resume from parked state
    # These three count while it waits.
    uncached: int | None = None  # the tokens that it seemed to need computed
    overtaken: int = 0  # by younger ones
    restores: int = 0

    @property
    def most_reused(self) -> int:
        """Returns how many of its tokens need not be computed, if their state is found."""
        return min(len(self.tokens) - 1, self.reusable)

    @property
    def in_flight(self) -> bool:
        return self.done < self.fed or bool(self.draft_chunks)


class Snapshot(NamedTuple):
    """A snapshot is a block with a sequence's recurrent state after so many tokens."""

    sequence: Sequence
    length: int
    block: int


@dataclass(eq=False, slots=True)
class Batch:
    """This is a micro-batch as the scheduler fills it, with at most one chunk for each sequence."""

    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    decodes: int = 0  # these come first
    decode_rows: int = 0  # one for each, but for drafts
    draft_chunks: dict[Sequence, DraftChunk] = field(default_factory=dict)
    prompt_tokens: int = 0
    header_bytes: int = 0
    copies: list[StateCopy] = field(default_factory=list)  # to be made first, in this order
    snapshots: list[Snapshot] = field(default_factory=list)  # that some of those copies make
    transfers: Transfers | None = None
    restoring: Sequence | None = None  # whose state those bring back
